# UCI Adult: income over 50K, by sex.
extends: table
data:
  source: adult
  sensitive: sex
  sensitive_as_input: true
  label: income
  positive: {income: '>50K'}
