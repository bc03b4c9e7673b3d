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
    @property
    def certificate(self) -> Certificate | None: ...

    def answer(self, x: Array) -> tuple[Array, Array | None]:
        """[n, classes] each: scores of which the highest is the decision, and the chances if those differ."""

    def to_arrays(self) -> Arrays: ...


@dataclass(frozen=True)
class EraserStage(Transform):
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
    """An eraser after a codebook is applied once, to its values. In a batch it would round them in many ways."""
    match stages:
        case [*earlier, Codes(codebook) as codes, EraserStage() as eraser]:
            return [*earlier, replace(codes, codebook=replace(codebook, values=eraser(codebook.values)))]
    return stages


@dataclass(frozen=True)
class Heads(Predictor):
    """One for each task. A model that was fitted without a label has none."""

    kind = "heads"

    classes: dict[str, tuple[str, ...]]
    """Of two, the second is the positive one."""
    heads: Mapping[str, Head]

    @property
    def certificates(self) -> dict[str, Certificate]:
        return {task: head.certificate for task, head in self.heads.items() if head.certificate}

    @property
    def columns(self) -> list[str]:
        columns = []
        for task in self.heads:
            names = ["prediction", "class", "score", *(["probability"] if task in self.certificates else [])]
            columns += [self.prefix(task) + name for name in names]
        return columns

    def __call__(self, x: Array) -> dict[str, Array]:
        """`prediction` is the position of a class, since a tensor cannot hold its name."""
        answers = {}
        for task, head in self.heads.items():
            scores, chances = head.answer(x)
            answers[f"{self.prefix(task)}prediction"] = winners = scores.argmax(axis=1)
            for name, values in (("score", scores), ("probability", chances)):
                if values is not None:
                    answers[self.prefix(task) + name] = _reported(values, winners)
        return answers

    def answers(self, x: Matrix) -> list[NDArray[Any]]:
        answers = self(x)
        for task, classes in self.classes.items():
            prediction = f"{self.prefix(task)}prediction"
            answers[f"{self.prefix(task)}class"] = names = np.array(classes, dtype=object)[answers[prediction]]
            if len(classes) > 2:
                answers[prediction] = names
        return [answers[column] for column in self.columns]

    def prefix(self, task: str) -> str:
        """Of the names of its answers."""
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
        certificates = [state.settings["certificates"].get(task) for task in classes]
        heads = [_head(below(f"{number}.", state.arrays), each) for number, each in enumerate(certificates)]
        return cls(classes, dict(zip(classes, heads, strict=True)))


def _reported(values: Array, winners: Array) -> Array:
    """[n, classes] -> [n]: of two classes the positive one's, and of more the winner's."""
    if values.shape[1] == 2:
        return values[:, 1]
    return (values * (winners[:, None] == namespace(values).arange(values.shape[1], device=values.device))).sum(axis=1)


def _head(arrays: Arrays, certificate: dict[str, Any] | None) -> Head:
    if certificate:
        return ConstrainedHead.from_arrays(arrays, Certificate.from_dict(certificate))
    if "votes" in arrays:
        return Neighbours(**arrays)
    searched = migrations.SearchedHead.stored_in(arrays, lambda prefix: Probe.from_arrays(below(prefix, arrays)))
    return searched or Probe.from_arrays(arrays)


@dataclass(frozen=True)
class Clusters(Predictor):
    kind = "clusters"

    head: ClusterHead

    @property
    def columns(self) -> list[str]:
        return ["cluster", "confidence"]

    def __call__(self, x: Array) -> dict[str, Array]:
        p = self.head.probabilities(x)
        return {"cluster": p.argmax(axis=1), "confidence": namespace(p).amax(p, axis=1)}

    def describe(self) -> str:
        centres = self.head.centres
        return f"Clusters: {len(centres)}, at temperature {1 / np.linalg.norm(centres[0]).clip(1e-12):.3g}"

    def state(self) -> State:
        return State(self.kind, arrays=self.head.to_arrays())

    @classmethod
    def restore(cls, state: State, trust_code: bool) -> Self:
        return cls(ClusterHead.from_arrays(state.arrays))
