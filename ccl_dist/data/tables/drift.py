"""New rows that are plainly unlike those that a model was fitted on."""

import numpy as np
from numpy.typing import NDArray

from ccl_dist.console import log
from ccl_dist.data.tables.categories import MISSING
from ccl_dist.data.tables.features import Category, Columns, Number, Preprocessing

MIN_ROWS = 20
"""For the signs that a few ordinary rows can show by chance."""


def warn_of_drift(preprocessing: Preprocessing, columns: Columns) -> None:
    for feature, values in zip(preprocessing.features, columns, strict=True):
        if not len(values):
            return
        if isinstance(feature, Number) and (found := _odd_numbers(feature, values)):
            log.warning("In %s. Check its unit and its source: results for those rows may be far off.", found)
        if isinstance(feature, Category) and (share := (values == MISSING).mean()) > 0.2:
            seen = ", ".join(map(repr, feature.values[:3]))
            text = "In %.0f%% of the rows, %r has a value that training never saw. Spell it as it was then, such as %s."
            log.warning(text, 100 * share, feature.column, seen)


def _odd_numbers(feature: Number, standardised: NDArray[np.float32]) -> str | None:
    """Of the training rows at most 1% lay 10 deviations out, and 11% lay 3 (Chebyshev)."""
    distance, is_many = np.abs(standardised), len(standardised) >= MIN_ROWS
    if (distance <= 3).all():
        return None
    for deviations, most in ((10, 0.05), (3, 0.5 if is_many else 1)):
        if (share := (distance > deviations).mean()) > most:
            return f"{share:.0%} of the rows, {feature.column!r} is over {deviations} deviations from its trained mean"
    if is_many and not feature.flags_missing and (share := np.isnan(distance).mean()) > 0.2:
        return f"{share:.0%} of the rows, {feature.column!r} is missing, which in training it never was"
    return None
