"""An Excel worksheet as a table: what a person sees in it, or a refusal."""

import re
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import IO, Any

import numpy as np
import pandas as pd

from ccl_dist.core.archives import MAX_EXPANSION, allowance
from ccl_dist.core.errors import UserError, did_you_mean
from ccl_dist.tables.grid import MAX_TITLES, SAMPLE_ROWS, Grid, Line, count_expected, find_header, table_of_grid
from ccl_dist.tables.table import Table, check_shape

UNCOMPUTED = "(a formula without its value)"  # stands in the cell, and is refused only if the column is used


def read_worksheet(stream: IO[bytes], origin: str, expected: Sequence[str], worksheet: str | None) -> Table:
    markup = _markup(stream, origin)
    has_merges = b"mergeCell " in markup  # openpyxl's fast reader ignores merged cells
    sheets = {sheet.title: sheet for sheet in _workbook(stream, origin, read_only=not has_merges).worksheets}
    worksheet = worksheet or _likeliest(sheets, origin, expected)
    if worksheet not in sheets:
        raise UserError(
            f"{origin} has no worksheet {worksheet!r}. {did_you_mean(worksheet, sheets)}", code="no-worksheet"
        )
    sheet = sheets[worksheet]
    if len(sheets) > 1:
        origin = f"{origin} [{worksheet}]"

    sample = list(islice(_filled_lines(sheet), SAMPLE_ROWS))
    top = find_header(sample, origin, expected)
    first = sample[top].number + 1
    rows = [sample[top].cells, *islice(_rows(sheet), first - 1, None)]
    width = max(map(len, rows))
    check_shape(origin, len(rows), width)
    values = np.array([row + [""] * (width - len(row)) for row in rows], object)  # a row ends at its last filled cell
    body = values[1:]
    if re.search(rb"<(\w+:)?f[ >/]", markup):  # the tag of a formula
        formulas = _workbook(stream, origin, data_only=False)[worksheet]
        for row, column in _uncomputed(sheet, formulas, b'fullCalcOnLoad="1"' in markup):
            if row >= first:
                body[row - first, column - 1] = UNCOMPUTED
    if has_merges:
        _fill_merged_cells(body, first, sheet)

    columns = [pd.Series(column, dtype=object) for column in body.T]
    table = table_of_grid(Grid(sample[:top], list(values[0]), columns, first + np.arange(len(body)), {}), origin)

    def fetch(name: str) -> pd.Series:
        column = table.fetch(name)
        is_uncomputed = column == UNCOMPUTED
        if is_uncomputed.any():
            raise UserError(
                f"{origin}, row {table.lines[is_uncomputed.argmax()]}: {name!r} holds a formula whose value was never "
                "stored. Open the file in a spreadsheet and save it.",
                code="uncomputed-formula",
            )
        return column.mask(column == "")

    return replace(table, fetch=fetch, unit="row")


def _fill_merged_cells(body: np.ndarray, first: int, sheet: Any) -> None:
    """Copy a merged range's value into all its cells, unless it is a note. `body` starts at the sheet's row `first`."""
    for merged in sheet.merged_cells.ranges:
        block = body[merged.min_row - first : merged.max_row - first + 1, merged.min_col - 1 : merged.max_col]
        if merged.min_row >= first and block.size and (body[merged.min_row - first] != "").sum() > 1:
            block[:] = block[0, 0]


def _markup(stream: IO[bytes], origin: str) -> bytes:
    """Return the XML of the workbook and of its sheets."""
    try:
        archive = zipfile.ZipFile(stream)
        parts = archive.infolist()
        if sum(part.file_size for part in parts) > allowance(sum(part.compress_size for part in parts)):
            raise UserError(
                f"{origin} expands to over {MAX_EXPANSION} times its size. Save it as CSV.", code="expands-too-far"
            )
        return b"".join(archive.read(part) for part in parts if re.match(r"xl/work.*\.xml$", part.filename))
    except zipfile.BadZipFile as error:
        raise _broken(origin) from error


def _workbook(stream: IO[bytes], origin: str, read_only: bool = True, data_only: bool = True) -> Any:
    import openpyxl

    try:
        book = openpyxl.load_workbook(stream, read_only=read_only, data_only=data_only)
    except (zipfile.BadZipFile, KeyError, OSError, SyntaxError) as error:
        raise _broken(origin) from error
    if read_only:
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # some programs declare a size that would cut the sheet short
    return book


def _broken(origin: str) -> UserError:
    return UserError(
        f"{origin} is not a whole Excel workbook. Unpack it, or save it as .xlsx or CSV.", code="damaged-file"
    )


def _uncomputed(values: Any, formulas: Any, awaits_calculation: bool) -> list[tuple[int, int]]:
    """Return the row and column of each formula without a value. openpyxl stores none, and XlsxWriter stores 0."""
    rows = zip(values.iter_rows(), formulas.iter_rows(), strict=False)
    cells = [(stored, cell) for row in rows for stored, cell in zip(*row, strict=False) if cell.data_type == "f"]
    are_placeholders = awaits_calculation and all(stored.value in (0, None) for stored, _ in cells)
    return [
        (cell.row, cell.column)
        for stored, cell in cells
        if stored.data_type == "n" and (are_placeholders or stored.value is None)
    ]


def _rows(sheet: Any) -> Iterator[list[Any]]:
    for values in sheet.iter_rows(values_only=True):
        cells = ("" if value is None else value for value in values)
        yield [cell.strip() if isinstance(cell, str) else cell for cell in cells]


def _filled_lines(sheet: Any) -> Iterator[Line]:
    for number, values in enumerate(_rows(sheet), start=1):
        line = Line(number, [*map(str, values)])
        if line.filled:
            yield line


def _likeliest(sheets: dict[str, Any], origin: str, expected: Sequence[str]) -> str:
    """Choose the visible worksheet that names the most expected columns, or else the only one that holds a table."""

    def score(sheet: Any) -> tuple[int, bool]:
        lines = list(islice(_filled_lines(sheet), MAX_TITLES))
        named = max((count_expected(line.cells, expected) for line in lines), default=0)
        return named, sum(line.filled > 1 for line in lines) > 1

    scores = {title: score(sheet) for title, sheet in sheets.items() if sheet.sheet_state == "visible"}
    best = [title for title in scores if scores[title] == max(scores.values())]
    if len(best) > 1 and any(scores[best[0]]):
        raise UserError(
            f"{origin} has data in {best}. Set data.worksheet, or save one on its own.", code="which-worksheet"
        )
    return best[0]
