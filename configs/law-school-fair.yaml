# Law School, with a gap in demographic parity of at most 0.23.
# That is half the gap of a head without a limit, where both heads aim at balanced accuracy.
extends: [law-school, table-fair]
method: raw
train: {epochs: 5}
eval: {balanced: true, max_dp: 0.23}
