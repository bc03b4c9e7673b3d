# UTKFace, in an encoder of under a million weights that race drives less.
extends: images-distill
data: {source: utkface, sensitive: white, label: age>=35}
train: {epochs: 20}
