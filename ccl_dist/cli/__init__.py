"""The `ccl` command. Each command imports what it needs when it runs, so that the others start quickly."""

import typer

from ccl_dist.cli import audit, models, sweeps, training
from ccl_dist.core.console import exit_on_error, show_log
from ccl_dist.core.machine import spare_the_collector

app = typer.Typer(
    help="Fair self-supervised learning with Conditional Contrastive Learning.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for group in (training, sweeps, audit, models):
    app.add_typer(group.commands)


def main(arguments: list[str] | None = None) -> None:
    """Run the command in `arguments`, or on this process's command line. It always ends in `SystemExit`."""
    spare_the_collector()
    show_log()
    with exit_on_error():
        app(arguments, prog_name="ccl")
