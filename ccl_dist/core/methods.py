"""The registry of loss terms and of methods, each of which is a weighted sum of terms.

It names the terms' classes by path and loads no torch, so that configs are checked fast.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Flag, auto
from typing import Literal, NamedTuple


class PhaseKind(Flag):
    """The kinds of phase in a clustering's training. Every other method stays in `PRETRAINING`."""

    PRETRAINING = auto()
    SELF_LABELLING = auto()
    CLUSTERING = auto()
    ANY = PRETRAINING | SELF_LABELLING | CLUSTERING


Target = Literal["anchor", "features", "teacher"]
"""The kinds of target: a vector that `training/startup.py` computes for every row, for a term to aim at."""


@dataclass(frozen=True)
class BuiltInTerm:
    """A term of this package. Its constructor declares its arguments, which `loss.terms.NAME.ARGUMENT` sets."""

    path: str
    """The term's class as `module:Class`, with the module relative to `ccl_dist.methods`."""
    keys: Mapping[str, str] = field(default_factory=dict)
    """The config key of each argument that has a key of its own, by the argument's name."""
    uses_labels: bool = False
    uses_groups: bool = True
    target: Target | None = None
    """The kind of target that the term reads from a batch's `targets`."""


class Weighted(NamedTuple):
    """A term as a method uses it: its name in `TERMS`, its weight, and the phases in which it applies."""

    term: str
    factors: Sequence[float | str] = ()
    """The numbers and config keys whose product is the weight. With none, the weight is 1."""
    during: PhaseKind = PhaseKind.ANY


@dataclass(frozen=True)
class Method:
    """A method supplies its terms, the networks around the encoder, and its phases. Its terms name their targets."""

    terms: Sequence[Weighted] = ()
    keys: Sequence[str] = ()
    """The config keys that the method reads, besides those of its terms and their weights."""
    trains: bool = True
    encoder: Literal["any", "pretrained", "identity"] = "any"
    """The encoders that the method takes. With `identity`, the inputs themselves are the embedding, whatever
    `model.encoder` and `model.weights` say.
    """
    head: Literal["bottleneck", "mlp"] | None = None
    """The network after the encoder that has `hide.dim` outputs, and is handed on with it. It is no classifier."""
    projector: Literal["mlp", "conditional", "identity"] = "mlp"
    """The network whose output only the loss sees. A `conditional` one is an MLP that is also told the group."""
    phases: str = "phases:Phases"
    """The class that divides training into phases, as `module:Class` relative to `ccl_dist.methods`."""

    @property
    def uses_labels(self) -> bool:
        return any(TERMS[weighted.term].uses_labels for weighted in self.terms)

    @property
    def uses_groups(self) -> bool:
        """Whether training may use the groups. A method with no terms of its own may be given terms that do."""
        return not self.terms or any(TERMS[weighted.term].uses_groups for weighted in self.terms)

    @property
    def hides(self) -> bool:
        """Whether the method's aim is an embedding that does not give the attribute away."""
        return self.head == "bottleneck"

    def has(self, term: str) -> bool:
        return any(weighted.term == term for weighted in self.terms)

    @property
    def used_keys(self) -> set[str]:
        """All config keys that the method reads: its own, its terms' arguments, and the factors of their weights."""
        keys = set(self.keys)
        for weighted in self.terms:
            keys.update(TERMS[weighted.term].keys.values())
            keys.update(factor for factor in weighted.factors if isinstance(factor, str))
        return keys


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
        [Weighted("content"), Weighted("adversary", [3, "hide.strength"])], keys=_HIDING, head="bottleneck"
    ),
    "distill": Method(
        [Weighted("distillation"), Weighted("dependence", [0.1, "hide.beyond_transport"])],
        keys=["distill.teacher", "distill.teacher_size", "hide.strength", *_HIDING],
        head="mlp",
    ),
    "cluster": Method(
        [
            Weighted("ccl", during=~PhaseKind.CLUSTERING),
            Weighted("ccl", ["cluster.contrastive_weight"], during=PhaseKind.CLUSTERING),
            Weighted("self-labels", during=PhaseKind.SELF_LABELLING),
            Weighted("equal-assignments", ["cluster.sinkhorn_weight"], during=PhaseKind.CLUSTERING),
            Weighted("sharpening", ["cluster.regulariser_weight"], during=PhaseKind.CLUSTERING),
            _RECONSTRUCTION,
            Weighted("alignment", ["loss.align_weight", "cluster.align"]),  # as a factor, false is 0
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
"""The method that comparisons measure the others against, by default."""


def implies_clusters(name: object) -> bool:
    """Whether the method of this name learns centres, so that its runs must have `data.purpose=cluster`."""
    return isinstance(name, str) and name in METHODS and METHODS[name].phases == _CLUSTERING
