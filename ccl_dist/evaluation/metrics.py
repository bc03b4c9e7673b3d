"""Accuracy and fairness gaps of predictions, each with its interval.

A gap is the largest difference between any two groups. With more than two classes, each class is taken
against the rest and the worst is reported.

    dp      the gap in P(prediction = 1)
    eopp    the gap in the true-positive rate
    eo      eopp plus the gap in the false-positive rate, so it lies in [0, 2]

The impact ratio is the lowest group's P(prediction = 1) over the highest's.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ccl_dist.data.tables.categories import MISSING, Categories
from ccl_dist.errors import UserError
from ccl_dist.evaluation.intervals import Bootstrap, Estimate, Floats, Ints, Resampled, gap, lowest_over_highest

MAX_CELLS = 10_000  # groups times classes
NO_LABEL = "no row has a label"


@dataclass(frozen=True)
class Scores:
    """One task's figures on one set of rows."""

    figures: dict[str, Estimate]
    groups: dict[str, dict[str, Any]]
    """Each group's counts and rates."""
    classes: tuple[str, ...]
    flags: list[str]
    rates: dict[str, Resampled]
    """Each [groups, classes]; of two classes, only the positive one."""

    def to_dict(self) -> dict[str, Any]:
        figures = {name: estimate.to_dict() for name, estimate in self.figures.items()}
        return figures | {"classes": list(self.classes), "groups": self.groups, "flags": self.flags}


def refuse_too_many_cells(groups: Categories, labels: Categories) -> None:
    if len(groups.names) * len(labels.names) > MAX_CELLS:
        raise UserError(
            f"{len(groups.names)} groups times {len(labels.names)} classes is over {MAX_CELLS:,} cells. Merge some."
        )


def score_probabilities(labels: Categories, probabilities: Floats, groups: Categories, units: Ints) -> Scores:
    """`score_predictions` for the likeliest class of probabilities [n, classes]."""
    return score_predictions(labels, probabilities.argmax(axis=1), groups, units, probabilities)


def score_predictions(
    labels: Categories,
    predictions: Ints,
    groups: Categories,
    units: Ints,
    probabilities: Floats | None = None,
    weights: Floats | None = None,
) -> Scores:
    """All arrays are [n], but `probabilities`, which is [n, classes].

    A row of no known group counts in no gap. One without a label counts in the selection rates alone.
    """
    refuse_too_many_cells(groups, labels)
    bootstrap, has_label = Bootstrap(units, weights=weights), labels.codes != MISSING
    shape = (len(groups.names) + 1, len(labels.names))
    first_cell = np.where(groups.codes == MISSING, shape[0] - 1, groups.codes) * shape[1]
    actual = bootstrap.totals(first_cell + labels.codes.clip(0), shape, has_label)
    hits = bootstrap.totals(first_cell + predictions, shape, labels.codes == predictions)
    predicted = bootstrap.totals(first_cell + predictions, shape, has_label)
    selected = predicted if has_label.all() else bootstrap.totals(first_cell + predictions, shape)
    figures = _overall(actual, hits, labels.names, bootstrap)

    # From here on: known groups only, and of two classes only the positive one.
    size, labelled = _sum(selected, -1)[:-1, :], _sum(actual, -1)[:-1, :]
    accuracy = bootstrap.rate(_sum(hits, -1)[:-1, :], labelled)
    scored = slice(1 if shape[1] == 2 else 0, None)
    actual, selected, predicted, hits = (x[:-1, scored] for x in (actual, selected, predicted, hits))
    rates = {
        "selection_rate": bootstrap.rate(selected, size),
        "tpr": bootstrap.rate(hits, actual),
        "fpr": bootstrap.rate(predicted - hits, labelled - actual),
    }
    names = labels.names[scored]
    empty = _first_empty(size, "rows", groups.names, names)
    no_labels = empty or _first_empty(labelled, "rows with a label", groups.names, names)
    no_tpr = no_labels or _first_empty(actual, "rows with the label {!r}", groups.names, names)
    no_fpr = no_labels or _first_empty(labelled - actual, "rows with a label other than {!r}", groups.names, names)
    figures |= {
        "auc": Estimate(None, reason="no scores were given")
        if probabilities is None
        else auc(labels, probabilities, bootstrap),
        "worst_group_accuracy": _unless(no_labels, lambda: _worst(accuracy)),
        "dp": _unless(empty, lambda: gap(rates["selection_rate"])),
        "impact_ratio": _unless(empty, lambda: lowest_over_highest(rates["selection_rate"])),
        "eo": _unless(no_tpr or no_fpr, lambda: gap(rates["tpr"], rates["fpr"])),
        "eopp": (tpr_gap := _unless(no_tpr, lambda: gap(rates["tpr"]))),
        "tpr_gap": tpr_gap,
        "fpr_gap": _unless(no_fpr, lambda: gap(rates["fpr"])),
    }
    rates["precision"] = bootstrap.rate(hits, predicted)
    by_group = _by_group(labels, groups, accuracy, rates)
    return Scores(figures, by_group, labels.names, _flags(labels, predictions), rates)


def _overall(actual: Resampled, hits: Resampled, classes: tuple[str, ...], bootstrap: Bootstrap) -> dict[str, Estimate]:
    """From counts [groups, classes]."""
    class_rows, class_hits = _sum(actual, -2), _sum(hits, -2)
    if not class_rows.value.any():
        return dict.fromkeys(("accuracy", "balanced_accuracy", "majority_accuracy"), Estimate(None, reason=NO_LABEL))
    absent = next((f"no row has the label {classes[c]!r}" for c in np.flatnonzero(class_rows.value == 0)), None)
    return {
        "accuracy": bootstrap.rate(_sum(class_hits, -1), _sum(class_rows, -1))[0, 0].estimate(),
        "balanced_accuracy": _unless(absent, lambda: _mean(bootstrap.rate(class_hits, class_rows)).estimate()),
        "majority_accuracy": bootstrap.rate(class_rows, _sum(class_rows, -1))[0, class_rows.value.argmax()].estimate(),
    }


def _by_group(
    labels: Categories, groups: Categories, accuracy: Resampled, rates: dict[str, Resampled]
) -> dict[str, dict[str, Any]]:
    def cell(rate: Resampled) -> dict[str, Any]:
        return _unless("no such rows" if np.isnan(rate.value) else None, rate.estimate).to_dict()

    by_group, first = {}, 1 if len(labels.names) == 2 else 0
    for g, group in enumerate(groups.names):
        own = labels.take(groups.codes == g)
        by_class = {
            name: {"positives": int(count)} | {key: cell(rate[g, c]) for key, rate in rates.items()}
            for c, (name, count) in enumerate(zip(labels.names[first:], own.sizes()[first:], strict=True))
        }
        detail = by_class[labels.names[1]] if first else {"classes": by_class}
        by_group[group] = {"rows": len(own.codes), "accuracy": cell(accuracy[g, 0])} | detail
    return by_group


def auc(labels: Categories, probabilities: Floats, bootstrap: Bootstrap) -> Estimate:
    """The area under the ROC curve; with more than two classes, its mean over each class against the rest."""
    areas, known = [], labels.codes != MISSING
    weights = known * (1.0 if bootstrap.row_weights is None else bootstrap.row_weights)
    for label in range(1 if len(labels.names) == 2 else 0, len(labels.names)):
        positive = (labels.codes == label).astype(np.int64)
        if not weights[positive == 1].sum() > 0 or not weights[positive == 0].sum() > 0:
            return Estimate(None, reason=f"no row, or every row, is {labels.names[label]!r}")
        # Each row's share of correctly ordered pairs. The AUC is the mean of these on either side (DeLong).
        _, level = np.unique(probabilities[:, label], return_inverse=True)
        tied = np.bincount(2 * level + positive, weights, minlength=2 * level.max() + 2).reshape(-1, 2)
        below = (tied.cumsum(axis=0) - tied / 2) / tied.sum(axis=0)
        share = np.where(positive, below[level, 0], 1 - below[level, 1])
        sides = bootstrap.rate(bootstrap.totals(positive, (2,), share * known), bootstrap.totals(positive, (2,), known))
        areas.append(Resampled(sides.value[0], sides.draws.sum(axis=1) - sides.value[0]))
    return sum(areas[1:], areas[0]).map(lambda total: total / len(areas)).estimate()


def _sum(x: Resampled, axis: int) -> Resampled:
    return x.map(lambda values: values.sum(axis=axis, keepdims=True))


def _mean(x: Resampled) -> Resampled:
    return x.map(lambda values: values.mean(axis=(-2, -1)))


def _worst(accuracy: Resampled) -> Estimate:
    """The least of accuracy [groups, 1]. A minimum is biased low, so its upper end holds for all groups at once."""
    worst = accuracy.map(lambda values: values.min(axis=(-2, -1))).estimate()
    high = np.quantile(accuracy.draws, 1 - 0.025 / len(accuracy.value), axis=0).min()
    return replace(worst, high=max(float(high), accuracy.value.min()))


def _unless(reason: str | None, compute: Callable[[], Estimate]) -> Estimate:
    return Estimate(None, reason=reason) if reason else compute()


def _first_empty(counts: Resampled, what: str, groups: tuple[str, ...], classes: tuple[str, ...]) -> str | None:
    return next(
        (f"group {groups[g]!r} has no {what.format(classes[c])}" for g, c in np.argwhere(counts.value < 1e-9)), None
    )


def _flags(labels: Categories, predictions: Ints) -> list[str]:
    counts = np.bincount(predictions)
    # A label that is itself this rare may rightly be predicted this rarely.
    others = len(predictions) - counts.max()
    known = labels.codes[labels.codes != MISSING]
    rarity = (known != counts.argmax()).mean() if len(known) else 1.0
    if others > min(0.01, 0.1 * rarity) * len(predictions):
        return []
    return [
        f"The predictions are {'all but ' if others else ''}constant ({labels.names[counts.argmax()]!r}), so small "
        "gaps say nothing about fairness."
    ]
