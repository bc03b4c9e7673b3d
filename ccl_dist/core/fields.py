"""The types of the config's fields. Every setting arrives as text, and its field's type decides what that means."""

import os
import re
from enum import Flag, auto
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, ValidationError

from ccl_dist.core.errors import did_you_mean
from ccl_dist.core.methods import METHODS
from ccl_dist.core.plugins import anchored

T = TypeVar("T")


class MayChange(Flag):
    """When a stored run may take another value for a setting. A field with no mark is fixed once the run begins."""

    ON_RESUMING = auto()
    """A resumed run may take another value. Its results change, but its saved steps stay valid."""
    IN_EVAL = auto()
    """`ccl eval` may take another value, since the encoder does not depend on the setting."""
    FREELY = auto()
    """The setting says where or how a run goes, and not what it learns.

    A path is such a setting: a run stores hashes of its data and weights, which show if a path leads to other content.
    """


# A field's type is wrapped in one of these to give it a mark, as in `Free[int]`.
Free = Annotated[T, MayChange.FREELY]
Resumable = Annotated[T, MayChange.ON_RESUMING]
Evaluable = Annotated[T, MayChange.IN_EVAL]
AfterTraining = Annotated[T, MayChange.ON_RESUMING | MayChange.IN_EVAL]


class Section(BaseModel):
    """A group of settings. It is immutable and refuses unknown keys, and its fields' docstrings are their help."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        validate_default=True,
    )


def _whole(value: Any) -> Any:
    """Read text such as `1e4` as a number, so that an integer field accepts it."""
    has_exponent = isinstance(value, str) and re.fullmatch(r"[\d.]+[eE]\+?\d+", value)
    return float(value) if has_exponent else value


def listed(value: Any) -> Any:
    """Let one name stand for a list of one, and null for an empty list."""
    if value is None:
        return []
    return [value] if isinstance(value, str | Path) else value


def _ordered(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError("the lower bound comes first")
    return bounds


def _absolute(path: Path) -> Path:
    return Path(os.path.expandvars(path)).expanduser().absolute()


def _network_name(name: str) -> str:
    """Drop timm's prefixes from a network's name, and make a path absolute, so that it holds in any folder.

    The path is a network's folder, or the file in `file.py:Name`. A name on a hub stays as it is.
    """
    name = re.sub(r"^(hf[-_]hub|local-dir):", "", name)
    path = _absolute(Path(name))
    return str(path) if "/" in name and path.is_dir() else anchored(name)


Count = Annotated[int, BeforeValidator(_whole), Field(ge=1)]
Natural = Annotated[int, BeforeValidator(_whole), Field(ge=0)]
Seed = Annotated[Natural, Field(lt=2**32)]
Side = Annotated[Count, Field(ge=8, le=1024)]  # of a square image, in pixels
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Probability = Annotated[float, Field(ge=0, le=1)]
Share = Annotated[float, Field(gt=0, le=1)]
Names = Annotated[list[str], BeforeValidator(listed)]
Range = Annotated[tuple[Positive, Positive], AfterValidator(_ordered)]
ShareRange = Annotated[tuple[Share, Share], AfterValidator(_ordered)]
Location = Annotated[Path, AfterValidator(_absolute)]
Locations = Annotated[list[Location], BeforeValidator(listed)]
NameOrImportPath = Annotated[str, AfterValidator(anchored)]
NetworkName = Annotated[str, AfterValidator(_network_name)]
Options = dict[str, JsonValue]

# These types are shared by a term's argument and the config key that sets it.
Temperature = Annotated[float, Field(ge=1e-4)]
Bound = Literal["infonce", "donsker-varadhan", "jensen-shannon", "wasserstein"]  # what a contrastive loss maximises
Distance = Literal["mmd", "sinkhorn"]
Regulariser = Literal["entropy", "kl"]


def _known_method(name: str) -> str:
    if name not in METHODS:
        raise ValueError(f"there is no such method. {did_you_mean(name, METHODS).removesuffix('.')}")
    return name


MethodName = Annotated[str, AfterValidator(_known_method)]


def explain(error: ValidationError) -> str:
    """Reword the first of pydantic's complaints as a sentence that names the dotted key."""
    complaint = error.errors()[0]
    problem = complaint["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    # The location, such as ("data", "sheet", 0), goes on past the key into lists and unions. A key has two parts,
    # or four in `loss.terms.NAME.ARGUMENT`.
    location = complaint["loc"]
    depth = 4 if location[:2] == ("loss", "terms") else 2
    key = ".".join(part for part in location[:depth] if isinstance(part, str))
    if not key:  # a check of the whole config, whose message names the keys itself
        return problem
    full_stop = "" if problem.endswith("?") else "."
    return f"{key} cannot be {complaint['input']!r}: {problem}{full_stop}"
