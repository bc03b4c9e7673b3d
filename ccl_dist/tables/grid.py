"""Find the table in a grid of cells: below any titles, without blank rows, repeated headers or footnotes."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from ccl_dist.core.arrays import Ints
from ccl_dist.core.errors import UserError, some
from ccl_dist.tables.table import ALWAYS, UNNAMED, Table, check_shape, fold, header_advice, readings_of, tidy

SAMPLE_ROWS = 200
MAX_TITLES = 50
MAX_FOOTNOTES = 10
MAX_LEGEND_ROWS = 100
MIN_ROWS_BELOW_UNITS = 5
_TOTAL = re.compile(r"(grand )?totals?:?|sum|summe|gesamt", re.IGNORECASE)
_AMOUNT = re.compile(r"[-+($€£ ]*[\d.,]*\d[\d.,:/ '-]*([eE][+-]?\d+)?[ %)$€£]*")
_NO_UNIT = re.compile(r"[-\u2013\u2014]*|[(\[].*[)\]]|text|category|\w+/\w+", re.IGNORECASE)
_REMARK = re.compile(r"^[#*(]|:|\w \w+ \w|\d rows")


class Line(NamedTuple):
    number: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


@dataclass(frozen=True)
class Grid:
    """A header, and everything below it."""

    titles: Sequence[Line]
    header: list[str]
    columns: list[pd.Series]
    """One for each cell of the header. Text has no spaces around it, and an empty cell is the empty string."""
    lines: Ints
    misfits: dict[int, int]
    """The number of cells of each line that has too few or too many, by the line's number."""


def find_header(sample: Sequence[Line], origin: str, expected: Sequence[str]) -> int:
    """Find the header: the first line of the `sample` that names the most expected columns and is wide enough."""
    if len(sample) < 2:
        raise no_rows(origin)
    usual = Counter(line.filled for line in sample).most_common(1)[0][0]
    wide_enough = usual - 1 if usual > 3 else usual  # an index column has no name

    def score(position: int) -> tuple[int, int]:
        line = sample[position]
        named = count_expected(line.cells, expected) if line.filled >= min(usual, 2) else 0
        return named, min(line.filled, wide_enough)

    position = max(range(min(len(sample) - 1, MAX_TITLES)), key=score)
    check_shape(origin, 0, len(sample[position].cells))
    return position


def count_expected(cells: list[str], expected: Sequence[str]) -> int:
    """Count the `expected` columns, or rules on columns, that a would-be header names."""
    names = set(map(fold, cells)) - {""}
    candidates = ([spec, *(column for column, _, _ in readings_of(spec))] for spec in expected)
    return sum(any(fold(column) in names for column in columns) for columns in candidates)


def named_width(header: list[str]) -> int:
    """Count the header's cells, less the empty ones at its end."""
    return max(position for position, name in enumerate(header, 1) if name.strip())


def no_rows(origin: str) -> UserError:
    return UserError(f"{origin} has no rows below its header. Check that it was saved whole.", code="no-rows")


def table_of_grid(grid: Grid, origin: str) -> Table:
    """Return the grid's rows of data as a table, with a note on whatever was skipped."""
    legend = _legend_columns(grid)
    header = ["" if position in legend else name for position, name in enumerate(grid.header)]
    cells = [pd.Series("", each.index, each.dtype) if i in legend else each for i, each in enumerate(grid.columns)]
    grid = replace(grid, header=header, columns=cells)  # with the legend wiped out

    named = named_width(grid.header)
    blank = _rows_starting_with(grid.columns, [""] * len(grid.columns))
    repeats = _rows_starting_with(grid.columns, grid.header[:named])
    rows = np.delete(np.arange(len(grid.lines)), np.concatenate([blank, repeats]))
    rows, footer = np.split(rows, [len(rows) - _count_footnotes(grid, rows)])
    units, rows = np.split(rows, [int(_starts_with_units(grid, rows))])
    if not len(rows):
        raise no_rows(origin)
    misfits = np.intersect1d(grid.lines[rows], list(grid.misfits))
    if len(misfits):
        line = misfits[0]
        raise UserError(
            f"{origin}, line {line} has {grid.misfits[line]} cells, and the header has {named}. Give every row "
            "one cell for each column, and put quotation marks around a cell that holds the separator.",
            code="ragged-row",
        )

    skipped = {
        "title": [line.number for line in grid.titles],
        "repeated header": grid.lines[repeats].tolist(),
        "units": grid.lines[units].tolist(),
        "footer": grid.lines[footer].tolist(),
    }
    notes = tuple(f"skipped {kind} line(s) {some(lines)}" for kind, lines in skipped.items() if lines)
    if legend:
        notes += (f"skipped a legend in column(s) {some([position + 1 for position in legend])}",)
    body = grid.columns if len(rows) == len(grid.lines) else [column.take(rows) for column in grid.columns]
    columns = _name_columns(grid.header, body, origin)
    return Table(origin, tuple(columns), columns.__getitem__, grid.lines[rows], np.arange(len(rows)), notes=notes)


def _legend_columns(grid: Grid) -> list[int]:
    """Find the columns of a legend: a few cells close together, with no header or beyond an empty column."""
    if all(name.strip() for name in grid.header):
        return []
    filled = [np.flatnonzero((column != "").to_numpy(bool)) for column in grid.columns]
    # Empty columns divide the grid into blocks. A block is a table if it has a well-filled column.
    block = np.cumsum([not name.strip() and not len(rows) for name, rows in zip(grid.header, filled, strict=True)])
    most = max(map(len, filled))
    tables = {block[position] for position, rows in enumerate(filled) if len(rows) > most / 2}
    return [
        position
        for position, rows in enumerate(filled)
        if 0 < len(rows) <= most / 2
        and np.ptp(rows) < MAX_LEGEND_ROWS
        and (block[position] not in tables or not grid.header[position].strip())
    ]


def _starts_with_units(grid: Grid, rows: Ints) -> bool:
    """Tell whether the first row gives units: a word or dash above the numbers, and no real value anywhere else."""
    if len(rows) <= MIN_ROWS_BELOW_UNITS:
        return False
    has_unit = False
    for column in grid.columns:
        first, *below = (str(cell) for cell in column.take(rows[:SAMPLE_ROWS]))
        below = [cell for cell in below if cell.lower() not in ALWAYS]
        if below and all(map(_AMOUNT.fullmatch, below)):
            if _AMOUNT.fullmatch(first) or (first and first.lower() in ALWAYS):
                return False
            has_unit |= bool(first)
        elif not _NO_UNIT.fullmatch(first):
            return False
    return has_unit


def _rows_starting_with(columns: list[pd.Series], texts: list[str]) -> Ints:
    """Find the rows whose first cells are `texts`, ignoring case."""
    rows = np.arange(len(columns[0]))
    for column, text in zip(columns, texts, strict=False):
        if len(rows):
            rows = rows[(column.take(rows).astype("string").str.lower() == text.strip().lower()).to_numpy(bool)]
    return rows


def _count_footnotes(grid: Grid, rows: Ints) -> int:
    """Count the totals and remarks at the end of the `rows`."""
    count = 0
    for row in rows[::-1][:MAX_FOOTNOTES]:
        first, *others = (str(column.iloc[row]) for column in grid.columns)
        is_remark = named_width(grid.header) > 1 and not any(others) and _REMARK.search(first)
        if not is_remark and not (_TOTAL.fullmatch(first) and _is_total(grid, row, rows[rows < row])):
            break
        count += 1
    return count


def _is_total(grid: Grid, row: int, above: Ints) -> bool:
    """Tell a total from a row of data that starts with the same word. A total has blanks, or the sum of a column."""
    first, *others = grid.columns[: named_width(grid.header)]
    if (first.take(above).astype("string").str.lower() == str(first.iloc[row]).lower()).sum() > 1:
        return False
    if not others or any(column.iloc[row] == "" for column in others):
        return True
    numbers = (pd.to_numeric(column.take([*above, row]).astype(object), errors="coerce") for column in others)
    return any(np.isclose(column.iloc[:-1].sum(), column.iloc[-1]) and column.iloc[-1] > 1 for column in numbers)


def _name_columns(header: list[str], columns: list[pd.Series], origin: str) -> dict[str, pd.Series]:
    """Return the columns by name, without those that are nameless and empty, and without exact copies."""
    named: dict[str, pd.Series] = {}
    for number, (name, cells) in enumerate(zip(map(tidy, header), columns, strict=True), start=1):
        if not name or re.fullmatch(r"Unnamed: \d+", name):
            if (cells != "").any():
                named[f"{UNNAMED}{number}"] = cells
        elif name not in named:
            named[name] = cells
        elif not cells.equals(named[name]):
            raise UserError(
                f"{origin} has two different columns named {name!r}. Rename one.{header_advice(header)}",
                code="repeated-column",
            )
    return named
