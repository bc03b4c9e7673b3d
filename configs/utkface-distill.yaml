# Distils DINOv2 on UTKFace into an encoder of under a million weights, whose features race drives less.
extends: images-distill
data: {source: utkface, sensitive: white, label: age>=35}
train: {epochs: 20}
