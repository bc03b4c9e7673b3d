"""Commands for many runs, and for the machines that run them."""

import shlex
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from ccl_dist.cli.arguments import AsJson, Overrides, print_json
from ccl_dist.console import log, show_log, text_table

commands = Typer()


@commands.command()
def sweep(
    file: Annotated[str, Argument(metavar="SWEEP", help="A YAML file, or the name of a shipped sweep.")],
    overrides: Overrides = None,
    local: Annotated[bool, Option("--local", help="Run the points here, one after another.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the points and the batch script.")] = False,
) -> None:
    """Submit a grid of runs as a SLURM array. Running it again starts only what is missing or failed."""
    from ccl_dist.sweeps.grid import load_sweep

    loaded = load_sweep(file, overrides or [])

    from ccl_dist.sweeps import launching

    if dry_run:
        print(launching.dry_run(loaded))
        return
    (launching.run_locally if local else launching.submit)(loaded)
    folder = shlex.quote(str(loaded.folder))
    log.info("Next: ccl status %s, then ccl report %s", folder, folder)


@commands.command()
def status(
    folder: Annotated[Path, Argument(metavar="DIR", help="A sweep, a run, or a folder of runs.")],
    as_json: AsJson = False,
) -> None:
    """Show each point's state and progress, and for a failure its error and log."""
    from ccl_dist.sweeps.status import State, read_status

    show_log(to_stderr=as_json)
    points = read_status(folder)
    tally = Counter(point.state for point in points)
    if as_json:
        print_json({"counts": tally, "points": [asdict(point) for point in points]})
        return
    rows = [[p.name, p.state, "" if p.total is None else f"{p.step:,}/{p.total:,}", p.job or ""] for p in points]
    print(text_table(["point", "state", "steps", "job"], rows))
    for point in points:
        if point.state is State.FAILED:
            print(f"\n{point.name}\n  {point.error}\n  log: {point.log or 'none'}")
    print("\n" + (", ".join(f"{count} {state}" for state, count in tally.items()) or "no runs"))


@commands.command()
def doctor() -> None:
    """Check versions, devices, FFCV, SLURM and collectives, and name the remedy for each failure."""
    from ccl_dist.sweeps.doctor import examine

    healthy = True
    for finding in examine():
        print(f"{finding.level:<5} {finding.subject}: {finding.detail}", flush=True)
        if finding.remedy:
            print(f"      {finding.remedy}")
        healthy &= finding.level != "FAIL"
    raise Exit(0 if healthy else 1)
