"""Which input columns give a target away: an attribute that is meant to be no input, or a label."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ccl_dist.core.arrays import Ints, Matrix
from ccl_dist.core.seeds import Stream, generator
from ccl_dist.tables.categories import MISSING, Categories
from ccl_dist.tables.columns import InputColumns
from ccl_dist.tables.features import Category, Number, Vector
from ccl_dist.tables.table import column_of

SAMPLE_ROWS = 4000
FEW_VALUES = 20  # a column with no more different numbers is treated like a category
GIVEAWAY = 0.85  # a column of this strength (see `Leaks.strengths`) gives its target away
COPY = 0.95  # a column of this strength all but repeats its target


class InputColumn(NamedTuple):
    """One input column."""

    feature: Number | Category
    values: Any
    """[rows]: standardised numbers, or the positions of categories."""
    levels: Ints | None
    """[rows]: for a column of categories or of a few numbers, a code for each value, and MISSING for none."""


@dataclass(frozen=True)
class Leaks:
    """Compares the input columns with a target, on a sample of the `train` rows."""

    inputs: InputColumns
    train: Ints

    @cached_property
    def columns(self) -> dict[str, InputColumn]:
        """The inputs by name, apart from embeddings, which the run's attackers examine."""
        return {
            feature.column: InputColumn(feature, values, _levels(feature, values))
            for feature, values in zip(self.inputs.preprocessing.features, self.inputs.values, strict=True)
            if not isinstance(feature, Vector)
        }

    def sample(self, target: Categories, size: int) -> Ints:
        """Return up to `size` random training rows whose `target` is known."""
        return self._shuffled[target.codes[self._shuffled] != MISSING][:size]

    @cached_property
    def _shuffled(self) -> Ints:
        return generator(0, Stream.SAMPLE).permutation(self.train)

    def strengths(self, target: Categories) -> dict[str, float]:
        """Measure how well each column alone predicts `target`, strongest first.

        On half of a sample, each bin of the column gets the class that is likeliest to fall into it. The strength is
        the balanced accuracy of that guess on the other half, rescaled so that chance is 0 and certainty is 1.
        """
        rows = self.sample(target, SAMPLE_ROWS)
        known = target.codes[rows[::2]]
        truth = target.codes[rows[1::2]]
        n_classes = len(np.unique(truth))
        if n_classes < 2:
            return {}
        strengths = {}
        weights = 1 / np.bincount(truth)[truth] / n_classes
        for name, column in self.columns.items():
            bins = _bins_of(column.values[rows], known) if column.levels is None else column.levels[rows] + 1
            shares = _counts(bins[::2], known, bins.max() + 1) / np.bincount(known).clip(1)
            recall = weights @ (shares.argmax(axis=1)[bins[1::2]] == truth)
            strengths[name] = round(float((n_classes * recall - 1) / (n_classes - 1)), 3)
        return dict(sorted(strengths.items(), key=lambda item: -item[1]))

    def copies_of(self, name: str, groups: Categories, strengths: dict[str, float]) -> list[str]:
        """Find the columns that give the group, that follow from it, or that are other columns of its one-hot form."""
        rows = self.sample(groups, SAMPLE_ROWS)
        found = []
        for key, strength in strengths.items():
            _, values, levels = self.columns[key]
            if levels is None:
                gives_group = strength >= GIVEAWAY and _is_cut_from(values[rows], groups.codes[rows])
            else:
                gives_group = strength >= COPY
            if gives_group:
                found.append(key)
        found += [key for key, column in self.columns.items() if _follows_from(column.levels, groups)]
        return list(dict.fromkeys(found + self.one_hot_siblings(name, groups)))

    def outcomes_of(self, name: str, labels: Categories, strengths: dict[str, float]) -> list[str]:
        """Find the columns that give a label away. An amount may be a real measurement, so it needs more strength."""
        least = {key: COPY if column.levels is None else GIVEAWAY for key, column in self.columns.items()}
        found = [key for key, strength in strengths.items() if strength >= least[key]]
        return list(dict.fromkeys(found + self.one_hot_siblings(name, labels)))

    def one_hot_siblings(self, name: str, target: Categories) -> list[str]:
        """Find the yes-or-no columns that, with one side of the two-class `target`, are one column's one-hot form.

        No two of them are set together. They leave few rows with none set, or share the start of the target's `name`.
        """
        if len(target.names) != 2:
            return []
        rows = self.sample(target, SAMPLE_ROWS)
        discrete = {key: column.levels[rows] for key, column in self.columns.items() if column.levels is not None}
        flags = {key: levels == 1 for key, levels in discrete.items() if levels.max(initial=0) == 1}
        stem = "".join(column_of(name).rpartition("_")[:2])  # grade_ for grade_A
        for side in (target.codes[rows] == 1, target.codes[rows] == 0):
            taken = side
            siblings: list[str] = []
            for column in sorted(flags, key=lambda column: (not column.startswith(stem), -flags[column].sum())):
                # A rare flag may avoid the taken rows by chance, so it counts only if it is named like a sibling.
                is_beyond_chance = flags[column].sum() * taken.mean() > 10
                is_named_alike = bool(stem and siblings) and column.startswith(stem)
                if not (flags[column] & taken).any() and (is_beyond_chance or is_named_alike):
                    taken = taken | flags[column]
                    siblings.append(column)
            if siblings and taken[~side].mean() <= 0.85:
                siblings = [column for column in siblings if stem and column.startswith(stem)]
            if siblings:
                return siblings
        return []


def _levels(feature: Number | Category, values: Any) -> Ints | None:
    if isinstance(feature, Category):
        return np.where(values < len(feature.values), values, MISSING).astype(np.int64)
    if len(pd.unique(values[:SAMPLE_ROWS])) > FEW_VALUES:
        return None
    levels, distinct = pd.factorize(values, sort=True)
    return levels if len(distinct) <= FEW_VALUES else None


def _counts(levels: Ints, targets: Ints, n_levels: int) -> Ints:
    """Count the rows by level and class, as [levels, classes]."""
    width = targets.max() + 1
    return np.bincount(levels * width + targets, minlength=n_levels * width).reshape(n_levels, width)


def _bins_of(values: Matrix, known: Ints) -> Ints:
    """Return each value's bin, with edges at quantiles and at each class's least and greatest value.

    The edges come from every second row. `known` has the classes of those rows.
    """
    least, greatest = np.full((2, known.max() + 1), np.nan)
    np.fmin.at(least, known, values[::2])
    np.fmax.at(greatest, known, values[::2])
    ends = [np.nextafter(least, -np.inf), greatest]
    ordered = np.sort(values[::2])
    quantiles = ordered[:: max(10, len(ordered) // 24)]
    edges = np.unique(np.concatenate([quantiles, *ends]))
    return np.where(np.isnan(values), len(edges) + 1, np.searchsorted(edges, values))


def _is_cut_from(values: Matrix, groups: Ints) -> bool:
    """Tell whether the groups are ranges of these amounts, as age>25 is of age."""
    in_order = groups[np.argsort(values, kind="stable")[: (~np.isnan(values)).sum()]]
    return int(np.count_nonzero(np.diff(in_order))) <= 2 * len(np.unique(groups))


def _follows_from(levels: Ints | None, groups: Categories) -> bool:
    """Tell whether the column is a recoding of the groups, or a dummy of some of them."""
    if levels is None or levels.max() >= len(groups.names):
        return False
    known = (levels != MISSING) & (groups.codes != MISSING)
    if known.sum() < 2 * FEW_VALUES:
        return False
    counts = _counts(groups.codes[known], levels[known], len(groups.names))
    errors_given_group = counts.sum() - counts.max(axis=1).sum()
    errors_without_group = counts.sum() - counts.sum(axis=0).max()
    return bool(errors_given_group < (1 - COPY) * errors_without_group)
