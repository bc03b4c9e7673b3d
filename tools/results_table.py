"""Print the Markdown tables of finished runs: python tools/results_table.py runs/demo runs/adult ..."""

import sys
from pathlib import Path

from ccl_dist.reporting import tables
from ccl_dist.reporting.study import studies
from ccl_dist.runs import find_runs

for folder in sys.argv[1:]:
    for study in studies(run for run in find_runs(Path(folder)) if run.is_finished()):
        for task in study.tasks:
            print(tables.results(study, task).markdown(), end="\n\n")
        print(*(f"- {tables.markdown_text(line)}" for line in tables.verdicts(study)), sep="\n", end="\n\n")
