"""Answers as a file, in the format that its suffix names. Text stays text in a spreadsheet."""

from collections.abc import Callable, Iterable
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


def refuse_unknown_suffix(out: Path, *others: str) -> None:
    if out.suffix.lower() not in (known := (*others, *SUFFIXES)):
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
    """A column that a worksheet gave may mix numbers and words."""
    cells = pd.Series(cells)
    is_mixed = pd.api.types.infer_dtype(cells).startswith("mixed")
    return pa.array(cells.astype("string") if is_mixed else cells, from_pandas=True)


def write_table(parts: Iterable[pa.Table], out: Path) -> None:
    """One part is in memory at a time. All have the same columns, and there is at least one."""
    parts = iter(parts)
    first = next(parts)
    parts, suffix = chain([first], parts), out.suffix.lower()
    if suffix == ".parquet":
        import pyarrow.parquet as pq

        with atomic(out) as scratch, pq.ParquetWriter(scratch, first.schema) as writer:
            for part in parts:
                writer.write_table(part)
        return
    rows = (row for part in parts for row in zip(*(column.to_pylist() for column in part.columns), strict=True))
    if suffix == ".xlsx":
        with atomic(out) as scratch:
            _workbook(chain([first.column_names], rows)).save(scratch)
    else:
        write_csv(out, first.column_names, rows, SEPARATORS[suffix])


def has_columns(fits: Callable[[list[str]], bool]) -> Callable[[Path], bool]:
    """Whether a file is one that `write_table` could have written with such columns."""

    def is_ours(path: Path) -> bool:
        try:
            return fits([*map(str, _header(path))])
        except Exception:  # each reader has its own
            return False

    return is_ours


def _header(path: Path) -> Any:
    import pyarrow.parquet as pq

    if (suffix := path.suffix.lower()) == ".parquet":
        return pq.read_schema(path).names
    return pd.read_excel(path, nrows=0) if suffix == ".xlsx" else pd.read_csv(path, sep=SEPARATORS[suffix], nrows=0)


def _workbook(rows: Iterable[Any]) -> Any:
    from openpyxl import Workbook
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell

    def inert(value: Any) -> Any:
        if not isinstance(value, str) and getattr(value, "tzinfo", None) is None:
            return value
        cell = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub(lambda found: repr(found[0])[1:-1], str(value)))
        cell.data_type = "s"  # or one that starts with = would be a formula
        return cell

    sheet = (book := Workbook(write_only=True)).create_sheet()
    for row in rows:
        sheet.append([*map(inert, row)])
    return book
