"""The data checks: what a careful colleague would question, each with the setting that answers it."""

import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ccl_dist.core.arrays import Floats, Ints, Matrix
from ccl_dist.core.config import DataConfig
from ccl_dist.core.errors import code_of, setting, some, warning
from ccl_dist.core.seeds import Stream, generator
from ccl_dist.tables.categories import MISSING, TINY_ROWS, Categories
from ccl_dist.tables.columns import InputColumns
from ccl_dist.tables.features import Category, Number, Vector
from ccl_dist.tables.splits import Split
from ccl_dist.tables.table import column_of

SAMPLE_ROWS = 4000
CODE_SAMPLE_ROWS = 30_000
STRAY_CLASS = 2
GIVEAWAY = 0.85
COPY = 0.95
PROXY = 0.1
_CODE_NAME = re.compile(r"(^|[\W_])(zip|zipcode|postcode|code)$", re.IGNORECASE)
_WITHOUT_SETTINGS = {
    "drop": "leave {} out of X.",
    "categorical": "give {} the dtype category.",
    "id_column": "pass {} as ids, and leave it out of X.",
}


@dataclass(frozen=True)
class Findings:
    proxies: dict[str, float]
    """The three other columns that say most about the groups."""
    copies: list[str]
    """The inputs that repeat an attribute which is meant to be none."""
    warnings: list[str]

    def warn(self) -> None:
        """For an estimator's `fit`. Every table has proxies, and it has its own word for a missing attribute."""
        for line in self.warnings:
            if code_of(line) not in ("proxies", "no-attribute"):
                warnings.warn(line, stacklevel=3)


@dataclass(frozen=True)
class DataChecks:
    columns: InputColumns
    split: NDArray[np.int8]
    groups: Categories
    attributes: dict[str, Categories]
    tasks: dict[str, Categories]
    conditions: Ints | None = None
    data: DataConfig | None = None
    """The settings that the remedies add to. `FairClassifier` has none."""

    def run(self) -> Findings:
        sensitive = {use.name for use in self.columns.uses if use.is_sensitive}
        strengths = {column: each for column, each in self._strengths(self.groups).items() if column not in sensitive}
        proxies = dict([(column, strength) for column, strength in strengths.items() if strength >= PROXY][:3])
        copies = [] if self.data and self.data.sensitive_as_input else self._copies(strengths)
        found = [*self._about_groups(), *(use.warning for use in self.columns.uses if use.warning)]
        found += self._about_columns(sensitive)
        for task, labels in self.tasks.items():
            found += self._about_label(task, labels)
        if copies:
            text = f"The attribute is an input after all, as {_quoted(copies)}: {self._remedy('drop', copies)}"
            found.append(warning("copy-of-attribute", text))
        if proxies:
            named = some([f"{column!r} ({strength:.2f})" for column, strength in proxies.items()])
            found.append(warning("proxies", f"The attribute's strongest proxies (0 is chance, 1 is certain): {named}."))
        return Findings(proxies, copies, found)

    def _about_groups(self) -> Iterator[str]:
        if self.data and not self.attributes:
            yield warning(
                "no-attribute", "data.sensitive is not set, so no group is trained for and no gap is measured."
            )
        scored = self.groups.take(self.split == self.split.max())  # the test rows, if there are any
        sizes = zip(scored.names, scored.sizes(), strict=True)
        if self.attributes and (tiny := [f"{name!r} ({size})" for name, size in sizes if size < TINY_ROWS]):
            text = f"Tiny groups, with under {TINY_ROWS} rows to score: {some(tiny)}. Gaps will be very uncertain."
            yield warning("tiny-groups", text)
        if self.attributes and self.conditions is not None:
            rows = np.flatnonzero((self.split == Split.TRAIN) & (self.conditions == MISSING))
            rare = self.groups.keep(rows).names
            why = f"is unknown or under data.min_group_size ({some(rare)})" if rare else "is unknown"
            if len(rows):
                yield warning("no-group", f"{len(rows):,} training row(s) train without a group, because it {why}.")
        for name, each in self.attributes.items():
            words = {word[0].casefold(): word for word in each.names if len(word) > 1 and word.isalpha()}
            for letter in each.names:
                if word := words.get(letter.casefold()):
                    text = f"{letter!r} and {word!r} are two groups of {name!r}. If they are one, spell them alike."
                    yield warning("initial", text)

    def _about_columns(self, sensitive: set[str]) -> Iterator[str]:
        has_ids = not self.attributes or (self.data and self.data.id_column)
        ids = [] if has_ids else [column for column in self._likely_ids() if column not in sensitive]
        for column in ids:
            yield warning(
                "person",
                f"{column!r} may name a person: each value has a few rows, all of one group. If so it is no input, and "
                f"a person's rows belong in one split: {self._remedy('id_column', [column])}",
            )
        if codes := [column for column in self._likely_codes() if column not in ids]:
            remedy = self._remedy("categorical", codes)
            yield warning("codes", f"Read as amounts, though they behave like codes: {_quoted(codes)}. If so, {remedy}")

    def _about_label(self, task: str, labels: Categories) -> Iterator[str]:
        sizes = zip(labels.names, labels.sizes(), strict=True)
        if strays := [repr(name) for name, size in sizes if size <= STRAY_CLASS]:
            text = f"The label {task!r} has classes of a row or two: {some(strays)}. If mistyped, mark them as missing."
            yield warning("stray-class", text)
        giveaways = [column for column, strength in self._strengths(labels).items() if strength >= GIVEAWAY]
        for column in giveaways:
            remedy = self._remedy("drop", giveaways)
            yield warning(
                "label-leak", f"{column!r} alone gives the label {task!r} away. If it is an outcome, {remedy}"
            )
        if set(siblings := self._one_hot_siblings(task, labels)) - set(giveaways):
            yield warning(
                "label-leak",
                f"{_quoted(siblings)} and the label {task!r} are never set together, like the one-hot form of one "
                f"column. That gives the label away: {self._remedy('drop', [*giveaways, *siblings])}",
            )

    def _remedy(self, key: str, columns: list[str]) -> str:
        if self.data is None:
            return _WITHOUT_SETTINGS[key].format(_quoted(columns))
        columns = list(dict.fromkeys([*(getattr(self.data, key) or []), *columns]))
        return f"set {setting(f'data.{key}', columns, is_list=key != 'id_column')}"

    def _copies(self, of_groups: dict[str, float]) -> list[str]:
        found = []
        for name, groups in self.attributes.items():
            strengths = of_groups if len(self.attributes) == 1 else self._strengths(groups)
            found += [column for column, strength in strengths.items() if strength >= COPY]
            found += self._one_hot_siblings(name, groups)
        return list(dict.fromkeys(found))

    def _strengths(self, target: Categories) -> dict[str, float]:
        """How well each input column alone predicts `target`, strongest first.

        This is the balanced accuracy of a small tree on training rows that it was not fitted on, rescaled so that
        chance is 0.
        """
        rows = self._sample(target, SAMPLE_ROWS)
        known, truth, strengths = target.codes[rows[::2]], target.codes[rows[1::2]], {}
        if not self._columns or (n_classes := len(np.unique(truth))) < 2:
            return {}
        from sklearn.tree import DecisionTreeClassifier  # seconds of start-up, which only tables have to pay

        weights = 1 / np.bincount(known)[known]  # each class counts the same
        for feature, values in self._columns:
            feature.encode(values[rows], x := np.zeros((len(rows), feature.width), np.float32))
            tree = DecisionTreeClassifier(max_leaf_nodes=max(8, 2 * n_classes, feature.width), random_state=0)
            right = tree.fit(x[::2], known, weights, check_input=False).predict(x[1::2], check_input=False) == truth
            recall = np.mean([right[truth == label].mean() for label in np.unique(truth)])
            strengths[feature.column] = round(float((n_classes * recall - 1) / (n_classes - 1)), 3)
        return dict(sorted(strengths.items(), key=lambda item: -item[1]))

    def _one_hot_siblings(self, name: str, target: Categories) -> list[str]:
        """The yes-or-no columns that, with the two-class `target`, are the one-hot form of one column.

        No two of them are set together. They leave few rows with none set, or share the start of the target's `name`.
        """
        if len(target.names) != 2:
            return []
        rows = self._sample(target, SAMPLE_ROWS)
        taken, siblings = target.codes[rows] == 1, list[str]()
        stem = "".join(column_of(name).rpartition("_")[:2])  # grade_ for grade_A
        flags = {each.column: x == x.max() for each, x in self._discrete(rows) if len(np.unique(x)) == 2}
        for column in sorted(flags, key=lambda column: (not column.startswith(stem), -flags[column].sum())):
            is_named_alike = bool(stem) and column.startswith(stem)
            by_chance = flags[column].sum() * taken.mean()
            if not (flags[column] & taken).any() and (by_chance > 10 or is_named_alike):
                taken, siblings = taken | flags[column], [*siblings, column]
        covered = taken[target.codes[rows] == 0].mean() if siblings else 0
        return siblings if covered > 0.85 else [column for column in siblings if stem and column.startswith(stem)]

    def _likely_codes(self) -> list[str]:
        """Columns of whole numbers whose neighbouring values have little in common, or that are called codes."""
        found = set()
        for target in [*self.tasks.values()][:3] or [self.groups]:
            rows = self._sample(target, CODE_SAMPLE_ROWS)
            outcome = (target.codes[rows] == target.sizes().argmax()).astype(float)
            for feature, values in self._discrete(rows):
                is_possible = isinstance(feature, Number) and _could_be_codes(feature, values)
                if is_possible and (_CODE_NAME.search(feature.column) or _is_jagged(values, outcome)):
                    found.add(feature.column)
        return [feature.column for feature, _ in self._columns if feature.column in found]

    def _likely_ids(self) -> Iterator[str]:
        """Columns in which each value has a few rows, all of one group."""
        rows = np.flatnonzero(self.groups.codes != MISSING)
        groups = self.groups.codes[rows]
        by_chance = 1 - ((np.bincount(groups) / len(groups)) ** 2).sum()
        for feature, values in self._discrete(rows):
            filled = np.flatnonzero(values != MISSING) if isinstance(feature, Category) else np.arange(len(values))
            _, first, level = np.unique(values[filled], return_index=True, return_inverse=True)
            if len(first) >= 20 and 1.2 < len(filled) / len(first) < 50:
                strays = (groups[filled] != groups[filled[first[level]]]).sum() / (len(filled) - len(first))
                if strays < 0.02 * by_chance:
                    yield feature.column

    @cached_property
    def _columns(self) -> list[tuple[Number | Category, Any]]:
        """An embedding is no single column: the run's attackers judge it."""
        read = zip(self.columns.preprocessing.features, self.columns.values, strict=True)
        return [(feature, values) for feature, values in read if not isinstance(feature, Vector)]

    def _sample(self, target: Categories, size: int) -> Ints:
        rows = generator(0, Stream.SAMPLE).permutation(np.flatnonzero(self.split == Split.TRAIN))
        return rows[target.codes[rows] != MISSING][:size]

    def _discrete(self, rows: Ints) -> Iterator[tuple[Number | Category, Any]]:
        """For a column of whole numbers, those, standardised; for one of categories, their positions: [rows]."""
        for feature, values in self._columns if len(rows) else ():
            if isinstance(feature, Category):
                yield feature, np.where(values[rows] < len(feature.values), values[rows], MISSING)
            elif feature.kind == "number" and _are_whole(feature, np.nan_to_num(values[rows[:100]])):
                yield feature, np.nan_to_num(values[rows])


def _quoted(columns: list[str]) -> str:
    return some([*map(repr, columns)], 10)


def _are_whole(feature: Number, standardised: Matrix) -> bool:
    """As far as float32 can tell. A standardised 0 is a missing value."""
    numbers = standardised[standardised != 0].astype(float) * feature.scale + feature.mean
    return bool(np.allclose(numbers, numbers.round(), rtol=0, atol=1e-3 + 1e-6 * feature.scale))


def _could_be_codes(feature: Number, standardised: Matrix) -> bool:
    """Amounts that are mostly zero are jagged too."""
    is_zero = np.abs(standardised.astype(float) * feature.scale + feature.mean) < 0.5
    return 2 < len(np.unique(standardised)) < min(1000, len(standardised) / 5) and is_zero.mean() < 0.7


def _is_jagged(values: Matrix, outcome: Floats) -> bool:
    """Whether a mean for each value explains clearly more of `outcome` than a monotone or a cubic curve does."""
    from sklearn.isotonic import isotonic_regression

    _, level, counts = np.unique(values, return_inverse=True, return_counts=True)
    means, place = np.bincount(level, outcome) / counts, counts.cumsum() - counts / 2
    curves = [isotonic_regression(means, sample_weight=counts, increasing=way) for way in (True, False)]
    curves.append(np.polynomial.Polynomial.fit(place, means, min(3, len(means) - 2), w=np.sqrt(counts))(place))
    # With no more to explain than noise, this would be chi-squared with about len(means) degrees of freedom.
    unexplained = min((counts * (means - curve) ** 2).sum() for curve in curves) / max(outcome.var(), 1e-9)
    return bool(unexplained - len(means) > max(0.015 * len(values), 6 * np.sqrt(2 * len(means))))
