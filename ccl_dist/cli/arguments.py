"""Arguments that several commands share."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ccl_dist.config import Config, load_config

ConfigName = Annotated[str, Argument(metavar="CONFIG", help="A YAML file or a preset's name.")]
Overrides = Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Settings, as in train.epochs=10.")]
Run = Annotated[Path, Argument(metavar="RUN", help="The folder of a finished run.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON, and nothing else, on standard output.")]


def config_of(name: str, overrides: list[str] | None) -> Config:
    """With no CONFIG, what looks like one is the first override of the demo."""
    if "=" in name and not Path(name).is_file():
        return load_config("demo", [name, *(overrides or [])])
    return load_config(name, overrides or [])


def print_json(content: Any) -> None:
    print(json.dumps(content, indent=2, allow_nan=False))
