"""The last stage of a model that predicts labels."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ccl_dist.evaluation.budget import BudgetHead, BudgetSearch
from ccl_dist.evaluation.probes import Probe, score
from ccl_dist.models.layers import Matrix
from ccl_dist.stages.stage import Decide, State, below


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
    heads: dict[str, Probe | BudgetHead]
    searches: dict[str, BudgetSearch] = field(default_factory=dict)
    """How each budgeted head was chosen. That is for the report, and is not stored."""

    @property
    def columns(self) -> list[str]:
        prefixes = [f"{task}." if len(self.heads) > 1 else "" for task in self.heads]
        return [prefix + name for prefix in prefixes for name in ("prediction", "class", "score")]

    def __call__(self, x: Matrix) -> list[NDArray[Any]]:
        answers = []
        for task, head in self.heads.items():
            p = head.probabilities(x)
            winners = p.argmax(axis=1)
            names = np.array(self.classes[task], dtype=object)[winners]
            answers += [winners if p.shape[1] == 2 else names, names, score(p)]
        return answers

    def describe(self) -> str:
        lines = [f"Probe for {task}: {', '.join(classes)}" for task, classes in self.classes.items()]
        if any(isinstance(head, BudgetHead) for head in self.heads.values()):
            lines.append("Budgeted heads act on their own guess of the group, and their scores are no probabilities.")
        return "\n".join(lines)

    def state(self) -> State:
        arrays = {
            f"{number}.{name}": array
            for number, head in enumerate(self.heads.values())
            for name, array in head.to_arrays().items()
        }
        return State(self.kind, {"tasks": self.classes}, arrays)

    @classmethod
    def restore(cls, state: State, trust_code: bool) -> Self:
        classes = {task: tuple(names) for task, names in state.settings["tasks"].items()}
        heads: dict[str, Probe | BudgetHead] = {}
        for number, task in enumerate(classes):
            arrays = below(f"{number}.", state.arrays)
            heads[task] = BudgetHead.from_arrays(arrays) if "weights" in arrays else Probe.from_arrays(arrays)
        return cls(classes, heads)
