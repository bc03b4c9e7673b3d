# The biased training set of the FSCL paper (fair supervised contrastive learning).
# Sex is the label, and among the training rows it goes with race four times as often as not.
extends: utkface-distill
data: {label: gender, positive: female, skew: 4}
train: {epochs: 10}
