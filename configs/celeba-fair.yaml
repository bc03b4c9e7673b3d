# Trains from scratch on a subset of CelebA, with a gap in equalised odds of at most 0.5.
# The subset's 400 validation rows cannot certify a much smaller gap. With all of CelebA, try 0.2.
extends: celeba-small
method: ccl-align
model: {width: 32}
loss: {align_weight: 25}
train: {epochs: 10}
eval: {max_eo: 0.5}
