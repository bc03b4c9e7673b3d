"""The methods. To add one, write its objective in a file of `ccl_dist/training`, and give it a line here."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import AfterValidator

from ccl_dist.errors import did_you_mean


@dataclass(frozen=True)
class Method:
    objective: str | None
    """As `module:class`, so that a config is checked without loading torch. None for a method that trains nothing."""
    encoder: str | None = None
    """Replaces the configured encoder, and with it any `model.weights`."""
    uses_labels: bool = False
    clusters: bool = False
    """Whether it implies `data.purpose=cluster`."""


METHODS = {
    "ccl": Method("contrastive:Contrastive"),
    "simclr": Method("contrastive:Unconditional"),
    "tight-ccl": Method("contrastive:Tight"),
    "ccl-align": Method("contrastive:Aligned"),
    "cluster": Method("clustering:Clustering", clusters=True),
    "supervised": Method("objectives:Supervised", uses_labels=True),
    "random": Method(None),
    "raw": Method(None, encoder="identity"),
}
REFERENCE = "simclr"
"""What comparisons measure the others against."""
UNTRAINED = "random"


def implies_clusters(name: object) -> bool:
    return isinstance(name, str) and name in METHODS and METHODS[name].clusters


def _known(name: str) -> str:
    if name not in METHODS:
        raise ValueError(f"there is no such method. {did_you_mean(name, METHODS).removesuffix('.')}")
    return name


MethodName = Annotated[str, AfterValidator(_known)]
