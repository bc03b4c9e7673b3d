"""Tables: opened as people save them, parsed once into typed columns, and encoded as features.

reading, delimited, excel, grid    a file -> a `Table`
numbers, dates, categories         a column of a table -> typed values; only text needs parsing
inference, features                typed columns -> the model's inputs
targets                            columns and rules -> groups and labels
"""
