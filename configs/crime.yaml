# The Communities and Crime table. The positive class is a rate of violent crime below the median, and the attribute
# is the community's racial make-up.
extends: table
data:
  source: crime
  sensitive: race
  sensitive_as_input: true
  label: violent_crime
  positive: {violent_crime: low}
