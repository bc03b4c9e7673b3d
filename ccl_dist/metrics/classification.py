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
    metrics: dict[str, Estimate]
    rates: Rates
    warnings: list[str]

    def to_dict(self) -> dict[str, Any]:
        """One task's object of metrics.json."""
        metrics = {name: estimate.to_dict() for name, estimate in self.metrics.items()}
        return metrics | {"classes": list(self.rates.labels.names), "groups": self._by_group(), "flags": self.warnings}

    def _by_group(self) -> dict[str, dict[str, Any]]:
        def cell(rate: Resampled) -> dict[str, Any]:
            return (Estimate(None, reason="no such rows") if np.isnan(rate.value) else rate.estimate()).to_dict()

        labels, groups, rates = self.rates.labels, self.rates.groups, self.rates.by_group
        by_group, first = {}, 1 if len(labels.names) == 2 else 0
        for g, group in enumerate(groups.names):
            members = labels.take(groups.codes == g)
            by_class = {
                name: {"positives": int(count)} | {key: cell(rates[key][g, c]) for key in metrics_of("group")}
                for c, (name, count) in enumerate(zip(labels.names[first:], members.sizes()[first:], strict=True))
            }
            detail = by_class[labels.names[1]] if first else {"classes": by_class}
            by_group[group] = {"rows": len(members.codes), "accuracy": cell(rates["accuracy"][g, 0])} | detail
        return by_group


def score_probabilities(labels: Categories, probabilities: Floats, groups: Categories, ids: Ints) -> Scores:
    """`score_predictions` for the likeliest class of probabilities [n, classes].

    A stray group of a few rows does not take the other groups' gaps with it. A warning names it.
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
    """All arrays are [n], but `probabilities`, which is [n, classes]."""
    rates, metrics = (
        Rates(labels, predictions, groups, Bootstrap(ids, weights=weights), probabilities, may_leave_out),
        {},
    )
    for name, metric in METRICS.items():
        if metric.compute:
            try:
                metrics[name] = metric.compute(rates)
            except Undefined as why:
                metrics[name] = Estimate(None, reason=str(why))
    flags = _constant_warnings(labels, predictions)
    if left_out := [repr(groups.names[group]) for group in sorted(rates.left_out)]:
        flags.append(warning("left-out", f"Some gaps leave out {some(left_out)}, for lack of rows to score."))
    return Scores(metrics, rates, flags)


def _constant_warnings(labels: Categories, predictions: Ints) -> list[str]:
    counts = np.bincount(predictions)
    # A label that is itself this rare may rightly be predicted this rarely.
    others, known = len(predictions) - counts.max(), labels.codes[labels.codes != MISSING]
    rarity = (known != counts.argmax()).mean() if len(known) else 1.0
    if others > min(0.01, 0.1 * rarity) * len(predictions):
        return []
    how = f"{'all but ' if others else ''}constant ({labels.names[counts.argmax()]!r})"
    return [warning("constant", f"The predictions are {how}, so small gaps say nothing about fairness.")]
