"""The registry of terms and methods. A method is a list of terms. It loads no torch, so configs are checked fast."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Flag, auto
from typing import Literal, NamedTuple


class PhaseKind(Flag):
    """Of a clustering. Every other method stays in the first."""

    PRETRAINING = auto()
    SELF_LABELLING = auto()
    CLUSTERING = auto()
    ANY = PRETRAINING | SELF_LABELLING | CLUSTERING


Target = Literal["anchor", "features", "teacher"]
"""What is worked out for every row before training, for a term to aim at. `training/startup.py` makes them."""


@dataclass(frozen=True)
class BuiltInTerm:
    """Its constructor declares its arguments, which `loss.terms.NAME.ARGUMENT` sets."""

    path: str
    """Below `ccl_dist.methods`."""
    keys: Mapping[str, str] = field(default_factory=dict)
    """For an argument that has a config key of its own, that key."""
    uses_labels: bool = False
    uses_groups: bool = True
    target: Target | None = None
    """What it reads from a batch's `targets`."""


class Weighted(NamedTuple):
    term: str
    factors: Sequence[float | str] = ()
    """Numbers and config keys, whose product is the weight."""
    during: PhaseKind = PhaseKind.ANY


@dataclass(frozen=True)
class Method:
    """A method supplies its terms, the networks around the encoder, and its phases. Its terms name their targets."""

    terms: Sequence[Weighted] = ()
    keys: Sequence[str] = ()
    """The config keys that it reads, besides its terms'."""
    trains: bool = True
    encoder: Literal["any", "pretrained", "identity"] = "any"
    """What it takes as the encoder. `identity` replaces the configured one, and with it any `model.weights`."""
    head: Literal["bottleneck", "mlp"] | None = None
    """What follows the encoder with `hide.dim` outputs, and is handed on with it."""
    projector: Literal["mlp", "conditional", "identity"] = "mlp"
    """What follows the encoder in training alone. A `conditional` one is an MLP that is also told the group."""
    phases: str = "phases:Phases"
    """The class, below `ccl_dist.methods`, that divides training into phases."""

    @property
    def uses_labels(self) -> bool:
        return any(TERMS[each.term].uses_labels for each in self.terms)

    @property
    def uses_groups(self) -> bool:
        """A method with no terms of its own may be given any."""
        return not self.terms or any(TERMS[each.term].uses_groups for each in self.terms)

    @property
    def hides(self) -> bool:
        """Whether its aim is an embedding that does not give the attribute away."""
        return self.head == "bottleneck"

    def has(self, term: str) -> bool:
        return any(each.term == term for each in self.terms)

    @property
    def used_keys(self) -> set[str]:
        of_weights = {factor for each in self.terms for factor in each.factors if isinstance(factor, str)}
        return {*self.keys, *of_weights, *(key for each in self.terms for key in TERMS[each.term].keys.values())}


_CONTRAST = {"temperature": "loss.temperature", "objective": "loss.objective"}
TERMS = {
    "ccl": BuiltInTerm("contrastive:Contrastive", _CONTRAST),
    "simclr": BuiltInTerm("contrastive:Unconditional", _CONTRAST, uses_groups=False),
    "alignment": BuiltInTerm("alignment:Alignment", {"distance": "loss.align"}),
    "reconstruction": BuiltInTerm("reconstruction:Reconstruction", uses_groups=False, target="features"),
    "content": BuiltInTerm("reconstruction:ConditionalReconstruction", target="features"),
    "dependence": BuiltInTerm("hiding:Dependence"),
    "adversary": BuiltInTerm("hiding:Adversary"),
    "distillation": BuiltInTerm("distillation:Distillation", target="teacher"),
    "anchor": BuiltInTerm("distillation:Anchor", target="anchor"),
    "byol": BuiltInTerm("noncontrastive:Byol", uses_groups=False),
    "vicreg": BuiltInTerm("noncontrastive:VicReg", uses_groups=False),
    "fscl": BuiltInTerm("supervised:Fscl", {"temperature": "loss.temperature"}, uses_labels=True),
    "supervised": BuiltInTerm("supervised:Supervised", uses_labels=True, uses_groups=False),
    "self-labels": BuiltInTerm("clustering:SelfLabels"),
    "equal-assignments": BuiltInTerm("clustering:EqualAssignments"),
    "sharpening": BuiltInTerm("clustering:Sharpening", {"regulariser": "cluster.regulariser"}),
}

_RECONSTRUCTION = Weighted("reconstruction", ["loss.reconstruction"])
_CCL = [Weighted("ccl"), _RECONSTRUCTION]
_HIDING = ["hide.dim", "hide.codes", "hide.max_dp"]
_CLUSTERING = "clustering:ClusteringPhases"
METHODS = {
    "ccl": Method(_CCL),
    "simclr": Method([Weighted("simclr"), _RECONSTRUCTION]),
    "tight-ccl": Method(_CCL, projector="conditional"),
    # Alignment goes first: it frees its memory at once, and CCL keeps its own until the backward pass.
    "ccl-align": Method([Weighted("alignment", ["loss.align_weight"]), *_CCL]),
    "adapt": Method(
        [Weighted("anchor"), Weighted("alignment", [3, "hide.strength"]), Weighted("ccl", [0.3, "hide.strength"])],
        encoder="pretrained",
        projector="identity",
    ),
    "hide": Method(
        [Weighted("content"), Weighted("dependence", [0.7, "hide.strength"]), Weighted("adversary", ["hide.strength"])],
        keys=_HIDING,
        head="bottleneck",
    ),
    "adversarial": Method(
        [Weighted("content"), Weighted("adversary", [3, "hide.strength"])], _HIDING, head="bottleneck"
    ),
    "distill": Method(
        [Weighted("distillation"), Weighted("dependence", [0.1, "hide.beyond_transport"])],
        ["distill.teacher", "distill.teacher_size", "hide.strength", *_HIDING],
        head="mlp",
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
        phases=_CLUSTERING,
    ),
    "byol": Method([Weighted("byol")]),
    "vicreg": Method([Weighted("vicreg")]),
    "fscl": Method([Weighted("fscl")]),
    "supervised": Method([Weighted("supervised")]),
    "custom": Method(),
    "random": Method(trains=False),
    "frozen": Method(trains=False, encoder="pretrained"),
    "raw": Method(trains=False, encoder="identity"),
}
REFERENCE = "simclr"
"""What comparisons measure the others against."""


def implies_clusters(name: object) -> bool:
    """Whether the method of this name learns centres, so that its runs must have `data.purpose=cluster`."""
    return isinstance(name, str) and name in METHODS and METHODS[name].phases == _CLUSTERING
