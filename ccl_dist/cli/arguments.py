"""The arguments and the helpers that several commands share."""

import json
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from ccl_dist.core.config import Config
from ccl_dist.core.config_files import Request, refuse_unused
from ccl_dist.core.errors import with_settings_named

ConfigName = Annotated[str, Argument(metavar="CONFIG", help="A YAML file or a preset's name.")]
Overrides = Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Settings, as in train.epochs=10.")]
Run = Annotated[Path, Argument(metavar="RUN", help="A run's folder, finished or stopped, or one of its checkpoints.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON, and nothing else, on standard output.")]
TrustCode = Annotated[bool, Option("--trust-code", help="Allow the import of any code that the run or model names.")]
Decimal = Annotated[Literal["point", "comma"] | None, Option(help="The decimal mark, if the file leaves it in doubt.")]
Encoding = Annotated[str | None, Option(help="A text file's encoding, such as cp1252. Default: detected.")]
DayFirst = Annotated[Literal["true", "false"] | None, Option(help="Whether the date 01/02/2024 is in February.")]


def request_of(name: str, overrides: list[str] | None) -> Request:
    """Read the settings that a command asks for, from the preset or file `name` and the `key=value` overrides.

    If the user left CONFIG out, `name` holds the first override, and the preset is `demo`.
    """
    if "=" in name and not Path(name).is_file():
        return Request.of("demo", [name, *(overrides or [])])
    return Request.of(name, overrides or [])


def config_of(name: str, overrides: list[str] | None) -> Config:
    """Return the config of a command that makes one run, and refuse any override that the run would not use."""
    request = request_of(name, overrides)
    refuse_unused([request])
    return request.config


def print_json(content: Any) -> None:
    print(json.dumps(content, indent=2, allow_nan=False))


def keys_as_flags() -> AbstractContextManager[None]:
    """Within the block, make errors name flags such as `--day-first` in place of keys such as `data.day_first`."""
    return with_settings_named(lambda key: f"--{key.replace('_', '-')}")
