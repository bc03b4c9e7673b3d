"""The predictor that is certified and served: estimates of a row's label and group, and a rule on those.

Its formulas take numpy arrays and torch tensors alike.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, cast

import numpy as np

from ccl_dist.constraints.bounds import Annotations, Cell, Constraints
from ccl_dist.constraints.certificate import Certificate
from ccl_dist.core.arrays import Array, Arrays, Floats, Ints, below, namespace, prefixed, softmax
from ccl_dist.metrics.probes import Probe
from ccl_dist.tables.categories import MISSING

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

    def __call__(self, x: Any) -> Array:
        """[n, classes + groups]: P(label | x), and then each question's P(group | x) or P(label, group | x)."""
        parts = [p := self.label.probabilities(x)]
        for scorer, label in zip(self.groups, self.given, strict=True):
            parts.append(scorer.probabilities(x) if label == MISSING else scorer.probabilities(x) * p[:, label, None])
        return namespace(p).concatenate(parts, axis=1)


def mean_posteriors(models: list[Posteriors], x: Any) -> Array:
    return sum(model(x) for model in models) / len(models)


def questions(constraints: Constraints, annotations: Annotations) -> list[tuple[str, int]]:
    """What must be estimated: an attribute's groups, among the rows of one label or of any."""
    labels = [MISSING] if "selection_rate" in constraints.rates else []
    if "tpr" in constraints.rates:
        labels += range(len(annotations.labels.names))
    return [(attribute, label) for attribute in annotations.attributes for label in labels]


def fit_posteriors(
    learn: Learner, rows: Ints, constraints: Constraints, annotations: Annotations, learn_label: Learner | None = None
) -> Posteriors:
    """`rows` are in random order."""
    labels, asked = annotations.labels, questions(constraints, annotations)
    labelled, groups = rows[labels.codes[rows] != MISSING], []
    for attribute, label in asked:
        values = annotations.attributes[attribute]
        usable = (values.codes[rows] != MISSING) & ((labels.codes[rows] == label) | (label == MISSING))
        chosen = rows[usable][:MAX_GROUP_ROWS]
        groups.append(learn(chosen, values.codes[chosen], len(values.names)))
    label_scorer = (learn_label or learn)(labelled, labels.codes[labelled], len(labels.names))
    return Posteriors(label_scorer, groups, [label for _, label in asked])


def membership(cells: list[Cell], constraints: Constraints, annotations: Annotations) -> Floats:
    """[classes + groups, cells]: what turns a row's posteriors into its chance of lying in each cell."""
    n_classes, starts = len(annotations.labels.names), {}
    width = n_classes
    for attribute, label in questions(constraints, annotations):
        starts[attribute, label] = width
        width += len(annotations.attributes[attribute].names)
    matrix = np.zeros((width, len(cells)))
    for column, cell in enumerate(cells):
        for label in [MISSING] if cell.rate == "selection_rate" else cell.labels(n_classes):
            matrix[starts[cell.attribute, label] + cell.group, column] = 1
    return matrix


@dataclass(frozen=True)
class Calibration:
    """Platt's scaling, for any number of classes: softmax(slope * log p + shift)."""

    slope: float
    shift: Floats

    def __call__(self, p: Array) -> Array:
        return softmax(float(self.slope) * namespace(p).log(p.clip(min=1e-9)) + self.shift)

    @classmethod
    def fit(cls, p: Floats, labels: Ints, weights: Floats) -> "Calibration":
        """p [n, classes] came from models that never saw these rows."""
        from scipy.optimize import minimize

        log_p, truth = np.log(p.clip(1e-9)), np.eye(p.shape[1])[labels]
        weights = weights[:, None] * len(weights) / max(weights.sum(), 1e-12)

        def loss(change: Floats) -> tuple[float, Floats]:
            """The log-loss, and a pull towards no change that only a handful of rows would notice."""
            q = softmax((1 + change[0]) * log_p + change[1:])
            value = -(weights * truth * np.log(q.clip(1e-300))).sum() + change @ change
            errors = weights * (q - truth)
            gradient = np.append((errors * log_p).sum(), errors.sum(axis=0)) + 2 * change
            return value / max(1, len(p)), gradient / max(1, len(p))

        bounds = [(-0.99, None), *[(None, None)] * p.shape[1]]
        change = minimize(loss, np.zeros(1 + p.shape[1]), jac=True, method="L-BFGS-B", bounds=bounds).x
        return cls(1 + change[0], change[1:])


@dataclass(frozen=True)
class Rule:
    gains: Floats
    """[classes]."""
    prices: Floats
    """[classes + groups, classes]: what the Lagrange multipliers charge a decision, for each posterior."""

    def scores(self, p: Array, posteriors: Array) -> Array:
        """[n, classes], of which the highest is the decision. p [n, classes] is the calibrated P(label | x)."""
        return softmax(2 * self.net_gains(p, posteriors))  # near a tie, it rises as a probability would

    def net_gains(self, p: Array, posteriors: Array) -> Array:
        return p * self.gains - posteriors @ self.prices


@dataclass(frozen=True)
class ConstrainedHead:
    """It never takes the attribute, but it does act on its own guess of it."""

    folds: list[Posteriors]
    """Their mean is taken. There are several where one's chances are too coarse to steer by."""
    calibration: Calibration
    rule: Rule
    certificate: Certificate

    def posteriors(self, x: Any) -> tuple[Array, Array]:
        """The calibrated chance of each label [n, classes], and the folds' mean posteriors."""
        posteriors = mean_posteriors(self.folds, x)
        return self.calibration(posteriors[:, : len(self.rule.gains)]), posteriors

    def answer(self, x: Any) -> tuple[Array, Array]:
        """[n, classes] each: scores of which the highest is the decision, and the calibrated chances."""
        p, posteriors = self.posteriors(x)
        return self.rule.scores(p, posteriors), p

    def to_arrays(self) -> Arrays:
        """For a head whose scorers are probes."""
        arrays = {
            "gains": self.rule.gains,
            "prices": np.ascontiguousarray(self.rule.prices),
            "calibration": np.append(self.calibration.slope, self.calibration.shift),
            "given": np.array(self.folds[0].given, np.int64),
        }
        for fold, posteriors in enumerate(self.folds):
            for number, probe in enumerate([posteriors.label, *posteriors.groups]):
                arrays |= prefixed(f"{fold}/{number}/", cast(Probe, probe).to_arrays())
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Arrays, certificate: Certificate) -> "ConstrainedHead":
        folds, given = [], arrays["given"].tolist()
        for fold in range(len({name.partition("/")[0] for name in arrays if "/" in name})):
            label, *groups = (Probe.from_arrays(below(f"{fold}/{number}/", arrays)) for number in range(1 + len(given)))
            folds.append(Posteriors(label, list(groups), given))
        calibration = Calibration(float(arrays["calibration"][0]), arrays["calibration"][1:])
        return cls(folds, calibration, Rule(arrays["gains"], arrays["prices"]), certificate)
