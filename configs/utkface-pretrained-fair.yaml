# UTKFace at a dp of at most 0.19 and an eo of at most 0.156, by a head on a frozen DINOv2.
extends: utkface-hide
method: raw
eval: {probe: linear, max_dp: 0.19, max_eo: 0.156}
