# UTKFace from scratch at a dp of at most 0.19 and an eo of at most 0.156, in some minutes on two cores.
extends: utkface-small
method: ccl-align
loss: {temperature: 0.1}
train: {epochs: 12}
eval: {probe: mlp, max_dp: 0.19, max_eo: 0.156}
