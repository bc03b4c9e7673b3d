# The UCI Adult census table. The label is an income over 50K, and the attribute is sex.
extends: table
data:
  source: adult
  sensitive: sex
  sensitive_as_input: true
  label: income
  positive: {income: '>50K'}
