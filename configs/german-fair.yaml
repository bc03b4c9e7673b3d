# German Credit, with a gap in demographic parity of at most 0.15.
# Only 150 young applicants lie outside the test rows, and those cannot certify a much smaller gap.
extends: [german, table-fair]
method: raw
data: {bins: 0, val_fraction: 0.5}
eval: {max_dp: 0.15}
