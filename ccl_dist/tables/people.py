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
import pyarrow.compute as pc
from numpy.typing import NDArray

from ccl_dist.core.arrays import Floats, Ints, Mask
from ccl_dist.core.errors import UserError
from ccl_dist.tables.categories import FEW_PEOPLE, MISSING, Categories
from ccl_dist.tables.copies import combined
from ccl_dist.tables.dates import looks_like_dates
from ccl_dist.tables.frames import holds_vectors
from ccl_dist.tables.ids import join_ids, read_ids
from ccl_dist.tables.numbers import marks_in_file, read_numbers
from ccl_dist.tables.table import CellType, Table, cell_type, is_missing, matches, thinned

MIN_PEOPLE = 20  # a column with fewer rare values names nobody, unless both its header and its spelling say so
MANY_VALUES = 100  # a column has many values if at most one pair of rows in so many shares one
FEW_ROWS = 30  # or if a value is shared by fewer rows than this
MAX_SHARE = 0.05  # a value that a greater share of the rows has is a placeholder or a category, not a person
SAMPLE_ROWS = 20_000
PAIRS = 500  # about so many pairs of rows are compared
ENOUGH_COLUMNS = 64  # about so many columns are compared

_PERSON = "person|patient|customer|client|user|subject|member|employee|student|applicant|participant|respondent|account"
_A_PERSON = rf"({_PERSON}|login|ssn|e ?mail|phone)"
_CALLED_A_PERSON = re.compile(rf"(^| ){_A_PERSON} ?(id|no|nr|number|key|name|code)$|^({_A_PERSON}|(full ?)?name)$")
_ENDS_IN_A_PERSON = re.compile(rf" {_A_PERSON}$")  # as `home phone` does, but `years as customer` too
_CALLED_A_FOLDER = re.compile(r"^folder\d*$")
_CALLED_PART_OF_A_NAME = re.compile(r"(^| )((first|last|given|family) ?name|surname)$|^(first|last)$")
_CALLED_AN_ID = re.compile(r"(^| )(id|key|uuid|no|nr)$")
_SPELT_PERSONALLY = r"\S+@\S+|.*(\D.*\d{4}|\d{4}.*\D).*|\p{Lu}\S+( \p{Lu}\S*){1,3}"
"""An email address, a code with a long number in it, or a full name."""
SENTENCE = r"(?s)(\S+\s+){4}.*"


@dataclass(frozen=True)
class People:
    """Which rows of a table are the same person's, and which columns tell so."""

    ids: Ints
    """[rows]: equal for the rows of one person."""
    named_by: Sequence[str] = ()
    """The columns that may identify people."""
    tied_by: Sequence[str] = ()
    """The columns that gave the `ids`, if the user named none. The coarsest comes last."""


class Holds(Enum):
    """What a column's cells are."""

    WORDS = auto()
    """Names, codes or categories."""
    WHOLE_NUMBERS = auto()
    AMOUNTS = auto()
    OTHER = auto()
    """Dates, free text and the like."""


@dataclass(frozen=True)
class ColumnSample:
    """A sample of one column."""

    name: str
    holds: Holds
    codes: Ints
    """[rows]: equal for equal cells, in the order of their values, and MISSING for none."""
    amounts: Floats | None = None
    is_spelt_personally: bool = False
    is_numbered: bool = False
    """Whether the words differ only in a number at their end, as S01 and S02 do."""

    def take(self, rows: Ints) -> "ColumnSample":
        return replace(self, codes=self.codes[rows], amounts=None if self.amounts is None else self.amounts[rows])


@dataclass(frozen=True)
class OtherColumns:
    """The columns against which a suspect is checked. Most of them stay the same among one person's rows."""

    names: NDArray[np.str_]
    cells: Floats
    """[rows, columns]: the amounts, or else the codes."""
    are_amounts: Mask
    """[columns]: which of the columns hold amounts."""

    @classmethod
    def of(cls, columns: Sequence[ColumnSample]) -> "OtherColumns":
        """Stack the columns into one matrix. Of a wide table, only evenly spaced ones are kept, to save time."""
        columns = thinned(columns, ENOUGH_COLUMNS)
        cells = [column.codes if column.amounts is None else column.amounts for column in columns]
        return cls(
            names=np.array([column.name for column in columns]),
            cells=np.array(cells, float).T.copy(),
            are_amounts=np.array([column.amounts is not None for column in columns]),
        )

    def differences(self, pairs: Ints) -> Floats:
        """For pairs of rows [n, 2], return [n, columns]: how far apart their amounts lie, or 1 where codes differ."""
        distances = np.nan_to_num(np.abs(self.cells[pairs[:, 0]] - self.cells[pairs[:, 1]]))
        return np.where(self.are_amounts, distances, distances > 0)


@dataclass(frozen=True)
class Suspect:
    """A column whose values may each belong to one person."""

    columns: list[str]
    """The column's name, or several names if the parts of a person's name are taken together."""
    is_named: bool
    """Whether its header or its spelling suggests people, and not only the other columns."""
    n_agreeing: int
    """How many other columns stay the same among the rows that share a value."""
    is_amount: bool = False
    """Whether it may be a measured amount, which keeps a person's rows together but stays an input."""
    max_share: float = MAX_SHARE
    """The greatest share of the rows that one person may have."""


def find_people(
    table: Table, declared: Collection[str], targets: Sequence[Categories], ids: Ints | None = None
) -> People:
    """Find the columns that may name people, and the rows that may be one person's.

    The `declared` columns have a role that the user gave them, and any given `ids` are final too.
    A column that only renames one of the `targets`, as a class's folder does, names nobody.
    """
    rows, sample = _sample(table)
    others = OtherColumns.of(sample)
    candidates = [column for column in sample if column.name not in declared]
    name_parts, suspects = [], []
    for column in candidates:
        if column.holds is Holds.WORDS and _is_called(_CALLED_PART_OF_A_NAME, column):
            name_parts.append(column.name)
            continue
        suspect = _examine(column, others, len(table))
        if suspect and not any(_follows_from(column.codes, target.codes[rows]) for target in targets):
            suspects.append(suspect)

    named_by = name_parts + [suspect.columns[0] for suspect in suspects if not suspect.is_amount]
    if ids is not None:
        return People(join_ids([ids], len(table)), named_by)
    if len(name_parts) > 1:
        suspects.append(Suspect(name_parts, is_named=True, n_agreeing=0))
    return _tied(table, suspects, named_by)


def without_placeholders(ids: Ints, max_share: float = MAX_SHARE) -> Ints:
    """Give an id of its own to each row whose id is too common to be a person's, as `unknown` is."""
    is_common = np.bincount(ids)[ids] > max(max_share * len(ids), 1)
    return np.where(is_common, ids.max() + is_common.cumsum(), ids)


def _tied(table: Table, suspects: list[Suspect], named_by: list[str]) -> People:
    """Join the rows that share a suspect's value, taking the likeliest suspect first.

    A suspect is skipped if it would merge too many people, as a doctor's id would.
    """
    ids = np.arange(len(table))
    tied_by: list[str] = []
    for suspect in sorted(suspects, key=lambda suspect: (not suspect.is_named, -suspect.n_agreeing)):
        if tied_by and not suspect.is_named and suspect.n_agreeing < 2:
            continue
        key = combined(without_placeholders(read_ids(table, column), suspect.max_share) for column in suspect.columns)
        joined = join_ids([ids, key], len(table))
        if joined.max() < ids.max() and np.bincount(joined).max() <= suspect.max_share * len(table):
            ids = joined
            tied_by += suspect.columns
    return People(ids, named_by, tied_by)


def _examine(column: ColumnSample, others: OtherColumns, n_rows: int) -> Suspect | None:
    """Return the column as a suspect if it has a header such as `customer`, or else two of the signs below.

    `n_rows` counts the whole table's rows, of which the column is a sample.
    """
    counts = np.bincount(column.codes[column.codes != MISSING])
    rare = counts[(counts > 0) & (counts <= max(1, MAX_SHARE * len(column.codes)))]  # the sizes of possible people
    is_called_a_person = _is_called_a_person(column)
    if len(rare) < MIN_PEOPLE or column.holds is Holds.OTHER:
        names_a_few = is_called_a_person and column.is_spelt_personally and np.count_nonzero(counts) >= FEW_PEOPLE
        return Suspect([column.name], is_named=True, n_agreeing=0, max_share=0.5) if names_a_few else None
    if rare.sum() < counts.sum() / 2 and not is_called_a_person:
        return None

    chance_of_a_match = (rare * (rare - 1)).sum() / rare.sum() ** 2
    has_many_values = chance_of_a_match <= 1 / MANY_VALUES
    has_few_rows_each = chance_of_a_match * n_rows < FEW_ROWS
    is_small_folder = has_few_rows_each and _is_called(_CALLED_A_FOLDER, column)  # a large one is a class or a shard
    is_called_an_id = column.holds is Holds.WHOLE_NUMBERS and is_small_folder
    is_called_an_id |= column.holds is not Holds.AMOUNTS and _is_called(_CALLED_AN_ID, column)
    if not (column.holds is Holds.WORDS or is_called_an_id or is_called_a_person):
        return _examine_numbers(column, others) if has_many_values else None

    n_agreeing = _count_agreeing(column, others)
    is_serial = column.is_numbered and has_few_rows_each
    is_named = is_called_a_person or is_called_an_id or column.is_spelt_personally or is_serial
    nearly_all_differ = len(rare) > 0.9 * rare.sum()
    signs = [has_many_values or has_few_rows_each, nearly_all_differ, is_named, n_agreeing > 0]
    return Suspect([column.name], is_named, n_agreeing) if is_called_a_person or sum(signs) >= 2 else None


def _examine_numbers(column: ColumnSample, others: OtherColumns) -> Suspect | None:
    """Return numbers as a suspect if most of the row goes with them, or if some does and they are spread like ids.

    It takes both signs to leave them out of the inputs.
    """
    n_agreeing = _count_agreeing(column, others)
    if n_agreeing < 2:
        return None
    signs = [n_agreeing > np.sum(others.names != column.name) / 2, _are_spread_like_ids(column)]
    return Suspect([column.name], False, n_agreeing, is_amount=not all(signs)) if any(signs) else None


def _is_called_a_person(column: ColumnSample) -> bool:
    if column.holds is Holds.WORDS and _is_called(_ENDS_IN_A_PERSON, column):
        return True
    return column.holds is not Holds.AMOUNTS and _is_called(_CALLED_A_PERSON, column)


def _are_spread_like_ids(column: ColumnSample) -> bool:
    """Tell whether the numbers are whole and lie evenly over their range. Measured amounts heap up somewhere."""
    if column.holds is not Holds.WHOLE_NUMBERS or column.amounts is None:
        return False
    values = np.unique(column.amounts[column.codes != MISSING])
    return bool(np.abs(values - np.linspace(values[0], values[-1], len(values))).max() < 0.1 * np.ptp(values))


def _count_agreeing(column: ColumnSample, others: OtherColumns) -> int:
    """Count the `others` that differ far less between rows that share a value than between rows of neighbouring values.

    So a column that is only computed from this one, as an age band is from an age, does not count.
    """
    order = np.argsort(column.codes.astype(np.int16), kind="stable")  # a sample's codes fit, and sort far faster
    order = order[column.codes[order] != MISSING]
    pairs = np.stack([order[:-1], order[1:]], axis=1)
    is_shared = column.codes[pairs[:, 0]] == column.codes[pairs[:, 1]]
    if not is_shared.any():
        return 0
    within = others.differences(thinned(pairs[is_shared], PAIRS))
    between = others.differences(thinned(pairs[~is_shared], PAIRS))
    share_varying = (between > 0).mean(axis=0)
    could_differ = (share_varying > 0.1) & (share_varying * len(within) >= 8)
    stays_the_same = within.mean(axis=0) < 0.05 * between.mean(axis=0)
    return int(np.sum(could_differ & stays_the_same & (others.names != column.name)))


def _follows_from(codes: Ints, target: Ints) -> bool:
    """Tell whether rows with the same `target` always have the same code."""
    return len(np.unique(combined([codes, target]))) == len(np.unique(target))


def _is_called(pattern: re.Pattern[str], column: ColumnSample) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", " ", column.name).strip().lower()
    return bool(pattern.search(words))


def _sample(table: Table) -> tuple[Ints, list[ColumnSample]]:
    """Return the positions of some rows that all differ, and their columns. copies.py deals with equal rows."""
    if len(table) <= MIN_PEOPLE:
        return np.zeros(0, np.int64), []
    rows = np.sort(np.random.default_rng(0).permutation(len(table))[:SAMPLE_ROWS])
    sample = table.sample(rows)
    file_marks = cache(partial(marks_in_file, sample))
    columns = []
    for name in table.columns:
        with suppress(UserError):  # what cannot be read is refused, with its cause, where the inputs are read
            if not holds_vectors(sample[name]):
                columns.append(_read(sample, name, file_marks))
    distinct = np.sort(np.unique(combined(column.codes for column in columns), return_index=True)[1])
    return rows[distinct], [column.take(distinct) for column in columns]


def _read(sample: Table, name: str, file_marks: Callable[[], set[str]]) -> ColumnSample:
    kind = cell_type(sample[name])
    is_date = kind in (CellType.DATE, CellType.DURATION) or (kind is CellType.TEXT and looks_like_dates(sample, name))
    if not is_date and kind is not CellType.CATEGORY:
        numbers = read_numbers(sample, name, file_marks)
        codes, distinct = pd.factorize(numbers.values, sort=True)
        words = len(sample.text(name).filter(numbers.unreadable).unique()) if numbers.unreadable.any() else 0
        if words <= len(distinct) / 4:  # a word such as `unknown` counts once, however many rows have it
            is_whole = np.array_equal(numbers.values, numbers.values.round(), equal_nan=True)
            return ColumnSample(name, Holds.WHOLE_NUMBERS if is_whole else Holds.AMOUNTS, codes, numbers.values)
    text = sample.text(name)
    is_filled = ~is_missing(text, sample.conventions)
    codes = np.where(is_filled, pd.factorize(text.to_pandas(), sort=True)[0], MISSING)
    values = text.filter(is_filled).unique()
    nearly_all_differ = len(values) > 0.9 * is_filled.sum()  # a sentence that recurs may be one person's address
    if is_date or not len(values) or (nearly_all_differ and matches(values, SENTENCE).mean() > 0.5):
        return ColumnSample(name, Holds.OTHER, codes)
    is_spelt_personally = bool(matches(values, _SPELT_PERSONALLY).mean() > 0.9)
    is_numbered = len(pc.utf8_rtrim(values, "0123456789").unique()) == 1
    return ColumnSample(name, Holds.WORDS, codes, is_spelt_personally=is_spelt_personally, is_numbered=is_numbered)
