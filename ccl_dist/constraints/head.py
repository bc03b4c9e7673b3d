"""The predictor that is certified and served: estimates of a row's label and group, and a rule on those.

The estimates are the posteriors [n, classes + groups]. Their first columns are P(label | x). Then comes a column for
each group of each question, where a question asks for one attribute's group among the rows of one label, or of any.
The formulas take numpy arrays and torch tensors alike.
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

MAX_GROUP_ROWS = 40_000  # a guess of the group gains little from more rows


class Scorer(Protocol):
    """A fitted model of the label or of the group."""

    def probabilities(self, x: Any) -> Floats:
        """Return the probability of each class: [n, classes]."""


Learner = Callable[[Ints, Ints, int], Scorer]
"""Fits a scorer, given the positions of rows, their targets and the number of classes.

The targets may be few, or all alike.
"""


@dataclass(frozen=True)
class Posteriors:
    """The models that estimate a row's label and its groups."""

    label: Scorer
    groups: list[Scorer]
    """One model of the groups for each of the `questions`, in their order."""
    given: list[int]
    """For each model of the groups, the label of the rows that it was fitted on, or MISSING for rows of any label."""

    def __call__(self, x: Any) -> Array:
        """Return [n, classes + groups]: P(label | x), and then each question's P(group | x) or P(label, group | x)."""
        of_labels = self.label.probabilities(x)
        parts = [of_labels]
        for scorer, label in zip(self.groups, self.given, strict=True):
            of_groups = scorer.probabilities(x)
            parts.append(of_groups if label == MISSING else of_groups * of_labels[:, label, None])
        return namespace(of_labels).concatenate(parts, axis=1)


def mean_posteriors(models: list[Posteriors], x: Any) -> Array:
    return sum(model(x) for model in models) / len(models)


def questions(constraints: Constraints, annotations: Annotations) -> list[tuple[str, int]]:
    """List the models of the groups that the limits need, as pairs of an attribute and a label.

    Each model estimates the attribute's groups among the rows of that label. MISSING stands for rows of any label.
    """
    labels = [MISSING] if "selection_rate" in constraints.rates else []
    if "tpr" in constraints.rates:  # every limit on the fpr is one on the tpr too
        labels += range(len(annotations.labels.names))
    return [(attribute, label) for attribute in annotations.attributes for label in labels]


def fit_posteriors(
    learn: Learner, rows: Ints, constraints: Constraints, annotations: Annotations, learn_label: Learner | None = None
) -> Posteriors:
    """Fit the models of the groups and of the label on `rows`, which must be in random order.

    `learn` fits all of them, unless the label has a `learn_label` of its own.
    """
    labels = annotations.labels
    group_scorers = []
    given = []
    for attribute, label in questions(constraints, annotations):
        groups = annotations.attributes[attribute]
        is_usable = groups.codes[rows] != MISSING
        if label != MISSING:
            is_usable &= labels.codes[rows] == label
        chosen = rows[is_usable][:MAX_GROUP_ROWS]
        group_scorers.append(learn(chosen, groups.codes[chosen], len(groups.names)))
        given.append(label)

    labelled = rows[labels.codes[rows] != MISSING]
    label_scorer = (learn_label or learn)(labelled, labels.codes[labelled], len(labels.names))
    return Posteriors(label_scorer, group_scorers, given)


def membership(cells: list[Cell], constraints: Constraints, annotations: Annotations) -> Floats:
    """Return the matrix [classes + groups, cells] that turns a row's posteriors into its chance of each cell.

    A cell is one group's rows that are behind a rate. Its column has ones at the posteriors that add up to it.
    """
    n_classes = len(annotations.labels.names)
    starts = {}  # where each question's part of the posteriors begins
    width = n_classes
    for attribute, label in questions(constraints, annotations):
        starts[attribute, label] = width
        width += len(annotations.attributes[attribute].names)
    matrix = np.zeros((width, len(cells)))
    for column, cell in enumerate(cells):
        labels = [MISSING] if cell.rate == "selection_rate" else cell.labels(n_classes)
        for label in labels:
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
        """Fit the scaling to probabilities p [n, classes], which must come from models that never saw these rows."""
        from scipy.optimize import minimize

        n_classes = p.shape[1]
        log_p = np.log(p.clip(1e-9))
        truth = np.eye(n_classes)[labels]
        weights = weights[:, None] * len(weights) / max(weights.sum(), 1e-12)  # [n, 1], with a mean of 1

        def loss(change: Floats) -> tuple[float, Floats]:
            """Return the log-loss and its gradient, for a `change` [1 + classes] to the slope and the shifts.

            A penalty pulls towards no change. It is so weak that it matters only if there are a handful of rows.
            """
            calibrated = softmax((1 + change[0]) * log_p + change[1:])
            value = -(weights * truth * np.log(calibrated.clip(1e-300))).sum() + change @ change
            errors = weights * (calibrated - truth)  # [n, classes]: the log-loss's gradient in the logits
            gradient = np.append((errors * log_p).sum(), errors.sum(axis=0)) + 2 * change
            return value / max(1, len(p)), gradient / max(1, len(p))

        bounds = [(-0.99, None), *[(None, None)] * n_classes]  # the slope stays positive
        change = minimize(loss, np.zeros(1 + n_classes), jac=True, method="L-BFGS-B", bounds=bounds).x
        return cls(1 + change[0], change[1:])


@dataclass(frozen=True)
class Rule:
    """Decides for the class with the highest expected gain, less a price that steers the groups' rates."""

    gains: Floats
    """[classes]: what a right decision for each class is worth."""
    prices: Floats
    """[classes + groups, classes]: `posteriors @ prices` is the price of deciding for each class. solver.py sets it."""

    def scores(self, p: Array, posteriors: Array) -> Array:
        """Return scores [n, classes] whose highest is the decision. p [n, classes] is the calibrated P(label | x)."""
        return softmax(2 * self.net_gains(p, posteriors))  # near a tie, it rises as a probability would

    def net_gains(self, p: Array, posteriors: Array) -> Array:
        """Return each decision's expected gain less its price: [n, classes]."""
        return p * self.gains - posteriors @ self.prices


@dataclass(frozen=True)
class ConstrainedHead:
    """A classifier that keeps to fairness limits. It never takes the attribute, but does act on its own guess of it."""

    folds: list[Posteriors]
    """The models whose posteriors are averaged.

    There is one, unless it gives many rows the very same answer. Then several are fitted on random halves of the rows.
    """
    calibration: Calibration
    rule: Rule
    certificate: Certificate

    def posteriors(self, x: Any) -> tuple[Array, Array]:
        """Return the calibrated chance of each label [n, classes], and the mean posteriors [n, classes + groups]."""
        posteriors = mean_posteriors(self.folds, x)
        n_classes = len(self.rule.gains)
        return self.calibration(posteriors[:, :n_classes]), posteriors

    def answer(self, x: Any) -> tuple[Array, Array]:
        """Return scores whose highest is the decision, and the calibrated chances. Both are [n, classes]."""
        p, posteriors = self.posteriors(x)
        return self.rule.scores(p, posteriors), p

    def to_arrays(self) -> Arrays:
        """Return the head as named arrays for storing. All of its scorers must be probes."""
        arrays = {
            "gains": self.rule.gains,
            "prices": np.ascontiguousarray(self.rule.prices),
            "calibration": np.append(self.calibration.slope, self.calibration.shift),
            "given": np.array(self.folds[0].given, np.int64),
        }
        # A probe's arrays are named "fold/number/...". Number 0 is the label's probe, and the groups' follow.
        for fold, posteriors in enumerate(self.folds):
            for number, probe in enumerate([posteriors.label, *posteriors.groups]):
                arrays |= prefixed(f"{fold}/{number}/", cast(Probe, probe).to_arrays())
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Arrays, certificate: Certificate) -> "ConstrainedHead":
        """Undo `to_arrays`, which names each probe's arrays "fold/number/...". The certificate is stored apart."""
        given = arrays["given"].tolist()
        n_folds = len({name.partition("/")[0] for name in arrays if "/" in name})
        folds = []
        for fold in range(n_folds):
            probes = [Probe.from_arrays(below(f"{fold}/{number}/", arrays)) for number in range(1 + len(given))]
            folds.append(Posteriors(label=probes[0], groups=list(probes[1:]), given=given))
        calibration = Calibration(float(arrays["calibration"][0]), arrays["calibration"][1:])
        return cls(folds, calibration, Rule(arrays["gains"], arrays["prices"]), certificate)
