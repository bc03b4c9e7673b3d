"""Who the rows are: which repeat another row, which belong to one person, and which columns name that person."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from ccl_dist.core.arrays import Floats, Ints, Mask
from ccl_dist.core.errors import UserError
from ccl_dist.tables.categories import MISSING, Categories
from ccl_dist.tables.dates import looks_like_dates
from ccl_dist.tables.frames import holds_vectors, read_vectors
from ccl_dist.tables.grid import UNNAMED
from ccl_dist.tables.numbers import marks_in_file, read_numbers
from ccl_dist.tables.splits import join_ids, read_ids
from ccl_dist.tables.table import CellType, Table, cell_type, is_missing, matches

MIN_PEOPLE = 20
MIN_REPEATS = 10
MAX_SHARE = 0.05  # of the rows. A commoner value is a placeholder or a category.
SAMPLE_ROWS = 2000
FIRST_ROWS = 20_000
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|key|uuid|index|no|nr|ssn))$|[a-z]I[dD]$")


@dataclass(frozen=True)
class People:
    ids: Ints
    """[rows]: equal for the rows of one person."""
    is_copy: Mask
    """[rows]: whether it repeats an earlier row, and so is no further evidence."""
    named_by: list[str] = field(default_factory=list)
    """The columns that identify them."""
    tied_by: str | None = None
    """The column that gave the `ids`, if the user named none."""


def find_people(
    table: Table,
    columns: Sequence[str],
    groups: Categories,
    labels: Sequence[Categories],
    ids: Ints | None = None,
    rows_of: Iterable[Any] | None = None,
) -> People:
    """From the `columns` that are neither attribute nor label. Given `ids` are trusted.

    `rows_of` gives the columns of inputs that are no table.
    """
    cells = combined([each.codes for each in (groups, *labels)])
    original = _originals(_readable(table, columns) if rows_of is None else rows_of, cells, ids)
    is_copy = original != np.arange(len(cells))
    distinct, groups, labels = table.keep(~is_copy), groups.take(~is_copy), [each.take(~is_copy) for each in labels]

    found, file_mark = {}, cache(partial(marks_in_file, distinct))
    for column in columns:
        with suppress(UserError):  # what cannot be read is refused, with its cause, where the inputs are read
            if suspect := _examine(distinct, column, columns, groups, labels, file_mark):
                found[column] = suspect
    tying = [column for column in found if found[column].ties] if ids is None else []
    tied_by = max(tying, key=lambda column: found[column].distinct, default=None)
    keys = [_without_placeholders(read_ids(table, tied_by))] if tied_by else [] if ids is None else [ids]
    named_by = [column for column in found if found[column].names]
    return People(join_ids(keys + [original] * bool(is_copy.any()), len(cells)), is_copy, named_by, tied_by)


def is_called_an_id(column: str) -> bool:
    return column.startswith(UNNAMED) or bool(_ID_NAME.search(column))


def combined(columns: Iterable[Any], codes: Ints | None = None) -> Ints:
    """[rows]: equal for rows that are alike in all columns, and in `codes`."""
    keys = None if codes is None else codes.astype(np.uint64)
    for column in columns:
        own, values = pd.factorize(column, use_na_sentinel=False)
        keys = own.astype(np.uint64) if keys is None else pd.util.hash_array(keys) + own.astype(np.uint64)
        if len(values) > len(keys) / 50 and len(pd.unique(keys)) == len(keys):  # no further column can matter
            break
    return np.zeros(0, np.int64) if keys is None else pd.factorize(keys)[0]


def _originals(columns: Iterable[Any], cells: Ints, ids: Ints | None) -> Ints:
    """[rows]: the first row that each is a copy of, or itself. cells [rows] are its label and group together."""
    rows = np.arange(len(cells))
    if len(inputs := combined(columns, ids)) != len(rows) or inputs.max(initial=-1) == len(rows) - 1:
        return rows
    _, first, pattern, counts = np.unique(
        combined([cells], inputs), return_index=True, return_inverse=True, return_counts=True
    )
    if ids is not None:
        return first[pattern]
    is_shared = np.bincount(inputs[first])[inputs[first]] > 1
    return np.where(_have_copies(cells[first], counts, is_shared)[cells], first[pattern], rows)


def _have_copies(cells: Ints, counts: Ints, is_shared: Mask) -> Mask:
    """[cells], from each distinct row's cell, its number of rows, and whether another cell has its inputs too.

    Rows whose inputs are alike by chance often differ in label or group, and copies never do. Where inputs are so
    coarse that chance is common, a cell still stands out if its own inputs recur far more often than a larger cell's.
    """
    distinct, repeated, shared = (np.bincount(cells, each) for each in (None, counts > 1, is_shared))
    is_beyond_chance = (repeated > 5 * shared + 2) & (repeated > 0.02 * distinct) & (len(distinct) > 1)
    own = distinct - shared
    recurring = np.bincount(cells, (counts > 1) & ~is_shared) / own.clip(1)
    is_yardstick = (own >= MIN_PEOPLE) & (distinct >= distinct[:, None] / 2)
    usual = np.where(is_yardstick, recurring, 1).min(axis=1)
    stands_out = (own >= MIN_PEOPLE) & (recurring > 2 * usual + 0.1 + 1 / np.sqrt(own.clip(1)))
    return is_beyond_chance | stands_out | (len(counts) >= MIN_PEOPLE and np.gcd.reduce(counts) > 1)


def _hashable(table: Table, column: str) -> Any:
    if holds_vectors(cells := table[column]):
        return np.array([hash(row.tobytes()) for row in read_vectors(table, column)])
    return cells.astype(str) if cells.dtype == object else cells


def _readable(table: Table, columns: Sequence[str]) -> Iterator[Any]:
    """Without row numbers: one that was added after the rows were copied would hide that."""
    for column in columns:
        with suppress(UserError):
            values = _hashable(table, column)
            if not (is_called_an_id(column) and pd.Series(values).is_unique):
                yield values


@dataclass(frozen=True)
class _Suspect:
    distinct: int
    names: bool
    """Whether its values are names or numbers of people, and no amounts."""
    ties: bool
    """Whether rows that share a value are one person's."""


def _examine(
    table: Table,
    column: str,
    columns: Sequence[str],
    groups: Categories,
    labels: Sequence[Categories],
    file_mark: Callable[[], set[str]],
) -> _Suspect | None:
    """A person's value is shared by few rows, and those are all of one group."""
    if len(table) <= MIN_PEOPLE or holds_vectors(table[column]) or _mixes_groups(table, column, groups):
        return None
    codes, values = pd.factorize(_hashable(table, column))
    if len(values) < MIN_PEOPLE:
        return None
    is_rare = np.bincount(codes + 1)[1:] <= MAX_SHARE * len(codes)
    is_personal = np.append(is_rare, False)[codes]
    distinct, filled = int(is_rare.sum()), int(is_personal.sum())
    if distinct < MIN_PEOPLE:
        return None
    is_pure = _is_pure(codes[is_personal], groups.codes[is_personal])
    is_all_but_unique = distinct > 0.9 * filled
    if not is_pure and not is_all_but_unique:
        return None

    sample, personal = _sample(table), _sample(table.keep(is_personal))
    # A long tail of rare categories beside a few common ones is all but unique too.
    present = (~is_missing(sample.text(column), table.conventions)).mean()
    is_most = is_pure or is_personal.mean() > 0.5 * present or is_called_an_id(column)
    names = is_most and _holds_names(
        personal, column, file_mark, lambda: is_pure and _is_arbitrary(table, column, labels)
    )
    # A survey's weight goes with the group too. A person's income also goes with their label, or with their age.
    others = (pd.factorize(each)[0] for each in _readable(table, [other for other in columns if other != column]))
    witnesses = chain((each.codes for each in labels), (each for each in others if each.max() >= MIN_PEOPLE))
    ties = names or (is_pure and any(_is_pure(codes[is_personal], each[is_personal]) for each in witnesses))
    return _Suspect(distinct, names, ties and distinct < filled)


def _mixes_groups(table: Table, column: str, groups: Categories) -> bool:
    """Whether the first rows already show that many of its values recur across groups. It spares reading the rest."""
    if len(table) <= FIRST_ROWS:
        return False
    codes, values = pd.factorize(_hashable(table.head(FIRST_ROWS), column))
    pairs = pd.unique((codes * (len(groups.names) + 1) + groups.codes[:FIRST_ROWS] + 1)[codes >= 0])
    return len(pairs) > 1.2 * len(values)


def _sample(table: Table) -> Table:
    return replace(table, rows=table.rows[:: max(1, len(table) // SAMPLE_ROWS)])


def _is_pure(codes: Ints, groups: Ints) -> bool:
    codes, groups = codes[groups != MISSING], groups[groups != MISSING]
    group_of = np.full(codes.max(initial=0) + 1, MISSING)
    group_of[codes] = groups
    repeats = len(codes) - (group_of != MISSING).sum()
    by_chance = repeats * (1 - np.square(np.bincount(groups) / max(1, len(groups))).sum())
    return bool(repeats >= MIN_REPEATS and by_chance > 3 and (groups != group_of[codes]).sum() < 0.1 * by_chance)


def _holds_names(
    sample: Table, column: str, file_mark: Callable[[], set[str]], is_arbitrary: Callable[[], bool]
) -> bool:
    """Words and codes do, and sentences and dates do not. Whole numbers do if they are spelt or spread like codes."""
    kind, text = cell_type(sample[column]), sample.text(column)
    if kind is CellType.CATEGORY:
        return True
    if kind in (CellType.DATE, CellType.DURATION) or (kind is CellType.TEXT and looks_like_dates(sample, column)):
        return False
    if (numbers := read_numbers(sample, column, file_mark)).unreadable.mean() > 0.2:
        return bool(matches(text, r"(?s)(\S+\s+){4}.*").mean() < 0.5)
    known = numbers.values[~np.isnan(numbers.values)]
    if not len(known) or (known != known.round()).any():
        return False
    has_one_width = bool(1e7 <= known.min() <= known.max() < 10 * known.min())
    return is_called_an_id(column) or has_one_width or bool(matches(text, r"0\d{3,}").any()) or is_arbitrary()


def _is_arbitrary(table: Table, column: str, labels: Sequence[Categories]) -> bool:
    """Whether its numbers are spread evenly, as no income is, and have no bearing on any label."""
    values: Floats = np.nan_to_num(read_numbers(table, column).values)
    distinct = np.unique(values)
    unevenness = np.abs((distinct - distinct[0]) / np.ptp(distinct) - np.linspace(0, 1, len(distinct))).max()
    noise = 1 / np.sqrt(len(distinct))
    return unevenness < max(0.05, 2 * noise) and all(each < 4 * noise for each in _correlations(values, labels))


def _correlations(values: Floats, labels: Sequence[Categories]) -> Iterator[float]:
    for each in labels:
        if len(np.unique(each.codes)) > 1:
            yield abs(np.corrcoef(values, each.codes)[0, 1])


def _without_placeholders(ids: Ints) -> Ints:
    is_common = np.bincount(ids)[ids] > max(MAX_SHARE * len(ids), 1)
    return np.where(is_common, ids.max() + is_common.cumsum(), ids)
