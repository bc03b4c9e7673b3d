"""Commands that work on one run."""

from dataclasses import asdict
from tempfile import TemporaryDirectory
from typing import Annotated

from typer import Option, Typer

from ccl_dist.cli.arguments import AsJson, ConfigName, Overrides, Run, TrustCode, config_of, print_json, request_of
from ccl_dist.core.config_files import parse_overrides, refuse_unused
from ccl_dist.core.console import log, show_log
from ccl_dist.core.run_folder import RunFolder

commands = Typer()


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
    ranks: Annotated[int, Option(min=1, help="The number of processes that --time plans for.")] = 1,
) -> None:
    """Read the data and say what was understood, then check the other settings. Starts no run."""
    from ccl_dist.data.sources import load_dataset
    from ccl_dist.tables.summary import long_form, summarise

    show_log(to_stderr=as_json)
    settings = config_of(config, overrides)
    data = load_dataset(settings.data)
    summary = summarise(data)
    if not as_json:
        print(long_form(summary), flush=True)

    from ccl_dist.runs.preparation import components_for

    components = components_for(data, settings)  # refuses whatever `train` would
    if time:
        from ccl_dist.runs.forecast import forecast

        log.info("\n%s", expected := forecast(settings, components, ranks))
        summary["forecast"] = asdict(expected)
    if as_json:
        print_json(summary)


@commands.command()
def pack(config: ConfigName, overrides: Overrides = None) -> None:
    """Build the image cache and fetch data and weights, for nodes without a network."""
    from ccl_dist.runs.preparation import prefetch

    with TemporaryDirectory() as no_run:  # whatever lies in the run folder is no concern of the cache
        prefetch([settings := config_of(config, [*(overrides or []), f"out={no_run}"])])
    log.info("Ready. The cache is %s", settings.data.cache)


@commands.command("eval")
def evaluate(run: Run, overrides: Overrides = None, trust_code: TrustCode = False) -> None:
    """Probe a run again: for another data.label or data.sensitive, with other eval.*, or on another data.path."""
    from ccl_dist.runs.reprobing import probe_again

    probe_again(run, parse_overrides(overrides or []), trust_code)
