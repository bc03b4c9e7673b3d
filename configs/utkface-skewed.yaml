# FSCL's bias protocol: sex is the label, and in training it goes with race four times as often as not.
extends: utkface-distill
data: {label: gender, positive: female, skew: 4}
train: {epochs: 10}
