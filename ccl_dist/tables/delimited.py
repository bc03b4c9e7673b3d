"""CSV and its relatives. `csv` reads the first lines and the few odd ones, and Arrow all the rest."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ccl_dist.core.arrays import Ints
from ccl_dist.core.errors import UserError
from ccl_dist.tables.grid import SAMPLE_ROWS, Grid, Line, find_header, named_width, table_of_grid
from ccl_dist.tables.table import Table, check_shape

SEPARATORS = "\t;|,"  # a tie goes to the first, since commas also stand within numbers
BLOCK_BYTES = 16 << 20


def read_delimited(content: bytes, origin: str, expected: Sequence[str]) -> Table:
    """Read text in UTF-8 whose lines end in a line feed. The `expected` columns help to find the header."""
    if b"\0" in content[: 1 << 16]:
        raise UserError(
            f"{origin} is no table of a kind that we read. Save it as CSV, Excel or Parquet.", code="not-a-table"
        )
    declared = re.match(rb'"?sep=(.)"?\s*\n', content)  # Excel's way to name the separator, in the first line
    if declared:
        separator = declared[1].decode()
    else:
        head = [line.decode() for line in islice(io.BytesIO(content), SAMPLE_ROWS)]
        separator = max(SEPARATORS, key=lambda candidate: _count_regular_lines(head, candidate))
        if _is_spaced(head, separator):
            content = _with_tabs(content, origin)
            separator = "\t"

    lines = (line for line in _lines(content, separator, origin) if line.filled and not (declared and line.number == 1))
    sample = list(islice(lines, SAMPLE_ROWS))
    top = find_header(sample, origin, expected)
    grid = _read_body(content, separator, origin, sample[:top], sample[top].cells, sample[top + 1].number)
    return table_of_grid(grid, origin).read_with(separator=separator)


def _count_regular_lines(head: list[str], separator: str) -> int:
    """Count the lines that `separator` cuts into the same number of cells, two at least."""
    widths: Counter[int] = Counter()
    with suppress(csv.Error):
        widths.update(len(cells) for cells in csv.reader(head, delimiter=separator, skipinitialspace=True))
    return max((count for width, count in widths.items() if width > 1), default=0)


def _is_spaced(head: list[str], separator: str) -> bool:
    """Tell whether spaces separate the cells. R writes a header that has no cell for its row names."""
    lines = [line.strip() for line in head if line.strip()]
    if not lines or separator in lines[0]:
        return False
    with suppress(csv.Error):
        header, *widths = map(len, csv.reader(lines, delimiter=" ", skipinitialspace=True))
        usual = sum(width in (header, header + 1) for width in widths)
        return header > 1 and usual > 0.9 * len(widths) and usual >= _count_regular_lines(head, separator)
    return False


def _with_tabs(content: bytes, origin: str) -> bytes:
    """Put tabs between the cells, since Arrow cannot take a run of spaces as one separator."""
    stripped = b"\n".join(line.strip() for line in content.split(b"\n"))
    rows = [line.cells for line in _lines(stripped, " ", origin)]
    header, first = islice(filter(None, rows), 2)
    header[:0] = [""] * (len(first) - len(header))  # in place, so that R's row names get a header cell
    text = io.StringIO()
    csv.writer(text, delimiter="\t", lineterminator="\n").writerows(rows)
    return text.getvalue().encode()


def _lines(content: bytes, separator: str, origin: str) -> Iterator[Line]:
    reader = csv.reader(map(bytes.decode, io.BytesIO(content)), delimiter=separator, skipinitialspace=True)
    start = 1
    try:
        for cells in reader:
            yield Line(start, cells)
            start = reader.line_num + 1
    except csv.Error as error:
        raise _stray_quote(origin, f"line {start}") from error


def _read_body(content: bytes, separator: str, origin: str, titles: list[Line], header: list[str], first: int) -> Grid:
    """Read everything from line `first` on."""
    regular, odd = _parse(content, separator, origin, len(header), first)
    columns = regular.columns
    if odd:  # the rows of another width go back to their places, cut or padded to the header's width
        places = np.concatenate([np.delete(np.arange(len(regular) + len(odd)), list(odd)), list(odd)])
        padded = zip(*([*cells, *[""] * len(header)][: len(header)] for cells in odd.values()), strict=True)
        joined = (
            pa.chunked_array([*column.chunks, pa.array(more, column.type)])
            for column, more in zip(columns, padded, strict=True)
        )
        columns = [column.take(places.argsort()) for column in joined]

    n_breaks = np.zeros(len(columns[0]), np.int64)  # the line breaks within each row's cells
    has_quotes = b'"' in content
    for position, column in enumerate(columns):
        if has_quotes and pc.any(pc.match_substring_regex(column, r'["\n]')).as_py():
            n_breaks += pc.count_substring(column, "\n").to_numpy()
            columns[position] = _unquoted(column)
    lines = first + np.arange(len(n_breaks)) + n_breaks.cumsum() - n_breaks
    _refuse_stray_quotes(columns, odd, lines, np.flatnonzero(n_breaks), separator, origin)

    misfits = {int(lines[row]): len(cells) for row, cells in odd.items() if not _fits(cells, header)}
    if not content.isascii() or b" " in content or (b"\t" in content and separator != "\t"):
        columns = [pc.utf8_trim_whitespace(column) for column in columns]
    return Grid(titles, header, [pd.Series(pd.arrays.ArrowStringArray(column)) for column in columns], lines, misfits)


def _parse(
    content: bytes, separator: str, origin: str, width: int, first: int
) -> tuple[pa.Table, dict[int, list[str]]]:
    """Return the rows that have `width` cells as a table of text, and the cells of each other row by its position."""
    odd: dict[int, str] = {}

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        odd[row.number - 1] = row.text
        return "skip"

    schema = pa.schema([(str(position), pa.large_string()) for position in range(width)])
    start = sum(map(len, islice(io.BytesIO(content), first - 1)))
    batches = []
    rows = 0
    try:
        for batch in pyarrow.csv.open_csv(
            pa.py_buffer(content)[start:],
            pyarrow.csv.ReadOptions(use_threads=False, block_size=BLOCK_BYTES, column_names=schema.names),
            pyarrow.csv.ParseOptions(
                delimiter=separator, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=set_aside
            ),
            pyarrow.csv.ConvertOptions(column_types=schema),
        ):
            batches.append(batch)
            rows += len(batch)
            check_shape(origin, rows, width)
        others = {
            row: next(csv.reader([text], delimiter=separator, skipinitialspace=True)) for row, text in odd.items()
        }
    except (pa.ArrowInvalid, csv.Error) as error:  # a cell of many megabytes
        raise _stray_quote(origin, f"near line {first + max(odd, default=rows)}") from error
    return pa.Table.from_batches(batches, schema), others


def _unquoted(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Remove the quotation marks that Arrow keeps: after a space, and in ="01", which protects leading zeros."""
    after_a_space = pc.match_substring_regex(column, r'^ +".*"\s*$')
    inner = pc.replace_substring(pc.replace_substring_regex(column, r'^ +"(.*)"\s*$', r"\1"), '""', '"')
    return pc.replace_substring_regex(pc.if_else(after_a_space, inner, column), r'^\s*="(.*)"\s*$', r"\1")


def _fits(cells: list[str], header: list[str]) -> bool:
    """Tell whether a row of another width only lacks unnamed columns, or only has extra cells that are empty."""
    return len(cells) >= named_width(header) and not "".join(cells[len(header) :]).strip()


def _refuse_stray_quotes(
    columns: list[pa.ChunkedArray], odd: dict[int, list[str]], lines: Ints, multiline: Ints, separator: str, origin: str
) -> None:
    """Refuse a cell that runs on over lines that are whole rows, as happens after a stray quotation mark."""
    width = len(columns)
    for row, *cells in zip(multiline, *(column.take(multiline).to_pylist() for column in columns), strict=True):
        further = [line for cell in cells for line in cell.splitlines()[1:]]
        is_address = len(further) == 1 and row not in odd and not cells[-1].endswith("\n")  # which has commas too
        are_rows = further and all(line.count(separator) >= width - 1 for line in further[:-1] or further)
        if width > 2 and are_rows and not is_address:
            raise _stray_quote(origin, f"line {lines[row]}")


def _stray_quote(origin: str, place: str) -> UserError:
    return UserError(
        f"{origin}, {place}: a quoted cell runs on over the rows below it. Close or remove the stray quotation mark.",
        code="stray-quote",
    )
