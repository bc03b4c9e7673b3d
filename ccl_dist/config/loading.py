"""From a preset or a file, plus overrides, to a `Config`. Settings travel as one flat dict of dotted keys."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from ccl_dist.config.methods import implies_clusters
from ccl_dist.config.schema import FORMAT, Config
from ccl_dist.config.yaml_text import parse_yaml, read_yaml
from ccl_dist.errors import UserError, did_you_mean
from ccl_dist.storage import slug

Settings = dict[str, Any]

_PACKAGE = Path(__file__).parents[1]
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_SECTIONS = {name for name, value in Config().model_dump().items() if isinstance(value, dict)}
_OPEN_MAPS = {"data.options": 1, "model.options": 1, "loss.terms": 2}
"""Keys below which the user chooses the names, and for how many levels."""


def load_config(source: str | Path, overrides: Iterable[str] = (), former: bool = False) -> Config:
    """The config of a preset's name or a YAML file, changed by `key=value` overrides.

    With `former`, presets are as they were before their recipes changed.
    """
    settings = parse_overrides(overrides)
    if _asks_for_clusters(settings) and (variant := f"{source}-cluster") in presets():
        source = variant  # the demo has other views and another label for clustering
    return build_config(read_settings(source, former) | settings)


def _asks_for_clusters(settings: Settings) -> bool:
    return settings.get("data.purpose") == "cluster" or implies_clusters(settings.get("method"))


def with_overrides(config: Config, settings: Mapping[str, Any]) -> Config:
    return build_config(flat_settings(config) | dict(settings))


def presets() -> list[str]:
    return sorted(path.stem for path in CONFIGS.glob("*.yaml"))


def read_settings(
    source: str | Path, former: bool = False, _children: tuple[Path, ...] = (), _is_base: bool = True
) -> Settings:
    """The settings of a preset or a file, on top of those that it `extends`: one config, or a list of them."""
    path = _locate(str(source), _children[-1].parent if _children else Path())
    if former and path.parent == CONFIGS.resolve() and (path.parent / "former" / path.name).is_file():
        path = path.parent / "former" / path.name
    if path in _children:
        raise UserError(f"{path} extends itself. Break the loop of `extends` keys.")
    content = read_yaml(path, FORMAT)
    parents = content.pop("extends", None)
    settings = flatten(content, str(path))
    if parents is None and _is_base and not path.is_relative_to(CONFIGS.resolve()):
        guess = "images" if settings.get("data.sheet") else "table"
        if settings.get("data.source") == "embeddings":
            guess = "embeddings-hide"
        parents = settings["data.source"] if settings.get("data.source") in presets() else guess
    inherited: Settings = {}
    # Only the first may bring a default base with it, or that would undo the parents before.
    for position, parent in enumerate(parents if isinstance(parents, list) else filter(None, [parents])):
        inherited |= read_settings(parent, former, (*_children, path), _is_base and position == 0)
    return inherited | {"name": slug(path.stem)} | settings


def _locate(source: str, folder: Path) -> Path:
    if source in presets():
        return (CONFIGS / f"{source}.yaml").resolve()
    path = folder / Path(source).expanduser()
    if path.is_file() and path.suffix.lower() in (".csv", ".tsv", ".xlsx", ".parquet"):
        raise UserError(f"{source} is data, not a config. Use: table data.path={source} data.sensitive=COLUMN")
    if not path.is_file():
        raise UserError(f"{source!r} is neither a YAML file nor a preset. {did_you_mean(source, presets())}")
    return path.resolve()


def parse_overrides(overrides: Iterable[str]) -> Settings:
    settings: Settings = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise UserError(f"{override!r} is not of the form key=value, as in train.epochs=10.")
        settings |= flatten({key.strip(): override_value(key, text)}, "the command line")
    return settings


def override_value(key: str, text: str) -> Any:
    """Only lists and maps are read as YAML, so that a path or a column's name can hold any symbol."""
    if text.startswith(("[", "{")):
        return parse_yaml(text, key)
    return None if text in ("", "null") else text


def flatten(content: Mapping[str, Any], origin: str) -> Settings:
    """Nested sections as dotted keys, each of which is known to exist."""
    settings: Settings = {}
    for key, value in _leaves(content):
        if _levels_below(key) and value is not None:
            raise UserError(f"In {origin}, {key!r} is a section. Set one of its keys, as {key}.KEY.")
        if key in settings:
            raise UserError(f"In {origin}, {key!r} is set twice. Keep one.")
        if key not in _KEYS and not _is_users_own(key):
            elsewhere = [known for known in _KEYS if known.endswith("." + key.rpartition(".")[2])]
            hint = f"Did you mean {elsewhere[0]!r}?" if elsewhere else did_you_mean(key, _KEYS)
            raise UserError(f"Unknown key {key!r} in {origin}. {hint}")
        settings[key] = value
    return settings


def _leaves(content: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in content.items():
        key = prefix + name
        if _levels_below(key) and isinstance(value, Mapping):
            yield from _leaves(value, f"{key}.")
        elif key not in _SECTIONS or value is not None:
            yield key, value


def _levels_below(key: str) -> int:
    parts = key.split(".")
    if (root := ".".join(parts[:2])) in _OPEN_MAPS:
        return _OPEN_MAPS[root] - len(parts[2:])
    return int(key in _SECTIONS)


def _is_users_own(key: str) -> bool:
    return ".".join(key.split(".")[:2]) in _OPEN_MAPS and _levels_below(key) >= 0


def build_config(settings: Mapping[str, Any]) -> Config:
    nested: dict[str, Any] = {}
    for key, value in settings.items():
        *sections, name = key.split(".")
        parent = nested
        for section in sections:
            parent = parent.setdefault(section, {})
        if _levels_below(key):  # null, which forgets what was set below it
            parent.pop(name, None)
        else:
            parent[name] = value
    try:
        return Config.model_validate(nested)
    except ValidationError as error:
        raise UserError(explain(error)) from None


def explain(error: ValidationError) -> str:
    """The first of pydantic's complaints, in the user's terms."""
    first = error.errors()[0]
    problem = first["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    depth = 4 if first["loc"][:2] == ("loss", "terms") else 2
    key = ".".join(part for part in first["loc"][:depth] if isinstance(part, str))
    return f"{key} cannot be {first['input']!r}: {problem}{'' if problem.endswith('?') else '.'}" if key else problem


def flat_settings(config: Config) -> Settings:
    """An open map has a key for each entry, so two configs may differ in their keys."""
    return dict(_leaves(config.model_dump(mode="json")))


def dump_config(config: Config) -> str:
    content = config.model_dump(mode="json") | {"format": FORMAT}
    return yaml.safe_dump(content, sort_keys=False, allow_unicode=True)


_KEYS = [*flat_settings(Config()), *_OPEN_MAPS]
