"""95% intervals from one Bayesian bootstrap, which every metric of a task shares.

Each unit (a row, or the rows that share an id) gets an exponential weight, and each rate also gets half a
success and half a failure. For independent rows that is the Jeffreys interval, which holds up in small cells,
where a plain bootstrap of a rate of 0 or 1 claims certainty.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ccl_dist.core.arrays import Floats, Ints

DRAWS = 2000
MAX_BUNDLES = 2000


@dataclass(frozen=True)
class Estimate:
    """A metric's value with its interval, or the reason why it is undefined."""

    value: float | None
    low: float | None = None
    high: float | None = None
    reason: str | None = None
    draws: Floats | None = field(default=None, repr=False, compare=False)
    """[DRAWS]: draws for the same test rows are paired, whatever model made the predictions."""
    group: str | None = None
    """For the worst attacker: the group that it reads best, of more than two, and the most rows that any had."""
    rows: int | None = None

    def to_dict(self) -> dict[str, Any]:
        remarks = {key: remark for key in ("reason", "group", "rows") if (remark := getattr(self, key))}
        return {"value": self.value, "low": self.low, "high": self.high} | remarks


def as_dicts(estimates: Mapping[str, Estimate]) -> dict[str, Any]:
    return {name: estimate.to_dict() for name, estimate in estimates.items()}


@dataclass(frozen=True)
class Resampled:
    """An array's value [...] in the data, and its draws [DRAWS, ...]."""

    value: Floats
    draws: Floats
    squares: Floats | None = None
    """[...]: for a total of weighted rows, that of their squared weights."""

    def map(self, function: Callable[..., Floats], *others: "Resampled") -> "Resampled":
        """Apply a function of the trailing axes."""
        parts = zip(*((each.value, each.draws, each.squares) for each in (self, *others)), strict=True)
        return Resampled(*(function(*part) for part in parts if all(each is not None for each in part)))

    def __getitem__(self, index: Any) -> "Resampled":
        return self.map(lambda x: x[(..., *np.index_exp[index])])

    def sum(self, axis: int) -> "Resampled":
        """Over a trailing axis, which is kept."""
        return self.map(lambda x: x.sum(axis=axis, keepdims=True))

    def __add__(self, other: "Resampled") -> "Resampled":
        return self.map(np.add, other)

    def __sub__(self, other: "Resampled") -> "Resampled":
        return self.map(np.subtract, other)

    def estimate(self) -> Estimate:
        """The percentile interval of a fraction."""
        value, (low, high) = float(self.value), np.quantile(self.draws, [0.025, 0.975]).clip(0, 1).tolist()
        return Estimate(value, min(low, value), max(high, value), draws=self.draws)


class Bootstrap:
    def __init__(self, ids: Ints, seed: int = 0, weights: Floats | None = None) -> None:
        """`ids` [n] is equal for rows that are resampled together. `weights` [n] are the rows' own.

        Many units go at random into bundles, which are as independent as the units were. The cost of
        the draws then does not grow with the rows.
        """
        self.row_weights = None if weights is None else weights / weights.mean()
        self._rng = np.random.default_rng(seed)
        distinct, inverse = np.unique(ids, return_inverse=True)
        self._units = len(distinct)
        self._count = min(len(distinct), MAX_BUNDLES)
        self._bundles = (self._rng.permutation(len(distinct)) % self._count)[inverse]
        self._weights = self._rng.standard_exponential((DRAWS, self._count))

    def totals(self, cells: Ints, shape: tuple[int, ...], amounts: NDArray[Any] | None = None) -> Resampled:
        """The sum of `amounts` [n], by default ones, in each cell of an array of `shape`. cells [n]: flat indices."""
        size, squares = int(np.prod(shape)), None
        if self.row_weights is not None:
            amounts = self.row_weights if amounts is None else amounts * self.row_weights
            squares = np.bincount(cells, amounts * self.row_weights, size).reshape(shape).astype(float)
        sums = np.bincount(self._bundles * size + cells, amounts, self._count * size).reshape(-1, size).astype(float)
        return Resampled(sums.sum(axis=0).reshape(shape), (self._weights @ sums).reshape(DRAWS, *shape), squares)

    def rate(self, part: Resampled, whole: Resampled) -> Resampled:
        """part / whole, which is NaN where the whole is empty."""
        success, failure = self._rng.standard_normal((2, *part.draws.shape)) ** 2 / 2  # Gamma(1/2)
        # They are half a unit each, not half a row, or two large units that happen to agree would seem certain.
        row = 1 if whole.squares is None else whole.squares.clip(1e-24) / whole.value.clip(1e-12)  # its typical weight
        unit = np.maximum(row, whole.value / self._units)
        success, failure = success * unit, failure * unit
        with np.errstate(invalid="ignore"):
            return Resampled(part.value / whole.value, (part.draws + success) / (whole.draws + success + failure))


def lowest_over_highest(rates: Resampled) -> Estimate:
    """The least of rates [groups, classes] over the greatest, for the worst class.

    Noise alone puts that under 1, so the upper end is a bound for all pairs of groups at once.
    """
    ratios = rates.map(lambda x: x.min(axis=-2) / x.max(axis=-2).clip(1e-300))
    selected = rates.value.max(axis=0) > 0
    if not selected.any():
        return Estimate(None, reason="no row is selected")
    worst = ratios[selected].map(lambda x: x.min(axis=-1)).estimate()
    logs = np.log(rates.draws[:, :, selected].clip(1e-300))
    centre, variance, groups = np.median(logs, axis=0), logs.var(axis=0), len(rates.value)
    z = NormalDist().inv_cdf(1 - 0.05 / (groups * (groups - 1) * selected.sum()))
    high = (centre[:, None] - centre + z * np.sqrt(variance[:, None] + variance)).min()
    return replace(worst, high=float(np.clip(np.exp(min(high, 0)), worst.value, 1)))


def gap(*rates: Resampled) -> Estimate:
    """The range over groups, summed over `rates` [groups, classes], for the worst class.

    Noise alone makes a range positive, so its percentile interval lies too high and never holds 0. For the
    lower end we move every group's rate towards the others by t of its own standard errors, with the least t
    that would erase the gap of pure noise in 96.5% of the draws (95% falls short in cells of a few rows). The
    upper end is the greatest that any one choice of groups could be, by its own one-sided bound.
    """
    values = np.stack([rate.value for rate in rates])[..., None]  # [rates, groups, classes, 1]
    draws = np.stack([np.moveaxis(rate.draws, 0, -1) for rate in rates])
    noise, error = draws - draws.mean(axis=-1, keepdims=True), draws.std(axis=-1, keepdims=True)

    # A rate near 0 or 1 is far less certain on one side than on the other.
    below, above = np.abs(np.quantile(draws, [0.025, 0.975], axis=-1, keepdims=True) - values) / 1.96

    def measure(x: Floats, at_top: Floats | float = 0.0, at_bottom: Floats | float = 0.0) -> Floats:
        return ((x + at_top).max(axis=1) - (x + at_bottom).min(axis=1)).sum(axis=0).max(axis=0)

    too_small, t = 0.0, 8.0
    for _ in range(10):
        middle = (too_small + t) / 2
        survives = measure(noise, -middle * error, middle * error) > 0
        too_small, t = (middle, t) if survives.mean() > 0.035 else (too_small, middle)
    low = measure(values, -t * np.maximum(below, error), t * np.maximum(above, error)).item()
    # sqrt(v) is the least of v / 2s + s / 2 over s, and in that form the groups can be chosen one by one.
    s = np.geomspace(error.min(), 3 * error.max(), 64)
    z = 1.96 if values.shape[1] == 2 else 1.75  # with more groups the lower end leaves most of its share unused
    high = (measure(values, z * above**2 / (2 * s), -z * below**2 / (2 * s)) + z * s / 2).min()
    return Estimate(measure(values).item(), max(low, 0.0), min(float(high), len(rates)), draws=measure(draws))
