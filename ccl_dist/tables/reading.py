"""Open a CSV, TSV, Excel or Parquet file as a `Table`. Numbers and dates keep the types that they were stored with."""

import gzip
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd
import pyarrow as pa

from ccl_dist.core.errors import UserError, did_you_mean, some
from ccl_dist.core.storage import decode_text
from ccl_dist.tables.delimited import read_delimited
from ccl_dist.tables.files import ARCHIVES, MAX_EXPANSION, File, allowance, list_files
from ccl_dist.tables.grid import MAX_TITLES, SAMPLE_ROWS, Grid, Line, count_expected, find_header, table_of_grid
from ccl_dist.tables.table import Table, check_shape, tidy

TABLES = (".csv", ".tsv", ".xlsx", ".parquet")


def read_table(source: File | Path, expected: Sequence[str] = (), worksheet: str | None = None) -> Table:
    """Read a file, whose kind its first bytes tell. `expected` columns or rules help to find the header."""
    file = source if isinstance(source, File) else File.at(source)
    if not file.path.is_file():
        problem = "is a folder" if file.path.is_dir() else "does not exist"
        raise UserError(f"{file} {problem}. Give the path of a CSV, TSV, Excel or Parquet file.")
    with file.open() as stream:
        head = stream.read(512)
        stream.seek(0)
        if head.startswith(b"PAR1"):
            return _read_parquet(file)
        if file.member is None and (member := _only_member(file)):
            return read_table(member, expected, worksheet)
        if head.startswith(b"PK\x03\x04"):
            return _read_excel(stream, str(file), expected, worksheet)
        if head.startswith(b"\xd0\xcf\x11\xe0"):
            raise UserError(f"{file} is an old or password-protected Excel file. Save it as plain .xlsx or CSV.")
        refuse_web_page(head, file)
        content = _gunzipped(stream, file) if head.startswith(b"\x1f\x8b") else stream.read()
    content = decode_text(content, file).encode()
    return read_delimited(content, str(file), expected)


def _only_member(file: File) -> File | None:
    """The table in an archive. None for any other file, such as a workbook that is called .zip."""
    if not file.name.lower().endswith(ARCHIVES):
        return None
    members = list_files(file.path)
    if any(member.name == "[Content_Types].xml" for member in members):
        return None
    tables = [member for member in members if member.name.lower().endswith(TABLES)] or members
    if len(tables) != 1:
        raise UserError(f"{file} must hold one table, and has {some([t.name for t in tables]) or 'none'}. Unpack it.")
    return tables[0]


def refuse_web_page(head: bytes, file: File) -> None:
    if re.match(rb"(\xef\xbb\xbf)?\s*<(!doctype|html|\?xml|head|table)", head, re.IGNORECASE):
        raise UserError(f"{file} is a web page, not data: a download saved a sign-in or error page. Fetch it again.")


def _gunzipped(stream: IO[bytes], file: File) -> bytes:
    limit = allowance(file.path.stat().st_size)
    try:
        with gzip.open(stream) as unpacked:
            if unpacked.seek(limit) == limit:
                raise UserError(f"{file} expands to over {MAX_EXPANSION} times its size. If you trust it, unpack it.")
            unpacked.seek(0)
            return unpacked.read()
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UserError(f"{file} is cut off or damaged ({error}). Save or download it again.") from error


def _read_parquet(file: File) -> Table:
    """A column is read when it is asked for."""
    import pyarrow.parquet as pq

    try:
        parquet = pq.ParquetFile(file.path if file.member is None else file.open())
    except (pa.ArrowInvalid, OSError) as error:
        raise UserError(f"{file} is not a whole Parquet file ({error}). Save or download it again.") from error
    # pandas stores an unnamed index as a column of its own.
    names = {tidy(name): name for name in parquet.schema_arrow.names if not name.startswith("__index_level_")}
    check_shape(str(file), parquet.metadata.num_rows, len(names))
    if not parquet.metadata.num_rows:
        raise UserError(f"{file} has no rows. Check that it was saved whole.")

    @lru_cache(maxsize=1)
    def fetch(column: str) -> pd.Series:
        cells = parquet.read([names[column]]).column(0)
        if pa.types.is_float32(cells.type):  # so that its 0.1 is the 0.1 of a rule, and of the same table as a CSV
            cells = cells.cast(pa.string()).cast(pa.float64())
        return cells.to_pandas(integer_object_nulls=True)

    rows = np.arange(parquet.metadata.num_rows)
    return Table(str(file), tuple(names), fetch, rows, rows, unit="row")


def _read_excel(stream: IO[bytes], origin: str, expected: Sequence[str], worksheet: str | None) -> Table:
    sheets = {sheet.title: sheet for sheet in _workbook(stream, origin).worksheets}
    worksheet = worksheet or _likeliest(sheets, origin, expected)
    if worksheet not in sheets:
        raise UserError(f"{origin} has no worksheet {worksheet!r}. {did_you_mean(worksheet, sheets)}")
    origin = f"{origin} [{worksheet}]" if len(sheets) > 1 else origin

    sample = list(islice(_filled_lines(sheets[worksheet]), SAMPLE_ROWS))
    top = find_header(sample, origin, expected)
    first = sample[top].number + 1
    rows = [sample[top].cells, *islice(_rows(sheets[worksheet]), first - 1, None)]
    cells = pd.DataFrame(rows, dtype=object)
    cells = cells.where(cells.notna(), "")  # a row ends at its last filled cell
    check_shape(origin, *cells.shape)
    columns = [column[1:] for _, column in cells.items()]
    grid = Grid(sample[:top], list(cells.iloc[0]), columns, first + np.arange(len(cells) - 1), misfits={})

    table = table_of_grid(grid, origin)
    return replace(table, fetch=lambda name: (column := table.fetch(name)).mask(column == ""), unit="row")


def _workbook(stream: IO[bytes], origin: str) -> Any:
    import openpyxl

    try:
        parts = zipfile.ZipFile(stream).infolist()
        if sum(part.file_size for part in parts) > allowance(sum(part.compress_size for part in parts)):
            raise UserError(f"{origin} expands to over {MAX_EXPANSION} times its size. Save it as CSV.")
        return openpyxl.load_workbook(stream, read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError, OSError, SyntaxError) as error:
        raise UserError(f"{origin} is not a whole Excel workbook. Unpack it, or save it as .xlsx or CSV.") from error


def _rows(sheet: Any) -> Iterator[list[Any]]:
    sheet.reset_dimensions()  # some programs declare a size that would cut the sheet short
    for values in sheet.iter_rows(values_only=True):
        yield [value.strip() if isinstance(value, str) else value for value in values]


def _filled_lines(sheet: Any) -> Iterator[Line]:
    for number, values in enumerate(_rows(sheet), start=1):
        line = Line(number, ["" if value is None else str(value) for value in values])
        if line.filled:
            yield line


def _likeliest(sheets: dict[str, Any], origin: str, expected: Sequence[str]) -> str:
    """The visible worksheet that names the most expected columns, or else the only one that holds a table."""

    def score(sheet: Any) -> tuple[int, bool]:
        lines = list(islice(_filled_lines(sheet), MAX_TITLES))
        named = max((count_expected(line.cells, expected) for line in lines), default=0)
        return named, sum(line.filled > 1 for line in lines) > 1

    scores = {title: score(sheet) for title, sheet in sheets.items() if sheet.sheet_state == "visible"}
    best = [title for title in scores if scores[title] == max(scores.values())]
    if len(best) > 1 and any(scores[best[0]]):
        raise UserError(f"{origin} has data in {best}. Set data.worksheet, or save one on its own.")
    return best[0]
