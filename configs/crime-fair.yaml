# Communities and Crime, with a gap in demographic parity of at most 0.33, which is half of SimCLR's gap.
extends: [crime, table-fair]
method: raw
data: {bins: 0, val_fraction: 0.5}
eval: {balanced: true, max_dp: 0.33}
