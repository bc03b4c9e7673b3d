"""Do the runs that runs/results still lacks, and write docs/results.md from them.

python -m tools.results [STUDY ...]

Each run takes one thread. To use more cores, start the command several times: the processes share the work.
"""

import argparse
from pathlib import Path

from jinja2 import StrictUndefined, Template

from ccl_dist.console import exit_on_error, log, show_log
from ccl_dist.storage import write_text
from tools.results import plot, running, tables, targets
from tools.results.plan import CLUSTERED, PROBED

HERE = Path(__file__).parent


def main() -> None:
    studies = PROBED | CLUSTERED
    parser = argparse.ArgumentParser(prog="python -m tools.results", description=__doc__)
    parser.add_argument("studies", nargs="*", metavar="STUDY", help=f"any of {', '.join(studies)}; default: all")
    chosen = parser.parse_args().studies or studies
    if unknown := set(chosen) - set(studies):
        parser.error(f"unknown study {unknown.pop()!r}")
    for study in chosen:
        running.run_study(study)
    if lacking := [study for study in studies if not running.is_complete(study)]:
        log.info("The page is not written, since runs are still lacking in: %s.", ", ".join(lacking))
        return
    template = Template((HERE / "results.md.j2").read_text(), undefined=StrictUndefined, keep_trailing_newline=True)
    write_text(page := HERE.parents[1] / "docs" / "results.md", template.render(tables=tables, targets=targets))
    plot.draw(page.with_suffix(".png"))
    log.info("Wrote %s", page)


if __name__ == "__main__":
    show_log()
    with exit_on_error():
        main()
