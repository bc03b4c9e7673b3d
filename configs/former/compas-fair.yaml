# COMPAS at a dp of at most 0.08. The budget leaves room for the luck of the test rows.
extends: [compas, table-fair]
eval: {max_dp: 0.06, budget_rows: train+val}
