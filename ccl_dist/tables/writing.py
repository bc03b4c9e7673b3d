"""Answers as a file, in the format that its suffix names. Text stays text in a spreadsheet."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

from ccl_dist.core.errors import UserError
from ccl_dist.core.storage import atomic, write_csv

MAX_WORKSHEET_ROWS = 1_048_575
SEPARATORS = {".csv": ",", ".txt": ",", "": ",", ".tsv": "\t"}
SUFFIXES = (*SEPARATORS, ".parquet", ".xlsx")


def refuse_unknown_suffix(out: Path, *others: str) -> None:
    if out.suffix.lower() not in (known := (*others, *SUFFIXES)):
        raise UserError(f"{out} names a format that is not written. End it in one of: {' '.join(filter(None, known))}")


def write_table(frame: pd.DataFrame, out: Path) -> None:
    suffix, rows = out.suffix.lower(), frame.astype(object).where(frame.notna(), None).itertuples(index=False)
    if suffix in SEPARATORS:
        write_csv(out, list(frame.columns), rows, SEPARATORS[suffix])
        return
    if suffix == ".xlsx" and len(frame) > MAX_WORKSHEET_ROWS:
        raise UserError(f"A worksheet holds {MAX_WORKSHEET_ROWS:,} rows, and these are more. Write .csv or .parquet.")
    with atomic(out) as scratch:
        if suffix == ".xlsx":
            _workbook([frame.columns, *rows]).save(scratch)
        else:  # a column that a worksheet gave may mix numbers and words
            mixed = [name for name in frame if pd.api.types.infer_dtype(frame[name]).startswith("mixed")]
            frame.astype(dict.fromkeys(mixed, "string")).to_parquet(scratch, index=False)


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


def _workbook(rows: list[Any]) -> Any:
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
