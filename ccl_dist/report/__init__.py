"""Reports: the pages, tables and plots that show what finished runs and audits found.

`results.py` reads each run into one long table of estimates, and `experiment.py` groups the runs. `tables.py`,
`plots.py` and `verdicts.py` present those groups. `sections.py` puts the pieces in order, and `writing.py` writes them
out. The docstrings of the first two define the words that all the others use.
"""
