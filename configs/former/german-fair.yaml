# German Credit at a dp of at most 0.08. The budget leaves room for the luck of the test rows.
extends: [german, table-fair]
data: {bins: 0}
train: {epochs: 50}
eval: {max_dp: 0.05, budget_rows: train+val}
