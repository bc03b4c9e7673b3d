"""The commands that work on one run or its data: `train`, `cluster`, `check`, `pack`, `cache` and `eval`."""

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
"""If a dataset has more images than this that were never read, `check` does not read them."""


@commands.command()
def train(config: ConfigName = "demo", overrides: Overrides = None) -> None:
    """Train a model, and then evaluate it. Running the same command again resumes the run."""
    from ccl_dist.runs.run import run

    request = request_of(config, overrides)
    refuse_unused([request])
    settings = RunFolder(request.config.folder).settle(request)  # a stored run keeps the defaults that it began with
    run(settings)


@commands.command()
def cluster(config: ConfigName = "demo", overrides: Overrides = None) -> None:
    """Put all rows into clusters that do not follow the groups. This is `ccl train` with method=cluster."""
    train(config, ["method=cluster", "data.purpose=cluster", *(overrides or [])])


@commands.command()
def check(
    config: ConfigName,
    overrides: Overrides = None,
    as_json: AsJson = False,
    time: Annotated[bool, Option("--time", help="Take a few real steps, and forecast time, memory and disk.")] = False,
    ranks: Annotated[int, Option(min=1, help="The number of processes to plan for.")] = 1,
) -> None:
    """Read the data, and say how it was understood. The other settings are checked too, and no run is started."""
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

    components = components_for(data, settings)  # builds the networks and the loss, and refuses what `train` would
    batch_norm_advice = components.describe_norm(ranks)
    if batch_norm_advice:
        log.info("\n%s", batch_norm_advice)
    if time:
        from ccl_dist.runs.forecast import forecast

        expected = forecast(settings, components, ranks)
        log.info("\n%s", expected)
        summary["forecast"] = asdict(expected)
    if as_json:
        print_json(summary)


@commands.command()
def pack(
    config: ConfigName,
    overrides: Overrides = None,
    on_slurm: Annotated[
        bool, Option("--slurm", help="Submit the work as a SLURM array, as slurm.KEY=VALUE says.")
    ] = False,
) -> None:
    """Fill the cache with a run's pixels and features.

    The data and the weights are fetched first. Several such commands share the work.
    """
    from ccl_dist.runs import run
    from ccl_dist.runs.grid import slurm_of

    slurm, overrides = slurm_of(overrides or [], is_wanted=on_slurm)  # takes the `slurm.*` overrides out
    settings = _as_a_new_run(config_of(config, overrides))
    if on_slurm:
        from ccl_dist.runs.sweep import pack_on_slurm

        job_id = pack_on_slurm(settings, slurm)
        if job_id:  # the job will fill the cache. No job is submitted if the cache is ready
            return
    else:
        run.pack([settings])
    if os.environ.get("RANK", "0") == "0":  # under a launcher, only one rank says it
        log.info("Ready. The cache is %s", settings.data.cache)


@commands.command()
def cache(
    folder: Annotated[
        Path | None,
        Argument(metavar="[DIR]", help="The cache's folder. Default: $CCL_CACHE, or else the user's cache folder."),
    ] = None,
    prune: Annotated[bool, Option("--prune", help="Remove what is unused.")] = False,
    days: Annotated[float, Option(min=0, help="For how many days after its last use something counts as used.")] = 30,
) -> None:
    """List what the cache holds, and how much of it is unused."""
    from ccl_dist.data.usage import entries

    root = folder or DataConfig().cache
    if not root.is_dir():
        raise UserError(f"{root} is not a folder. Give the cache's, as in data.cache_dir.", code="no-folder")
    listed = list(entries(root, days))
    rows = []
    total_unused = 0
    for entry in listed:
        unused = entry.unused_bytes
        total_unused += unused
        rows.append([entry.path.relative_to(root), in_bytes(entry.bytes), in_bytes(unused), some(entry.used_by, 2)])
    print(TextTable(f"The cache in {root}", ["folder", "size", "unused", "used by"], rows))
    if prune:
        for entry in listed:
            entry.prune()
        print(f"\nRemoved {in_bytes(total_unused)}.")
    else:
        print(f"\n{in_bytes(total_unused)} are unused. --prune removes them.")


def _as_a_new_run(config: Config) -> Config:
    """Point `out` at an unused folder, so that a stored run has no say in how the data is read or cached."""
    return config.model_copy(update={"out": config.data.cache / "no run"})


@commands.command("eval")
def evaluate(run: Run, overrides: Overrides = None, trust_code: TrustCode = False) -> None:
    """Evaluate a run again, without training.

    Give another data.label or data.sensitive, other eval.* settings, or another data.path.
    """
    from ccl_dist.runs.reprobing import probe_again

    probe_again(run, parse_overrides(overrides or []), trust_code=trust_code)
