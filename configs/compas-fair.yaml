# COMPAS at a dp of at most 0.08. With another method, only the validation rows can show that.
extends: [compas, table-fair]
method: raw
data: {val_fraction: 0.5}
eval: {max_dp: 0.08}
