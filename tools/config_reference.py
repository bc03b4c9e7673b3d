"""Print the config reference from the schema: python tools/config_reference.py > docs/config.md"""

import json
from typing import Literal, get_args, get_origin

from pydantic import BaseModel

from ccl_dist.core.config import Config
from ccl_dist.runs.grid import SweepFile

INTRODUCTION = """# Config reference

A config is a preset's name or a YAML file, followed by `key=value` overrides. A file may name a preset or
another file in `extends`, or a list of them, of which the later win. Without it, it extends `table`, or `images` if
it has a `data.sheet`. Keys may be nested or dotted. Relative paths start at the current folder.
`key=null` unsets a key. A method's key that you type is refused unless a method of the command uses it.

```yaml
# mine.yaml
extends: adult
method: simclr
train: {epochs: 20, lr: 1e-3}
```

The defaults below hold where the preset is silent; `configs/` has the presets, and each run's
`config.yaml` has every resolved value.
"""


def rows(model: BaseModel, prefix: str = "") -> list[str]:
    """Return a line of a Markdown table for each setting, with those of any nested sections."""
    lines = []
    for name, field in type(model).model_fields.items():
        value = getattr(model, name)
        if isinstance(value, BaseModel):
            lines += rows(value, f"{name}.")
            continue
        meaning = " ".join((field.description or "").split())
        if get_origin(field.annotation) is Literal:
            choices = ", ".join(f"`{choice}`" for choice in get_args(field.annotation))
            meaning += f" One of {choices}."
        lines.append(f"| `{prefix}{name}` | {default_cell(value)} | {meaning} |")
    return lines


def default_cell(value: object) -> str:
    if value is None:
        return ""
    text = f"{value:g}" if isinstance(value, float) else json.dumps(value).strip('"')
    return f"`{text}`"


def table(model: BaseModel) -> str:
    return "\n".join(["| Key | Default | Meaning |", "|---|---|---|", *rows(model)])


if __name__ == "__main__":
    print(INTRODUCTION)
    print(f"## A run\n\n{table(Config())}\n")
    print(f"## A sweep file\n\n{table(SweepFile())}")
