# Law School at a dp of at most 0.23, which is half of the plain head's. Both aim at balanced accuracy.
extends: [law-school, table-fair]
method: raw
train: {epochs: 5}
eval: {balanced: true, max_dp: 0.23}
