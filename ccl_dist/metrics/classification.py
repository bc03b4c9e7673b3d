"""Every metric of one task's predictions, overall and by group."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ccl_dist.core.arrays import Floats, Ints
from ccl_dist.core.errors import some, warning
from ccl_dist.metrics.intervals import Bootstrap, Estimate, Resampled
from ccl_dist.metrics.rates import Rates, Undefined
from ccl_dist.metrics.registry import METRICS, metrics_of
from ccl_dist.tables.categories import FEW_PEOPLE, MISSING, Categories


@dataclass(frozen=True)
class Scores:
    """One task's metrics, the rates by group that they come from, and any warnings about them."""

    metrics: dict[str, Estimate]
    rates: Rates
    warnings: list[str]

    def to_dict(self) -> dict[str, Any]:
        """Return one task's object of metrics.json."""
        metrics = {name: estimate.to_dict() for name, estimate in self.metrics.items()}
        return metrics | {"classes": list(self.rates.labels.names), "groups": self._by_group(), "flags": self.warnings}

    def _by_group(self) -> dict[str, dict[str, Any]]:
        """Return each group's rows, accuracy and rates. With more than two classes, the rates go under "classes"."""
        labels = self.rates.labels
        groups = self.rates.groups
        rates = self.rates.by_group
        is_binary = len(labels.names) == 2
        first_scored = 1 if is_binary else 0  # of two classes, only the second, positive one has rates
        by_group = {}
        for code, group in enumerate(groups.names):
            group_labels = labels.take(groups.codes == code)
            positives = group_labels.sizes()[first_scored:]  # [scored classes]: the group's rows with each label
            by_class = {}
            for position, name in enumerate(labels.names[first_scored:]):
                class_rates = {key: _rate_as_dict(rates[key][code, position]) for key in metrics_of("group")}
                by_class[name] = {"positives": int(positives[position])} | class_rates
            detail = by_class[labels.names[1]] if is_binary else {"classes": by_class}
            accuracy = _rate_as_dict(rates["accuracy"][code, 0])
            by_group[group] = {"rows": len(group_labels.codes), "accuracy": accuracy} | detail
        return by_group


def _rate_as_dict(rate: Resampled) -> dict[str, Any]:
    estimate = Estimate(None, reason="no such rows") if np.isnan(rate.value) else rate.estimate()
    return estimate.to_dict()


def score_probabilities(labels: Categories, probabilities: Floats, groups: Categories, ids: Ints) -> Scores:
    """Predict each row's likeliest class from probabilities [n, classes], and score that as `score_predictions` does.

    A stray group of under `FEW_PEOPLE` rows is left out of the gaps, with a warning: see `Rates`.
    """
    predictions = probabilities.argmax(axis=1)
    return score_predictions(labels, predictions, groups, ids, probabilities, may_leave_out=FEW_PEOPLE - 1)


def score_predictions(
    labels: Categories,
    predictions: Ints,
    groups: Categories,
    ids: Ints,
    probabilities: Floats | None = None,
    weights: Floats | None = None,
    may_leave_out: int = 0,
) -> Scores:
    """Compute every metric of a task, with its interval. All arrays are [n], except `probabilities` [n, classes].

    `predictions` are positions in `labels.names`, and only the AUC uses the probabilities. Rows with equal `ids` are
    one person's, and are resampled together. A gap may leave out a group of at most `may_leave_out` rows.
    """
    bootstrap = Bootstrap(ids, weights=weights)
    rates = Rates(labels, predictions, groups, bootstrap, probabilities=probabilities, may_leave_out=may_leave_out)
    metrics = {}
    for name, metric in METRICS.items():
        if metric.compute:  # only a task's metrics have this
            try:
                metrics[name] = metric.compute(rates)
            except Undefined as why:
                metrics[name] = Estimate(None, reason=str(why))
    flags = _constant_warnings(labels, predictions)
    if rates.left_out:
        left_out = [repr(groups.names[group]) for group in sorted(rates.left_out)]
        flags.append(warning("left-out", f"Some gaps leave out {some(left_out)}, for lack of rows to score."))
    return Scores(metrics, rates, flags)


def _constant_warnings(labels: Categories, predictions: Ints) -> list[str]:
    """Return a warning if all, or nearly all, predictions are one class."""
    counts = np.bincount(predictions)
    commonest = counts.argmax()
    n_others = len(predictions) - counts.max()
    # A label that is itself this rare may rightly be predicted this rarely.
    known = labels.codes[labels.codes != MISSING]
    share_of_other_labels = (known != commonest).mean() if len(known) else 1.0
    negligible_share = min(0.01, 0.1 * share_of_other_labels)
    if n_others > negligible_share * len(predictions):
        return []
    how = "all but constant" if n_others else "constant"
    text = f"The predictions are {how} ({labels.names[commonest]!r}), so small gaps say nothing about fairness."
    return [warning("constant", text)]
