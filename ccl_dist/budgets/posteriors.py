"""Estimates of a row's label and groups from its inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from ccl_dist.budgets.limits import Budget, Cell, People
from ccl_dist.data.tables.categories import MISSING
from ccl_dist.evaluation.intervals import Floats, Ints
from ccl_dist.models.layers import softmax

MAX_GROUP_ROWS = 40_000  # a guess of the group gains little from more


class Scorer(Protocol):
    def probabilities(self, x: Any) -> Floats:
        """[n, classes]."""


Learner = Callable[[Ints, Ints, int], Scorer]
"""(positions of rows, their targets, the number of classes) -> a scorer. The targets may be few, or all alike."""


@dataclass(frozen=True)
class Posteriors:
    label: Scorer
    groups: list[Scorer]
    """In the order of `questions`."""
    given: list[int]
    """For each of those, the label that its rows had, or MISSING if they had any."""

    def __call__(self, x: Any) -> Floats:
        """[n, classes + groups]: P(label | x), and then each question's P(group | x) or P(label, group | x)."""
        p = self.label.probabilities(x)
        parts = [
            scorer.probabilities(x) * (1 if label == MISSING else p[:, label, None])
            for scorer, label in zip(self.groups, self.given, strict=True)
        ]
        return np.hstack([p, *parts])


def questions(budget: Budget, people: People) -> list[tuple[str, int]]:
    """What must be estimated for a budget: an attribute's groups, among the rows of one label or of any."""
    labels = [MISSING] if "selection" in budget.rates else []
    if "tpr" in budget.rates:
        labels += range(len(people.labels.names))
    return [(attribute, label) for attribute in people.attributes for label in labels]


def fit_posteriors(learn: Learner, rows: Ints, budget: Budget, people: People) -> Posteriors:
    """`rows` are in random order."""
    labels, asked = people.labels, questions(budget, people)
    labelled, groups = rows[labels.codes[rows] != MISSING], []
    for attribute, label in asked:
        values = people.attributes[attribute]
        usable = (values.codes[rows] != MISSING) & ((labels.codes[rows] == label) | (label == MISSING))
        chosen = rows[usable][:MAX_GROUP_ROWS]
        groups.append(learn(chosen, values.codes[chosen], len(values.names)))
    return Posteriors(learn(labelled, labels.codes[labelled], len(labels.names)), groups, [label for _, label in asked])


def membership(cells: list[Cell], budget: Budget, people: People) -> Floats:
    """[classes + groups, cells]: what turns a row's posteriors into its chance of lying in each cell."""
    n_classes, starts = len(people.labels.names), {}
    width = n_classes
    for attribute, label in questions(budget, people):
        starts[attribute, label] = width
        width += len(people.attributes[attribute].names)
    matrix = np.zeros((width, len(cells)))
    for column, cell in enumerate(cells):
        for label in [MISSING] if cell.rate == "selection" else cell.labels(n_classes):
            matrix[starts[cell.attribute, label] + cell.group, column] = 1
    return matrix


@dataclass(frozen=True)
class Calibration:
    """Platt's scaling, for any number of classes: softmax(slope * log p + shift)."""

    slope: float
    shift: Floats

    def __call__(self, p: Floats) -> Floats:
        return softmax(self.slope * np.log(p.clip(1e-9)) + self.shift)

    @classmethod
    def fit(cls, p: Floats, labels: Ints) -> "Calibration":
        """p [n, classes] came from models that never saw these rows."""
        from scipy.optimize import minimize

        log_p, truth = np.log(p.clip(1e-9)), np.eye(p.shape[1])[labels]

        def loss(change: Floats) -> tuple[float, Floats]:
            """The log-loss, and a pull towards no change that only a handful of rows would notice."""
            q = softmax((1 + change[0]) * log_p + change[1:])
            value = -(truth * np.log(q.clip(1e-300))).sum() + change @ change
            gradient = np.append(((q - truth) * log_p).sum(), (q - truth).sum(axis=0)) + 2 * change
            return value / len(p), gradient / len(p)

        bounds = [(-0.99, None), *[(None, None)] * p.shape[1]]
        change = minimize(loss, np.zeros(1 + p.shape[1]), jac=True, method="L-BFGS-B", bounds=bounds).x
        return cls(1 + change[0], change[1:])
