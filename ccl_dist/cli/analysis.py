"""Commands that answer "did it help, and can I trust that?"."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option, Typer

from ccl_dist.cli.arguments import ConfigName, Overrides, config_of
from ccl_dist.console import log
from ccl_dist.errors import UserError
from ccl_dist.runs import RunFolder, continues_former_presets, find_runs

if TYPE_CHECKING:
    from ccl_dist.reporting.choices import Choices

commands = Typer()
Metrics = Annotated[str, Option(help="The main tables' columns, comma-separated. Default: accuracy,dp,eo,eopp.")]
Reference = Annotated[str | None, Option(help="The method that differences are against. Default: simclr.")]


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
) -> None:
    """Run methods over seeds on the same splits, reusing finished runs, and say what differs.

    The default methods are simclr, the config's own, and random. `out` is the folder that holds the runs.
    """
    from ccl_dist.reporting.choices import Choices
    from ccl_dist.sweeps.comparing import plan_comparison, run_each

    if folds and getattr(context.get_parameter_source("seeds"), "name", None) == "DEFAULT":
        seeds = 1
    choices, names = Choices.parse(metrics, reference), [name.strip() for name in methods.split(",") if name.strip()]
    current, former = (plan_comparison(config_of(config, overrides, old), names, seeds, folds) for old in (False, True))
    choices.refuse_unless_offered({each.method for each in current}, {current[0].clusters})
    configs = former if continues_former_presets(current, former) else current
    _report(run_each(configs), configs[0].folder.parent, choices=choices)


@commands.command()
def tradeoff(
    config: ConfigName,
    overrides: Overrides = None,
    strengths: Annotated[str, Option(help="Comma-separated values of hide.strength.")] = "0.1,0.3,1,3",
    seeds: Annotated[int, Option(min=1, help="How many, counting up from `seed`.")] = 1,
) -> None:
    """Draw accuracy against leakage as hide.strength turns, beside the inputs, LEACE and an adversary."""
    from ccl_dist.reporting.hiding import write_pictures
    from ccl_dist.reporting.study import studies
    from ccl_dist.sweeps.tradeoff import run_tradeoff

    root, runs = run_tradeoff(config_of(config, overrides), [each.strip() for each in strengths.split(",")], seeds)
    _report(runs, root)
    print(f"Picture:   {write_pictures(studies(runs)[0], root / 'tradeoff.png')}")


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
    from ccl_dist.reporting.choices import Choices
    from ccl_dist.sweeps.ledger import stated_rule

    choices = Choices.parse(metrics, reference, select or stated_rule(folders))
    if absent := next((folder for folder in folders if not folder.is_dir()), None):
        raise UserError(f"{absent} is not a folder. Give the `out` of a run, a comparison or a sweep.")
    runs = [run for folder in folders for run in find_runs(folder)]
    if not (finished := [run for run in runs if run.is_finished()]):
        raise UserError(f"There is no finished run in {', '.join(map(str, folders))}. See `ccl status`.")
    common = Path(os.path.commonpath([folder.absolute() for folder in folders]))
    _report(finished, out or common, len(runs) - len(finished), choices)


def _report(runs: list[RunFolder], out: Path, unfinished: int = 0, choices: "Choices | None" = None) -> None:
    from ccl_dist.reporting.report import answer, write_report

    for study in write_report(runs, out, unfinished=unfinished, choices=choices):
        print(f"\n{answer(study)}")
    if unfinished:
        log.warning("%d run(s) are not finished and are left out.", unfinished)
    print(f"\nOpen next: {out / 'report.html'}")
