"""Find columns of whole numbers that name things, as postcodes do, and measure nothing."""

import re
from collections.abc import Sequence

import numpy as np

from ccl_dist.core.arrays import Floats, Matrix
from ccl_dist.tables.categories import Categories
from ccl_dist.tables.features import Number
from ccl_dist.tables.leaks import Leaks

SAMPLE_ROWS = 30_000
_CODE_NAME = re.compile(r"(^|[\W_])(zip|zipcode|postcode|code)$", re.IGNORECASE)


def likely_codes(leaks: Leaks, targets: Sequence[Categories]) -> list[str]:
    """Return the columns that are called codes, or whose neighbouring values say unrelated things about a target."""
    found = set()
    for target in targets:
        rows = leaks.sample(target, SAMPLE_ROWS)
        if not len(rows):
            continue
        outcome = (target.codes[rows] == target.sizes().argmax()).astype(float)
        for name, (feature, values, _) in leaks.columns.items():
            if not isinstance(feature, Number) or feature.kind != "number":
                continue
            if not _are_whole(feature, values[rows[:100]]):
                continue
            sample = np.nan_to_num(values[rows])
            if _could_be_codes(feature, sample) and (_CODE_NAME.search(name) or _is_jagged(sample, outcome)):
                found.add(name)
    return [column for column in leaks.columns if column in found]


def _are_whole(feature: Number, standardised: Matrix) -> bool:
    """Tell whether the numbers were whole before they were standardised, as far as float32 shows."""
    numbers = standardised[~np.isnan(standardised)].astype(float) * feature.scale + feature.mean
    return bool(np.allclose(numbers, numbers.round(), rtol=0, atol=1e-3 + 1e-6 * feature.scale))


def _could_be_codes(feature: Number, standardised: Matrix) -> bool:
    """Tell whether there are a modest number of values. Mostly zero amounts are ruled out, as they are jagged too."""
    is_zero = np.abs(standardised.astype(float) * feature.scale + feature.mean) < 0.5
    return 2 < len(np.unique(standardised)) < min(1000, len(standardised) / 5) and is_zero.mean() < 0.7


def _is_jagged(values: Matrix, outcome: Floats) -> bool:
    """Tell whether a mean for each value explains clearly more of `outcome` than a monotone or cubic curve does."""
    from sklearn.isotonic import isotonic_regression

    _, level, counts = np.unique(values, return_inverse=True, return_counts=True)
    means = np.bincount(level, outcome) / counts
    ranks = counts.cumsum() - counts / 2
    curves = [isotonic_regression(means, sample_weight=counts, increasing=rises) for rises in (True, False)]
    curves.append(np.polynomial.Polynomial.fit(ranks, means, min(3, len(means) - 2), w=np.sqrt(counts))(ranks))
    # With no more to explain than noise, this would be chi-squared with about len(means) degrees of freedom.
    unexplained = min((counts * (means - curve) ** 2).sum() for curve in curves) / max(outcome.var(), 1e-9)
    return bool(unexplained - len(means) > max(0.015 * len(values), 6 * np.sqrt(2 * len(means))))
