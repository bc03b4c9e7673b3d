"""A method is a name for a set of weighted terms. This table loads no torch, so a config is checked at once."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, NamedTuple

from pydantic import AfterValidator

from ccl_dist.errors import did_you_mean

if TYPE_CHECKING:
    from ccl_dist.config.schema import Recipe

TERMS = {
    "ccl": "ccl_dist.terms.contrastive:Contrastive",
    "simclr": "ccl_dist.terms.contrastive:Unconditional",
    "alignment": "ccl_dist.terms.alignment:Alignment",
    "reconstruction": "ccl_dist.terms.reconstruction:Reconstruction",
    "content": "ccl_dist.terms.hiding:Content",
    "dependence": "ccl_dist.terms.hiding:Dependence",
    "adversary": "ccl_dist.terms.hiding:Adversary",
    "supervised": "ccl_dist.terms.supervised:Supervised",
    "self-labels": "ccl_dist.terms.clustering:SelfLabels",
    "equal-assignments": "ccl_dist.terms.clustering:EqualAssignments",
    "sharpening": "ccl_dist.terms.clustering:Sharpening",
}


class ByPhase(NamedTuple):
    """A weight for each phase of a clustering. Every other method stays in the first."""

    pretraining: float = 0.0
    self_labelling: float = 0.0
    clustering: float = 0.0


Weights = dict[str, float | ByPhase]
"""By the term's name."""


@dataclass(frozen=True)
class Method:
    weights: Callable[["Recipe"], Weights] | None
    """None for a baseline that trains nothing."""
    encoder: str | None = None
    """Replaces the configured encoder, and with it any `model.weights`."""
    knows_groups: bool = True
    projector_takes_group: bool = False
    uses_labels: bool = False
    hides: bool = False
    """Whether the encoder ends in a bottleneck of `hide.dim` outputs."""
    moves_groups: bool = False
    """Whether a `transport` encoder starts by moving the groups onto one another."""
    clusters: bool = False
    """Whether it learns centres, which implies `data.purpose=cluster`."""


def _ccl(recipe: "Recipe") -> Weights:
    return {"ccl": 1, "reconstruction": recipe.loss.reconstruction}


def _simclr(recipe: "Recipe") -> Weights:
    return {"simclr": 1, "reconstruction": recipe.loss.reconstruction}


def _ccl_align(recipe: "Recipe") -> Weights:
    # Alignment goes first: it frees its memory at once, and CCL keeps its own until the backward pass.
    return {"alignment": recipe.loss.align_weight} | _ccl(recipe)


def _hide(recipe: "Recipe") -> Weights:
    return {"content": 1, "dependence": 0.7 * recipe.hide.strength, "adversary": recipe.hide.strength}


def _adversarial(recipe: "Recipe") -> Weights:
    return {"content": 1, "adversary": 3 * recipe.hide.strength}


def _cluster(recipe: "Recipe") -> Weights:
    cluster = recipe.cluster
    return {
        "ccl": ByPhase(1, 1, cluster.contrastive_weight),
        "self-labels": ByPhase(self_labelling=1),
        "equal-assignments": ByPhase(clustering=cluster.sinkhorn_weight),
        "sharpening": ByPhase(clustering=cluster.regulariser_weight),
        "reconstruction": recipe.loss.reconstruction,
        "alignment": recipe.loss.align_weight if cluster.align else 0,
    }


METHODS = {
    "ccl": Method(_ccl),
    "simclr": Method(_simclr, knows_groups=False),
    "tight-ccl": Method(_ccl, projector_takes_group=True),
    "ccl-align": Method(_ccl_align),
    "hide": Method(_hide, hides=True, moves_groups=True),
    "adversarial": Method(_adversarial, hides=True),
    "cluster": Method(_cluster, clusters=True),
    "supervised": Method(lambda _: {"supervised": 1}, knows_groups=False, uses_labels=True),
    "custom": Method(lambda _: {}),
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
