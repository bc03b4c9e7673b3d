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
    """Make the path in `file.py:Name` absolute, so that a job in another folder finds it. Other names stay."""
    file, _, attribute = name.rpartition(":")
    return f"{Path(file).expanduser().absolute()}:{attribute}" if file.endswith(".py") else name


def refuse_untrusted(name: str, trust_code: bool) -> None:
    """Refuse an import path from a stored run or model, unless `trust_code` is set. Importing would run its code."""
    if is_import_path(name) and not trust_code:
        raise UserError(
            f"Opening this would import {name}, which runs its code. If you trust it, add --trust-code, or in Python "
            "trust_code=True.",
            code="untrusted-code",
        )


def resolve(name: str, setting: str) -> Callable[..., Any]:
    """Import the class or function at the import path `name`. `setting` is its config key, for messages."""
    home, _, attribute = name.rpartition(":")  # the home is a module's name or a file's path
    try:
        module = _import_file(Path(home)) if home.endswith(".py") else pkgutil.resolve_name(f"{home}:")
    except (ImportError, FileNotFoundError, SyntaxError, ValueError) as error:
        raise UserError(
            f"{setting}={name} cannot be imported ({error}). Give an installed module, as in package.module:Name, or a "
            "file, as in path/to/file.py:Name.",
            code="plugin-import",
        ) from error
    plugin = getattr(module, attribute, None)
    if not callable(plugin):
        public = [member for member in vars(module) if not member.startswith("_")]
        raise UserError(
            f"{home} has no class or function {attribute!r} ({setting}). {did_you_mean(attribute, public)}",
            code="plugin-import",
        )
    return plugin


def call(function: Callable[..., Any], options: Mapping[str, Any], section: str, **offered: Any) -> Any:
    """Call `function` with the user's `options`, and with those of the `offered` arguments that it takes.

    `offered` are values that ccl-dist supplies, and a function may ignore. Each option is converted to its parameter's
    type. An unknown option, or a missing argument, raises a `UserError`, in which `section` is the options' config key.
    """
    parameters = inspect.signature(function, eval_str=True).parameters
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    named = {key: parameter for key, parameter in parameters.items() if parameter.kind not in variadic}
    arguments = {key: value for key, value in offered.items() if key in named}
    for key, value in options.items():
        if key not in named:
            settable = named.keys() - offered.keys()
            advice = did_you_mean(key, sorted(settable)) if settable else "It takes no settings."
            raise UserError(f"{section}.{key} is no argument of {function.__name__}. {advice}", code="plugin-argument")
        arguments[key] = _typed(value, named[key], f"{section}.{key}")
    for key, parameter in named.items():
        if key not in arguments and parameter.default is parameter.empty:
            raise UserError(
                f"{function.__name__} needs a value for {key!r}. Set {section}.{key}.", code="plugin-argument"
            )
    return function(**arguments)


def _typed(value: Any, parameter: inspect.Parameter, key: str) -> Any:
    """Convert a setting from text to the parameter's annotated type, or else to the type of its default."""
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
        module = importlib.util.module_from_spec(spec)
        sys.modules[name] = module
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def checksum(names: Sequence[str]) -> str | None:
    """Import these paths, and return a hash of the source files that define them. With no paths, return None."""
    if not names:
        return None
    sources = []
    for name in names:
        module = inspect.getmodule(resolve(name, setting="use"))
        file = getattr(module, "__file__", None)
        if file:
            sources.append(Path(file).read_bytes())
    return fingerprint(*sources)
