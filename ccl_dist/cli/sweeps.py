"""Commands for many runs: starting them, watching them, and reporting what they found."""

import os
import shlex
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Exit, Option, Typer

from ccl_dist.cli.arguments import AsJson, ConfigName, Overrides, print_json, request_of
from ccl_dist.core.console import TextTable, log, show_log
from ccl_dist.core.errors import UserError
from ccl_dist.core.outputs import refuse_overwriting
from ccl_dist.core.run_folder import RunFolder, find_runs
from ccl_dist.core.storage import write_bytes

if TYPE_CHECKING:  # they load numpy, which `ccl --help` should not wait for
    from ccl_dist.report.experiment import Experiment, ReportOptions
    from ccl_dist.runs.grid import Sweep

commands = Typer()

Metrics = Annotated[str, Option(help="The main tables' columns, comma-separated. Default: accuracy,dp,eo,eopp.")]
Reference = Annotated[str | None, Option(help="The method that differences are against. Default: simclr.")]
OnSlurm = Annotated[bool, Option("--slurm", help="Submit the runs, as slurm.KEY=VALUE says. Repeat it for the report.")]


@commands.command()
def compare(
    context: Context,
    config: ConfigName,
    overrides: Overrides = None,
    methods: Annotated[str, Option(help="Comma-separated.")] = "",
    seeds: Annotated[int, Option(min=1, help="How many, counting up from `seed`. With --folds, the default is 1.")] = 3,
    folds: Annotated[int | None, Option(min=2, max=20, help="Test every row once, and pool the folds.")] = None,
    metrics: Metrics = "",
    reference: Reference = None,
    on_slurm: OnSlurm = False,
) -> None:
    """Run methods over seeds on the same splits, reusing finished runs, and say what differs.

    The default methods are simclr, the config's own, and random or frozen. `out` is the folder that holds the runs.
    """
    from ccl_dist.report.experiment import ReportOptions
    from ccl_dist.runs.grid import plan_comparison, slurm_of

    if folds and getattr(context.get_parameter_source("seeds"), "name", None) == "DEFAULT":
        seeds = 1
    options, (slurm, overrides) = ReportOptions.parse(metrics, reference), slurm_of(overrides or [], on_slurm)
    planned = plan_comparison(request_of(config, overrides), _listed(methods), seeds, folds, slurm)
    points = planned.points.values()
    options.refuse_unless_offered({each.method for each in points}, {each.clusters for each in points})
    _run_and_report(planned, on_slurm, options)


@commands.command()
def tradeoff(
    config: ConfigName,
    overrides: Overrides = None,
    strengths: Annotated[str, Option(help="Comma-separated values of hide.strength.")] = "0.1,0.3,1,3",
    limits: Annotated[str, Option(help="Comma-separated values of hide.max_dp.")] = "0.05,0.1,0.2",
    seeds: Annotated[int, Option(min=1, help="How many, counting up from `seed`.")] = 1,
    on_slurm: OnSlurm = False,
) -> None:
    """Draw accuracy against leakage as hide.strength turns, beside the inputs, LEACE and an adversary.

    Also draw it against each certified limit that the rows are enough for.
    """
    from ccl_dist.report.plots import cost_of_hiding
    from ccl_dist.report.style import house_style, png
    from ccl_dist.runs.grid import plan_tradeoff, slurm_of
    from ccl_dist.runs.sweep import without_uncertifiable

    slurm, overrides = slurm_of(overrides or [], on_slurm)
    planned = plan_tradeoff(request_of(config, overrides), _listed(strengths), _listed(limits), seeds, slurm)
    refuse_overwriting(path := planned.folder / "tradeoff.png", lambda _: (planned.folder / "sweep.json").exists())
    for experiment in _run_and_report(without_uncertifiable(planned), on_slurm)[:1]:
        with house_style():
            write_bytes(path, png(cost_of_hiding(experiment, experiment.tasks)))
        print(f"Picture:   {path}")


@commands.command()
def sweep(
    file: Annotated[str, Argument(metavar="SWEEP", help="A YAML file, or the name of a shipped sweep.")],
    overrides: Overrides = None,
    local: Annotated[bool, Option("--local", help="Run the points here, one after another.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the points and the batch script.")] = False,
) -> None:
    """Submit a grid of runs as a SLURM array. Running it again starts only what is missing or failed."""
    from ccl_dist.runs.grid import load_sweep

    loaded = load_sweep(file, overrides or [])
    from ccl_dist.runs import sweep as runner  # late, since torch takes seconds to load

    if dry_run:
        print(runner.dry_run(loaded))
        return
    if local:
        runner.run_locally(loaded)
        runner.refuse_failures(loaded)
    else:
        runner.submit(loaded)
    folder = shlex.quote(str(loaded.folder))
    log.info("Next: ccl status %s, then ccl report %s", folder, folder)


@commands.command()
def status(
    folder: Annotated[Path, Argument(metavar="DIR", help="A sweep, a run, or a folder of runs.")],
    as_json: AsJson = False,
) -> None:
    """Show each point's state and progress, and for a failure its error and log."""
    from ccl_dist.runs.status import PointState, read_status

    show_log(to_stderr=as_json)
    points = read_status(folder)
    tally = Counter(point.state for point in points)
    if as_json:
        print_json({"counts": tally, "points": [asdict(point) for point in points]})
        return
    rows = [[p.name, p.state, "" if p.total is None else f"{p.step:,}/{p.total:,}", p.job or ""] for p in points]
    print(TextTable("", ["point", "state", "steps", "job"], rows))
    for point in points:
        if point.state is PointState.FAILED:
            print(f"\n{point.name}\n  {point.error}\n  log: {point.log or 'none'}")
    print("\n" + (", ".join(f"{count} {state}" for state, count in tally.items()) or "no runs"))


@commands.command()
def report(
    folders: Annotated[list[Path], Argument(metavar="DIR...", help="Runs, or folders of runs such as sweeps.")],
    out: Annotated[
        Path | None, Option(help="Where to write. Default: the folder, or the folders' common parent.")
    ] = None,
    metrics: Metrics = "",
    reference: Reference = None,
    select: Annotated[
        str | None, Option(help="How each method's setting is selected, as in 'dp<=0.05'. Default: the sweep's rule.")
    ] = None,
) -> None:
    """Write report.html, Markdown, CSV and LaTeX tables, and PDF figures for finished runs."""
    from ccl_dist.report.experiment import ReportOptions
    from ccl_dist.runs.status import stated_rule

    options = ReportOptions.parse(metrics, reference, select or stated_rule(folders))
    if absent := next((folder for folder in folders if not folder.is_dir()), None):
        raise UserError(
            f"{absent} is not a folder. Give the `out` of a run, a comparison or a sweep.", code="no-folder"
        )
    runs = [run for folder in folders for run in find_runs(folder)]
    if not (finished := [run for run in runs if run.is_finished()]):
        raise UserError(
            f"There is no finished run in {', '.join(map(str, folders))}. See `ccl status`.", code="no-finished-run"
        )
    common = Path(os.path.commonpath([folder.absolute() for folder in folders]))
    _report(finished, out or common, len(runs) - len(finished), options)


@commands.command()
def doctor() -> None:
    """Check versions, devices, FFCV, SLURM and collectives, and name the remedy for each failure."""
    from ccl_dist.cli.doctor import examine

    healthy = True
    for finding in examine():
        print(f"{finding.level:<5} {finding.subject}: {finding.detail}", flush=True)
        if finding.remedy:
            print(f"      {finding.remedy}")
        healthy &= finding.level != "FAIL"
    raise Exit(0 if healthy else 1)


def _run_and_report(planned: "Sweep", on_slurm: bool, options: "ReportOptions | None" = None) -> list["Experiment"]:
    """What has finished is reported even if a point has failed."""
    from ccl_dist.report.writing import refuse_foreign_files
    from ccl_dist.runs import sweep as runner

    refuse_foreign_files(planned.folder, planned.points.values())
    (runner.submit if on_slurm else runner.run_locally)(planned)
    done = [run for each in planned.points.values() if (run := RunFolder(each.folder)).is_done(each)]
    if on_slurm and len(done) < len(planned.points):
        log.info("Next: ccl status %s, and then this command again.", shlex.quote(str(planned.folder)))
        return []
    found = _report(done, planned.folder, len(planned.points) - len(done), options) if done else []
    runner.refuse_failures(planned)
    return found


def _report(runs: list[RunFolder], out: Path, unfinished: int, options: "ReportOptions | None") -> list["Experiment"]:
    from ccl_dist.report.writing import terminal_text, write_report

    for experiment in (found := write_report(runs, out, options, unfinished)):
        print(f"\n{terminal_text(experiment)}")
    if unfinished:
        log.warning("%d run(s) are not finished and are left out.", unfinished)
    print(f"\nOpen next: {out / 'report.html'}")
    return found


def _listed(text: str) -> list[str]:
    return [each.strip() for each in text.split(",") if each.strip()]
