"""Whether new rows are plainly unlike those that a model was fitted on."""

from collections.abc import Iterator

import numpy as np

from ccl_dist.core.arrays import Floats, Matrix
from ccl_dist.core.console import log
from ccl_dist.tables.categories import MISSING
from ccl_dist.tables.features import Category, Columns, Feature, Histogram, Number, Preprocessing

MIN_ROWS = 20  # for the signs that a few ordinary rows can show by chance
MIN_MOVED = 0.02  # of the rows
MIN_G = 25  # the G-test's statistic, which chance gives a bin less than once in a million times


def warn_of_drift(preprocessing: Preprocessing, columns: Columns, is_certified: bool) -> None:
    consequence = "The certificate does not cover these rows." if is_certified else "Results may be far off."
    histograms = preprocessing.histograms or [None] * len(columns)
    for feature, histogram, values in zip(preprocessing.features, histograms, columns, strict=True):
        if len(values) and (sign := next(_signs(feature, histogram, values), None)):
            log.warning("[drift] %s %s", sign, consequence)


def _signs(feature: Feature, histogram: Histogram | None, values: Matrix) -> Iterator[str]:
    name, moved = repr(feature.column), 0.0
    if histogram:
        moved = _moved(np.array(histogram.counts, float), histogram.count(feature, values))
    if isinstance(feature, Category):
        was_rare = histogram.counts[0] / sum(histogram.counts) if histogram else 0
        unseen = (values == MISSING).mean()
        if (unseen > 0.2 and was_rare < 0.01) or (moved >= MIN_MOVED and unseen > MIN_MOVED + was_rare):
            seen = ", ".join(map(repr, feature.values[:3]))
            yield f"In {unseen:.0%} of the rows, {name} has a value that training never saw. Spell it like {seen}."
    if isinstance(feature, Number):
        yield from (f"In {sign}. Check its unit and its source." for sign in _outliers(feature, values))
    if moved >= MIN_MOVED:
        yield f"{name} is spread unlike in training: {moved:.0%} of the rows have moved. Check its unit and its source."


def _moved(old: Floats, new: Floats) -> float:
    """The share of rows that have entered, or left, the bins whose share has doubled or halved beyond chance."""
    observed = np.array([[old, old.sum() - old], [new, new.sum() - new]])
    expected = observed.sum(axis=0) * np.array([old.sum(), new.sum()])[:, None, None] / (old.sum() + new.sum())
    g = 2 * (observed * np.log(observed.clip(1e-9) / expected.clip(1e-9))).sum(axis=(0, 1))
    before, after = (old / old.sum())[g > MIN_G], (new / new.sum())[g > MIN_G]
    is_rare_event = new[g > MIN_G] < 3  # among a handful of rows, one odd value is a large share
    entered = (after - before)[(after > 2 * before) & ~is_rare_event].sum()
    return float(max(entered, (before - after)[before > 2 * after].sum()))


def _outliers(feature: Number, standardised: Matrix) -> Iterator[str]:
    """Of the training rows at most 1% lay 10 deviations out, and 11% lay 3 (Chebyshev)."""
    distance, is_many, name = np.abs(standardised), len(standardised) >= MIN_ROWS, repr(feature.column)
    for deviations, most in ((10, 0.05), (3, 0.5 if is_many else 1)):
        if (share := (distance > deviations).mean()) > most:
            yield f"{share:.0%} of the rows, {name} is over {deviations} deviations from its trained mean"
    if is_many and not feature.flags_missing and (share := np.isnan(distance).mean()) > 0.2:
        yield f"{share:.0%} of the rows, {name} is missing, which in training it never was"
