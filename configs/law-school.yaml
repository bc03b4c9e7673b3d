# Law School: passing the bar at the first attempt, by race. 89% pass, so judge it by balanced accuracy.
extends: table
data:
  source: law-school
  sensitive: race
  sensitive_as_input: true
  label: pass_bar
  positive: {pass_bar: 1}
