# The COMPAS table. The positive class is no reoffence within two years, and the attribute is race.
extends: table
data:
  source: compas
  sensitive: race
  sensitive_as_input: true
  label: two_year_recid
  positive: {two_year_recid: 0}
