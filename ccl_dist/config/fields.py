"""Field types. Every setting arrives as text, and its field decides what the text means."""

import os
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, JsonValue

from ccl_dist.plugins import anchored


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        validate_default=True,
    )


def _whole(value: Any) -> Any:
    """Let `1e4` be an integer."""
    return float(value) if isinstance(value, str) and re.fullmatch(r"[\d.]+[eE]\+?\d+", value) else value


def listed(value: Any) -> Any:
    """Let one name stand for a list of one, and null for an empty list."""
    return [] if value is None else [value] if isinstance(value, str) else value


def _ordered(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError("the lower bound comes first")
    return bounds


def _absolute(path: Path) -> Path:
    return Path(os.path.expandvars(path)).expanduser().absolute()


Count = Annotated[int, BeforeValidator(_whole), Field(ge=1)]
Natural = Annotated[int, BeforeValidator(_whole), Field(ge=0)]
Seed = Annotated[Natural, Field(lt=2**32)]
Pixels = Annotated[Count, Field(ge=8, le=1024)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Probability = Annotated[float, Field(ge=0, le=1)]
Share = Annotated[float, Field(gt=0, le=1)]
Names = Annotated[list[str], BeforeValidator(listed)]
Range = Annotated[tuple[Positive, Positive], AfterValidator(_ordered)]
ShareRange = Annotated[tuple[Share, Share], AfterValidator(_ordered)]
Location = Annotated[Path, AfterValidator(_absolute)]
NameOrImportPath = Annotated[str, AfterValidator(anchored)]
Options = dict[str, JsonValue]
