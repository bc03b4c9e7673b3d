"""Users' own terms, encoders and datasets, named by an import path: `package.module:Name` or `file.py:Name`."""

import importlib.util
import inspect
import pkgutil
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from ccl_dist.core.errors import UserError, did_you_mean
from ccl_dist.core.storage import fingerprint


def is_import_path(name: str) -> bool:
    return ":" in name


def anchored(name: str) -> str:
    """`name`, with a file's path made absolute, so that a job in another folder finds it."""
    file, _, attribute = name.rpartition(":")
    return f"{Path(file).expanduser().absolute()}:{attribute}" if file.endswith(".py") else name


def refuse_untrusted(name: str, trust_code: bool) -> None:
    """For a name that was read from a stored run or model. Importing it would run its code."""
    if is_import_path(name) and not trust_code:
        raise UserError(
            f"Opening this would import {name}, which runs its code. If you trust it, add --trust-code, or in Python "
            "trust_code=True.",
            code="untrusted-code",
        )


def resolve(name: str, setting: str) -> Callable[..., Any]:
    """The class or function that the import path `name`, from the config key `setting`, stands for."""
    home, _, attribute = name.rpartition(":")
    try:
        module = _import_file(Path(home)) if home.endswith(".py") else pkgutil.resolve_name(f"{home}:")
    except (ImportError, FileNotFoundError, SyntaxError, ValueError) as error:
        raise UserError(
            f"{setting}={name} cannot be imported ({error}). Give an installed module, as in package.module:Name, or a "
            "file, as in path/to/file.py:Name.",
            code="plugin-import",
        ) from error
    if not callable(found := getattr(module, attribute, None)):
        public = [each for each in vars(module) if not each.startswith("_")]
        raise UserError(
            f"{home} has no class or function {attribute!r} ({setting}). {did_you_mean(attribute, public)}",
            code="plugin-import",
        )
    return found


def call(function: Callable[..., Any], options: Mapping[str, Any], section: str, **offered: Any) -> Any:
    """Call `function` with the user's `options`, each checked against its type, and what it takes of `offered`."""
    parameters = inspect.signature(function, eval_str=True).parameters
    named = {key: each for key, each in parameters.items() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}
    arguments = {key: value for key, value in offered.items() if key in named}
    for key, value in options.items():
        if key not in named:
            own = named.keys() - offered.keys()
            advice = did_you_mean(key, sorted(own)) if own else "It takes no settings."
            raise UserError(f"{section}.{key} is no argument of {function.__name__}. {advice}", code="plugin-argument")
        arguments[key] = _typed(value, named[key], f"{section}.{key}")
    for key, parameter in named.items():
        if key not in arguments and parameter.default is parameter.empty:
            raise UserError(
                f"{function.__name__} needs a value for {key!r}. Set {section}.{key}.", code="plugin-argument"
            )
    return function(**arguments)


def _typed(value: Any, parameter: inspect.Parameter, key: str) -> Any:
    """Settings arrive as text. The annotation says what it means, or else the type of the default."""
    wanted = parameter.annotation
    if wanted is parameter.empty:
        wanted = Any if parameter.default in (parameter.empty, None) else type(parameter.default)
    try:
        return TypeAdapter(wanted, config=ConfigDict(arbitrary_types_allowed=True)).validate_python(value)
    except ValidationError as error:
        raise UserError(f"{key} cannot be {value!r}: {error.errors()[0]['msg'].lower()}.", code="plugin-kind") from None


def _import_file(path: Path) -> ModuleType:
    name = f"ccl_plugin_{fingerprint(str(path), path.read_bytes())}"  # so that an edited file is imported afresh
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def checksum(names: Sequence[str]) -> str | None:
    """Of the files in which the code at these import paths stands."""
    files = (getattr(inspect.getmodule(resolve(name, "use")), "__file__", None) for name in names)
    return fingerprint(*(Path(file).read_bytes() for file in files if file)) if names else None
