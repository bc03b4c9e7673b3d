"""95% intervals from one Bayesian bootstrap, which every metric of a task shares.

A draw is one resampling of the rows. In it each unit (a row, or the rows that share an id) gets an exponential weight,
and each rate also gets half a success and half a failure. For independent rows that is the Jeffreys interval, which
holds up in small cells, where a plain bootstrap of a rate of 0 or 1 claims certainty.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ccl_dist.core.arrays import Floats, Ints

DRAWS = 2000
MAX_BUNDLES = 2000  # a bundle is some units that share one weight in every draw


@dataclass(frozen=True)
class Estimate:
    """A metric's value with its interval, or the reason why it is undefined."""

    value: float | None
    low: float | None = None
    high: float | None = None
    reason: str | None = None
    draws: Floats | None = field(default=None, repr=False, compare=False)
    """[DRAWS]: the bootstrap's draws. Those for the same test rows are paired, whatever model made the predictions."""
    group: str | None = None
    """For the worst attacker, if there are more than two groups: the group that it recovers best."""
    rows: int | None = None
    """For the worst attacker: the most rows that any attacker was trained on."""

    def to_dict(self) -> dict[str, Any]:
        """Return the estimate as metrics.json holds it: without the draws, and with reason, group and rows if set."""
        remarks = {"reason": self.reason, "group": self.group, "rows": self.rows}
        ends = {"value": self.value, "low": self.low, "high": self.high}
        return ends | {key: remark for key, remark in remarks.items() if remark}


def as_dicts(estimates: Mapping[str, Estimate]) -> dict[str, Any]:
    return {name: estimate.to_dict() for name, estimate in estimates.items()}


@dataclass(frozen=True)
class Resampled:
    """An array's value [...] in the data, and its draws [DRAWS, ...]."""

    value: Floats
    draws: Floats
    squares: Floats | None = None
    """[...]: if the value is a total of weighted rows, the total of their squared weights."""

    def map(self, function: Callable[..., Floats], *others: "Resampled") -> "Resampled":
        """Apply a function to the value and the draws alike. `others` are its further arguments.

        The function must count axes from the end, since the draws have one more in front.
        """
        operands = (self, *others)
        value = function(*(operand.value for operand in operands))
        draws = function(*(operand.draws for operand in operands))
        if any(operand.squares is None for operand in operands):
            return Resampled(value, draws)
        return Resampled(value, draws, squares=function(*(operand.squares for operand in operands)))

    def __getitem__(self, index: Any) -> "Resampled":
        """Index the trailing axes."""
        return self.map(lambda x: x[(..., *np.index_exp[index])])

    def sum(self, axis: int) -> "Resampled":
        """Sum over an axis, which must be counted from the end, and keep it at length 1."""
        return self.map(lambda x: x.sum(axis=axis, keepdims=True))

    def __add__(self, other: "Resampled") -> "Resampled":
        return self.map(np.add, other)

    def __sub__(self, other: "Resampled") -> "Resampled":
        return self.map(np.subtract, other)

    def estimate(self) -> Estimate:
        """Return the value, which must be one fraction, with its percentile interval."""
        value = float(self.value)
        low, high = np.quantile(self.draws, [0.025, 0.975]).clip(0, 1).tolist()
        return Estimate(value, min(low, value), max(high, value), draws=self.draws)


class Bootstrap:
    """One set of random weights for some rows, under which any total or rate of those rows can be resampled."""

    def __init__(self, ids: Ints, seed: int = 0, weights: Floats | None = None) -> None:
        """`ids` [n] is equal for rows that are resampled together. `weights` [n] are the rows' sample weights.

        Beyond `MAX_BUNDLES` units, several go at random into one bundle, and share their weights. Bundles are as
        independent as the units were, and the cost of the draws does not grow with the rows.
        """
        self.row_weights = None if weights is None else weights / weights.mean()
        self._rng = np.random.default_rng(seed)
        distinct, unit_of_row = np.unique(ids, return_inverse=True)
        self._n_units = len(distinct)
        self._n_bundles = min(self._n_units, MAX_BUNDLES)
        self._bundle_of_row = (self._rng.permutation(self._n_units) % self._n_bundles)[unit_of_row]
        self._bundle_weights = self._rng.standard_exponential((DRAWS, self._n_bundles))

    def totals(self, cells: Ints, shape: tuple[int, ...], amounts: NDArray[Any] | None = None) -> Resampled:
        """Sum the rows' `amounts` [n], by default ones, into an array of `shape`, under any sample weights.

        `cells` [n] has each row's flat index in that array, such as `group * n_classes + label` for [groups, classes].
        """
        size = int(np.prod(shape))
        squares = None
        if self.row_weights is not None:
            amounts = self.row_weights if amounts is None else amounts * self.row_weights
            squares = np.bincount(cells, amounts * self.row_weights, size).reshape(shape).astype(float)
        bundle_and_cell = self._bundle_of_row * size + cells  # [n]: each row's flat index in [bundles, size]
        sums = np.bincount(bundle_and_cell, amounts, minlength=self._n_bundles * size)
        by_bundle = sums.reshape(-1, size).astype(float)  # [bundles, size]
        draws = (self._bundle_weights @ by_bundle).reshape(DRAWS, *shape)
        return Resampled(by_bundle.sum(axis=0).reshape(shape), draws, squares)

    def rate(self, part: Resampled, whole: Resampled) -> Resampled:
        """Return part / whole, or NaN where the whole is empty. Each draw gains half a success and half a failure."""
        # A whole observation's weight is exponential, which is Gamma(1). So half of one is Gamma(1/2), or z**2 / 2.
        success, failure = self._rng.standard_normal((2, *part.draws.shape)) ** 2 / 2
        # They are half a unit each, not half a row, or two large units that happen to agree would seem certain.
        typical_row_weight = 1 if whole.squares is None else whole.squares.clip(1e-24) / whole.value.clip(1e-12)
        unit_weight = np.maximum(typical_row_weight, whole.value / self._n_units)
        success = success * unit_weight
        failure = failure * unit_weight
        with np.errstate(invalid="ignore"):
            return Resampled(part.value / whole.value, (part.draws + success) / (whole.draws + success + failure))


def lowest_over_highest(rates: Resampled) -> Estimate:
    """Return the lowest group's rate over the highest group's, for the worst class of rates [groups, classes].

    Noise alone puts that ratio under 1, so the upper end is a bound for all pairs of groups at once.
    """
    ratios = rates.map(lambda x: x.min(axis=-2) / x.max(axis=-2).clip(1e-300))
    is_selected = rates.value.max(axis=0) > 0  # [classes]: whether any row is predicted as the class
    if not is_selected.any():
        return Estimate(None, reason="no row is selected")
    worst = ratios[is_selected].map(lambda x: x.min(axis=-1)).estimate()

    log_rates = np.log(rates.draws[:, :, is_selected].clip(1e-300))  # [DRAWS, groups, selected classes]
    centre = np.median(log_rates, axis=0)
    variance = log_rates.var(axis=0)
    # Both are [groups, groups, selected classes]: the log of one group's rate over another's, and its standard error.
    log_ratios = centre[:, None] - centre
    errors = np.sqrt(variance[:, None] + variance)
    n_groups = len(rates.value)
    n_ratios = n_groups * (n_groups - 1) * is_selected.sum()
    z = NormalDist().inv_cdf(1 - 0.05 / n_ratios)  # the risk of 5% is split over the ratios
    log_high = (log_ratios + z * errors).min()
    return replace(worst, high=float(np.clip(np.exp(min(log_high, 0)), worst.value, 1)))


def gap(*rates: Resampled) -> Estimate:
    """Return the highest group's rate less the lowest's, summed over `rates` [groups, classes], in the worst class.

    Noise alone makes such a range positive, so its percentile interval lies too high and never holds 0. For the lower
    end we move every group's rate towards the others by some number of its own standard errors. That is the least
    number that would erase the gap of pure noise in 96.5% of the draws (95% falls short in cells of a few rows). For
    the upper end, each choice of a top and a bottom group has a one-sided bound, and we take the greatest of those.
    """
    values = np.stack([rate.value for rate in rates])[..., None]  # [rates, groups, classes, 1]
    draws = np.stack([np.moveaxis(rate.draws, 0, -1) for rate in rates])  # [rates, groups, classes, DRAWS]
    error = draws.std(axis=-1, keepdims=True)
    # A rate near 0 or 1 is far less certain on one side than on the other, so each side has its own standard error.
    error_below, error_above = np.abs(np.quantile(draws, [0.025, 0.975], axis=-1, keepdims=True) - values) / 1.96

    n_errors = _errors_that_erase(draws - draws.mean(axis=-1, keepdims=True), error)
    lowered = -n_errors * np.maximum(error_below, error)
    raised = n_errors * np.maximum(error_above, error)
    low = _range(values, at_top=lowered, at_bottom=raised).item()

    # One choice of groups has the bound gap + z * sqrt(v), where v is the sum of their squared errors. For every s > 0,
    # sqrt(v) <= v / 2s + s / 2, with equality at s = sqrt(v). That form is a sum over the groups, so `_range` can find
    # the greatest bound without trying every choice. We do so for a grid of s, and keep the tightest result.
    s_grid = np.geomspace(error.min(), 3 * error.max(), 64)
    n_groups = values.shape[1]
    z = 1.96 if n_groups == 2 else 1.75  # with more groups, the lower end leaves most of its 2.5% of risk unused
    top_margins = z * error_above**2 / (2 * s_grid)  # [rates, groups, classes, grid]
    bottom_margins = -z * error_below**2 / (2 * s_grid)
    high = (_range(values, at_top=top_margins, at_bottom=bottom_margins) + z * s_grid / 2).min()
    return Estimate(_range(values).item(), max(low, 0.0), min(float(high), len(rates)), draws=_range(draws))


def _range(x: Floats, at_top: Floats | float = 0.0, at_bottom: Floats | float = 0.0) -> Floats:
    """Return the range over groups, summed over rates, in the worst class of x [rates, groups, classes, m].

    The result is [m]: the last axis holds separate cases, such as the draws. `at_top` is added to the rates for finding
    the highest group, and `at_bottom` for finding the lowest.
    """
    ranges = (x + at_top).max(axis=1) - (x + at_bottom).min(axis=1)
    return ranges.sum(axis=0).max(axis=0)


def _errors_that_erase(noise: Floats, error: Floats) -> float:
    """Bisect for the least number of standard errors that erases the gap of `noise` in 96.5% of the draws.

    `noise` [rates, groups, classes, DRAWS] is the draws less their mean, and `error` [..., 1] is their deviation.
    """
    too_small = 0.0
    enough = 8.0
    for _ in range(10):
        middle = (too_small + enough) / 2
        survives = _range(noise, at_top=-middle * error, at_bottom=middle * error) > 0
        if survives.mean() > 0.035:
            too_small = middle
        else:
            enough = middle
    return enough
