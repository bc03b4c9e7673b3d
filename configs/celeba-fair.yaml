# A CelebA subset from scratch, at an eo of at most 0.5. Its 400 validation rows can show little less; with all of
# CelebA, try 0.2.
extends: celeba-small
method: ccl-align
model: {width: 32}
loss: {align_weight: 25}
train: {epochs: 10}
eval: {max_eo: 0.5}
