# Trains from scratch on UTKFace, in some minutes on two cores.
# The gap in demographic parity is at most 0.19, and the gap in equalised odds at most 0.156.
extends: utkface-small
method: ccl-align
loss: {temperature: 0.1}
train: {epochs: 12}
eval: {probe: mlp, max_dp: 0.19, max_eo: 0.156}
