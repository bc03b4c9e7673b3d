"""Building a `Config` from a preset or a YAML file, and from `key=value` overrides.

On the way, settings are one flat dict of dotted keys, such as `{"train.lr": "1e-3"}`. Their values stay text until
`build_config` gives each its field's type.

A "section" is a group of settings, such as `train`. An "open map" is a setting below which the user chooses the names,
such as `loss.terms`.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from ccl_dist.core import migrations
from ccl_dist.core.config import Config, term_of_key
from ccl_dist.core.errors import UserError, did_you_mean
from ccl_dist.core.fields import MayChange, Section, explain
from ccl_dist.core.methods import METHODS, Method, implies_clusters
from ccl_dist.core.storage import FORMAT, check_format, slug
from ccl_dist.core.text import decode_text

Settings = dict[str, Any]

_PACKAGE = Path(__file__).parents[1]
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
"""The folder of the presets. It lies inside the package in a wheel, and beside the package in a checkout."""
_SECTIONS = {name for name, value in Config().model_dump().items() if isinstance(value, dict)}
_OPEN_MAPS = {"data.options": 1, "model.options": 1, "loss.terms": 2}
"""The open maps, each with the number of levels that lie below it: 2 for `loss.terms.NAME.ARGUMENT`."""
PRETRAINED_LR = 2e-5
"""The highest learning rate that pretrained weights get, unless the user sets a rate."""
MAX_BYTES = 1 << 20
MAX_VALUES = 200_000  # aliases can blow a small file up into billions


@dataclass(frozen=True)
class Request:
    """The settings that a command asks for, and where they came from. `a | b` lays request b over request a."""

    settings: Settings
    typed: frozenset[str] = frozenset()
    """The keys that the user wrote. `refuse_unused` refuses one that has no effect on any run of the command."""
    preset: frozenset[str] = frozenset()
    """The keys whose values a shipped preset gave."""

    @classmethod
    def of(cls, source: str | Path, overrides: Iterable[str] = ()) -> "Request":
        """Read a preset or a YAML file, and apply the `key=value` overrides.

        If the overrides ask for clusters, and the preset has a variant named `PRESET-cluster`, that is read instead.
        """
        settings = parse_overrides(overrides)
        wants_clusters = settings.get("data.purpose") == "cluster" or implies_clusters(settings.get("method"))
        if wants_clusters and f"{source}-cluster" in presets():
            source = f"{source}-cluster"  # the demo has other views and another label for clustering
        return _read(source) | cls.typed_in(settings)

    @classmethod
    def typed_in(cls, settings: Settings) -> "Request":
        """Return a request in which all of `settings` count as written by the user."""
        return cls(settings, frozenset(settings))

    def __or__(self, other: "Request") -> "Request":
        preset = (self.preset - other.settings.keys()) | other.preset
        return Request(self.settings | other.settings, self.typed | other.typed, preset)

    def but(self, settings: Mapping[str, Any]) -> "Request":
        """Return this request with `settings` laid over it, which the command chose and the user did not type."""
        return self | Request(dict(settings))

    @property
    def not_from_preset(self) -> set[str]:
        """The keys whose values came from anywhere but a shipped preset."""
        return self.settings.keys() - self.preset

    @cached_property
    def config(self) -> Config:
        """The checked config that these settings make.

        A pretrained encoder's learning rate is capped at `PRETRAINED_LR`, unless the user has set a rate.
        """
        config = build_config(self.settings)
        has_own_rate = "train.pretrained_lr" in self.settings or "train.lr" in self.not_from_preset
        if config.model.has_pretrained_encoder and not has_own_rate:
            # A preset's rate is meant for random weights, and would undo the pretraining within a few steps.
            return with_overrides(config, {"train.pretrained_lr": min(PRETRAINED_LR, config.train.lr)})
        return config


def load_config(source: str | Path, overrides: Iterable[str] = ()) -> Config:
    """Return the config of one run, from a preset or a YAML file, and from `key=value` overrides."""
    request = Request.of(source, overrides)
    refuse_unused([request])
    return request.config


def refuse_unused(requests: Sequence[Request]) -> None:
    """Refuse a key that the user typed and that none of these runs uses.

    The keys of presets and stored configs are let through, since those serve any method. So are all `eval.*` keys.
    """
    typed = {key for request in requests for key in request.typed if not key.startswith("eval.")}
    for key in sorted(typed):
        if not all(request.config.ignores(key) for request in requests):
            continue
        if key == "train.steps":
            raise UserError(
                "train.steps has no effect while train.epochs is set. Add train.epochs=null.", code="no-effect"
            )
        methods = " or ".join(dict.fromkeys(request.config.method for request in requests))
        alternatives = ", ".join(_methods_using(key))
        raise UserError(
            f"{key} has no effect on method={methods}. Remove it, or use one of: {alternatives}.", code="no-effect"
        )


def _methods_using(key: str) -> list[str]:
    """Return the methods that read `key`. If none does, return all that train, since they take added terms."""
    term = term_of_key(key) if key.startswith("loss.terms.") else ""
    readers = [name for name, method in METHODS.items() if key in method.used_keys or method.has(term)]
    return readers or [name for name, method in METHODS.items() if method.trains]


def _read(source: str | Path, children: tuple[Path, ...] = (), is_base: bool = True) -> Request:
    """Read a preset or a file, and lay it over the config, or the list of configs, that it `extends`.

    `children` are the files whose `extends` keys led here. `is_base` says that no other config lies under this one, so
    that a user's file without `extends` gets a default preset as its parent.

    The setting `name` defaults to the file's own name. Keys count as `typed` only if they stand in a user's file that
    the command itself names.
    """
    folder = children[-1].parent if children else Path()
    path = _locate(str(source), folder)
    if path in children:
        raise UserError(f"{path} extends itself. Break the loop of `extends` keys.", code="config-loop")
    content = read_yaml(path)
    is_preset = path.is_relative_to(CONFIGS.resolve())
    parents = content.pop("extends", None)
    settings = flatten(migrations.config(content), str(path))
    if parents is None and is_base and not is_preset:
        parents = _default_base(settings)
    if not isinstance(parents, list):
        parents = [parents] if parents else []

    request = Request({})
    for position, parent in enumerate(parents):
        # Only the first parent may bring a default base with it. A later one's would undo the parents before it.
        request |= _read(parent, children=(*children, path), is_base=is_base and position == 0)
    from_preset = frozenset(settings) if is_preset else frozenset()
    request |= Request({"name": slug(path.stem)} | settings, preset=from_preset)

    is_stored = "format" in settings  # a stored config has every key, so none of them counts as typed
    if is_preset or children or is_stored:
        return request
    # What the file's own method uses is no mistake, even where a command names another method.
    method_name = str(request.settings.get("method", Config().method))
    own_method = METHODS.get(method_name, Method())
    return replace(request, typed=frozenset(settings.keys() - own_method.used_keys))


def _default_base(settings: Settings) -> str:
    """Return the preset that a user's file extends if it has no `extends` key."""
    source = settings.get("data.source")
    if source in presets():
        return str(source)
    if source == "embeddings":
        return "embeddings-hide"
    return "images" if settings.get("data.sheet") else "table"


def presets() -> list[str]:
    """Return the names of the shipped presets."""
    return sorted(path.stem for path in CONFIGS.glob("*.yaml"))


def _locate(source: str, folder: Path) -> Path:
    """Return the file of a preset, or the file that `source` names relative to `folder`."""
    if source in presets():
        return (CONFIGS / f"{source}.yaml").resolve()
    path = folder / Path(source).expanduser()
    if path.is_file() and path.suffix.lower() in (".csv", ".tsv", ".xlsx", ".parquet"):
        raise UserError(
            f"{source} is data, not a config. Use: table data.path={source} data.sensitive=COLUMN",
            code="data-as-config",
        )
    if not path.is_file():
        raise UserError(
            f"{source!r} is neither a YAML file nor a preset. {did_you_mean(source, presets())}", code="no-config"
        )
    return path.resolve()


def parse_overrides(overrides: Iterable[str]) -> Settings:
    """Turn `key=value` arguments into settings."""
    settings: Settings = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise UserError(f"{override!r} is not of the form key=value, as in train.epochs=10.", code="bad-override")
        settings |= flatten({key.strip(): override_value(key, text)}, "the command line")
    return settings


def override_value(key: str, text: str) -> Any:
    """Read an override's value. Only lists and maps are YAML, so a path or a column's name can hold any symbol."""
    if text.startswith(("[", "{")):
        return parse_yaml(text, key)
    return None if text in ("", "null") else text


def flatten(content: Mapping[str, Any], origin: str) -> Settings:
    """Turn nested sections into dotted keys. `origin` names the source in messages.

    It refuses a key that is unknown or is set twice, and a single value in place of a section.
    """
    settings: Settings = {}
    for key, value in _leaves(content):
        if _levels_below(key) and value is not None:
            raise UserError(
                f"In {origin}, {key!r} is a section. Set one of its keys, as {key}.KEY.", code="section-as-key"
            )
        if key in settings:
            raise UserError(f"In {origin}, {key!r} is set twice. Keep one.", code="set-twice")
        if key not in _KEYS and not _is_in_open_map(key):
            name = key.rpartition(".")[2]
            in_other_sections = [known for known in _KEYS if known.endswith(f".{name}")]
            hint = f"Did you mean {in_other_sections[0]!r}?" if in_other_sections else did_you_mean(key, _KEYS)
            raise UserError(f"Unknown key {key!r} in {origin}. {hint}", code="unknown-key")
        settings[key] = value
    return settings


def _leaves(content: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each dotted key of nested sections, with its value.

    A section that is null yields nothing. An open map that is null is yielded, so that `build_config` can empty it.
    """
    for name, value in content.items():
        key = prefix + name
        if _levels_below(key) and isinstance(value, Mapping):
            yield from _leaves(value, f"{key}.")
        elif key not in _SECTIONS or value is not None:
            yield key, value


def _levels_below(key: str) -> int:
    """Return how many levels of keys lie below `key`: 0 for a setting, and less than 0 for a key that goes too deep.

    For example, `train` has 1 and `train.lr` has 0. `loss.terms` has 2, and `loss.terms.ccl.weight` has 0.
    """
    parts = key.split(".")
    root = ".".join(parts[:2])
    if root in _OPEN_MAPS:
        return _OPEN_MAPS[root] - len(parts[2:])
    return 1 if key in _SECTIONS else 0


def _is_in_open_map(key: str) -> bool:
    """Whether `key` is an open map, or lies below one and does not go too deep."""
    root = ".".join(key.split(".")[:2])
    return root in _OPEN_MAPS and _levels_below(key) >= 0


def build_config(settings: Mapping[str, Any]) -> Config:
    """Give the settings their types, and check them. A bad value raises a `UserError`."""
    nested: dict[str, Any] = {}
    for key, value in settings.items():
        *sections, name = key.split(".")
        parent = nested
        for section in sections:
            parent = parent.setdefault(section, {})
        if _levels_below(key):  # an open map or its entry is null, which forgets what was set below it
            parent.pop(name, None)
        else:
            parent[name] = value
    try:
        return Config.model_validate(nested)
    except ValidationError as error:
        raise UserError(explain(error), code="bad-setting") from None


def flat_settings(config: Config) -> Settings:
    """Return all of a config's settings by dotted key.

    Each entry of an open map such as `loss.terms` has its own key, so two configs may differ in their keys.
    """
    return dict(_leaves(config.model_dump(mode="json")))


def result_settings(config: Config) -> Settings:
    """Return the settings that a run's results depend on."""
    settings = flat_settings(config).items()
    return {key: value for key, value in settings if key not in RUNTIME_ONLY and not config.ignores(key)}


def with_overrides(config: Config, settings: Mapping[str, Any]) -> Config:
    """Return a checked copy of `config` with these values, which are given by dotted key."""
    return build_config(flat_settings(config) | dict(settings))


def dump_config(config: Config) -> str:
    """Return the config as the YAML text that a run stores."""
    content = config.model_dump(mode="json") | {"format": FORMAT}
    return yaml.safe_dump(content, sort_keys=False, allow_unicode=True)


def read_yaml(path: Path) -> dict[str, Any]:
    """Read the mapping in a YAML file, and refuse one of a newer format. Every scalar in it is a string or None."""
    if not path.is_file():
        raise UserError(f"{path} is not a file. Check the path.", code="no-file")
    if path.stat().st_size > MAX_BYTES:
        raise UserError(
            f"{path} is over {MAX_BYTES:,} bytes, too large for a config. Is it a data file?", code="config-too-large"
        )
    text, _ = decode_text(path.read_bytes(), path)
    # Editors and web pages indent with tabs and no-break spaces, both of which YAML rejects.
    text = text.replace("\xa0", " ").replace("\t", "  ")
    content = parse_yaml(text, str(path))
    if not isinstance(content, dict):
        raise UserError(f"{path} holds no settings. Write them as `key: value` lines.", code="empty-config")
    if str(content.get("format")).isdecimal():
        check_format(int(content["format"]), path)
    return content


@lru_cache(maxsize=64)
def _composed(text: str) -> Any:
    """Return YAML's tree of nodes. Parsing is slow, and a run's config is read many times."""
    return yaml.compose(text, yaml.SafeLoader)


def parse_yaml(text: str, origin: str) -> Any:
    """Parse YAML, and leave every scalar but null as text. `origin` names the source in messages.

    Left to itself, YAML takes `1e-3` for a string, `NO` for false and `010` for eight.
    """
    values_left = MAX_VALUES

    def plain(node: yaml.Node) -> Any:
        nonlocal values_left
        values_left -= 1
        if values_left < 0:
            raise UserError(
                f"{origin} expands to over {MAX_VALUES:,} values. Remove its nested aliases.", code="config-too-large"
            )
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag.endswith(":null") else node.value
        if isinstance(node, yaml.SequenceNode):
            return [plain(item) for item in node.value]
        merged: dict[str, Any] = {}  # from YAML's merge key, `<<`
        written: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key = str(plain(key_node))
            value = plain(value_node)
            if key in written:
                raise UserError(
                    f"{origin}, line {key_node.start_mark.line + 1}: {key!r} is set twice. Keep one.", code="set-twice"
                )
            if key == "<<" and isinstance(value, dict):
                merged |= value
            else:
                written[key] = value
        return merged | written

    try:
        root = _composed(text)
        return None if root is None else plain(root)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(
            f"{origin}, line {line}: {error.problem}. Check the indentation, and put values that start with "
            "a symbol or hold a colon or backslash in single quotes.",
            code="bad-yaml",
        ) from error
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{origin} is not a YAML config ({error}).", code="bad-yaml") from error


def keys_that_may_change(when: MayChange, section: Section | None = None, prefix: str = "") -> set[str]:
    """Return the dotted keys whose fields carry any of the marks in `when`, as a field of type `Free[int]` does.

    `section` and its dotted `prefix` are for the recursion. By default, the whole config is searched.
    """
    section = section or Config()
    keys = set()
    for name, field in type(section).model_fields.items():
        value = getattr(section, name)
        if isinstance(value, Section):
            keys |= keys_that_may_change(when, value, f"{name}.")
        elif any(isinstance(mark, MayChange) and mark & when for mark in field.metadata):
            keys.add(prefix + name)
    return keys


RUNTIME_ONLY = keys_that_may_change(MayChange.FREELY)
"""The keys that have no effect on a run's results."""
_KEYS = [*flat_settings(Config()), *_OPEN_MAPS]
"""Every known dotted key, apart from those that the user makes up below an open map."""
