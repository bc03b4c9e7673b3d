"""The stages after the encoder. Each has one formula, which numpy, torch and ONNX all compute."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from ccl_dist.constraints.certificate import Certificate
from ccl_dist.constraints.head import ConstrainedHead
from ccl_dist.constraints.variation import EncoderCertificate
from ccl_dist.core import migrations
from ccl_dist.core.arrays import Array, Arrays, Matrix, below, namespace, prefixed
from ccl_dist.core.layers import ClusterHead, Codebook, Eraser
from ccl_dist.metrics.probes import Neighbours, Probe
from ccl_dist.model.stage import Predictor, State, Transform


class Head(Protocol):
    """A fitted classifier for one task."""

    @property
    def certificate(self) -> Certificate | None: ...

    def answer(self, x: Array) -> tuple[Array, Array | None]:
        """Return scores [n, classes], of which the highest is the decision, and the probabilities [n, classes].

        x is the embeddings [n, dim]. The second value is None unless the head has probabilities apart from its scores.
        """

    def to_arrays(self) -> Arrays: ...


@dataclass(frozen=True)
class EraserStage(Transform):
    """Applies LEACE to the embeddings."""

    kind = "eraser"

    eraser: Eraser

    @property
    def dim(self) -> int:
        return len(self.eraser.mean)

    def __call__(self, x: Array) -> Array:
        return self.eraser(x)

    def describe(self) -> str:
        return "Eraser: LEACE, which gives all groups one mean. `embed` applies it; the bare encoder does not."

    def state(self) -> State:
        return State(self.kind, arrays=asdict(self.eraser))

    @classmethod
    def restore(cls, state: State, trust_code: bool) -> Self:
        return cls(Eraser(**state.arrays))


@dataclass(frozen=True)
class Leading(Transform):
    """Hands on the first `width` outputs of the encoder."""

    kind = "leading"

    width: int

    @property
    def dim(self) -> int:
        return self.width

    def __call__(self, x: Array) -> Array:
        return x[:, : self.width]

    def describe(self) -> str:
        return f"Width: `embed` takes the encoder's first {self.width} outputs, as chosen on validation rows."

    def state(self) -> State:
        return State(self.kind, asdict(self))

    @classmethod
    def restore(cls, state: State, trust_code: bool) -> Self:
        return cls(**state.settings)


@dataclass(frozen=True)
class Codes(Transform):
    """Rounds each embedding to one of a few codes. Any certificate holds for all classifiers on those."""

    kind = "codes"

    codebook: Codebook
    certificate: EncoderCertificate | None = None

    @property
    def dim(self) -> int:
        return self.codebook.values.shape[1]

    def __call__(self, x: Array) -> Array:
        return self.codebook(x)

    def describe(self) -> str:
        line = f"Codebook: {len(self.codebook.values)} codes. `embed` applies it; the bare encoder does not."
        return f"{line}\n{self.certificate}" if self.certificate else line

    def state(self) -> State:
        return State(self.kind, asdict(self.certificate) if self.certificate else {}, asdict(self.codebook))

    @classmethod
    def restore(cls, state: State, trust_code: bool) -> Self:
        return cls(Codebook(**state.arrays), EncoderCertificate(**state.settings) if state.settings else None)


def with_erased_codes(stages: list[Transform]) -> list[Transform]:
    """Fold an eraser that follows a codebook into the codebook's values.

    Applied to each batch, the eraser's floating-point rounding would vary, and so give one code many different values.
    """
    match stages:
        case [*earlier, Codes(codebook) as codes, EraserStage() as eraser]:
            return [*earlier, replace(codes, codebook=replace(codebook, values=eraser(codebook.values)))]
    return stages


@dataclass(frozen=True)
class Heads(Predictor):
    """The classifiers, one for each task. A model that was fitted without a label has none."""

    kind = "heads"

    classes: dict[str, tuple[str, ...]]
    """The names of each task's classes. If there are two, the second is the positive one."""
    heads: Mapping[str, Head]

    @property
    def certificates(self) -> dict[str, Certificate]:
        return {task: head.certificate for task, head in self.heads.items() if head.certificate}

    @property
    def columns(self) -> list[str]:
        columns = []
        for task in self.heads:
            names = ["prediction", "class", "score"]
            if task in self.certificates:
                names.append("probability")
            columns += [self.prefix(task) + name for name in names]
        return columns

    def __call__(self, x: Array) -> dict[str, Array]:
        """Return the numeric answers. `prediction` is the position of a class, since a tensor cannot hold its name."""
        answers = {}
        for task, head in self.heads.items():
            prefix = self.prefix(task)
            scores, probabilities = head.answer(x)
            winners = scores.argmax(axis=1)
            answers[f"{prefix}prediction"] = winners
            answers[f"{prefix}score"] = _reported(scores, winners)
            if probabilities is not None:
                answers[f"{prefix}probability"] = _reported(probabilities, winners)
        return answers

    def answers(self, x: Matrix) -> list[NDArray[Any]]:
        """Return an array [n] for each of the `columns`. With over two classes, `prediction` too is a class's name."""
        answers = self(x)
        for task, classes in self.classes.items():
            prediction = f"{self.prefix(task)}prediction"
            names = np.array(classes, dtype=object)[answers[prediction]]
            answers[f"{self.prefix(task)}class"] = names
            if len(classes) > 2:
                answers[prediction] = names
        return [answers[column] for column in self.columns]

    def prefix(self, task: str) -> str:
        """Return what the names of a task's answers start with. With a single task, that is nothing."""
        return f"{task}." if len(self.heads) > 1 else ""

    def describe(self) -> str:
        lines = [f"Probe for {task}: {', '.join(classes)}" for task, classes in self.classes.items()]
        if not all(isinstance(head, Probe | Neighbours) for head in self.heads.values()):
            lines.append("Constrained heads act on their own guess of the group. Their scores are no probabilities.")
        return "\n".join(lines)

    def state(self) -> State:
        arrays: Arrays = {}
        for number, head in enumerate(self.heads.values()):
            arrays |= prefixed(f"{number}.", head.to_arrays())
        certificates = {task: certificate.to_dict() for task, certificate in self.certificates.items()}
        return State(self.kind, {"tasks": self.classes, "certificates": certificates}, arrays)

    @classmethod
    def restore(cls, state: State, trust_code: bool) -> Self:
        classes = {task: tuple(names) for task, names in state.settings["tasks"].items()}
        heads = {}
        for number, task in enumerate(classes):
            heads[task] = _restore_head(below(f"{number}.", state.arrays), state.settings["certificates"].get(task))
        return cls(classes, heads)


def _reported(values: Array, winners: Array) -> Array:
    """Pick a value [n] from each row of [n, classes]: the positive class's if there are two, and else the winner's."""
    if values.shape[1] == 2:
        return values[:, 1]
    positions = namespace(values).arange(values.shape[1], device=values.device)
    is_winner = winners[:, None] == positions  # [n, classes]; `winners` [n] has each row's predicted class
    return (values * is_winner).sum(axis=1)


def _restore_head(arrays: Arrays, certificate: dict[str, Any] | None) -> Head:
    """Build the kind of head that the arrays are from: one under limits, k-NN, one of an earlier format, or a probe."""
    if certificate:
        return ConstrainedHead.from_arrays(arrays, Certificate.from_dict(certificate))
    if "votes" in arrays:
        return Neighbours(**arrays)
    searched = migrations.SearchedHead.stored_in(arrays, lambda prefix: Probe.from_arrays(below(prefix, arrays)))
    return searched or Probe.from_arrays(arrays)


@dataclass(frozen=True)
class Clusters(Predictor):
    """Assigns each embedding to a cluster."""

    kind = "clusters"

    head: ClusterHead

    @property
    def columns(self) -> list[str]:
        return ["cluster", "confidence"]

    def __call__(self, x: Array) -> dict[str, Array]:
        probabilities = self.head.probabilities(x)
        return {
            "cluster": probabilities.argmax(axis=1),
            "confidence": namespace(probabilities).amax(probabilities, axis=1),
        }

    def describe(self) -> str:
        centres = self.head.centres
        temperature = 1 / np.linalg.norm(centres[0]).clip(1e-12)  # every centre is stored at length 1 / temperature
        return f"Clusters: {len(centres)}, at temperature {temperature:.3g}"

    def state(self) -> State:
        return State(self.kind, arrays=self.head.to_arrays())

    @classmethod
    def restore(cls, state: State, trust_code: bool) -> Self:
        return cls(ClusterHead.from_arrays(state.arrays))
