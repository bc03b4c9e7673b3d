"""A task's counts and rates by group, resampled, and the metrics that are functions of them.

A gap is the largest difference between any two groups. With more than two classes, each class is taken against the
rest and the worst is reported. Of two classes, only the second, positive one is scored.

A rate is one of a group's accuracy, selection rate (the share of its rows that are predicted as a class), tpr, fpr and
precision. A `Resampled` is an array's `value` with its bootstrap `draws`, and its `sum` keeps the axis at length 1.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from ccl_dist.core.arrays import Floats, Ints
from ccl_dist.core.errors import UserError
from ccl_dist.metrics.intervals import Bootstrap, Estimate, Resampled, lowest_over_highest
from ccl_dist.tables.categories import MISSING, Categories

MAX_CELLS = 10_000  # groups times classes
STRAY_SHARE = 0.01  # of all rows. A few rows' rates lie near 0 or 1, and would stand in for every gap.


class Undefined(Exception):
    """A metric lacks the rows that it needs. The message says which."""


def refuse_too_many_cells(groups: Categories, labels: Categories) -> None:
    if len(groups.names) * len(labels.names) > MAX_CELLS:
        raise UserError(
            f"{len(groups.names)} groups times {len(labels.names)} classes is over {MAX_CELLS:,} cells. Merge some.",
            code="too-many-cells",
        )


class Rates:
    """One task's rates by group, resampled. `rates["tpr"]` gives that rate for the groups that have rows for it.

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
        """All arrays are [n], except `probabilities` [n, classes]. `predictions` are positions in `labels.names`.

        A gap leaves out a group of at most `may_leave_out` rows, if that group lacks the rows for the gap or has a
        negligible share of all rows.
        """
        refuse_too_many_cells(groups, labels)
        self.labels = labels
        self.groups = groups
        self.bootstrap = bootstrap
        self.probabilities = probabilities
        sizes = groups.sizes()
        self._may_leave_out = may_leave_out
        is_stray = (sizes <= may_leave_out) & (sizes < STRAY_SHARE * sizes.sum()) & (sizes > 0)
        self._strays = set(np.flatnonzero(is_stray).tolist())

        # Totals by group and class. The rows of no known group form a further, last group.
        n_groups = len(groups.names)
        n_classes = len(labels.names)
        shape = (n_groups + 1, n_classes)
        group_offset = np.where(groups.codes == MISSING, n_groups, groups.codes) * n_classes
        by_label = group_offset + labels.codes.clip(0)  # [n]: each row's flat index in `shape`, by its label
        by_prediction = group_offset + predictions  # [n]: the same by its prediction
        has_label = labels.codes != MISSING
        actual = bootstrap.totals(by_label, shape, amounts=has_label)
        hits = bootstrap.totals(by_prediction, shape, amounts=labels.codes == predictions)
        # `predicted` counts the predictions for labelled rows, and `selected` those for all rows.
        predicted = bootstrap.totals(by_prediction, shape, amounts=has_label)
        selected = predicted if has_label.all() else bootstrap.totals(by_prediction, shape)
        self.class_rows = actual.sum(-2)
        """[1, classes]: the rows with each label, over all groups."""
        self.class_hits = hits.sum(-2)
        """[1, classes]: how many of those rows are predicted rightly."""
        cell_hits = hits[:-1, :]
        cell_rows = actual[:-1, :]

        # From here on: known groups only, and of two classes only the positive one.
        size = selected.sum(-1)[:-1, :]  # [groups, 1], as are the next two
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
        """Each rate is [groups, scored classes], and NaN where its denominator is 0. The accuracy is [groups, 1]."""
        self.by_cell = bootstrap.rate(cell_hits, cell_rows)
        """[groups, classes]: the accuracy in each cell, for all classes."""
        self._denominators = {name: (whole.value, words) for name, (_, whole, words) in fractions.items()}
        self.left_out: set[int] = set()
        """The groups that any of the rates asked for so far has left out."""

    def __getitem__(self, name: str) -> Resampled:
        """Return one rate of the groups that have the rows for it."""
        return self.together(name)[0]

    def together(self, *names: str) -> list[Resampled]:
        """Return several rates of the groups that have the rows for all of them, and add other groups to `left_out`.

        Raises `Undefined` if one of those other groups is too large to leave out, or if fewer than two groups remain.
        """
        n_groups = len(self.groups.names)
        if names != ("accuracy",) and n_groups < 2:
            raise Undefined("there is only one group")
        lacking = self._lacking(names)
        can_be_left_out = self._may_leave_out and (self.groups.sizes()[list(lacking)] <= self._may_leave_out).all()
        if lacking and (not can_be_left_out or n_groups - len(lacking) < 2):
            raise Undefined(next(iter(lacking.values())))
        kept = self.kept_without(lacking)
        return [self.by_group[name][kept, :] if len(kept) < n_groups else self.by_group[name] for name in names]

    def kept_without(self, lacking: Collection[int] = ()) -> Ints:
        """Return the groups that count, and add the `lacking` to `left_out`. Strays go too, if two groups stay."""
        groups = set(range(len(self.groups.names)))
        left_out = {*lacking, *self._strays}
        if len(groups - left_out) < 2:
            left_out = set(lacking)
        self.left_out |= left_out
        return np.array(sorted(groups - left_out))

    def _lacking(self, names: tuple[str, ...]) -> dict[int, str]:
        """Map the position of each group that lacks the rows for any of these rates to a sentence that says so."""
        # The most basic lack is named. The selection rate shows if there are no rows, and the accuracy if no labels.
        checked = names if names == ("selection_rate",) else ("selection_rate", "accuracy", *names)
        lacking: dict[int, str] = {}
        for name in checked:
            counts, words = self._denominators[name]
            for group, label in np.argwhere(counts < 1e-9):
                rows = words.format(self.labels.names[self._scored][label])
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
    cells = rates.by_cell[rates.kept_without(), :]
    return _lowest(cells[~np.isnan(cells.value)])


def worst_recall(rates: Rates) -> Estimate:
    """Return the lowest true-positive rate of any group and class."""
    recalls = rates["tpr"].map(lambda x: x.reshape(*x.shape[:-2], -1))  # [groups * scored classes]
    return _lowest(recalls)


def _lowest(cells: Resampled) -> Estimate:
    """Return the least of rates [cells]. A minimum is biased low, so its upper end holds for all cells at once."""
    lowest = cells.map(lambda x: x.min(axis=-1)).estimate()
    risk_of_each = 0.025 / len(cells.value)
    high = np.quantile(cells.draws, 1 - risk_of_each, axis=0).min()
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
    first_scored = 1 if len(labels.names) == 2 else 0
    areas = []
    for label in range(first_scored, len(labels.names)):
        positive = (labels.codes == label).astype(np.int64)
        if not weights[positive == 1].sum() > 0 or not weights[positive == 0].sum() > 0:
            return []
        # The AUC is the mean of these shares over the negative rows, and also over the positive rows (DeLong).
        shares = _shares_in_order(probabilities[:, label], positive, weights)
        totals = bootstrap.totals(positive, (2,), amounts=shares * known)
        sizes = bootstrap.totals(positive, (2,), amounts=known)
        mean_by_side = bootstrap.rate(totals, sizes)  # [2]: over the negative rows, and over the positive rows
        area = mean_by_side.value[0]
        # Both sides' errors add up in a draw: area + (negatives' mean - area) + (positives' mean - area).
        areas.append(Resampled(area, draws=mean_by_side.draws.sum(axis=1) - area))
    return areas


def _shares_in_order(scores: Floats, positive: Ints, weights: Floats) -> Floats:
    """Return shares [n]: for a positive row, of the negative rows that score lower, and the reverse for a negative row.

    `positive` [n] is each row's side, 0 or 1. A tie counts half.
    """
    _, level = np.unique(scores, return_inverse=True)  # [n]: each row's position among the sorted, distinct scores
    level_and_side = 2 * level + positive  # [n]: each row's flat index in [levels, 2]
    # Both are [levels, 2]: each side's weight at a level, and the share of its weight that lies below that level.
    weight_at = np.bincount(level_and_side, weights, minlength=2 * level.max() + 2).reshape(-1, 2)
    share_below = (weight_at.cumsum(axis=0) - weight_at / 2) / weight_at.sum(axis=0)
    return np.where(positive, share_below[level, 0], 1 - share_below[level, 1])
