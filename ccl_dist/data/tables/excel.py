"""Excel workbooks. Numbers and dates keep their types."""

import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import IO, Any

import numpy as np
import openpyxl
import pandas as pd

from ccl_dist.data.files import MAX_EXPANSION, allowance
from ccl_dist.data.tables.grid import MAX_TITLES, SAMPLE_ROWS, Grid, Line, count_expected, find_header, table_of_grid
from ccl_dist.data.tables.table import Table, check_shape
from ccl_dist.errors import UserError, did_you_mean


def read_excel(stream: IO[bytes], origin: str, expected: Sequence[str], worksheet: str | None) -> Table:
    sheets = {sheet.title: sheet for sheet in _open(stream, origin).worksheets}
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


def _open(stream: IO[bytes], origin: str) -> Any:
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
