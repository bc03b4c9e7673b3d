"""The commands that start many runs, watch them and report what they found, and `ccl doctor`.

To "plan" is to build a `runs.grid.Sweep` without starting anything: a folder, and a config for each run, or "point".
An `Experiment` is the finished runs that were tested on the same rows. A report shows each in turn.
"""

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

Metrics = Annotated[str, Option(help="The main tables' metrics, comma-separated. Default: accuracy,dp,eo,eopp.")]
Reference = Annotated[str | None, Option(help="The method that the others are compared with. Default: simclr.")]
OnSlurm = Annotated[
    bool,
    Option("--slurm", help="Submit the runs to SLURM, as slurm.KEY=VALUE says. Run it again later for the report."),
]


@commands.command()
def compare(
    context: Context,
    config: ConfigName,
    overrides: Overrides = None,
    methods: Annotated[str, Option(help="The methods to compare, comma-separated.")] = "",
    seeds: Annotated[
        int, Option(min=1, help="The number of seeds, counting up from `seed`. With --folds, the default is 1.")
    ] = 3,
    folds: Annotated[
        int | None, Option(min=2, max=20, help="Test every row once, in this many folds, and pool them.")
    ] = None,
    metrics: Metrics = "",
    reference: Reference = None,
    on_slurm: OnSlurm = False,
) -> None:
    """Run several methods over seeds, and say what differs.

    All runs have the same split, and finished runs are reused. The default methods are simclr, the config's own, and
    random or frozen. The setting `out` names the folder that holds the runs.
    """
    from ccl_dist.report.experiment import ReportOptions
    from ccl_dist.runs.grid import plan_comparison, slurm_of

    seeds_is_default = getattr(context.get_parameter_source("seeds"), "name", None) == "DEFAULT"
    if folds and seeds_is_default:
        seeds = 1
    options = ReportOptions.parse(metrics, reference)
    slurm, overrides = slurm_of(overrides or [], is_wanted=on_slurm)  # takes the `slurm.*` overrides out
    planned = plan_comparison(request_of(config, overrides), _comma_separated(methods), seeds, folds, slurm)
    points = planned.points.values()
    # A --reference or --metrics that the report could not serve is refused before any training.
    options.refuse_unless_offered(
        references={point.method for point in points}, clusters={point.clusters for point in points}
    )
    _run_and_report(planned, on_slurm, options)


@commands.command()
def tradeoff(
    config: ConfigName,
    overrides: Overrides = None,
    strengths: Annotated[str, Option(help="Comma-separated values of hide.strength.")] = "0.1,0.3,1,3",
    limits: Annotated[str, Option(help="Comma-separated values of hide.max_dp.")] = "0.05,0.1,0.2",
    seeds: Annotated[int, Option(min=1, help="The number of seeds, counting up from `seed`.")] = 1,
    on_slurm: OnSlurm = False,
) -> None:
    """Plot accuracy against leakage as hide.strength varies.

    The baselines are the inputs themselves, linear erasure (LEACE) and adversarial training. Accuracy is also plotted
    against each certified limit for which the data has enough rows.
    """
    from ccl_dist.report.plots import cost_of_hiding
    from ccl_dist.report.style import house_style, png
    from ccl_dist.runs.grid import plan_tradeoff, slurm_of
    from ccl_dist.runs.sweep import without_uncertifiable

    slurm, overrides = slurm_of(overrides or [], is_wanted=on_slurm)  # takes the `slurm.*` overrides out
    planned = plan_tradeoff(
        request_of(config, overrides), _comma_separated(strengths), _comma_separated(limits), seeds, slurm
    )
    path = planned.folder / "tradeoff.png"
    # The picture has no mark of its own, so it counts as ours if an earlier sweep has used the folder.
    refuse_overwriting(path, is_ours=lambda _: (planned.folder / "sweep.json").exists())
    experiments = _run_and_report(without_uncertifiable(planned), on_slurm)
    if experiments:
        experiment = experiments[0]
        with house_style():
            write_bytes(path, png(cost_of_hiding(experiment, experiment.tasks)))
        print(f"Picture:   {path}")


@commands.command()
def sweep(
    file: Annotated[str, Argument(metavar="SWEEP", help="A YAML file, or the name of a shipped sweep.")],
    overrides: Overrides = None,
    local: Annotated[bool, Option("--local", help="Run the points here, one after another.")] = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print the points and the batch script, and start nothing.")
    ] = False,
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
    """Show each run's state and progress. A failed run's error and log are named too."""
    from ccl_dist.runs.status import PointState, read_status

    show_log(to_stderr=as_json)
    points = read_status(folder)
    tally = Counter(point.state for point in points)
    if as_json:
        print_json({"counts": tally, "points": [asdict(point) for point in points]})
        return
    rows = []
    for point in points:
        steps = "" if point.total is None else f"{point.step:,}/{point.total:,}"
        rows.append([point.name, point.state, steps, point.job or ""])
    print(TextTable("", ["point", "state", "steps", "job"], rows))
    for point in points:
        if point.state is PointState.FAILED:
            print(f"\n{point.name}\n  {point.error}\n  log: {point.log or 'none'}")
    print("\n" + (", ".join(f"{count} {state}" for state, count in tally.items()) or "no runs"))


@commands.command()
def report(
    folders: Annotated[list[Path], Argument(metavar="DIR...", help="Runs, or folders of runs such as sweeps.")],
    out: Annotated[
        Path | None, Option(help="The folder to write to. Default: DIR, or the common parent of several.")
    ] = None,
    metrics: Metrics = "",
    reference: Reference = None,
    select: Annotated[
        str | None,
        Option(help="The rule that selects each method's setting, such as 'dp<=0.05'. Default: the sweep's."),
    ] = None,
) -> None:
    """Write a report of finished runs. It has report.html, tables in Markdown, CSV and LaTeX, and PDF figures."""
    from ccl_dist.report.experiment import ReportOptions
    from ccl_dist.runs.status import stated_rule

    options = ReportOptions.parse(metrics, reference, select or stated_rule(folders))
    for folder in folders:
        if not folder.is_dir():
            raise UserError(
                f"{folder} is not a folder. Give the `out` of a run, a comparison or a sweep.", code="no-folder"
            )
    runs = [run for folder in folders for run in find_runs(folder)]
    finished = [run for run in runs if run.is_finished()]
    if not finished:
        raise UserError(
            f"There is no finished run in {', '.join(map(str, folders))}. See `ccl status`.", code="no-finished-run"
        )
    common = Path(os.path.commonpath([folder.absolute() for folder in folders]))
    _report(finished, out or common, unfinished=len(runs) - len(finished), options=options)


@commands.command()
def doctor() -> None:
    """Check that this machine has what a run needs.

    It tries the devices, the cache, FFCV, SLURM and collectives, and names the remedy for each failure.
    """
    from ccl_dist.cli.doctor import examine

    healthy = True
    for finding in examine():
        print(f"{finding.level:<5} {finding.subject}: {finding.detail}", flush=True)
        if finding.remedy:
            print(f"      {finding.remedy}")
        healthy &= finding.level != "FAIL"
    raise Exit(0 if healthy else 1)


def _run_and_report(planned: "Sweep", on_slurm: bool, options: "ReportOptions | None" = None) -> list["Experiment"]:
    """Run or submit the points, and report those that have finished, even if another has failed.

    Returns the experiments that were reported. If a point has failed, an error is raised after the report. On SLURM,
    nothing is reported until all points are done.
    """
    from ccl_dist.report.writing import refuse_foreign_files
    from ccl_dist.runs import sweep as runner

    configs = planned.points.values()
    refuse_foreign_files(planned.folder, configs)
    if on_slurm:
        runner.submit(planned)
    else:
        runner.run_locally(planned)
    done = [RunFolder(config.folder) for config in configs if RunFolder(config.folder).is_done(config)]
    unfinished = len(configs) - len(done)
    if on_slurm and unfinished:
        log.info("Next: ccl status %s, and then this command again.", shlex.quote(str(planned.folder)))
        return []
    experiments = _report(done, planned.folder, unfinished, options) if done else []
    runner.refuse_failures(planned)
    return experiments


def _report(runs: list[RunFolder], out: Path, unfinished: int, options: "ReportOptions | None") -> list["Experiment"]:
    """Write the report of `runs` into `out`, print its main tables and verdicts, and return its experiments.

    `unfinished` is the number of other runs that were left out.
    """
    from ccl_dist.report.writing import terminal_text, write_report

    experiments = write_report(runs, out, options, unfinished)
    for experiment in experiments:
        print(f"\n{terminal_text(experiment)}")
    if unfinished:
        log.warning("%d run(s) are not finished and are left out.", unfinished)
    print(f"\nOpen next: {out / 'report.html'}")
    return experiments


def _comma_separated(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]
