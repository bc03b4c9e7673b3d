# Adult, with a gap in demographic parity of at most 0.11.
# No encoder is trained, since the head keeps to the limit as well on the inputs as on any encoder's output.
extends: [adult, table-fair]
method: raw
data: {bins: 32}
eval: {max_dp: 0.11}
