"""The registry of metrics. Runs, audits, rules and reports all take theirs from here."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from ccl_dist.metrics.intervals import Estimate, gap
from ccl_dist.metrics.rates import (
    Rates,
    accuracy,
    balanced_accuracy,
    impact_ratio,
    majority_accuracy,
    task_auc,
    worst_group_accuracy,
    worst_recall,
)

Kind = Literal["task", "embedding", "group", "leakage", "clustering"]
"""What a metric describes: a task's predictions, how an embedding is arranged, one group, an attacker, or clusters."""


@dataclass(frozen=True)
class Metric:
    """How one metric is computed, compared and printed."""

    title: str
    compute: Callable[[Rates], Estimate] | None = None
    """Computes a task's metric, and may raise `Undefined`. Metrics of other kinds are computed in their own modules."""
    kind: Kind = "task"
    lower_is_better: bool = False
    in_per_cent: bool = False
    """Whether it is printed in per cent. It is always stored as a fraction."""
    greatest: float = 1.0
    """The greatest value that it can have."""
    rates: tuple[str, ...] = ()
    """The rates that it compares between groups."""
    meaning: str = ""
    """A definition for reports, which completes the sentence "dp is ..."."""

    @property
    def heading(self) -> str:
        return f"{self.title} %" if self.in_per_cent else self.title

    def number(self, value: float, signed: bool = False) -> str:
        """Write a value of the metric. With `signed`, as for a difference, a positive one has a plus in front."""
        sign = "+" if signed else ""
        return f"{100 * value:{sign}.1f}" if self.in_per_cent else f"{value:{sign}.3f}"

    def interval(self, estimate: Estimate | dict[str, Any], signed: bool = False) -> str:
        """Write an estimate, or its dict, as "value [low, high]"."""
        ends = estimate.to_dict() if isinstance(estimate, Estimate) else estimate
        if ends["value"] is None:
            return "undefined"
        value, low, high = (self.number(ends[end], signed) for end in ("value", "low", "high"))
        return f"{value} [{low}, {high}]"


def _gap(title: str, names: tuple[str, ...], meaning: str = "") -> Metric:
    """Define the metric that sums the gaps between groups in the rates with these `names`."""

    def compute(rates: Rates) -> Estimate:
        return gap(*rates.together(*names))

    return Metric(title, compute, lower_is_better=True, greatest=len(names), rates=names, meaning=meaning)


def _leakage(attacker: str) -> Metric:
    return Metric(f"leakage, {attacker}", kind="leakage", lower_is_better=True)


_ATTACKERS = {"linear": "linear", "nonlinear": "MLP", "kernel": "kernel", "trees": "trees", "forest": "forest"}
METRICS = {
    "accuracy": Metric("accuracy", accuracy, in_per_cent=True),
    "balanced_accuracy": Metric("balanced accuracy", balanced_accuracy, in_per_cent=True),
    "auc": Metric("AUC", task_auc),
    "worst_group_accuracy": Metric("worst-cell accuracy", worst_group_accuracy, in_per_cent=True),
    "majority_accuracy": Metric("majority-class accuracy", majority_accuracy, in_per_cent=True),
    "dp": _gap(
        "dp",
        ("selection_rate",),
        "the largest gap between groups in the share of positive predictions (demographic parity)",
    ),
    "impact_ratio": Metric("impact ratio", impact_ratio, rates=("selection_rate",)),
    "eo": _gap(
        "eo", ("tpr", "fpr"), "the gap in the true-positive rate plus that in the false-positive rate (equalised odds)"
    ),
    "eopp": _gap("eopp", ("tpr",), "the gap in the true-positive rate (equal opportunity)"),
    "fpr_gap": _gap("false-positive gap", ("fpr",)),
    "worst_recall": Metric("worst group's recall", worst_recall, rates=("tpr",)),
    "robustness_index": Metric("robustness index", kind="embedding"),
    "tied_accuracy": Metric("tied heads' accuracy", kind="embedding", in_per_cent=True),
    "selection_rate": Metric("selection rate", kind="group"),
    "tpr": Metric("true-positive rate", kind="group"),
    "fpr": Metric("false-positive rate", kind="group"),
    "precision": Metric("precision", kind="group"),
    "worst_auc": _leakage("worst attacker"),
    **{f"{kind}_auc": _leakage(title) for kind, title in _ATTACKERS.items()},
    **{f"{kind}_unseen_auc": _leakage(f"{title} on unseen rows") for kind, title in _ATTACKERS.items()},
    "worst_r2": _leakage("worst attacker's R2"),
    **{f"{kind}_r2": _leakage(f"{title} R2") for kind, title in _ATTACKERS.items()},
    **{f"{kind}_unseen_r2": _leakage(f"{title} R2 on unseen rows") for kind, title in _ATTACKERS.items()},
    **{name: Metric(name, kind="clustering", in_per_cent=True) for name in ("acc", "nmi")},
    **{name: Metric(name, kind="clustering") for name in ("balance", "mnce")},
    **{name: Metric(name, kind="clustering", lower_is_better=True) for name in ("di", "conf_diff", "eod")},
}
HEADLINE = ("accuracy", "dp", "eo", "eopp")
"""The metrics that summaries show."""


def metrics_of(*kinds: Kind) -> list[str]:
    """Return the names of the metrics of these kinds, in the registry's order."""
    return [name for name, metric in METRICS.items() if metric.kind in kinds]


ABOUT_GAPS = " ".join(f"{name} is {metric.meaning}." for name, metric in METRICS.items() if metric.meaning)
ABOUT_ROBUSTNESS = (
    "The robustness index looks at each row's nearest rows that share either its class or its group, and is the share "
    "of them that have its class: 1 is best. A tied head learnt each class from some groups only, and is asked about "
    "the others."
)
ABOUT_CLUSTERS = (
    "acc and nmi compare the clusters with the label, which training never saw. balance is the least ratio of two "
    "groups' counts in a cluster, and mnce the least share of the groups' entropy that a cluster keeps: higher is "
    "fairer. di, conf_diff and eod are the largest differences between groups in a cluster's share, in the mean "
    "confidence and, averaged over classes, in recall: lower is fairer."
)
