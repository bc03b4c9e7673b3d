"""Which columns may name people, and which rows may be one person's.

All of this is a guess, so it only makes a run more careful: such a column is no input, and such rows stay together.
It looks at every column alike, and so does not depend on which of them is the attribute.
"""

import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cache, partial

import numpy as np
import pandas as pd

from ccl_dist.core.arrays import Floats, Ints
from ccl_dist.core.errors import UserError
from ccl_dist.tables.categories import MISSING, Categories
from ccl_dist.tables.copies import combined
from ccl_dist.tables.dates import looks_like_dates
from ccl_dist.tables.frames import holds_vectors
from ccl_dist.tables.ids import join_ids, read_ids
from ccl_dist.tables.numbers import marks_in_file, read_numbers
from ccl_dist.tables.table import CellType, Table, cell_type, is_missing, matches

MIN_PEOPLE = 20
MANY_VALUES = 100
MAX_SHARE = 0.05  # of the rows. A commoner value is a placeholder or a category.
SAMPLE_ROWS = 20_000
PAIRS = 500
MAX_WITNESSES = 64

_PERSON = "person|patient|customer|client|user|subject|member|employee|student|applicant|participant|account"
_CALLED_A_PERSON = re.compile(rf"(^| )({_PERSON}|ssn|e ?mail|phone) ?(id|no|nr|number|key|name|code)?$|^(full ?)?name$")
_CALLED_PART_OF_A_NAME = re.compile(r"(^| )((first|last|given|family) ?name|surname)$|^(first|last)$")
_CALLED_AN_ID = re.compile(r"(^| )(id|key|uuid|no|nr)$")
_SPELT_PERSONALLY = r"\S+@\S+|.*(\D.*\d{4}|\d{4}.*\D).*|\p{Lu}\S+( \p{Lu}\S*){1,3}"
"""An email address, a code with a long number in it, or a full name."""
SENTENCE = r"(?s)(\S+\s+){4}.*"


@dataclass(frozen=True)
class People:
    ids: Ints
    """[rows]: equal for the rows of one person."""
    named_by: Sequence[str] = ()
    """The columns that may identify them."""
    tied_by: Sequence[str] = ()
    """The columns that gave the `ids`, if the user named none. The coarsest comes last."""


class Holds(Enum):
    WORDS = auto()
    """Names, codes or categories."""
    WHOLE_NUMBERS = auto()
    AMOUNTS = auto()
    OTHER = auto()
    """Dates, sentences and the like."""


@dataclass(frozen=True)
class Column:
    """A sample of one column."""

    name: str
    holds: Holds
    codes: Ints
    """[rows]: equal for equal cells, in the order of their values, and MISSING for none."""
    amounts: Floats | None = None
    is_spelt_personally: bool = False

    def take(self, rows: Ints) -> "Column":
        return replace(self, codes=self.codes[rows], amounts=None if self.amounts is None else self.amounts[rows])

    def differences(self, pairs: Ints) -> Floats:
        """For pairs of rows [2, n]: how far apart their amounts lie, or 1 where their cells differ."""
        if self.amounts is None:
            return (self.codes[pairs[0]] != self.codes[pairs[1]]).astype(float)
        return np.nan_to_num(np.abs(self.amounts[pairs[0]] - self.amounts[pairs[1]]))


@dataclass(frozen=True)
class Suspect:
    """A column whose values may each belong to one person."""

    columns: list[str]
    """There are several where the parts of a name are taken together."""
    is_named: bool
    """Whether its header or its spelling says so, and not only the other columns."""
    witnesses: int
    """How many other columns stay the same among the rows that share a value."""
    is_amount: bool = False
    """An amount keeps a person's rows together, and stays an input."""


def find_people(
    table: Table, declared: Collection[str], targets: Sequence[Categories], ids: Ints | None = None
) -> People:
    """The `declared` columns have a role that the user gave them, and any given `ids` are final too.

    A column that only renames one of the `targets`, as a class's folder does, names nobody.
    """
    rows, sample = _sample(table)
    witnesses = sample[:: max(1, len(sample) // MAX_WITNESSES)]
    candidates = [column for column in sample if column.name not in declared]
    parts = [each.name for each in candidates if each.holds is Holds.WORDS and _is_called(_CALLED_PART_OF_A_NAME, each)]
    suspects = []
    for column in (each for each in candidates if each.name not in parts):
        suspect = _examine(column, [each for each in witnesses if each is not column])
        if suspect and not any(_follows_from(column.codes, each.codes[rows]) for each in targets):
            suspects.append(suspect)
    named_by = [*parts, *(each.columns[0] for each in suspects if not each.is_amount)]
    if ids is not None:
        return People(join_ids([ids], len(table)), named_by)
    whole_name = [Suspect(parts, is_named=True, witnesses=0)] if len(parts) > 1 else []
    return _tied(table, suspects + whole_name, named_by)


def without_placeholders(ids: Ints) -> Ints:
    """Each row of a value such as `unknown`, which is too common to be a person's, stands alone."""
    is_common = np.bincount(ids)[ids] > max(MAX_SHARE * len(ids), 1)
    return np.where(is_common, ids.max() + is_common.cumsum(), ids)


def _tied(table: Table, suspects: list[Suspect], named_by: list[str]) -> People:
    """Join what the suspects tie, the likeliest first. Skip one that cuts across the others, as a doctor's id may."""
    ids, tied_by = np.arange(len(table)), list[str]()
    for suspect in sorted(suspects, key=lambda each: (not each.is_named, -each.witnesses)):
        if tied_by and not suspect.is_named and suspect.witnesses < 2:
            continue
        key = combined(without_placeholders(read_ids(table, column)) for column in suspect.columns)
        joined = join_ids([ids, key], len(table))
        if joined.max() < ids.max() and np.bincount(joined).max() <= MAX_SHARE * len(table):
            ids, tied_by = joined, [*tied_by, *suspect.columns]
    return People(ids, named_by, tied_by)


def _examine(column: Column, others: list[Column]) -> Suspect | None:
    """It takes a header such as `customer`, or else two of the signs below."""
    counts = np.bincount(column.codes[column.codes != MISSING])
    rare = counts[(counts > 0) & (counts <= max(1, MAX_SHARE * len(column.codes)))]
    if len(rare) < MIN_PEOPLE or column.holds is Holds.OTHER:
        return None
    is_called_a_person = _is_called(_CALLED_A_PERSON, column) and column.holds is not Holds.AMOUNTS
    if rare.sum() < counts.sum() / 2 and not is_called_a_person:
        return None

    chance_of_a_match = (rare * (rare - 1)).sum() / rare.sum() ** 2
    has_many_values = chance_of_a_match <= 1 / MANY_VALUES
    is_called_an_id = _is_called(_CALLED_AN_ID, column) and column.holds is not Holds.AMOUNTS
    is_code = column.holds is Holds.WORDS or is_called_an_id or is_called_a_person
    if not is_code and not has_many_values:
        return None
    witnesses = _count_witnesses(column, others)
    if not is_code:  # a number marks a person only if most of the row goes with it
        is_personal = witnesses >= 2 and witnesses > len(others) / 2
        return Suspect([column.name], False, witnesses, not _are_spread_like_ids(column)) if is_personal else None

    is_named = is_called_a_person or is_called_an_id or column.is_spelt_personally
    nearly_all_differ = len(rare) > 0.9 * rare.sum()
    signs = [has_many_values, nearly_all_differ, is_named, witnesses > 0]
    return Suspect([column.name], is_named, witnesses) if is_called_a_person or sum(signs) >= 2 else None


def _are_spread_like_ids(column: Column) -> bool:
    """Numbers that are handed out are whole, and lie evenly over their range. Measured amounts heap up somewhere."""
    if column.holds is not Holds.WHOLE_NUMBERS or column.amounts is None:
        return False
    values = np.unique(column.amounts[column.codes != MISSING])
    return bool(np.abs(values - np.linspace(values[0], values[-1], len(values))).max() < 0.1 * np.ptp(values))


def _count_witnesses(column: Column, others: list[Column]) -> int:
    """How many `others` differ far less between rows that share a value than between rows of neighbouring values.

    So a column that is only computed from this one, as an age band is from an age, is no witness.
    """
    order = np.argsort(column.codes, kind="stable")
    order = order[column.codes[order] != MISSING]
    pairs = np.stack([order[:-1], order[1:]])
    is_shared = column.codes[pairs[0]] == column.codes[pairs[1]]
    shared, neighbouring = (
        each[:, :: max(1, each.shape[1] // PAIRS)] for each in (pairs[:, is_shared], pairs[:, ~is_shared])
    )
    if not shared.size:
        return 0
    count = 0
    for other in others:
        within, between = other.differences(shared), other.differences(neighbouring)
        varies = np.mean(between > 0)
        if varies > 0.1 and varies * len(within) >= 8 and within.mean() < 0.05 * between.mean():
            count += 1
    return count


def _follows_from(codes: Ints, target: Ints) -> bool:
    return len(np.unique(combined([codes, target]))) == len(np.unique(target))


def _is_called(pattern: re.Pattern[str], column: Column) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", " ", column.name).strip().lower()
    return bool(pattern.search(words))


def _sample(table: Table) -> tuple[Ints, list[Column]]:
    """The positions of some rows that all differ, and the columns of those. Equal rows are the matter of copies.py."""
    rows = np.sort(np.random.default_rng(0).permutation(len(table))[:SAMPLE_ROWS])
    sample = replace(table, rows=table.rows[rows])
    columns, file_mark = [], cache(partial(marks_in_file, sample))
    for name in table.columns if len(table) > MIN_PEOPLE else ():
        with suppress(UserError):  # what cannot be read is refused, with its cause, where the inputs are read
            if not holds_vectors(sample[name]):
                columns.append(_read(sample, name, file_mark))
    distinct = np.sort(np.unique(combined(each.codes for each in columns), return_index=True)[1])
    return rows[distinct], [column.take(distinct) for column in columns]


def _read(sample: Table, name: str, file_mark: Callable[[], set[str]]) -> Column:
    kind = cell_type(sample[name])
    is_date = kind in (CellType.DATE, CellType.DURATION) or (kind is CellType.TEXT and looks_like_dates(sample, name))
    if not is_date and kind is not CellType.CATEGORY:
        numbers = read_numbers(sample, name, file_mark)
        codes, distinct = pd.factorize(numbers.values, sort=True)
        words = len(sample.text(name).filter(numbers.unreadable).unique()) if numbers.unreadable.any() else 0
        if words <= len(distinct) / 4:  # a word such as `unknown` counts once, however many rows have it
            is_whole = np.array_equal(numbers.values, numbers.values.round(), equal_nan=True)
            return Column(name, Holds.WHOLE_NUMBERS if is_whole else Holds.AMOUNTS, codes, numbers.values)
    text = sample.text(name)
    is_filled = ~is_missing(text, sample.conventions)
    codes = np.where(is_filled, pd.factorize(text.to_pandas(), sort=True)[0], MISSING)
    values = text.filter(is_filled).unique()
    if is_date or not len(values) or matches(values, SENTENCE).mean() > 0.5:
        return Column(name, Holds.OTHER, codes)
    return Column(name, Holds.WORDS, codes, is_spelt_personally=bool(matches(values, _SPELT_PERSONALLY).mean() > 0.9))
