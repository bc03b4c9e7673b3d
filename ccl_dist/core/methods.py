"""The registry of terms and methods. A method is a list of terms. It loads no torch, so configs are checked fast."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Flag, auto
from typing import NamedTuple


class PhaseKind(Flag):
    """Of a clustering. Every other method stays in the first."""

    PRETRAINING = auto()
    SELF_LABELLING = auto()
    CLUSTERING = auto()
    ANY = PRETRAINING | SELF_LABELLING | CLUSTERING


@dataclass(frozen=True)
class BuiltInTerm:
    """Its constructor declares its arguments, which `loss.terms.NAME.ARGUMENT` sets."""

    path: str
    """Below `ccl_dist.methods`."""
    keys: Mapping[str, str] = field(default_factory=dict)
    """For an argument that has a config key of its own, that key."""
    uses_labels: bool = False


class Weighted(NamedTuple):
    term: str
    factors: Sequence[float | str] = ()
    """Numbers and config keys, whose product is the weight."""
    during: PhaseKind = PhaseKind.ANY


@dataclass(frozen=True)
class Method:
    terms: Sequence[Weighted] = ()
    keys: Sequence[str] = ()
    """The config keys that it reads, besides its terms'."""
    trains: bool = True
    encoder: str | None = None
    """Replaces the configured encoder, and with it any `model.weights`."""
    knows_groups: bool = True
    projector_takes_group: bool = False
    hides: bool = False
    """Whether the encoder ends in a bottleneck of `hide.dim` outputs."""
    moves_groups: bool = False
    """Whether a `transport` encoder starts by moving the groups onto one another."""
    distils: bool = False
    """Whether the encoder ends in a head of `hide.dim` outputs, and a batch's `inputs` are the teacher's targets."""
    clusters: bool = False
    """Whether it learns centres, which implies `data.purpose=cluster`."""

    @property
    def uses_labels(self) -> bool:
        return any(TERMS[each.term].uses_labels for each in self.terms)

    def has(self, term: str) -> bool:
        return any(each.term == term for each in self.terms)

    @property
    def used_keys(self) -> set[str]:
        of_weights = {factor for each in self.terms for factor in each.factors if isinstance(factor, str)}
        return {*self.keys, *of_weights, *(key for each in self.terms for key in TERMS[each.term].keys.values())}


_CONTRAST = {"temperature": "loss.temperature", "objective": "loss.objective"}
TERMS = {
    "ccl": BuiltInTerm("contrastive:Contrastive", _CONTRAST),
    "simclr": BuiltInTerm("contrastive:Unconditional", _CONTRAST),
    "alignment": BuiltInTerm("alignment:Alignment", {"distance": "loss.align"}),
    "reconstruction": BuiltInTerm("reconstruction:Reconstruction"),
    "content": BuiltInTerm("reconstruction:ConditionalReconstruction"),
    "dependence": BuiltInTerm("hiding:Dependence"),
    "adversary": BuiltInTerm("hiding:Adversary"),
    "distillation": BuiltInTerm("distillation:Distillation"),
    "byol": BuiltInTerm("noncontrastive:Byol"),
    "vicreg": BuiltInTerm("noncontrastive:VicReg"),
    "fscl": BuiltInTerm("supervised:Fscl", {"temperature": "loss.temperature"}, uses_labels=True),
    "supervised": BuiltInTerm("supervised:Supervised", uses_labels=True),
    "self-labels": BuiltInTerm("clustering:SelfLabels"),
    "equal-assignments": BuiltInTerm("clustering:EqualAssignments"),
    "sharpening": BuiltInTerm("clustering:Sharpening", {"regulariser": "cluster.regulariser"}),
}

_RECONSTRUCTION = Weighted("reconstruction", ["loss.reconstruction"])
_CCL = [Weighted("ccl"), _RECONSTRUCTION]
_HIDING = ["hide.dim", "hide.codes", "hide.max_dp"]
METHODS = {
    "ccl": Method(_CCL),
    "simclr": Method([Weighted("simclr"), _RECONSTRUCTION], knows_groups=False),
    "tight-ccl": Method(_CCL, projector_takes_group=True),
    # Alignment goes first: it frees its memory at once, and CCL keeps its own until the backward pass.
    "ccl-align": Method([Weighted("alignment", ["loss.align_weight"]), *_CCL]),
    "hide": Method(
        [Weighted("content"), Weighted("dependence", [0.7, "hide.strength"]), Weighted("adversary", ["hide.strength"])],
        keys=_HIDING,
        hides=True,
        moves_groups=True,
    ),
    "adversarial": Method([Weighted("content"), Weighted("adversary", [3, "hide.strength"])], _HIDING, hides=True),
    "distill": Method(
        [Weighted("distillation"), Weighted("dependence", [0.1, "hide.beyond_transport"])],
        ["distill.teacher", "distill.teacher_size", "hide.strength", *_HIDING],
        distils=True,
    ),
    "cluster": Method(
        [
            Weighted("ccl", during=~PhaseKind.CLUSTERING),
            Weighted("ccl", ["cluster.contrastive_weight"], PhaseKind.CLUSTERING),
            Weighted("self-labels", during=PhaseKind.SELF_LABELLING),
            Weighted("equal-assignments", ["cluster.sinkhorn_weight"], PhaseKind.CLUSTERING),
            Weighted("sharpening", ["cluster.regulariser_weight"], PhaseKind.CLUSTERING),
            _RECONSTRUCTION,
            Weighted("alignment", ["loss.align_weight", "cluster.align"]),
        ],
        keys=["cluster.k", "cluster.temperature", "cluster.start", "cluster.self_labelling", "cluster.pair_groups"],
        clusters=True,
    ),
    "byol": Method([Weighted("byol")], knows_groups=False),
    "vicreg": Method([Weighted("vicreg")], knows_groups=False),
    "fscl": Method([Weighted("fscl")]),
    "supervised": Method([Weighted("supervised")], knows_groups=False),
    "custom": Method(),
    "random": Method(trains=False),
    "raw": Method(trains=False, encoder="identity"),
}
REFERENCE = "simclr"
"""What comparisons measure the others against."""
UNTRAINED = "random"


def implies_clusters(name: object) -> bool:
    return isinstance(name, str) and name in METHODS and METHODS[name].clusters
