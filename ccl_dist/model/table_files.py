"""Writes a table of answers in the format that the file's suffix names. Text stays text in a spreadsheet."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from ccl_dist.core.errors import UserError
from ccl_dist.core.storage import atomic, write_csv

MAX_WORKSHEET_ROWS = 1_048_575
SEPARATORS = {".csv": ",", ".txt": ",", "": ",", ".tsv": "\t"}
SUFFIXES = (*SEPARATORS, ".parquet", ".xlsx")


def refuse_unknown_suffix(out: Path, also_known: Sequence[str]) -> None:
    known = [*also_known, *SUFFIXES]
    if out.suffix.lower() not in known:
        raise UserError(
            f"{out} names a format that is not written. End it in one of: {' '.join(filter(None, known))}",
            code="output-format",
        )


def refuse_too_many_rows(out: Path, count: int) -> None:
    if out.suffix.lower() == ".xlsx" and count > MAX_WORKSHEET_ROWS:
        raise UserError(
            f"A worksheet holds {MAX_WORKSHEET_ROWS:,} rows, and these are more. Write .csv or .parquet.",
            code="too-many-rows",
        )


def as_arrow(cells: Any) -> pa.Array:
    """Convert a column to Arrow. One that mixes numbers and words, as a worksheet's may, becomes text."""
    cells = pd.Series(cells)
    is_mixed = pd.api.types.infer_dtype(cells).startswith("mixed")
    return pa.array(cells.astype("string") if is_mixed else cells, from_pandas=True)


def write_table(parts: Iterable[pa.Table], out: Path) -> None:
    """Write the parts as one table, with only one in memory at a time.

    All parts have the same columns, and there is at least one.
    """
    parts = iter(parts)
    first = next(parts)
    parts = chain([first], parts)
    suffix = out.suffix.lower()
    if suffix == ".parquet":
        import pyarrow.parquet as pq

        with atomic(out) as scratch, pq.ParquetWriter(scratch, first.schema) as writer:
            for part in parts:
                writer.write_table(part)
        return
    rows = _rows_of(parts)
    if suffix == ".xlsx":
        with atomic(out) as scratch:
            _workbook(chain([first.column_names], rows)).save(scratch)
    else:
        write_csv(out, first.column_names, rows, SEPARATORS[suffix])


def _rows_of(parts: Iterable[pa.Table]) -> Iterator[tuple[Any, ...]]:
    for part in parts:
        columns = [column.to_pylist() for column in part.columns]
        yield from zip(*columns, strict=True)


def has_columns(fits: Callable[[list[str]], bool]) -> Callable[[Path], bool]:
    """Return a test of whether a file is a table in its suffix's format, with column names that `fits` accepts."""

    def is_ours(path: Path) -> bool:
        try:
            return fits([str(name) for name in _header(path)])
        except Exception:  # each reader has its own exceptions
            return False

    return is_ours


def _header(path: Path) -> Any:
    """Return an iterable of the table's column names, without reading its rows."""
    import pyarrow.parquet as pq

    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return pq.read_schema(path).names
    return pd.read_excel(path, nrows=0) if suffix == ".xlsx" else pd.read_csv(path, sep=SEPARATORS[suffix], nrows=0)


def _workbook(rows: Iterable[Any]) -> Any:
    """Put the rows into an openpyxl workbook. Times with a zone, which a worksheet cannot hold, become text."""
    from openpyxl import Workbook
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell

    def inert(value: Any) -> Any:
        """Make a text cell of a string or a time with a zone. Control characters become their Python escapes."""
        if not isinstance(value, str) and getattr(value, "tzinfo", None) is None:
            return value
        escaped = ILLEGAL_CHARACTERS_RE.sub(lambda match: repr(match[0])[1:-1], str(value))
        cell = WriteOnlyCell(sheet, escaped)
        cell.data_type = "s"  # or one that starts with = would be a formula
        return cell

    book = Workbook(write_only=True)
    sheet = book.create_sheet()
    for row in rows:
        sheet.append([inert(value) for value in row])
    return book
