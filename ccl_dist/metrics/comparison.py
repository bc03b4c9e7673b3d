"""Methods over seeds: means and paired differences, and the rules by which a result passes or is selected.

An `Estimate` is one run's value of a metric, with a 95% interval from resampling its rows. Runs on the same rows are
resampled alike, so their `draws` can be subtracted one by one.
"""

import math
import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from ccl_dist.core.arrays import Floats
from ccl_dist.core.errors import UserError, code_of, did_you_mean
from ccl_dist.metrics.intervals import Estimate
from ccl_dist.metrics.registry import METRICS, metrics_of

DEGENERATE = ("constant", "collapsed", "one-cluster", "empty", "nearly-empty")
NO_DIFFERENCE = "no detectable difference"
_RULE = re.compile(r"\s*(\w+)(?:\.(value|low|high))?\s*(>=|<=|>|<)\s*(\d*\.?\d+)\s*")  # as in "dp.high<=0.1"
_RELATIONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
NEAR = 0.01
"""How much accuracy a selection gives up for a smaller dp, if no rule is stated."""


@dataclass(frozen=True)
class Difference:
    """The difference in one metric between two methods, and what it says of the first."""

    estimate: Estimate
    verdict: str
    """`better`, `worse`, `no detectable difference`, `undefined`, or `not meaningful` for a degenerate model."""


def mean_over_seeds(estimates: Sequence[Estimate], metric: str) -> Estimate:
    """Return the mean of one metric over runs on the same test rows. It is undefined if it is so in any run.

    Its interval allows for the sampling of the rows, and for the spread between the seeds.
    """
    for estimate in estimates:
        if estimate.value is None:
            return estimate
    values = np.array([[estimate.value, estimate.low, estimate.high] for estimate in estimates], dtype=float)
    value, low, high = values.mean(axis=0)
    by_seed = values[:, 0]
    # Every run saw the same rows, so that part of the uncertainty does not shrink with more seeds. Each side of the
    # runs' mean interval is 1.96 of its standard errors.
    below = _margin(row_variance=((value - low) / 1.96) ** 2, by_seed=by_seed)
    above = _margin(row_variance=((high - value) / 1.96) ** 2, by_seed=by_seed)
    # Verdicts ask whether the lower end is above 0, so rounding must leave no trace there.
    low = max(0.0, round(value - below, 12))
    high = min(value + above, METRICS[metric].greatest)
    # An estimate of leakage may name the group that is recovered best. The mean does so if all runs agree.
    group = estimates[0].group if len({estimate.group for estimate in estimates}) == 1 else None
    return Estimate(value, low, high, group=group, rows=estimates[0].rows)


def show_degeneracy(warnings: Iterable[str]) -> bool:
    """Tell whether any warning says that predictions are constant, or that an embedding or a clustering has collapsed.

    The first formats gave their warnings no code, and warned of little else.
    """
    return any(code_of(line) in (*DEGENERATE, None) for line in warnings)


def difference(
    metric: str, ours: Sequence[Estimate], theirs: Sequence[Estimate], degenerate: bool = False
) -> Difference:
    """Return the mean of ours[i] minus theirs[i], for runs that share seed i and their test rows.

    A `degenerate` model, whose predictions are constant or whose embedding has collapsed, has small gaps for
    no good reason, so they get no verdict.
    """
    for estimate in (*ours, *theirs):
        if estimate.value is None:
            return Difference(estimate, "undefined")
    by_seed = np.array([run.value for run in ours]) - np.array([run.value for run in theirs])
    # [draws]: the mean difference over the seeds, in each resampling of the rows.
    by_draw = (np.array([run.draws for run in ours]) - np.array([run.draws for run in theirs])).mean(axis=0)
    value = float(by_seed.mean())
    margin = _margin(by_draw.var(), by_seed)
    # Where a few rows decide a gap, its draws lie far from its value. The interval must then hold most of them too.
    low = min(value - margin, float(np.quantile(by_draw, 0.05)))
    high = max(value + margin, float(np.quantile(by_draw, 0.95)))
    is_about_fairness = METRICS[metric].lower_is_better or METRICS[metric].rates  # a gap, a ratio, a recall or leakage
    if degenerate and is_about_fairness:
        verdict = "not meaningful"
    elif low <= 0 <= high:
        verdict = NO_DIFFERENCE
    else:
        verdict = "better" if (value < 0) == METRICS[metric].lower_is_better else "worse"
    return Difference(Estimate(value, low, high), verdict)


def _margin(row_variance: float, by_seed: Floats) -> float:
    """Return half the width of a 95% interval for the mean of `by_seed`, which allows for the rows and for the seeds.

    `row_variance` is the variance of that mean under resampling of the rows. A few seeds say little about their own
    spread, which Student's t allows for. One seed says nothing, and the interval then covers the rows alone.
    """
    n = len(by_seed)
    squared_seed_margin = stdtrit(n - 1, 0.975) ** 2 * by_seed.var(ddof=1) / n if n > 1 else 0.0  # stdtrit: t quantile
    return float(np.sqrt(1.96**2 * row_variance + squared_seed_margin))


class Requirement(NamedTuple):
    """A limit on a metric, as a user types it: `dp<=0.1`."""

    text: str
    metric: str
    end: str
    """The part of the metric's estimate that is limited: "value", "low" or "high"."""
    relation: str
    limit: float

    @classmethod
    def parse(cls, text: str) -> "Requirement":
        rule = _RULE.fullmatch(text)
        if not rule:
            raise UserError(
                f"{text!r} is no rule. Write one like 'impact_ratio>=0.8' or 'dp.high<=0.1', in quotes.",
                code="bad-rule",
            )
        metric, end, relation, limit = rule.groups()
        known = metrics_of("task", "leakage")
        if metric not in known:
            raise UserError(f"The rule {text!r} names no metric. {did_you_mean(metric, known)}", code="unknown-metric")
        if float(limit) > METRICS[metric].greatest:
            raise UserError(
                f"The rule {text!r} is out of range. Metrics are fractions, so write 80% as 0.8.",
                code="rule-out-of-range",
            )
        return cls(text=text.strip(), metric=metric, end=end or "value", relation=relation, limit=float(limit))

    def is_met_by(self, value: float | None) -> bool:
        """Return whether a value keeps to the limit. An undefined value does not."""
        return value is not None and _RELATIONS[self.relation](round(value, 12), self.limit)


@dataclass(frozen=True)
class Selection:
    """How one of a method's settings is selected. It sees validation metrics alone."""

    aim: str | None = None
    """The metric to optimise. None takes the smallest dp among the settings whose accuracy is `NEAR` the best."""
    limits: tuple[Requirement, ...] = ()

    @classmethod
    def parse(cls, text: str | None) -> "Selection":
        """Parse an aim, limits, or both, with commas between: `eo, accuracy>=0.8`. Limits alone aim at accuracy."""
        parts = [part.strip() for part in (text or "").split(",") if part.strip()]
        if not parts:
            return cls()
        aims = [part for part in parts if part.isidentifier()]
        limits = tuple(Requirement.parse(part) for part in parts if part not in aims)
        known = [*metrics_of("task"), "robustness_index"]
        for name in aims + [limit.metric for limit in limits]:
            if name not in known:
                raise UserError(
                    f"The rule {text!r} names no validation metric. {did_you_mean(name, known)}", code="unknown-metric"
                )
        if len(aims) > 1:
            raise UserError(
                f"The rule {text!r} has two aims. Keep one, and make the other a limit, as in dp<=0.05.",
                code="two-aims",
            )
        return cls(aims[0] if aims else "accuracy", limits)

    def describe(self) -> str:
        if self.aim is None:
            return f"the smallest dp among those within {100 * NEAR:g} point of the best accuracy"
        best = f"the {'smallest' if METRICS[self.aim].lower_is_better else 'highest'} {self.aim}"
        return f"{best} with {' and '.join(limit.text for limit in self.limits)}" if self.limits else best

    def choose(self, candidates: Sequence[Mapping[str, Estimate]]) -> int:
        """Return the position of the best candidate or, if none keeps to the limits, of the one that comes nearest.

        Each candidate is one setting's validation metrics, by name.
        """
        best_accuracy_cost = min(_cost(metrics, "accuracy") for metrics in candidates)

        def sort_key(metrics: Mapping[str, Estimate]) -> tuple[float, ...]:
            if self.aim is None:
                is_far_from_best = _cost(metrics, "accuracy") > best_accuracy_cost + NEAR
                return is_far_from_best, _cost(metrics, "dp"), _cost(metrics, "accuracy")
            return not self.is_met_by(metrics), self._excess(metrics), _cost(metrics, self.aim)

        return min(range(len(candidates)), key=lambda position: sort_key(candidates[position]))

    def is_met_by(self, metrics: Mapping[str, Estimate]) -> bool:
        return all(limit.is_met_by(getattr(metrics[limit.metric], limit.end)) for limit in self.limits)

    def _excess(self, metrics: Mapping[str, Estimate]) -> float:
        """Return the total by which the metrics miss the limits."""
        misses = []
        for limit in self.limits:
            value = getattr(metrics[limit.metric], limit.end)
            if not limit.is_met_by(value):
                misses.append(math.inf if value is None else abs(value - limit.limit))
        return sum(misses)


def _cost(metrics: Mapping[str, Estimate], metric: str) -> float:
    """Return a metric's value with the sign that makes lower better. An undefined metric is worst."""
    value = metrics[metric].value
    if value is None:
        return math.inf
    return value if METRICS[metric].lower_is_better else -value
