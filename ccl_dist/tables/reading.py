"""Open a file as a `Table`. Numbers and dates keep the types that they were stored with."""

import gzip
import re
import zlib
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd
import pyarrow as pa

from ccl_dist.core.archives import ARCHIVES, MAX_EXPANSION, File, allowance, list_files
from ccl_dist.core.config import DataConfig
from ccl_dist.core.errors import UserError, some
from ccl_dist.core.text import decode_text
from ccl_dist.tables.delimited import read_delimited
from ccl_dist.tables.json_lines import JSON_LINES, read_json_lines
from ccl_dist.tables.stata_spss_arff import ARFF, SPSS, STATA, read_arff, read_labelled
from ccl_dist.tables.table import Table, check_shape, tidy
from ccl_dist.tables.worksheets import read_worksheet

TABLES = (".csv", ".tsv", ".xlsx", ".parquet", ".jsonl", ".arff", ".dta", ".sav")


def read_table(
    source: File | Path,
    expected: Sequence[str] = (),
    worksheet: str | None = None,
    encoding: str | None = None,
    usual_encoding: str | None = None,
) -> Table:
    """Read a file, whose kind its first bytes tell. `expected` columns or rules help to find the header."""
    file = source if isinstance(source, File) else File.at(source)
    if not file.path.is_file():
        problem = "is a folder" if file.path.is_dir() else "does not exist"
        raise UserError(
            f"{file} {problem}. Give the path of a table, such as a CSV, Excel or Parquet file.", code="no-file"
        )
    with file.open() as stream:
        head = stream.read(512)
        stream.seek(0)
        if head.startswith(b"PAR1"):
            return read_parquet(file)
        member = _only_member(file) if file.member is None else None
        if member:
            return read_table(member, expected, worksheet, encoding, usual_encoding)
        if head.startswith(b"PK\x03\x04"):
            return read_worksheet(stream, str(file), expected, worksheet)
        if head.startswith(STATA + SPSS):
            return read_labelled(stream, str(file), head.startswith(STATA), encoding)
        if head.startswith(b"\xd0\xcf\x11\xe0"):
            raise UserError(
                f"{file} is an old or password-protected Excel file. Save it as plain .xlsx or CSV.", code="old-excel"
            )
        refuse_web_page(head, file)
        content = _gunzipped(stream, file) if head.startswith(b"\x1f\x8b") else stream.read()
    text, encoding = decode_text(content, file, encoding, usual_encoding)
    del content
    if JSON_LINES.match(text):
        table = read_json_lines(text, str(file))
    elif ARFF.match(text):
        table = read_arff(text, str(file))
    else:
        table = read_delimited(text.encode(), str(file), expected)
    return replace(table, encoding=encoding)


def read_users_table(path: Path, data: DataConfig) -> Table:
    """Read a user's file. The columns that the settings name help to find the header."""
    named = [*data.sensitive, *data.label, *data.drop, data.split_column, data.id_column, data.file_column]
    return read_table(path, [name for name in named if name], data.worksheet, data.encoding)


def _only_member(file: File) -> File | None:
    """Return the table in an archive, or None for any other file, such as a workbook that is called .zip."""
    if not file.name.lower().endswith(ARCHIVES):
        return None
    members = list_files(file.path)
    if any(member.name == "[Content_Types].xml" for member in members):
        return None
    tables = [member for member in members if member.name.lower().endswith(TABLES)] or members
    if len(tables) != 1:
        raise UserError(
            f"{file} must hold one table, and has {some([t.name for t in tables]) or 'none'}. Unpack it.",
            code="not-one-table",
        )
    return tables[0]


def refuse_web_page(head: bytes, file: File) -> None:
    if re.match(rb"(\xef\xbb\xbf)?\s*<(!doctype|html|\?xml|head|table)", head, re.IGNORECASE):
        raise UserError(
            f"{file} is a web page, not data: a download saved a sign-in or error page. Fetch it again.",
            code="web-page",
        )


def _gunzipped(stream: IO[bytes], file: File) -> bytes:
    limit = allowance(file.path.stat().st_size)
    try:
        with gzip.open(stream) as unpacked:
            if unpacked.seek(limit) == limit:
                raise UserError(
                    f"{file} expands to over {MAX_EXPANSION} times its size. If you trust it, unpack it.",
                    code="expands-too-far",
                )
            unpacked.seek(0)
            return unpacked.read()
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UserError(
            f"{file} is cut off or damaged ({error}). Save or download it again.", code="damaged-file"
        ) from error


def open_parquet(file: File) -> Any:
    import pyarrow.parquet as pq

    try:
        return pq.ParquetFile(file.path if file.member is None else file.open())
    except (pa.ArrowInvalid, OSError) as error:
        raise UserError(
            f"{file} is not a whole Parquet file ({error}). Save or download it again.", code="damaged-file"
        ) from error


def read_parquet(file: File) -> Table:
    """Open a Parquet file. A column is read when it is asked for."""
    parquet = open_parquet(file)
    # pandas stores an unnamed index as a column of its own.
    names = {tidy(name): name for name in parquet.schema_arrow.names if not name.startswith("__index_level_")}
    check_shape(str(file), parquet.metadata.num_rows, len(names))
    if not parquet.metadata.num_rows:
        raise UserError(f"{file} has no rows. Check that it was saved whole.", code="no-rows")

    @lru_cache(maxsize=1)
    def fetch(column: str) -> pd.Series:
        cells = parquet.read([names[column]]).column(0)
        if pa.types.is_float32(cells.type):  # so that its 0.1 is the 0.1 of a rule, and of the same table as a CSV
            cells = cells.cast(pa.string()).cast(pa.float64())
        return cells.to_pandas(integer_object_nulls=True)

    rows = np.arange(parquet.metadata.num_rows)
    return Table(str(file), tuple(names), fetch, rows, rows, unit="row")
