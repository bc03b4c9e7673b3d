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
    """One task's rates by group, resampled. Indexing by a rate's name gives it for the groups that have rows for it.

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
        """All arrays are [n], except `probabilities` [n, classes].

        A gap leaves out a group that lacks the rows for it, if that group has at most `may_leave_out` rows in all.
        """
        refuse_too_many_cells(groups, labels)
        self.labels = labels
        self.groups = groups
        self.bootstrap = bootstrap
        self.probabilities = probabilities
        self._may_leave_out = may_leave_out

        # Totals by group and class. The rows of no known group form a further, last group.
        n_groups = len(groups.names)
        n_classes = len(labels.names)
        shape = (n_groups + 1, n_classes)
        first_cell = np.where(groups.codes == MISSING, n_groups, groups.codes) * n_classes
        has_label = labels.codes != MISSING
        actual = bootstrap.totals(first_cell + labels.codes.clip(0), shape, has_label)
        hits = bootstrap.totals(first_cell + predictions, shape, labels.codes == predictions)
        predicted = bootstrap.totals(first_cell + predictions, shape, has_label)
        selected = predicted if has_label.all() else bootstrap.totals(first_cell + predictions, shape)
        self.class_rows = actual.sum(-2)
        """[1, classes]: the rows with each label, over all groups."""
        self.class_hits = hits.sum(-2)
        """[1, classes]: how many of those rows are predicted rightly."""
        cell_hits = hits[:-1, :]
        cell_rows = actual[:-1, :]

        # From here on: known groups only, and of two classes only the positive one.
        size = selected.sum(-1)[:-1, :]
        labelled = actual.sum(-1)[:-1, :]
        right = hits.sum(-1)[:-1, :]
        self._scored = slice(1 if n_classes == 2 else 0, None)
        actual, selected, predicted, hits = (x[:-1, self._scored] for x in (actual, selected, predicted, hits))
        fractions = {  # each rate's numerator, its denominator, and the words for the denominator's rows
            "accuracy": (right, labelled, "rows with a label"),
            "selection_rate": (selected, size, "rows"),
            "tpr": (hits, actual, "rows with the label {!r}"),
            "fpr": (predicted - hits, labelled - actual, "rows with a label other than {!r}"),
            "precision": (hits, predicted, "rows that are predicted as {!r}"),
        }
        self.by_group = {name: bootstrap.rate(part, whole) for name, (part, whole, _) in fractions.items()}
        """Each rate is [groups, classes], and NaN where a group has no such rows. The accuracy is [groups, 1]."""
        self.by_cell = bootstrap.rate(cell_hits, cell_rows)
        """[groups, classes]: the accuracy in each cell, for all classes."""
        self._wholes = {name: (whole.value, what) for name, (_, whole, what) in fractions.items()}
        self.left_out: set[int] = set()
        """The groups that any of the rates asked for so far has left out."""

    def __getitem__(self, name: str) -> Resampled:
        """Return one rate of the groups that have the rows for it."""
        return self.together(name)[0]

    def together(self, *names: str) -> list[Resampled]:
        """Return several rates of the groups that have the rows for all of them.

        Raises `Undefined` if another group is too large to leave out, or if fewer than two groups remain.
        """
        n_groups = len(self.groups.names)
        if names != ("accuracy",) and n_groups < 2:
            raise Undefined("there is only one group")
        lacking = self._lacking(names)
        if not lacking:
            return [self.by_group[name] for name in names]
        are_tiny = self._may_leave_out and self.groups.sizes()[list(lacking)].max() <= self._may_leave_out
        if not are_tiny or n_groups - len(lacking) < 2:
            raise Undefined(next(iter(lacking.values())))
        self.left_out |= set(lacking)
        others = np.setdiff1d(np.arange(n_groups), list(lacking))
        return [self.by_group[name][others, :] for name in names]

    def _lacking(self, names: tuple[str, ...]) -> dict[int, str]:
        """Return the groups that lack the rows for any of these rates, each with the most basic thing that it lacks."""
        checked = names if names == ("selection_rate",) else ("selection_rate", "accuracy", *names)
        lacking: dict[int, str] = {}
        for name in checked:
            counts, what = self._wholes[name]
            for group, label in np.argwhere(counts < 1e-9):
                rows = what.format(self.labels.names[self._scored][label])
                lacking.setdefault(group, f"group {self.groups.names[group]!r} has no {rows}")
        return lacking

    def overall(self, part: Resampled, whole: Resampled) -> Resampled:
        """Return part / whole, for totals of labelled rows over all groups."""
        if not self.class_rows.value.any():
            raise Undefined("no row has a label")
        return self.bootstrap.rate(part, whole)


def accuracy(rates: Rates) -> Estimate:
    return rates.overall(rates.class_hits.sum(-1), rates.class_rows.sum(-1))[0, 0].estimate()


def balanced_accuracy(rates: Rates) -> Estimate:
    recalls = rates.overall(rates.class_hits, rates.class_rows)
    absent = np.flatnonzero(rates.class_rows.value == 0)
    if len(absent):
        raise Undefined(f"no row has the label {rates.labels.names[absent[0]]!r}")
    return recalls.map(lambda x: x.mean(axis=(-2, -1))).estimate()


def majority_accuracy(rates: Rates) -> Estimate:
    """Return the accuracy of always predicting the commonest class."""
    shares = rates.overall(rates.class_rows, rates.class_rows.sum(-1))
    return shares[0, rates.class_rows.value.argmax()].estimate()


def worst_group_accuracy(rates: Rates) -> Estimate:
    """Return the accuracy in the worst cell of label and group."""
    rates.together("accuracy")  # raises unless every group has labelled rows
    return _lowest(rates.by_cell[~np.isnan(rates.by_cell.value)])


def worst_recall(rates: Rates) -> Estimate:
    """Return the lowest true-positive rate of any group and class."""
    return _lowest(rates["tpr"].map(lambda x: x.reshape(*x.shape[:-2], -1)))


def _lowest(cells: Resampled) -> Estimate:
    """Return the least of rates [cells]. A minimum is biased low, so its upper end holds for all cells at once."""
    lowest = cells.map(lambda x: x.min(axis=-1)).estimate()
    high = np.quantile(cells.draws, 1 - 0.025 / len(cells.value), axis=0).min()
    return replace(lowest, high=max(float(high), cells.value.min()))


def impact_ratio(rates: Rates) -> Estimate:
    return lowest_over_highest(rates["selection_rate"])


def task_auc(rates: Rates) -> Estimate:
    if rates.probabilities is None:
        raise Undefined("no scores were given")
    return auc(rates.labels, rates.probabilities, rates.bootstrap)


def auc(labels: Categories, probabilities: Floats, bootstrap: Bootstrap) -> Estimate:
    """Return the area under the ROC curve. With more than two classes, it is the mean of each against the rest."""
    areas = areas_by_class(labels, probabilities, bootstrap)
    if not areas:
        return Estimate(None, reason="some class has no row, or every row")
    total = sum(areas[1:], start=areas[0])
    return total.map(lambda x: x / len(areas)).estimate()


def areas_by_class(labels: Categories, probabilities: Floats, bootstrap: Bootstrap) -> list[Resampled]:
    """Return the AUC of each class against the rest, or of two classes only the second's.

    `probabilities` is [n, classes]. The list is empty if any of the areas is undefined.
    """
    known = labels.codes != MISSING
    weights = known * (1.0 if bootstrap.row_weights is None else bootstrap.row_weights)
    first = 1 if len(labels.names) == 2 else 0
    areas = []
    for label in range(first, len(labels.names)):
        positive = (labels.codes == label).astype(np.int64)
        if not weights[positive == 1].sum() > 0 or not weights[positive == 0].sum() > 0:
            return []
        # The AUC is the mean of these shares over the negative rows, and also over the positive rows (DeLong).
        shares = _shares_in_order(probabilities[:, label], positive, weights)
        totals = bootstrap.totals(positive, (2,), shares * known)
        sizes = bootstrap.totals(positive, (2,), known)
        sides = bootstrap.rate(totals, sizes)
        areas.append(Resampled(sides.value[0], sides.draws.sum(axis=1) - sides.value[0]))
    return areas


def _shares_in_order(scores: Floats, positive: Ints, weights: Floats) -> Floats:
    """Return each row's share [n] of the other side's rows with which its score is in the right order.

    `positive` [n] is 0 or 1. A tie counts half.
    """
    _, level = np.unique(scores, return_inverse=True)
    tied = np.bincount(2 * level + positive, weights, minlength=2 * level.max() + 2).reshape(-1, 2)
    below = (tied.cumsum(axis=0) - tied / 2) / tied.sum(axis=0)
    return np.where(positive, below[level, 0], 1 - below[level, 1])
