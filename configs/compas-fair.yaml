# COMPAS, with a gap in demographic parity of at most 0.08.
# Under a method that trains an encoder, only the validation rows can certify that limit.
extends: [compas, table-fair]
method: raw
data: {val_fraction: 0.5}
eval: {max_dp: 0.08}
