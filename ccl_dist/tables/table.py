"""A table whose columns keep the types that they came with, and which of its cells mean "no value"."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ccl_dist.core.arrays import Ints, Mask
from ccl_dist.core.errors import UserError, did_you_mean, some

MAX_ROWS = 50_000_000
MAX_COLUMNS = 10_000
_EXCEL_ERRORS = {"#n/a", "#null!", "#value!", "#div/0!", "#ref!", "#num!", "#name?", "#nv"}
ALWAYS = frozenset({"", "?", "n/a", "n.a.", "nan", "nat", "null", "<na>", "\\n", "na", *_EXCEL_ERRORS})
"""The cells, in lower case, that mean "no value" in every kind of column."""
DOUBTFUL = frozenset({"none", "-", "--", "\u2013", "\u2014", ".", "missing"})
"""These cells mean "no value" among numbers and dates. Among words they may be a category."""
_ZERO_DECIMALS = r"([.,]0{1,2}|[.,]0{4,})?"  # three zeros may be thousands
_ROW_NUMBER = re.compile(r"(?i:(^|[\W_])(id|key|uuid|index|no|nr|ssn))$|[a-z]I[dD]$")
UNNAMED = "unnamed column "
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f"))


class CellType(Enum):
    """The type with which a column was stored."""

    NUMBER = auto()
    DATE = auto()
    DURATION = auto()
    CATEGORY = auto()
    """Booleans count as categories."""
    TEXT = auto()
    """Text has yet to be parsed. A worksheet's column of numbers with a word among them counts as text."""


_TYPES = {
    **dict.fromkeys(["integer", "floating", "mixed-integer-float", "decimal"], CellType.NUMBER),
    **dict.fromkeys(["datetime64", "datetime", "date"], CellType.DATE),
    **dict.fromkeys(["timedelta64", "timedelta"], CellType.DURATION),
    **dict.fromkeys(["boolean", "categorical", "interval"], CellType.CATEGORY),
}


def cell_type(cells: pd.Series) -> CellType:
    return _TYPES.get(pd.api.types.infer_dtype(cells), CellType.TEXT)


@dataclass(frozen=True)
class Conventions:
    """How to read text that could mean two things."""

    decimal: str | None = None
    """`point` or `comma`, as the user said."""
    separator: str | None = None
    """The character between a text file's cells."""
    day_first: bool | None = None
    missing: Sequence[str] = ()
    not_missing: Sequence[str] = ()
    na_is_no_group: bool = False
    """Whether a sensitive value of NA counts as missing even where it looks like a group, as beside EU."""
    as_formerly: bool = False
    """Whether a run of an earlier format reads the table. It takes every label and attribute as it is written."""


@dataclass(frozen=True)
class Table:
    """Some rows of a source. A column is fetched only when it is asked for.

    A *source row* is counted among all rows that were read, and a *position* among the rows still in the table.
    """

    origin: str
    """Where the table came from, for messages."""
    columns: tuple[str, ...]
    fetch: Callable[[str], pd.Series]
    """Gives a column's cells in all source rows."""
    lines: Ints
    """The line on which each source row stands, for messages."""
    rows: Ints
    """The source rows that are still in the table, counted from zero, in ascending order."""
    conventions: Conventions = Conventions()
    notes: tuple[str, ...] = ()
    """What the reader skipped or repaired."""
    unit: str = "line"
    """What messages call the `lines`: `line` or `row`."""
    encoding: str | None = None
    """The encoding of a text file."""
    is_in_memory: bool = False
    """Whether a caller in Python passed the table."""
    place: Callable[[int], str] | None = None
    """Tells where a source row came from, if the table was put together from several files."""
    embedding_parts: tuple[str, ...] = ()
    """The columns that `with_embedding` has joined into one column of embeddings, if any."""

    @classmethod
    def of_frame(cls, frame: pd.DataFrame, origin: str, lines: Any = None, unit: str = "line") -> "Table":
        """Wrap a frame. Without the `lines` on which its rows stand, messages count the rows from zero."""
        columns: dict[str, pd.Series] = {}
        for label, cells in frame.items():
            name = tidy(str(label))
            if name in columns:
                raise UserError(f"{origin} has two columns named {name!r}. Rename one.", code="repeated-column")
            columns[name] = cells
        rows = np.arange(len(frame))
        if lines is None:
            return cls(origin, tuple(columns), columns.__getitem__, rows, rows, unit="row", is_in_memory=True)
        return cls(origin, tuple(columns), columns.__getitem__, np.asarray(lines), rows, unit=unit)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, column: str) -> pd.Series:
        """Return the column's cells, with their own type. They go by position, and their index means nothing."""
        cells = self.fetch(column)
        if isinstance(cells.dtype, pd.SparseDtype):
            cells = cells.sparse.to_dense()
        are_first_rows = len(self) == 0 or self.rows[-1] == len(self) - 1  # enough, since the rows ascend
        return cells.iloc[: len(self)] if are_first_rows else cells.take(self.rows)

    def text(self, column: str) -> pa.Array:
        """Return the column's cells as they are spelt, without spaces around them. An empty cell is `""`."""
        cells = self[column]
        if pd.api.types.infer_dtype(cells) == "string" or cells.dtype.kind == "M":
            text = pa.array(cells.array, from_pandas=True).cast(pa.large_string())
        else:
            text = self._spell(cells, column)
        text = text.combine_chunks() if isinstance(text, pa.ChunkedArray) else text
        text = text.fill_null("") if text.null_count else text
        return pc.utf8_trim_whitespace(text) if _may_hold_spaces(text) else text

    def _spell(self, cells: pd.Series, column: str) -> pa.Array:
        try:
            codes, values = pd.factorize(cells.array)
        except (TypeError, NotImplementedError) as error:
            raise UserError(
                f"Column {column!r} of {self.origin} holds lists or records. Flatten it, or add it to data.drop.",
                code="nested-cells",
            ) from error
        texts = pa.array([*map(spelling, values), ""], pa.large_string())
        return texts.take(codes % len(texts))  # a missing cell has the code -1, and so gets the final ""

    def cell(self, column: str, position: int) -> str:
        return self.text(column)[position].as_py()

    def where(self, position: int) -> str:
        return self.place(int(self.rows[position])) if self.place else f"{self.origin}, {self.line(position)}"

    def line(self, position: int) -> str:
        return f"{self.unit} {self.lines[self.rows[position]]}"

    def quote(self, column: str, cell: str) -> str:
        """Cite the first cell with this text for a message, as in `t.csv, line 7: 'x' in 'sex'`."""
        return f"{self.where(pc.index(self.text(column), cell).as_py())}: {cell!r} in {column!r}"

    def keep(self, mask: Any) -> "Table":
        return replace(self, rows=self.rows[np.asarray(mask, dtype=bool)])

    def with_column(self, name: str, cells: pd.Series) -> "Table":
        """Add or replace a column. It needs `cells` for all source rows."""
        columns = tuple(dict.fromkeys([*self.columns, name]))
        return replace(self, columns=columns, fetch=lambda asked: cells if asked == name else self.fetch(asked))

    def head(self, count: int) -> "Table":
        return replace(self, rows=self.rows[:count])

    def sample(self, positions: Ints) -> "Table":
        """Return the rows at `positions` as a source of their own, which fetches each column only once."""
        rows = self.rows[positions]
        fetch = cache(lambda column: self.fetch(column).take(rows))
        return replace(self, fetch=fetch, lines=self.lines[rows], rows=np.arange(len(rows)), place=None)

    def read_with(self, **conventions: Any) -> "Table":
        """Return the table with these `Conventions`, apart from those that are None or empty."""
        given = {name: value for name, value in conventions.items() if value not in (None, [], ())}
        return replace(self, conventions=replace(self.conventions, **given))

    def find(self, name: str) -> str | None:
        """Return the column called `name`. Failing that, return the only one that differs just in case and spacing."""
        if name in self.columns:
            return name
        alike = [column for column in self.columns if fold(column) == fold(name)]
        return alike[0] if len(alike) == 1 else None

    def require(self, name: str, setting: str) -> str:
        """Return the column called `name`, or refuse the `setting` that names it."""
        column = self.find(name)
        if column is None:
            advice = did_you_mean(name, self.columns) + header_advice(self.columns)
            raise UserError(f"{self.origin} has no column {name!r} ({setting}). {advice}", code="no-column")
        return column


def _may_hold_spaces(text: pa.LargeStringArray) -> bool:
    """Tell whether any byte is a space, a control or outside ASCII. Looking is many times faster than trimming."""
    _, offsets, content = text.buffers()
    start, end = np.frombuffer(offsets, np.int64)[[text.offset, text.offset + len(text)]]  # a slice shares its buffers
    signed_bytes = np.frombuffer(content or b"", np.int8)[start:end]  # those outside ASCII are negative
    return signed_bytes.min(initial=127) <= ord(" ")


def stacked(tables: Sequence[Table]) -> Table:
    """Put the rows of all `tables` one after another. A column that a table lacks is empty there."""
    if len(tables) == 1:
        return tables[0]
    starts = np.cumsum([0, *map(len, tables)])
    columns = {fold(column): column for table in reversed(tables) for column in table.columns}
    in_order = dict.fromkeys(columns[fold(column)] for table in tables for column in table.columns)

    @cache
    def fetch(column: str) -> pd.Series:
        found = [(table, table.find(column)) for table in tables]
        parts = [table[name] for table, name in found if name]
        if len(parts) < len(tables) or len({part.dtype for part in parts}) > 1:
            parts = [table.text(name).to_pandas() if name else pd.Series([""] * len(table)) for table, name in found]
        return pd.concat(parts, ignore_index=True)

    def place(row: int) -> str:
        number = int(np.searchsorted(starts, row, side="right")) - 1
        return tables[number].where(row - starts[number])

    return Table(
        origin=some([table.origin for table in tables], 2),
        columns=tuple(in_order),
        fetch=fetch,
        lines=np.arange(starts[-1]),
        rows=np.arange(starts[-1]),
        conventions=tables[0].conventions,
        notes=tuple(dict.fromkeys(note for table in tables for note in table.notes)),
        unit="row",
        encoding=tables[0].encoding,
        place=place,
    )


def is_called_a_row_number(column: str) -> bool:
    return column.startswith(UNNAMED) or bool(_ROW_NUMBER.search(column))


def header_advice(names: Sequence[str]) -> str:
    has_numbers = any(re.fullmatch(r"-?\d[\d.,]*", name.strip()) for name in names)
    return " If the first row is data, add a header row that names the columns." if has_numbers else ""


def spelling(value: object) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return str(value).lower() if isinstance(value, bool | np.bool_) else str(value)


def matches(text: pa.Array, pattern: str) -> Mask:
    """Tell which cells fit the regular expression as a whole."""
    return pc.match_substring_regex(text, f"^(?:{pattern})$").to_numpy(zero_copy_only=False)


def check_shape(origin: str, rows: int, columns: int) -> None:
    if rows > MAX_ROWS:
        raise UserError(
            f"{origin} has over {MAX_ROWS:,} rows, which is the limit. Use a sample of it.", code="too-many-rows"
        )
    if columns > MAX_COLUMNS:
        raise UserError(
            f"{origin} has {columns:,} columns, and the limit is {MAX_COLUMNS:,}. Keep fewer.", code="too-many-columns"
        )


def thinned(items: Any, count: int) -> Any:
    """Return evenly spaced `items`: at least `count` of them if there are so many, and under twice `count`."""
    return items[:: max(1, len(items) // count)]


def tidy(text: str) -> str:
    """Return `text` without stray spaces and invisible marks."""
    return " ".join(unicodedata.normalize("NFC", text).translate(_INVISIBLE).split())


def fold(text: str) -> str:
    """Return a key that is equal for texts that differ only in case, spacing and the width of their letters."""
    return tidy(unicodedata.normalize("NFKC", text)).casefold()


def column_of(rule: str) -> str:
    """Return the column of a rule: `age` for `age>25`."""
    return re.split("[<>=!]", rule)[0]


def readings_of(rule: str) -> list[tuple[str, str, str]]:
    """Return each way to cut a rule into a column, a relation and a value."""
    cuts = ((rule[: sign.start()], sign[0], rule[sign.end() :]) for sign in re.finditer(">=|<=|==|!=|>|<|=", rule))
    return [(column.strip(), sign, value.strip()) for column, sign, value in cuts if column.strip() and value.strip()]


def is_missing(text: pa.Array, conventions: Conventions, *, in_numbers: bool = False) -> Mask:
    """Tell which cells mean "no value". In a column of numbers or dates, `in_numbers` adds the `DOUBTFUL` words."""
    words = ALWAYS | DOUBTFUL if in_numbers else ALWAYS - {word.lower() for word in conventions.not_missing}
    lower = pc.utf8_lower(text)
    missing = pc.is_in(lower, _as_array(words)).to_numpy(zero_copy_only=False)
    for word in conventions.missing:
        missing = missing | matches(lower, re.escape(word.strip().lower()) + _ZERO_DECIMALS)
    return missing


def missing_numbers(conventions: Conventions) -> list[float]:
    """Return the numbers, such as -999, that the user has declared to mean "no value"."""
    numbers = []
    for word in conventions.missing:
        with suppress(ValueError):
            numbers.append(float(word))
    return numbers


@cache
def _as_array(words: frozenset[str]) -> pa.Array:
    return pa.array(words, pa.large_string())
