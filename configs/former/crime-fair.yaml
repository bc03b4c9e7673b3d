# Communities and Crime at half of SimCLR's dp.
extends: [crime, table-fair]
data: {bins: 0}
train: {epochs: 30}
eval: {balanced: true, max_dp: 0.3, budget_rows: train+val}
