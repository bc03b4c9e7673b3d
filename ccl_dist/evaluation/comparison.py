"""Methods over seeds: means and paired differences, with intervals that cover both test rows and seeds."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from ccl_dist.evaluation.intervals import Estimate, Floats

LOWER_IS_BETTER = ("dp", "eo", "eopp", "tpr_gap", "fpr_gap", "di", "conf_diff", "eod")
GREATEST = {"eo": 2.0}
NO_DIFFERENCE = "no detectable difference"


@dataclass(frozen=True)
class Difference:
    estimate: Estimate
    verdict: str
    """`better`, `worse`, `no detectable difference`, `undefined`, or `not meaningful` for a degenerate model."""


def mean_over_seeds(estimates: Sequence[Estimate], metric: str = "") -> Estimate:
    """The mean of one figure over runs on the same test rows."""
    if undefined := next((each for each in estimates if each.value is None), None):
        return undefined
    values = np.array([[each.value, each.low, each.high] for each in estimates], dtype=float)
    value, low, high = values.mean(axis=0)
    # Every run saw the same rows, so that part of the uncertainty does not shrink with more seeds.
    below, above = (_margin((reach / 1.96) ** 2, values[:, 0]) for reach in (value - low, high - value))
    # Verdicts ask whether the lower end is above 0, so rounding must leave no trace there.
    return Estimate(value, max(0.0, round(value - below, 12)), min(value + above, GREATEST.get(metric, 1.0)))


def difference(
    metric: str, ours: Sequence[Estimate], theirs: Sequence[Estimate], degenerate: bool = False
) -> Difference:
    """ours[i] minus theirs[i], for runs that share seed i and their test rows.

    A `degenerate` model, whose predictions are constant or whose embedding has collapsed, has small gaps for
    no good reason, so they get no verdict.
    """
    if undefined := next((each for each in (*ours, *theirs) if each.value is None), None):
        return Difference(undefined, "undefined")
    by_seed = np.array([each.value for each in ours]) - np.array([each.value for each in theirs])
    by_draw = (np.array([each.draws for each in ours]) - np.array([each.draws for each in theirs])).mean(axis=0)
    value, margin = float(by_seed.mean()), _margin(by_draw.var(), by_seed)
    if degenerate and metric in (*LOWER_IS_BETTER, "impact_ratio"):
        verdict = "not meaningful"
    elif abs(value) <= margin:
        verdict = NO_DIFFERENCE
    else:
        verdict = "better" if (value < 0) == (metric in LOWER_IS_BETTER) else "worse"
    return Difference(Estimate(value, value - margin, value + margin), verdict)


def _margin(row_variance: float, by_seed: Floats) -> float:
    """Half of a 95% interval of the mean of `by_seed`. A few seeds say little about their own spread, which
    Student's t allows for; one seed says nothing, and the interval then covers the rows alone."""
    n = len(by_seed)
    seeds = stdtrit(n - 1, 0.975) ** 2 * by_seed.var(ddof=1) / n if n > 1 else 0.0
    return float(np.sqrt(1.96**2 * row_variance + seeds))
