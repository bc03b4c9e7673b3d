# The UCI Adult census table, turned into an embedding that hides sex.
extends: table-hide
data: {source: adult, sensitive: sex, label: income, positive: {income: '>50K'}}
