"""Open a CSV, TSV, Excel or Parquet file as a `Table`."""

import csv
import gzip
import io
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa

from ccl_dist.data.files import MAX_EXPANSION, File, allowance
from ccl_dist.data.tables.grid import SAMPLE_ROWS, Line, count_expected, table_of_grid
from ccl_dist.data.tables.table import Conventions, Table, as_text, cell_text, check_shape, tidy
from ccl_dist.errors import UserError, did_you_mean
from ccl_dist.storage import text_encoding

SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".xlsm", ".parquet", ".csv.gz", ".tsv.gz")
DELIMITERS = "\t;|,"  # a tie goes to the first, since commas also stand within numbers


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
        if head.startswith(b"PK\x03\x04"):
            return _read_excel(stream, str(file), expected, worksheet)
        if head.startswith(b"\xd0\xcf\x11\xe0"):
            raise UserError(f"{file} is an old or password-protected Excel file. Save it as plain .xlsx or CSV.")
        refuse_web_page(head, file)
        try:
            text = _gunzipped(stream, file) if head.startswith(b"\x1f\x8b") else stream
            return _read_delimited(text, str(file), expected)
        except (UnicodeError, EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise UserError(f"{file} is not a whole text table ({error}). Save it as CSV in UTF-8.") from error


def refuse_web_page(head: bytes, file: File) -> None:
    if re.match(rb"(\xef\xbb\xbf)?\s*<(!doctype|html|\?xml|head|table)", head, re.IGNORECASE):
        raise UserError(f"{file} is a web page, not data: a download saved a sign-in or error page. Fetch it again.")


def _gunzipped(stream: IO[bytes], file: File) -> Any:
    limit = allowance(file.path.stat().st_size)
    text = gzip.open(stream)  # noqa: SIM115 - closed with `stream`
    if text.seek(limit) == limit:
        raise UserError(f"{file} expands to over {MAX_EXPANSION} times its size. If you trust it, unpack it.")
    text.seek(0)
    return text


def _read_delimited(stream: IO[bytes], origin: str, expected: Sequence[str]) -> Table:
    text = io.TextIOWrapper(stream, text_encoding(stream), newline="")
    sample = list(islice(text, SAMPLE_ROWS))
    if any("\0" in line for line in sample):
        raise UserError(f"{origin} is not a text, Excel or Parquet table. Save it as one of these.")
    if sample and (declared := re.match(r'"?sep=(.)"?\s*$', sample[0])):
        delimiter, sample[0] = declared[1], "\n"
    else:
        delimiter = max(DELIMITERS, key=lambda candidate: _regularity(sample, candidate))

    def lines() -> Iterator[Line]:
        reader = csv.reader(chain(sample, text), delimiter=delimiter, skipinitialspace=True)
        start, width = 1, 2
        try:
            for cells in reader:
                if reader.line_num > start and _holds_rows(cells, delimiter, width):
                    raise csv.Error("a quoted cell runs on over the rows below it")
                yield start, cells
                start, width = reader.line_num + 1, len(cells) or width
        except csv.Error as error:
            raise UserError(f"{origin}, line {start}: {error}. Close or remove the stray quotation mark.") from error

    table = table_of_grid(lines(), origin, expected)
    return replace(table, conventions=Conventions(separator=delimiter))


def _holds_rows(cells: list[str], delimiter: str, width: int) -> bool:
    """Whether a cell of several lines has lines that are whole rows, as after a stray quotation mark."""
    inner = [line for cell in cells for line in cell.splitlines()[1:]]
    is_address = len(inner) == 1 and len(cells) == width and not cells[-1].endswith("\n")
    return (
        width > 2
        and bool(inner)
        and not is_address
        and all(line.count(delimiter) >= width - 1 for line in inner[:-1] or inner)
    )


def _regularity(sample: list[str], delimiter: str) -> int:
    """How many of the sample's rows `delimiter` cuts into the same number of cells, two at least."""
    widths: Counter[int] = Counter()
    with suppress(csv.Error):
        widths.update(len(cells) for cells in csv.reader(sample, delimiter=delimiter, skipinitialspace=True))
    return max((count for width, count in widths.items() if width > 1), default=0)


def _read_excel(stream: IO[bytes], origin: str, expected: Sequence[str], worksheet: str | None) -> Table:
    import openpyxl

    try:
        parts = zipfile.ZipFile(stream).infolist()
        packed, unpacked = sum(p.compress_size for p in parts), sum(p.file_size for p in parts)
        if unpacked > allowance(packed):
            raise UserError(f"{origin} expands to over {MAX_EXPANSION} times its size. Save it as CSV.")
        book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError, OSError, SyntaxError) as error:
        raise UserError(f"{origin} is not a whole Excel workbook. Unpack it, or save it as .xlsx or CSV.") from error

    def lines(sheet: Any) -> Iterator[Line]:
        sheet.reset_dimensions()  # some programs declare a size that would cut the sheet short
        for number, values in enumerate(sheet.iter_rows(values_only=True), start=1):
            yield number, ["" if value is None else cell_text(value) for value in values]

    sheets = {sheet.title: sheet for sheet in book.worksheets}
    if worksheet is None:
        visible = (sheet for sheet in book.worksheets if sheet.sheet_state == "visible")
        scores = {sheet.title: _sheet_score(list(islice(lines(sheet), 50)), expected) for sheet in visible}
        worksheet, *rivals = (title for title, score in scores.items() if score == max(scores.values()))
        if rivals and any(scores[worksheet]):
            raise UserError(f"{origin} has data in {[worksheet, *rivals]}. Set data.worksheet, or save one on its own.")
    if worksheet not in sheets:
        raise UserError(f"{origin} has no worksheet {worksheet!r}. {did_you_mean(worksheet, sheets)}")
    origin = f"{origin} [{worksheet}]" if len(sheets) > 1 else origin
    table = table_of_grid(lines(sheets[worksheet]), origin, expected, ragged=True)
    return replace(table, unit="row")


def _sheet_score(lines: list[Line], expected: Sequence[str]) -> tuple[int, bool]:
    """How many expected columns a worksheet names, and whether it holds a table at all."""
    named = max((count_expected(cells, expected) for _, cells in lines), default=0)
    return named, sum(sum(map(bool, cells)) > 1 for _, cells in lines) > 1


def _read_parquet(file: File) -> Table:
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

    def fetch(column: str) -> pa.ChunkedArray:
        return as_text(parquet.read([names[column]]).column(0), str(file), column)

    rows = np.arange(parquet.metadata.num_rows)
    return Table(str(file), tuple(names), fetch, rows, rows, unit="row")
