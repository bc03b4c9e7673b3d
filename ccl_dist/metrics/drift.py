"""Warn when new rows are plainly unlike those that a model was fitted on.

A `Feature` is what training recorded of one input column: its categories, or its mean and scale. A `Histogram` counts
that column's training rows by bin. New values come parsed: standardised numbers, or the positions of categories.
"""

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
    """Log one warning for each of the new `columns` that is unlike the column that `preprocessing` was fitted on."""
    consequence = "The certificate does not cover these rows." if is_certified else "Results may be far off."
    histograms = preprocessing.histograms or [None] * len(columns)
    for feature, histogram, values in zip(preprocessing.features, histograms, columns, strict=True):
        sign = next(_signs(feature, histogram, values), None) if len(values) else None
        if sign:
            log.warning("[drift] %s %s", sign, consequence)


def _signs(feature: Feature, histogram: Histogram | None, values: Matrix) -> Iterator[str]:
    """Yield a sentence for each sign of drift in one column, the most specific first."""
    name = repr(feature.column)
    moved = _moved(old=np.array(histogram.counts, float), new=histogram.count(feature, values)) if histogram else 0.0
    if isinstance(feature, Category):
        # The shares of rows whose value is none of the stored categories. In training, those are in the first bin.
        unseen_in_training = histogram.counts[0] / sum(histogram.counts) if histogram else 0
        unseen = (values == MISSING).mean()
        has_become_common = unseen > 0.2 and unseen_in_training < 0.01
        has_grown_with_drift = moved >= MIN_MOVED and unseen > MIN_MOVED + unseen_in_training
        if has_become_common or has_grown_with_drift:
            seen = ", ".join(map(repr, feature.values[:3]))
            yield f"In {unseen:.0%} of the rows, {name} has a value that training never saw. Spell it like {seen}."
    if isinstance(feature, Number):
        for sign in _outliers(feature, values):
            yield f"{sign}. Check its unit and its source."
    if moved >= MIN_MOVED:
        yield f"{name} is spread unlike in training: {moved:.0%} of the rows have moved. Check its unit and its source."


def _moved(old: Floats, new: Floats) -> float:
    """Return the share of rows that have entered, or left, the bins whose share has doubled or halved beyond chance.

    `old` and `new` are counts [bins]. Each bin gets a G-test, on a 2 x 2 table of old or new against inside or outside.
    """
    observed = np.array([[old, old.sum() - old], [new, new.sum() - new]])  # [old or new, inside or outside, bins]
    # The counts that the old and the new rows would have if they were spread alike.
    expected = observed.sum(axis=0) * np.array([old.sum(), new.sum()])[:, None, None] / (old.sum() + new.sum())
    g_statistic = 2 * (observed * np.log(observed.clip(1e-9) / expected.clip(1e-9))).sum(axis=(0, 1))  # [bins]
    has_changed = g_statistic > MIN_G
    before = (old / old.sum())[has_changed]
    after = (new / new.sum())[has_changed]
    is_rare_event = new[has_changed] < 3  # among a handful of rows, one odd value is a large share
    entered = (after - before)[(after > 2 * before) & ~is_rare_event].sum()
    left = (before - after)[before > 2 * after].sum()
    return float(max(entered, left))


def _outliers(feature: Number, standardised: Matrix) -> Iterator[str]:
    """Yield a sentence if too many values lie far from the training mean, or are missing.

    Of the training rows, at most 1% lay 10 deviations out, and at most 11% lay 3 deviations out (Chebyshev).
    """
    name = repr(feature.column)
    distance = np.abs(standardised)
    is_many = len(standardised) >= MIN_ROWS
    tolerated_shares = {10: 0.05, 3: 0.5 if is_many else 1}  # by the number of deviations
    for deviations, tolerated in tolerated_shares.items():
        share = (distance > deviations).mean()
        if share > tolerated:
            yield f"In {share:.0%} of the rows, {name} is over {deviations} deviations from its trained mean"
    if is_many and not feature.flags_missing:
        share = np.isnan(distance).mean()
        if share > 0.2:
            yield f"In {share:.0%} of the rows, {name} is missing, which in training it never was"
