# Communities and Crime: violent crime below the median, by the community's racial make-up.
extends: table
data:
  source: crime
  sensitive: race
  sensitive_as_input: true
  label: violent_crime
  positive: {violent_crime: low}
