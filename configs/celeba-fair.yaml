# A CelebA subset from scratch, at half of SimCLR's eo. More epochs gained nothing on so few images.
extends: celeba-small
method: ccl-align
model: {width: 32}
train: {epochs: 10}
eval: {max_eo: 0.2, budget_rows: train+val}
