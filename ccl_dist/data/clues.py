"""What a table's input columns show about the groups, a label, or each other."""

import re
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from ccl_dist.data.inputs import TableInputs
from ccl_dist.data.manifest import Manifest
from ccl_dist.data.plan import Rows, Stream, generator
from ccl_dist.data.splits import Split
from ccl_dist.data.tables.categories import MISSING, Categories
from ccl_dist.data.tables.features import Category, Number, Vector
from ccl_dist.data.tables.table import column_of

SAMPLE_ROWS = 4000
CODE_SAMPLE_ROWS = 30_000
_CODE_NAME = re.compile(r"(^|[\W_])(zip|zipcode|postcode|code)$", re.IGNORECASE)


def column_strengths(manifest: Manifest, target: Categories) -> dict[str, float]:
    """How well each input column alone predicts `target`, strongest first.

    This is the balanced accuracy of a small tree on training rows that it was not fitted on, rescaled so that
    chance is 0.
    """
    rows = _sample(manifest, target, SAMPLE_ROWS)
    fit, held_out = rows[::2], rows[1::2]
    truth = target.codes[held_out]
    if not isinstance(manifest.inputs, TableInputs) or (n_classes := len(np.unique(truth))) < 2:
        return {}
    from sklearn.tree import DecisionTreeClassifier  # seconds of start-up, which only tables have to pay

    known, strengths = target.codes[fit], {}
    weights = 1 / np.bincount(known)[known]  # each class counts the same
    for feature, span in manifest.inputs.preprocessing.spans():
        if isinstance(feature, Vector):  # an embedding is no single column; the run's attackers judge it
            continue
        tree = DecisionTreeClassifier(max_leaf_nodes=max(8, 2 * n_classes, feature.width), random_state=0)
        tree.fit(manifest.inputs.matrix[fit, span], known, weights, check_input=False)
        right = tree.predict(manifest.inputs.matrix[held_out, span], check_input=False) == truth
        recall = np.mean([right[truth == label].mean() for label in np.unique(truth)])
        strengths[feature.column] = round(float((n_classes * recall - 1) / (n_classes - 1)), 3)
    return dict(sorted(strengths.items(), key=lambda item: -item[1]))


def one_hot_siblings(manifest: Manifest, name: str, target: Categories) -> list[str]:
    """The yes-or-no columns that, with the two-class `target`, are the one-hot form of one column.

    No two of them are set together. They leave few rows with none set, or share the start of the target's `name`.
    """
    rows = _sample(manifest, target, SAMPLE_ROWS)
    if len(target.names) != 2:
        return []
    taken, siblings = target.codes[rows] == 1, list[str]()
    stem = "".join(column_of(name).rpartition("_")[:2])  # grade_ for grade_A
    flags = {
        feature.column: values == values.max() for feature, values in _values(manifest, rows) if _count(values) == 2
    }
    for column in sorted(flags, key=lambda column: (not column.startswith(stem), -flags[column].sum())):
        is_named_alike = bool(stem) and column.startswith(stem)
        by_chance = flags[column].sum() * taken.mean()
        if not (flags[column] & taken).any() and (by_chance > 10 or is_named_alike):
            taken, siblings = taken | flags[column], [*siblings, column]
    covered = taken[target.codes[rows] == 0].mean() if siblings else 0
    return siblings if covered > 0.85 else [column for column in siblings if stem and column.startswith(stem)]


def likely_codes(manifest: Manifest, targets: list[Categories]) -> list[str]:
    """Columns of whole numbers whose neighbouring values have little in common, or that are called codes."""
    found = set()
    for target in targets:
        rows = _sample(manifest, target, CODE_SAMPLE_ROWS)
        outcome = (target.codes[rows] == target.sizes().argmax()).astype(float)
        for feature, values in _values(manifest, rows):
            is_possible = isinstance(feature, Number) and _could_be_codes(feature, values)
            if is_possible and (_CODE_NAME.search(feature.column) or _is_jagged(values, outcome)):
                found.add(feature.column)
    return [use.name for use in manifest.columns if use.name in found]


def likely_ids(manifest: Manifest) -> list[str]:
    """Columns in which each value has a few rows, all of one group."""
    rows, found = np.flatnonzero(manifest.groups.codes != MISSING), []
    groups = manifest.groups.codes[rows]
    sensitive = {use.name for use in manifest.columns if use.is_sensitive}
    for feature, values in _values(manifest, rows):
        if feature.column in sensitive:
            continue
        own = np.flatnonzero(values != MISSING) if isinstance(feature, Category) else np.arange(len(values))
        _, first, level = np.unique(values[own], return_index=True, return_inverse=True)
        if len(first) < 20 or not 1.2 < len(own) / len(first) < 50:
            continue
        earliest = own[first[level]]
        strays = (groups[own] != groups[earliest]).sum() / (len(own) - len(first))
        by_chance = 1 - ((np.bincount(groups) / len(groups)) ** 2).sum()
        if strays < 0.02 * by_chance:
            found.append(feature.column)
    return found


def _sample(manifest: Manifest, target: Categories, size: int) -> Rows:
    rows = generator(0, Stream.SAMPLE).permutation(manifest.rows(Split.TRAIN))
    return rows[target.codes[rows] != MISSING][:size]


def _values(manifest: Manifest, rows: Rows) -> Iterator[tuple[Number | Category, NDArray[np.float32]]]:
    """For a column of whole numbers, those, standardised; for one of categories, their positions: [rows]."""
    if not isinstance(manifest.inputs, TableInputs) or not len(rows):
        return
    matrix = manifest.inputs.matrix
    for feature, span in manifest.inputs.preprocessing.spans():
        if isinstance(feature, Category):
            is_set = matrix[rows, span.start : span.start + len(feature.values)] > 0
            yield feature, np.where(is_set.any(axis=1), is_set.argmax(axis=1), MISSING).astype(np.float32)
        elif (
            isinstance(feature, Number)
            and feature.kind == "number"
            and _are_whole(feature, matrix[rows[:100], span.start])
        ):
            yield feature, matrix[rows, span.start]


def _count(values: NDArray[np.float32]) -> int:
    return len(np.unique(values))


def _are_whole(feature: Number, standardised: NDArray[np.float32]) -> bool:
    """As far as float32 can tell. A standardised 0 is a missing value."""
    numbers = standardised[standardised != 0].astype(float) * feature.scale + feature.mean
    return bool(np.allclose(numbers, numbers.round(), rtol=0, atol=1e-3 + 1e-6 * feature.scale))


def _could_be_codes(feature: Number, standardised: NDArray[np.float32]) -> bool:
    """Amounts that are mostly zero are jagged too."""
    is_zero = np.abs(standardised.astype(float) * feature.scale + feature.mean) < 0.5
    return 2 < _count(standardised) < min(1000, len(standardised) / 5) and is_zero.mean() < 0.7


def _is_jagged(values: NDArray[np.float32], outcome: NDArray[np.float64]) -> bool:
    """Whether a mean for each value explains clearly more of `outcome` than a monotone or a cubic curve does."""
    from sklearn.isotonic import isotonic_regression

    _, level, counts = np.unique(values, return_inverse=True, return_counts=True)
    means, place = np.bincount(level, outcome) / counts, counts.cumsum() - counts / 2
    curves = [isotonic_regression(means, sample_weight=counts, increasing=way) for way in (True, False)]
    curves.append(np.polynomial.Polynomial.fit(place, means, min(3, len(means) - 2), w=np.sqrt(counts))(place))
    # With no more to explain than noise, this would be chi-squared with about len(means) degrees of freedom.
    unexplained = min((counts * (means - curve) ** 2).sum() for curve in curves) / max(outcome.var(), 1e-9)
    return bool(unexplained - len(means) > max(0.015 * len(values), 6 * np.sqrt(2 * len(means))))
