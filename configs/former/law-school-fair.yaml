# Law School at half of SimCLR's dp, with a head that aims at balanced accuracy.
extends: [law-school, table-fair]
train: {epochs: 5}
eval: {balanced: true, max_dp: 0.19, budget_rows: train+val}
