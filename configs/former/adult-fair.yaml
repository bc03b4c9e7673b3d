# Adult at a dp of at most 0.11. For 0.05, set eval.max_dp=0.035: a budget needs room for the luck of the test rows.
extends: [adult, table-fair]
data: {bins: 32, val_fraction: 0.2}
views: {noise: 0.05}
model: {width: 256, depth: 1}
loss: {reconstruction: 3}
train: {epochs: 3}
eval: {max_dp: 0.09, budget_rows: train+val}
