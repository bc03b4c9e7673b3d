# The Law School table. The positive class is passing the bar exam at the first attempt, and the attribute is race.
# 89% pass, so read the balanced accuracy rather than the accuracy.
extends: table
data:
  source: law-school
  sensitive: race
  sensitive_as_input: true
  label: pass_bar
  positive: {pass_bar: 1}
