# German Credit at a dp of at most 0.15. Its 150 young applicants outside the test rows can show little less.
extends: [german, table-fair]
method: raw
data: {bins: 0, val_fraction: 0.5}
eval: {max_dp: 0.15}
