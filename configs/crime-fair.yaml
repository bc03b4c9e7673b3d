# Communities and Crime at a dp of at most 0.33, which is half of SimCLR's.
extends: [crime, table-fair]
method: raw
data: {bins: 0, val_fraction: 0.5}
eval: {balanced: true, max_dp: 0.33}
