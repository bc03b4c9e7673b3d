# A CelebA subset from scratch, with a budget for eo.
extends: celeba-small
method: ccl-align
model: {width: 32}
loss: {align_weight: 25}
train: {epochs: 10}
eval: {max_eo: 0.2, budget_rows: train+val}
