# The German Credit table. The positive class is good credit, and the attribute is age: 25 and under is young.
extends: table
data:
  source: german
  sensitive: age>25
  sensitive_as_input: true
  label: credit
  positive: {credit: good}
