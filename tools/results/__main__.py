"""Do the runs that runs/results still lacks, and write their tables into docs/results.md and results.csv.

python -m tools.results [STUDY ...]

Each run takes one thread. To use more cores, start the command several times: the processes share the work.
"""

import argparse
import re
from pathlib import Path

from ccl_dist.core.console import exit_on_error, log, show_log
from ccl_dist.core.storage import write_text
from tools.results import running, sheet, tables
from tools.results.plan import STUDIES

PAGE = Path(__file__).parents[2] / "docs" / "results.md"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.results", description=__doc__)
    parser.add_argument("studies", nargs="*", metavar="STUDY", help=f"any of {', '.join(STUDIES)}; default: all")
    chosen = parser.parse_args().studies or STUDIES
    unknown = set(chosen) - set(STUDIES)
    if unknown:
        parser.error(f"unknown study {unknown.pop()!r}")
    for study in chosen:
        for experiment in STUDIES[study]:
            running.run(experiment)
        if all(map(running.is_complete, STUDIES[study])):
            before, _, after = re.split(f"(?s)(<!-- {study} -->.*?<!-- end -->)", PAGE.read_text())
            write_text(PAGE, f"{before}<!-- {study} -->\n{tables.markdown(study)}\n<!-- end -->{after}")
            sheet.update(PAGE.with_suffix(".csv"), study)
            log.info("Wrote the table of %s into %s", study, PAGE)


if __name__ == "__main__":
    show_log()
    with exit_on_error():
        main()
