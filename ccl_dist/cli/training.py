"""Commands that work on one run."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from ccl_dist.cli.arguments import AsJson, ConfigName, Overrides, Run, TrustCode, config_of, print_json, request_of
from ccl_dist.core.config import Config, DataConfig
from ccl_dist.core.config_files import parse_overrides, refuse_unused
from ccl_dist.core.console import TextTable, in_bytes, log, show_log
from ccl_dist.core.errors import UserError, some
from ccl_dist.core.run_folder import RunFolder

commands = Typer()
CHECKED_IMAGES = 50_000
"""`check` reads no new images if there are more."""


@commands.command()
def train(config: ConfigName = "demo", overrides: Overrides = None) -> None:
    """Train, then evaluate. The same command again resumes."""
    from ccl_dist.runs.run import run

    refuse_unused([request := request_of(config, overrides)])
    run(RunFolder(request.config.folder).settle(request))


@commands.command()
def cluster(config: ConfigName = "demo", overrides: Overrides = None) -> None:
    """Cluster all rows fairly: `ccl train` with method=cluster."""
    train(config, ["method=cluster", "data.purpose=cluster", *(overrides or [])])


@commands.command()
def check(
    config: ConfigName,
    overrides: Overrides = None,
    as_json: AsJson = False,
    time: Annotated[bool, Option("--time", help="Take a few real steps, and forecast time, memory and disk.")] = False,
    ranks: Annotated[int, Option(min=1, help="The number of processes to plan for.")] = 1,
) -> None:
    """Read the data and say what was understood, then check the other settings. Starts no run."""
    from ccl_dist.data.index import FirstRead
    from ccl_dist.data.summary import summarise
    from ccl_dist.report.data import long_form
    from ccl_dist.runs.preparation import components_for, dataset_of

    show_log(to_stderr=as_json)
    settings = _as_a_new_run(config_of(config, overrides))
    data, _ = dataset_of(settings, FirstRead(most=CHECKED_IMAGES))
    summary = summarise(data)
    if not as_json:
        print(long_form(summary), flush=True)

    components = components_for(data, settings)  # refuses whatever `train` would
    if policy := components.describe_norm(ranks):
        log.info("\n%s", policy)
    if time:
        from ccl_dist.runs.forecast import forecast

        log.info("\n%s", expected := forecast(settings, components, ranks))
        summary["forecast"] = asdict(expected)
    if as_json:
        print_json(summary)


@commands.command()
def pack(
    config: ConfigName,
    overrides: Overrides = None,
    on_slurm: Annotated[bool, Option("--slurm", help="Submit it as an array, as slurm.KEY=VALUE says.")] = False,
) -> None:
    """Fetch data and weights, and make the shards of pixels and features. Any number of these share the work."""
    from ccl_dist.runs import run
    from ccl_dist.runs.grid import slurm_of

    slurm, overrides = slurm_of(overrides or [], on_slurm)
    settings = _as_a_new_run(config_of(config, overrides))
    if on_slurm:
        from ccl_dist.runs.sweep import pack_on_slurm

        if pack_on_slurm(settings, slurm):
            return
    else:
        run.pack([settings])
    if os.environ.get("RANK", "0") == "0":
        log.info("Ready. The cache is %s", settings.data.cache)


@commands.command()
def cache(
    folder: Annotated[Path | None, Argument(metavar="[DIR]", help="Default: $CCL_CACHE, else the user's.")] = None,
    prune: Annotated[bool, Option("--prune", help="Remove what is unused.")] = False,
    days: Annotated[float, Option(min=0, help="For how long after its last use something counts as used.")] = 30,
) -> None:
    """List what the cache holds, and how much of it nothing uses any more."""
    from ccl_dist.data.usage import entries

    root = folder or DataConfig().cache
    if not root.is_dir():
        raise UserError(f"{root} is not a folder. Give the cache's, as in data.cache_dir.", code="no-folder")
    found = list(entries(root, days))
    sizes = [(each.bytes, each.unused_bytes) for each in found]
    rows = [
        [each.path.relative_to(root), *map(in_bytes, size), some(each.used_by, 2)]
        for each, size in zip(found, sizes, strict=True)
    ]
    print(TextTable(f"The cache in {root}", ["folder", "size", "unused", "used by"], rows))
    unused = in_bytes(sum(unused for _, unused in sizes))
    for each in found if prune else ():
        each.prune()
    print(f"\nRemoved {unused}." if prune else f"\n{unused} are unused. --prune removes them.")


def _as_a_new_run(config: Config) -> Config:
    """Whatever lies in the run's folder is no concern of the data or the cache."""
    return config.model_copy(update={"out": config.data.cache / "no run"})


@commands.command("eval")
def evaluate(run: Run, overrides: Overrides = None, trust_code: TrustCode = False) -> None:
    """Probe a run again: for another data.label or data.sensitive, with other eval.*, or on another data.path."""
    from ccl_dist.runs.reprobing import probe_again

    probe_again(run, parse_overrides(overrides or []), trust_code)
