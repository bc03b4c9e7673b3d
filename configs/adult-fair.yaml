# Adult at a dp of at most 0.11. The head keeps to the limit, and does that as well on the inputs as on any encoder.
extends: [adult, table-fair]
method: raw
data: {bins: 32}
eval: {max_dp: 0.11}
