# UCI Adult, in an embedding that hides sex.
extends: table-hide
data: {source: adult, sensitive: sex, label: income, positive: {income: '>50K'}}
