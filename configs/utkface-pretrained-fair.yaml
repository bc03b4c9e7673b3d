# Fits only a head, on a frozen DINOv2's features of UTKFace.
# The gap in demographic parity is at most 0.19, and the gap in equalised odds at most 0.156.
extends: utkface-hide
method: raw
eval: {probe: linear, max_dp: 0.19, max_eo: 0.156}
