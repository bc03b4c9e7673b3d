"""Columns as numbers. Text may be written as people do: 1,234.5 and 1.234,5, $12, 7 %, (3.50).

A *mark* is the decimal mark, `point` or `comma`. The cell 1,5 *proves* a comma, and 1,234 is *ambiguous*.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from numbers import Real

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ccl_dist.core.arrays import Floats, Mask
from ccl_dist.core.errors import UserError, some
from ccl_dist.tables.table import CellType, Table, cell_type, is_missing, matches, missing_numbers

FIRST_CELLS = 100  # so many cells are looked at first, since they usually settle the decimal mark
_CLEAN_UP = [
    ("[\u2212\u2013]", "-"),
    ("[\xa0\u202f\u2009]", " "),
    (r" ?([$€£¥₹%]|\b(USD|EUR|GBP|CHF)\b) ?|^'", ""),
    (r"^\((.*)\)$", r"-\1"),
    (r"^([\d.,]+)-$", r"-\1"),
    *[("(\\d)[ '\u2019](\\d{3})\\b", r"\1\2")] * 2,  # twice, since matches cannot overlap
]
_NUMBER = r"[+-]?((\d+|[1-9]\d{{0,2}}({group}\d{{2,3}})*{group}\d{{3}})({mark}\d*)?|{mark}\d+)([eE][+-]?\d+)?"
_FORMS = {"point": _NUMBER.format(mark=r"\.", group=","), "comma": _NUMBER.format(mark=",", group=r"\.")}


@dataclass(frozen=True)
class Marks:
    """What the cells of one column say about its decimal mark."""

    table: Table
    column: str
    text: pa.Array

    @cached_property
    def fits(self) -> dict[str, Mask]:
        """For each mark, the cells that are numbers under it."""
        return {mark: matches(self.text, form) for mark, form in _FORMS.items()}

    @property
    def is_number(self) -> Mask:
        return self.fits["point"] | self.fits["comma"]

    @cached_property
    def marked(self) -> Mask:
        """Which cells are numbers with a point or a comma in them."""
        return matches(self.text, ".*[.,].*") & self.is_number

    @property
    def ambiguous(self) -> Mask:
        return self.marked & self.fits["point"] & self.fits["comma"]

    @property
    def proofs(self) -> dict[str, int]:
        """For each mark, the position of the first cell that the other mark cannot explain."""
        point, comma = self.fits["point"], self.fits["comma"]
        only = {"point": point & ~comma, "comma": comma & ~point}
        return {mark: int(cells.argmax()) for mark, cells in only.items() if cells.any()}

    def proven(self) -> str | None:
        """Return the mark that the cells prove, if any. A column that proves both is refused."""
        proofs = self.proofs
        if len(proofs) == 2:
            raise UserError(
                f"Column {self.column!r} mixes decimal marks: {self.quote(proofs['point'])} and "
                f"{self.quote(proofs['comma'])}. Use one mark, or name the column in data.categorical.",
                code="mixed-decimal-marks",
            )
        return next(iter(proofs), None)

    def refuse_bare_commas(self) -> None:
        """Refuse a cell such as `,30`, which may be 0.3, or a mistyped 30."""
        found = np.flatnonzero(self.bare_commas)
        if len(found):
            raise UserError(
                f"Column {self.column!r} holds {some([*map(self.quote, found.tolist())])}, with "
                "no digit before the comma. Correct that, or if it is a decimal comma, set data.decimal=comma.",
                code="bare-comma",
            )

    @cached_property
    def bare_commas(self) -> Mask:
        return matches(self.text, r",\d+")

    def usual_for_the_separator(self) -> str | None:
        """Return `point` for a file of commas, or for a number with a point in a file that has no semicolons."""
        separator = self.table.conventions.separator
        has_comma = "," in self.text[int(self.marked.argmax())].as_py()
        return "point" if separator == "," or (separator != ";" and not has_comma) else None

    def quote(self, position: int) -> str:
        return f"{self.text[position].as_py()!r} ({self.table.where(position)})"

    def undecided(self) -> UserError:
        first = int(self.marked.argmax())
        return UserError(
            f"{self.table.where(first)}: the mark in {self.text[first].as_py()!r} (column {self.column!r}) could set "
            "off decimals or thousands. Set data.decimal=point or data.decimal=comma.",
            code="which-decimal-mark",
        )


ChooseMark = Callable[[Marks], str]


@dataclass(frozen=True)
class Numbers:
    """A column, read as numbers."""

    values: Floats
    """NaN where the cell is missing or is no number."""
    unreadable: Mask
    """The cells that are neither a number nor missing."""
    decimal: str | None = None
    """The decimal mark, if any cell has a mark."""

    def required(self, table: Table, column: str, remedy: str) -> Floats:
        """Return the values, or refuse the first cell that is no number, with this `remedy`."""
        if self.unreadable.any():
            first = int(self.unreadable.argmax())
            cell = table.cell(column, first)
            raise UserError(
                f"{table.where(first)}: {cell!r} in {column!r} is not a number. {remedy}", code="not-a-number"
            )
        return self.values


def read_numbers(table: Table, column: str, file_marks: Callable[[], set[str]] | None = None) -> Numbers:
    """Read a column that no model knows yet. Readers of many columns pass a cached `marks_in_file`."""
    choose_mark = partial(_mark_in_training, in_file=file_marks or partial(marks_in_file, table))
    return _read(table, column, choose_mark, partial(_choose_quickly, choose_mark=choose_mark))


def read_known_numbers(table: Table, column: str, trained_mark: str | None) -> Numbers:
    """Read an input of a trained model, so that no cell's value depends on another cell."""
    expected = table.conventions.decimal or trained_mark
    is_point = expected == "point" or (expected is None and table.conventions.separator == ",")
    choose_mark = partial(_mark_for_model, expected=expected)
    return _read(table, column, choose_mark, (lambda _: "point") if is_point else choose_mark)


def require_numbers(table: Table, column: str, remedy: str) -> Floats:
    return read_numbers(table, column).required(table, column, remedy)


def marks_in_file(table: Table) -> set[str]:
    """Return the decimal marks that the first rows of the table's numeric columns prove."""
    sample = table.head(2000)
    proven: set[str] = set()
    for column in table.columns[:200]:
        with suppress(UserError):  # a column of lists proves nothing
            marks = Marks(sample, column, _cleaned(sample.text(column)))
            if marks.is_number.mean() > 0.5:
                proven |= marks.proofs.keys()
    return proven


def _read(table: Table, column: str, choose_mark: ChooseMark, choose_plain: ChooseMark) -> Numbers:
    """Read a column of any type. `choose_mark` settles the mark of text, and `choose_plain` that of text like 1.5."""
    cells = table[column]
    if cell_type(cells) is CellType.NUMBER or pd.api.types.infer_dtype(cells) == "boolean":
        numbers = Numbers(_floats(cells), np.zeros(len(cells), bool))
    elif cell_type(cells) is CellType.DURATION:
        numbers = Numbers(_floats(pa.array(cells).cast(pa.int64()).to_pandas()), np.zeros(len(cells), bool))
    else:
        numbers = _parse(table, column, choose_mark, choose_plain)
    infinite = np.isinf(numbers.values)
    if not infinite.any() and not table.conventions.missing:
        return numbers
    declared = np.isin(numbers.values, missing_numbers(table.conventions))
    values = np.where(infinite | declared, np.nan, numbers.values)
    return replace(numbers, values=values, unreadable=(numbers.unreadable | infinite) & ~declared)


def _floats(cells: pd.Series) -> Floats:
    if isinstance(cells.dtype, np.dtype) and cells.dtype != object:
        return cells.to_numpy(np.float64)
    return cells.to_numpy(np.float64, na_value=np.nan)


def _parse(table: Table, column: str, choose_mark: ChooseMark, choose_plain: ChooseMark) -> Numbers:
    cells = table[column]
    text = table.text(column)
    if cells.dtype not in (object, "category") and not table.conventions.missing:
        with suppress(pa.ArrowInvalid):  # most columns have no blank, and looking for one takes longer than parsing
            values = text.cast(pa.float64()).to_numpy()
            if not np.isnan(values).any():
                return _with_mark(values, Marks(table, column, text), choose_mark, choose_plain)
    # A worksheet stores numbers beside words. No decimal mark applies to those.
    stored = np.zeros(len(cells), bool)
    if cells.dtype in (object, "category") and pd.api.types.infer_dtype(cells) != "string":
        stored = np.array([isinstance(cell, Real) for cell in cells], bool)
    skipped = stored | is_missing(text, table.conventions, in_numbers=True)
    if skipped.any():
        text = pc.if_else(skipped, "0", text)

    numbers = _parse_text(Marks(table, column, text), choose_mark, choose_plain)
    if not skipped.any():
        return numbers
    values = np.where(skipped, np.nan, numbers.values)
    values[stored] = cells[stored].to_numpy(np.float64)
    return replace(numbers, values=values)


def _parse_text(marks: Marks, choose_mark: ChooseMark, choose_plain: ChooseMark) -> Numbers:
    try:  # most columns need no more than Arrow's own parser
        values = marks.text.cast(pa.float64()).to_numpy()
    except pa.ArrowInvalid:
        return _parse_written(marks, choose_mark)
    return _with_mark(values, marks, choose_mark, choose_plain)


def _with_mark(values: Floats, marks: Marks, choose_mark: ChooseMark, choose_plain: ChooseMark) -> Numbers:
    """Keep the `values` that Arrow has parsed, unless the points in them turn out to set off thousands."""
    mark = None
    stretches = (marks.text[:FIRST_CELLS], marks.text)  # an early point saves searching the whole column
    if any(pc.any(pc.match_substring(text, ".")).as_py() for text in stretches):
        mark = choose_plain(marks)
    return _parse_written(marks, choose_mark) if mark == "comma" else Numbers(values, np.isnan(values), mark)


def _choose_quickly(marks: Marks, choose_mark: ChooseMark) -> str:
    """Learn the mark of a column without commas. If its first cells give a point, no later one can say otherwise."""
    with suppress(UserError):
        if choose_mark(replace(marks, text=marks.text[:FIRST_CELLS])) == "point":
            return "point"
    return choose_mark(marks)


def _parse_written(written: Marks, choose_mark: ChooseMark) -> Numbers:
    """Parse numbers that Arrow cannot, such as those with grouped digits, currencies or decimal commas."""
    marks = replace(written, text=_cleaned(written.text))
    mark = choose_mark(marks) if marks.marked.any() and marks.is_number.mean() > 0.5 else None
    readable = marks.fits[mark or "point"]
    thousands, decimal = (".", ",") if mark == "comma" else (",", ".")
    text = pc.if_else(readable, marks.text, "nan")
    text = pc.replace_substring(pc.replace_substring(text, thousands, ""), decimal, ".")
    divisors = np.where(matches(written.text, ".*%"), 100, 1)
    return Numbers(text.cast(pa.float64()).to_numpy() / divisors, ~readable, mark)


def _cleaned(text: pa.Array) -> pa.Array:
    """Remove currencies, per cent signs, and the spaces and apostrophes that group digits."""
    if matches(text, r"[\d.,eE+-]*\d").all():
        return text
    if matches(text, ".*[\uff10-\uff19].*").any():  # full-width digits
        text = pc.utf8_normalize(text, "NFKC")
    for pattern, replacement in _CLEAN_UP:
        text = pc.replace_substring_regex(text, pattern, replacement)
    return text


def _mark_in_training(marks: Marks, in_file: Callable[[], set[str]]) -> str:
    """Choose the mark by the column's own cells, or else by data.decimal, by the other columns or by the separator."""
    is_rare = marks.marked.mean() < 0.05 and np.array_equal(marks.marked, marks.bare_commas)
    if is_rare and marks.table.conventions.decimal != "comma":
        marks.refuse_bare_commas()
    mark = marks.proven() or marks.table.conventions.decimal
    if mark:
        return mark
    elsewhere = in_file()
    if len(elsewhere) == 1:
        return next(iter(elsewhere))
    mark = marks.usual_for_the_separator()
    if elsewhere or not mark:
        raise marks.undecided()
    return mark


def _mark_for_model(marks: Marks, expected: str | None) -> str:
    """Choose the mark for a model that `expected` one. No cell may change another cell's value, only refuse it."""
    if expected != "comma":
        marks.refuse_bare_commas()
    proven = marks.proven()
    if proven and not marks.ambiguous.any():
        return proven
    expected = expected or marks.usual_for_the_separator()
    if proven and expected and proven != expected:
        raise UserError(
            f"The model reads {marks.quote(int(marks.ambiguous.argmax()))} in {marks.column!r} with a decimal "
            f"{expected}, but {marks.quote(marks.proofs[proven])} has a decimal {proven}. If the whole file has, set "
            f"data.decimal={proven}.",
            code="other-decimal-mark",
        )
    mark = expected or proven
    if not mark:
        raise marks.undecided()
    return mark
