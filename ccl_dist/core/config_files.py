"""From a preset or a YAML file, plus overrides, to a `Config`. Settings travel as one flat dict of dotted keys."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from ccl_dist.core import migrations
from ccl_dist.core.config import Config
from ccl_dist.core.errors import UserError, did_you_mean
from ccl_dist.core.fields import MayChange, Section, explain
from ccl_dist.core.methods import METHODS, Method, implies_clusters
from ccl_dist.core.storage import FORMAT, check_format, slug
from ccl_dist.core.text import decode_text

Settings = dict[str, Any]

_PACKAGE = Path(__file__).parents[1]
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_SECTIONS = {name for name, value in Config().model_dump().items() if isinstance(value, dict)}
_OPEN_MAPS = {"data.options": 1, "model.options": 1, "loss.terms": 2}
"""Keys below which the user chooses the names, and for how many levels."""
PRETRAINED_LR = 2e-5
MAX_BYTES = 1 << 20
MAX_VALUES = 200_000  # aliases can blow a small file up into billions


@dataclass(frozen=True)
class Request:
    """The settings that a command asks for, and where they came from."""

    settings: Settings
    typed: frozenset[str] = frozenset()
    """The user's own keys, which some method of the command must use."""
    preset: frozenset[str] = frozenset()
    """The keys whose values a shipped preset gave."""

    @classmethod
    def of(cls, source: str | Path, overrides: Iterable[str] = ()) -> "Request":
        """A preset's name or a YAML file, changed by `key=value` overrides."""
        settings = parse_overrides(overrides)
        wants_clusters = settings.get("data.purpose") == "cluster" or implies_clusters(settings.get("method"))
        if wants_clusters and f"{source}-cluster" in presets():
            source = f"{source}-cluster"  # the demo has other views and another label for clustering
        return _read(source) | cls.typed_in(settings)

    @classmethod
    def typed_in(cls, settings: Settings) -> "Request":
        return cls(settings, frozenset(settings))

    def __or__(self, other: "Request") -> "Request":
        preset = self.preset - other.settings.keys() | other.preset
        return Request(self.settings | other.settings, self.typed | other.typed, preset)

    def but(self, settings: Mapping[str, Any]) -> "Request":
        """With settings that the command itself chooses."""
        return self | Request(dict(settings))

    @cached_property
    def config(self) -> Config:
        config = build_config(self.settings)
        has_own_rate = "train.pretrained_lr" in self.settings or "train.lr" in self.settings.keys() - self.preset
        if config.model.has_pretrained_encoder and not has_own_rate:
            # A preset's rate is meant for random weights, and would undo the pretraining within a few steps.
            return with_overrides(config, {"train.pretrained_lr": min(PRETRAINED_LR, config.train.lr)})
        return config


def load_config(source: str | Path, overrides: Iterable[str] = ()) -> Config:
    refuse_unused([request := Request.of(source, overrides)])
    return request.config


def refuse_unused(requests: Sequence[Request]) -> None:
    """Refuse a typed key that no method of these runs uses. Presets and stored configs serve any method."""
    for key in sorted({key for request in requests for key in request.typed if not key.startswith("eval.")}):
        if all(request.config.ignores(key) for request in requests):
            if key == "train.steps":
                raise UserError(
                    "train.steps has no effect while train.epochs is set. Add train.epochs=null.", code="no-effect"
                )
            methods = " or ".join(dict.fromkeys(request.config.method for request in requests))
            term = key.removeprefix("loss.terms.").partition(".")[0] if key.startswith("loss.terms.") else ""
            users = [name for name, each in METHODS.items() if key in each.used_keys or each.has(term)]
            users = users or [name for name, each in METHODS.items() if each.trains]
            raise UserError(
                f"{key} has no effect on method={methods}. Remove it, or use one of: {', '.join(users)}.",
                code="no-effect",
            )


def _read(source: str | Path, children: tuple[Path, ...] = (), is_base: bool = True) -> Request:
    """A preset or a file, on top of those that it `extends`: one config, or a list of them."""
    path = _locate(str(source), children[-1].parent if children else Path())
    if path in children:
        raise UserError(f"{path} extends itself. Break the loop of `extends` keys.", code="config-loop")
    content, is_preset = read_yaml(path), path.is_relative_to(CONFIGS.resolve())
    parents = content.pop("extends", None)
    settings = flatten(migrations.config(content), str(path))
    if parents is None and is_base and not is_preset:
        parents = _default_base(settings)
    request = Request({})
    # Only the first may bring a default base with it, or that would undo the parents before.
    for position, parent in enumerate(parents if isinstance(parents, list) else filter(None, [parents])):
        request |= _read(parent, (*children, path), is_base and position == 0)
    request |= Request({"name": slug(path.stem)} | settings, preset=frozenset(settings if is_preset else ()))
    if is_preset or children or "format" in settings:  # a stored config has every key
        return request
    # What the file's own method uses is no mistake, even where a command names another method.
    own = METHODS.get(str(request.settings.get("method", Config().method)), Method())
    return replace(request, typed=frozenset(settings.keys() - own.used_keys))


def _default_base(settings: Settings) -> str:
    source = settings.get("data.source")
    if source in presets():
        return str(source)
    return "embeddings-hide" if source == "embeddings" else "images" if settings.get("data.sheet") else "table"


def presets() -> list[str]:
    return sorted(path.stem for path in CONFIGS.glob("*.yaml"))


def _locate(source: str, folder: Path) -> Path:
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
    settings: Settings = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise UserError(f"{override!r} is not of the form key=value, as in train.epochs=10.", code="bad-override")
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
            raise UserError(
                f"In {origin}, {key!r} is a section. Set one of its keys, as {key}.KEY.", code="section-as-key"
            )
        if key in settings:
            raise UserError(f"In {origin}, {key!r} is set twice. Keep one.", code="set-twice")
        if key not in _KEYS and not _is_users_own(key):
            elsewhere = [known for known in _KEYS if known.endswith("." + key.rpartition(".")[2])]
            hint = f"Did you mean {elsewhere[0]!r}?" if elsewhere else did_you_mean(key, _KEYS)
            raise UserError(f"Unknown key {key!r} in {origin}. {hint}", code="unknown-key")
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
        raise UserError(explain(error), code="bad-setting") from None


def flat_settings(config: Config) -> Settings:
    """An open map has a key for each entry, so two configs may differ in their keys."""
    return dict(_leaves(config.model_dump(mode="json")))


def result_settings(config: Config) -> Settings:
    """The settings that a run's results depend on."""
    settings = flat_settings(config).items()
    return {key: value for key, value in settings if key not in RUNTIME_ONLY and not config.ignores(key)}


def with_overrides(config: Config, settings: Mapping[str, Any]) -> Config:
    return build_config(flat_settings(config) | dict(settings))


def dump_config(config: Config) -> str:
    content = config.model_dump(mode="json") | {"format": FORMAT}
    return yaml.safe_dump(content, sort_keys=False, allow_unicode=True)


def read_yaml(path: Path) -> dict[str, Any]:
    """The mapping in a file, with every scalar a string or None."""
    if not path.is_file():
        raise UserError(f"{path} is not a file. Check the path.", code="no-file")
    if path.stat().st_size > MAX_BYTES:
        raise UserError(
            f"{path} is over {MAX_BYTES:,} bytes, too large for a config. Is it a data file?", code="config-too-large"
        )
    text = decode_text(path.read_bytes(), path)[0]
    # Editors and web pages indent with tabs and no-break spaces, both of which YAML rejects.
    text = re.sub(r"(?m)^[ \t]+|\t+", lambda run: run[0].replace("\t", "  "), text.replace("\xa0", " "))
    content = parse_yaml(text, str(path))
    if not isinstance(content, dict):
        raise UserError(f"{path} holds no settings. Write them as `key: value` lines.", code="empty-config")
    if str(content.get("format")).isdecimal():
        check_format(int(content["format"]), path)
    return content


def parse_yaml(text: str, origin: str) -> Any:
    """As text: left to itself, YAML takes `1e-3` for a string, `NO` for false and `010` for eight."""
    room = MAX_VALUES

    def plain(node: yaml.Node) -> Any:
        nonlocal room
        if (room := room - 1) < 0:
            raise UserError(
                f"{origin} expands to over {MAX_VALUES:,} values. Remove its nested aliases.", code="config-too-large"
            )
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag.endswith(":null") else node.value
        if isinstance(node, yaml.SequenceNode):
            return [plain(item) for item in node.value]
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key, value = str(plain(key_node)), plain(value_node)
            if key in own:
                raise UserError(
                    f"{origin}, line {key_node.start_mark.line + 1}: {key!r} is set twice. Keep one.", code="set-twice"
                )
            if key == "<<" and isinstance(value, dict):
                merged |= value
            else:
                own[key] = value
        return merged | own

    try:
        root = yaml.compose(text, yaml.SafeLoader)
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
    """The dotted keys whose fields carry any of the marks in `when`."""
    section, keys = section or Config(), set()
    for name, field in type(section).model_fields.items():
        value = getattr(section, name)
        if isinstance(value, Section):
            keys |= keys_that_may_change(when, value, f"{name}.")
        elif any(isinstance(mark, MayChange) and mark & when for mark in field.metadata):
            keys.add(prefix + name)
    return keys


RUNTIME_ONLY = keys_that_may_change(MayChange.FREELY)
_KEYS = [*flat_settings(Config()), *_OPEN_MAPS]
