"""The last stage of a model that predicts labels."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from torch import nn

from ccl_dist.budgets import storing
from ccl_dist.budgets.certificate import Certificate
from ccl_dist.budgets.certified import CertifiedHead
from ccl_dist.budgets.frontier import BudgetHead, BudgetSearch
from ccl_dist.evaluation.intervals import Floats
from ccl_dist.evaluation.probes import Probe, score
from ccl_dist.models.layers import Matrix
from ccl_dist.stages.modules import Predict
from ccl_dist.stages.stage import Arrays, Decide, State, below

Head = Probe | BudgetHead | CertifiedHead


@dataclass(frozen=True)
class Choice:
    """How a budgeted head was chosen. That is for the report, and is not stored."""

    plain: Probe
    """The head that there would be with no budget."""
    validation_scores: Floats
    frontier: BudgetSearch | None = None


@dataclass(frozen=True)
class Heads(Decide):
    """One for each task. A model that was fitted without a label has none."""

    kind = "heads"
    explanation = """\
dp is the largest difference between groups in the share of positive predictions, and eopp that in the
true-positive rate. eo is eopp plus the same for the false-positive rate. Leakage is how well a probe recovers
the group from the embedding, where 0.5 is chance. `metrics.json` has the rates of each group."""

    classes: dict[str, tuple[str, ...]]
    """Of two, the second is the positive one."""
    heads: dict[str, Head]
    choices: dict[str, Choice] = field(default_factory=dict)

    @property
    def certificates(self) -> dict[str, Certificate]:
        return {task: head.certificate for task, head in self.heads.items() if isinstance(head, CertifiedHead)}

    @property
    def columns(self) -> list[str]:
        columns = []
        for task in self.heads:
            names = ["prediction", "class", "score", *(["probability"] if task in self.certificates else [])]
            columns += [self.prefix(task) + name for name in names]
        return columns

    def __call__(self, x: Matrix) -> list[NDArray[Any]]:
        answers = []
        for task, head in self.heads.items():
            outcome, scores = (
                head.outcome_and_scores(x) if isinstance(head, CertifiedHead) else (None, head.probabilities(x))
            )
            winners, is_binary = scores.argmax(axis=1), scores.shape[1] == 2
            names = np.array(self.classes[task], dtype=object)[winners]
            answers += [winners if is_binary else names, names, score(scores)]
            if outcome is not None:
                answers.append(outcome[:, 1] if is_binary else outcome[np.arange(len(x)), winners])
        return answers

    def prefix(self, task: str) -> str:
        """Of the names of its answers."""
        return f"{task}." if len(self.heads) > 1 else ""

    def to_torch(self) -> nn.Module:
        return Predict({self.prefix(task): head for task, head in self.heads.items()})

    def describe(self) -> str:
        lines = [f"Probe for {task}: {', '.join(classes)}" for task, classes in self.classes.items()]
        if not all(isinstance(head, Probe) for head in self.heads.values()):
            lines.append("Budgeted heads act on their own guess of the group, and their scores are no probabilities.")
        return "\n".join(lines)

    def state(self) -> State:
        arrays: Arrays = {}
        for number, head in enumerate(self.heads.values()):
            own = storing.to_arrays(head) if isinstance(head, CertifiedHead) else head.to_arrays()
            arrays |= {f"{number}.{name}": array for name, array in own.items()}
        certificates = {task: certificate.to_dict() for task, certificate in self.certificates.items()}
        return State(self.kind, {"tasks": self.classes, "certificates": certificates}, arrays)

    @classmethod
    def restore(cls, state: State, trust_code: bool) -> Self:
        classes = {task: tuple(names) for task, names in state.settings["tasks"].items()}
        heads: dict[str, Head] = {}
        for number, task in enumerate(classes):
            arrays = below(f"{number}.", state.arrays)
            if certificate := state.settings.get("certificates", {}).get(task):
                heads[task] = storing.from_arrays(arrays, Certificate.from_dict(certificate))
            else:
                heads[task] = BudgetHead.from_arrays(arrays) if "weights" in arrays else Probe.from_arrays(arrays)
        return cls(classes, heads)
