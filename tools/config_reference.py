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
    found = []
    for name, field in type(model).model_fields.items():
        if isinstance(value := getattr(model, name), BaseModel):
            found += rows(value, f"{name}.")
            continue
        choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
        meaning = " ".join((field.description or "").split())
        meaning += " One of " + ", ".join(f"`{choice}`" for choice in choices) + "." if choices else ""
        default = f"{value:g}" if isinstance(value, float) else json.dumps(value).strip('"')
        found.append(f"| `{prefix}{name}` | {'' if value is None else f'`{default}`'} | {meaning} |")
    return found


if __name__ == "__main__":
    header = ["| Key | Default | Meaning |", "|---|---|---|"]
    print(
        INTRODUCTION,
        "## A run\n",
        *header,
        *rows(Config()),
        "\n## A sweep file\n",
        *header,
        *rows(SweepFile()),
        sep="\n",
    )
