"""A task's counts and rates by group, resampled, and the metrics that are functions of them.

A gap is the largest difference between any two groups. With more than two classes, each class is taken against the
rest and the worst is reported.
"""

from dataclasses import replace

import numpy as np

from ccl_dist.core.arrays import Floats, Ints
from ccl_dist.core.errors import UserError
from ccl_dist.metrics.intervals import Bootstrap, Estimate, Resampled, lowest_over_highest
from ccl_dist.tables.categories import MISSING, Categories

MAX_CELLS = 10_000  # groups times classes


class Undefined(Exception):
    """A metric lacks the rows that it needs. The message says which."""


def refuse_too_many_cells(groups: Categories, labels: Categories) -> None:
    if len(groups.names) * len(labels.names) > MAX_CELLS:
        raise UserError(
            f"{len(groups.names)} groups times {len(labels.names)} classes is over {MAX_CELLS:,} cells. Merge some.",
            code="too-many-cells",
        )


class Rates:
    """All arguments are [n], but `probabilities`, which is [n, classes].

    A row of no known group counts in no gap. One without a label counts in the selection rates alone.
    """

    def __init__(
        self,
        labels: Categories,
        predictions: Ints,
        groups: Categories,
        bootstrap: Bootstrap,
        probabilities: Floats | None = None,
        may_leave_out: int = 0,
    ) -> None:
        """A gap goes without a group that lacks the rows for it, if that has no more than `may_leave_out` in all."""
        self._may_leave_out = may_leave_out
        refuse_too_many_cells(groups, labels)
        self.labels, self.groups, self.bootstrap, self.probabilities = labels, groups, bootstrap, probabilities
        has_label, shape = labels.codes != MISSING, (len(groups.names) + 1, len(labels.names))
        first_cell = np.where(groups.codes == MISSING, shape[0] - 1, groups.codes) * shape[1]
        actual = bootstrap.totals(first_cell + labels.codes.clip(0), shape, has_label)
        hits = bootstrap.totals(first_cell + predictions, shape, labels.codes == predictions)
        predicted = bootstrap.totals(first_cell + predictions, shape, has_label)
        selected = predicted if has_label.all() else bootstrap.totals(first_cell + predictions, shape)
        self.class_rows, self.class_hits = actual.sum(-2), hits.sum(-2)
        """[1, classes], over all groups."""
        by_cell = hits[:-1, :], actual[:-1, :]

        # From here on: known groups only, and of two classes only the positive one.
        size, labelled, right = (x.sum(-1)[:-1, :] for x in (selected, actual, hits))
        self._scored = slice(1 if shape[1] == 2 else 0, None)
        actual, selected, predicted, hits = (x[:-1, self._scored] for x in (actual, selected, predicted, hits))
        fractions = {
            "accuracy": (right, labelled, "rows with a label"),
            "selection_rate": (selected, size, "rows"),
            "tpr": (hits, actual, "rows with the label {!r}"),
            "fpr": (predicted - hits, labelled - actual, "rows with a label other than {!r}"),
            "precision": (hits, predicted, "rows that are predicted as {!r}"),
        }
        self.by_group = {name: bootstrap.rate(part, whole) for name, (part, whole, _) in fractions.items()}
        """Each [groups, classes], and NaN where a group has no such rows. The accuracy is [groups, 1]."""
        self.by_cell = bootstrap.rate(*by_cell)
        """[groups, classes]: the accuracy, for all classes."""
        self._wholes = {name: (whole.value, what) for name, (_, whole, what) in fractions.items()}
        self.left_out: set[int] = set()
        """The groups that any of the rates asked for so far has left out."""

    def __getitem__(self, name: str) -> Resampled:
        """A rate of the groups that have the rows for it."""
        return self.together(name)[0]

    def together(self, *names: str) -> list[Resampled]:
        """Several rates of the same groups, which are those that have the rows for all of them."""
        if names != ("accuracy",) and len(self.groups.names) < 2:
            raise Undefined("there is only one group")
        lacking: dict[int, str] = {}
        for each in names if names == ("selection_rate",) else ("selection_rate", "accuracy", *names):
            counts, what = self._wholes[each]
            for group, label in np.argwhere(counts < 1e-9):
                rows = what.format(self.labels.names[self._scored][label])
                lacking.setdefault(group, f"group {self.groups.names[group]!r} has no {rows}")
        if not lacking:
            return [self.by_group[name] for name in names]
        are_tiny = self._may_leave_out and self.groups.sizes()[list(lacking)].max() <= self._may_leave_out
        if not are_tiny or len(self.groups.names) - len(lacking) < 2:
            raise Undefined(next(iter(lacking.values())))
        self.left_out |= set(lacking)
        others = np.setdiff1d(np.arange(len(self.groups.names)), list(lacking))
        return [self.by_group[name][others, :] for name in names]

    def overall(self, part: Resampled, whole: Resampled) -> Resampled:
        if not self.class_rows.value.any():
            raise Undefined("no row has a label")
        return self.bootstrap.rate(part, whole)


def accuracy(rates: Rates) -> Estimate:
    return rates.overall(rates.class_hits.sum(-1), rates.class_rows.sum(-1))[0, 0].estimate()


def balanced_accuracy(rates: Rates) -> Estimate:
    recalls = rates.overall(rates.class_hits, rates.class_rows)
    for label in np.flatnonzero(rates.class_rows.value == 0):
        raise Undefined(f"no row has the label {rates.labels.names[label]!r}")
    return recalls.map(lambda x: x.mean(axis=(-2, -1))).estimate()


def majority_accuracy(rates: Rates) -> Estimate:
    return rates.overall(rates.class_rows, rates.class_rows.sum(-1))[0, rates.class_rows.value.argmax()].estimate()


def worst_group_accuracy(rates: Rates) -> Estimate:
    """Of the worst cell of label and group."""
    rates["accuracy"]  # every group must have labelled rows
    return _lowest(rates.by_cell[~np.isnan(rates.by_cell.value)])


def worst_recall(rates: Rates) -> Estimate:
    return _lowest(rates["tpr"].map(lambda x: x.reshape(*x.shape[:-2], -1)))


def _lowest(cells: Resampled) -> Estimate:
    """A minimum is biased low, so its upper end holds for all cells at once."""
    high = np.quantile(cells.draws, 1 - 0.025 / len(cells.value), axis=0).min()
    return replace(cells.map(lambda x: x.min(axis=-1)).estimate(), high=max(float(high), cells.value.min()))


def impact_ratio(rates: Rates) -> Estimate:
    return lowest_over_highest(rates["selection_rate"])


def task_auc(rates: Rates) -> Estimate:
    if rates.probabilities is None:
        raise Undefined("no scores were given")
    return auc(rates.labels, rates.probabilities, rates.bootstrap)


def auc(labels: Categories, probabilities: Floats, bootstrap: Bootstrap) -> Estimate:
    """The area under the ROC curve; with more than two classes, its mean over each class against the rest."""
    if not (areas := areas_by_class(labels, probabilities, bootstrap)):
        return Estimate(None, reason="some class has no row, or every row")
    return sum(areas[1:], areas[0]).map(lambda total: total / len(areas)).estimate()


def areas_by_class(labels: Categories, probabilities: Floats, bootstrap: Bootstrap) -> list[Resampled]:
    """Each against the rest, but of two classes only the second. It is empty if any is undefined."""
    areas, known = [], labels.codes != MISSING
    weights = known * (1.0 if bootstrap.row_weights is None else bootstrap.row_weights)
    for label in range(1 if len(labels.names) == 2 else 0, len(labels.names)):
        positive = (labels.codes == label).astype(np.int64)
        if not weights[positive == 1].sum() > 0 or not weights[positive == 0].sum() > 0:
            return []
        # Each row's share of correctly ordered pairs. The AUC is the mean of these on either side (DeLong).
        _, level = np.unique(probabilities[:, label], return_inverse=True)
        tied = np.bincount(2 * level + positive, weights, minlength=2 * level.max() + 2).reshape(-1, 2)
        below = (tied.cumsum(axis=0) - tied / 2) / tied.sum(axis=0)
        share = np.where(positive, below[level, 0], 1 - below[level, 1])
        sides = bootstrap.rate(bootstrap.totals(positive, (2,), share * known), bootstrap.totals(positive, (2,), known))
        areas.append(Resampled(sides.value[0], sides.draws.sum(axis=1) - sides.value[0]))
    return areas
