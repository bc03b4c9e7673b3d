"""A table of text cells, of which one column at a time is in memory."""

import re
import tempfile
import unicodedata
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ccl_dist.errors import RunError, UserError, did_you_mean

MAX_ROWS = 50_000_000
MAX_COLUMNS = 10_000


@dataclass(frozen=True)
class Conventions:
    """How to read cells that could mean two things."""

    decimal: str | None = None
    """`point` or `comma`, as the user said."""
    trained_decimal: str | None = None
    """The mark that the column had in training."""
    separator: str | None = None
    """Of a text file's cells."""
    day_first: bool | None = None
    missing: Sequence[str] = ()
    not_missing: Sequence[str] = ()


@dataclass(frozen=True)
class Table:
    origin: str
    """Where the table came from, for messages."""
    columns: tuple[str, ...]
    fetch: Callable[[str], pa.ChunkedArray]
    """A column's cells in all source rows."""
    lines: NDArray[np.int64]
    """The line on which each source row stands, for messages."""
    rows: NDArray[np.int64]
    """The source rows that are still in the table, counted from zero."""
    conventions: Conventions = Conventions()
    notes: tuple[str, ...] = ()
    """What the reader skipped or repaired."""
    unit: str = "line"

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, column: str) -> pd.Series:
        """The column's cells, stripped; an empty cell is the empty string."""
        cells = self.fetch(column)
        cells = cells if len(self) == len(self.lines) else cells.take(self.rows)
        return pd.Series(pd.arrays.ArrowStringArray(cells.cast(pa.large_string())), name=column)

    def where(self, position: int) -> str:
        return f"{self.origin}, {self.line(position)}"

    def line(self, position: int) -> str:
        return f"{self.unit} {self.lines[self.rows[position]]}"

    def keep(self, mask: Any) -> "Table":
        return replace(self, rows=self.rows[np.asarray(mask, dtype=bool)])

    def read_with(self, **conventions: Any) -> "Table":
        given = {name: value for name, value in conventions.items() if value not in (None, [], ())}
        return replace(self, conventions=replace(self.conventions, **given))

    def find(self, name: str) -> str | None:
        """The column called `name`, exactly or else but for case and spacing."""
        if name in self.columns:
            return name
        alike = [column for column in self.columns if fold(column) == fold(name)]
        return alike[0] if len(alike) == 1 else None

    def require(self, name: str, setting: str) -> str:
        if (column := self.find(name)) is None:
            raise UserError(f"{self.origin} has no column {name!r} ({setting}). {did_you_mean(name, self.columns)}")
        return column

    @classmethod
    def of_frame(cls, frame: pd.DataFrame, origin: str, lines: Any = None) -> "Table":
        """A frame's cells as text, so that it takes the same path as a file."""
        frame = frame.set_axis([tidy(str(name)) for name in frame.columns], axis=1)
        if frame.columns.has_duplicates:
            name = frame.columns[frame.columns.duplicated()][0]
            raise UserError(f"{origin} has two columns named {name!r}. Rename one.")

        def fetch(column: str) -> pa.ChunkedArray:
            try:
                cells = pa.array(frame[column], from_pandas=True)
            except (pa.ArrowInvalid, pa.ArrowTypeError):  # numbers and text in one column
                cells = pa.array(frame[column].map(cell_text, na_action="ignore"), from_pandas=True)
            return as_text(cells, origin, column)

        rows = np.arange(len(frame))
        if lines is None:
            return cls(origin, tuple(frame.columns), fetch, rows, rows, unit="row")
        return cls(origin, tuple(frame.columns), fetch, np.asarray(lines), rows)


class Spill:
    """Columns of text, kept in a temporary file while a table is read chunk by chunk."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(16 << 20)  # noqa: SIM115 - lives as long as the table
        self._spans: dict[int, list[tuple[int, int]]] = {}
        weakref.finalize(self, self._file.close)

    def append(self, position: int, cells: pa.Array) -> None:
        batch = pa.record_batch([cells], schema=_TEXT).serialize()
        try:
            self._spans.setdefault(position, []).append((self._file.seek(0, 2), self._file.write(batch)))
        except OSError as error:
            raise RunError(
                f"The table does not fit in {tempfile.gettempdir()}. Set $TMPDIR to a larger disk."
            ) from error

    def column(self, position: int) -> pa.ChunkedArray:
        chunks = []
        for start, length in self._spans[position]:
            self._file.seek(start)
            chunks.append(pa.ipc.read_record_batch(pa.py_buffer(self._file.read(length)), _TEXT).column(0))
        return pa.chunked_array(chunks, pa.string())


_TEXT = pa.schema([("cells", pa.string())])


def cell_text(value: object) -> str:
    """A stored number such as 1.234 gets one more zero, so that its point cannot be taken for a thousands mark."""
    text = str(value)
    return f"{text}0" if isinstance(value, float) and text[-4:-3] == "." and "e" not in text else text


def as_text(cells: Any, origin: str, column: str) -> pa.ChunkedArray:
    try:
        text = pc.utf8_trim_whitespace(cells.cast(pa.string()).fill_null(""))
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid) as error:
        raise UserError(
            f"Column {column!r} of {origin} holds {cells.type}. Flatten it, or add it to data.drop."
        ) from error
    if pa.types.is_floating(cells.type) or pa.types.is_decimal(cells.type):
        text = pc.replace_substring_regex(text, r"^(-?\d+\.\d{3})$", r"\10")  # as in `cell_text`
    return text if isinstance(text, pa.ChunkedArray) else pa.chunked_array([text])


def check_shape(origin: str, rows: int, columns: int) -> None:
    if rows > MAX_ROWS:
        raise UserError(f"{origin} has over {MAX_ROWS:,} rows, which is the limit. Use a sample of it.")
    if columns > MAX_COLUMNS:
        raise UserError(f"{origin} has {columns:,} columns, and the limit is {MAX_COLUMNS:,}. Keep fewer.")


_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f"))


def tidy(text: str) -> str:
    """`text` without stray spaces and invisible marks."""
    return " ".join(unicodedata.normalize("NFC", text).translate(_INVISIBLE).split())


def fold(text: str) -> str:
    """Equal for texts that differ only in case, spacing and the width of their letters."""
    return tidy(unicodedata.normalize("NFKC", text)).casefold()


def column_of(rule: str) -> str:
    """`age` for `age>25`."""
    return re.split("[<>=!]", rule)[0]
