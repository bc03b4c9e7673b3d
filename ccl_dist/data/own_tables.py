"""Read a user's own table, or their own embeddings."""

from dataclasses import replace

from ccl_dist.core.arrays import open_array
from ccl_dist.core.config import DataConfig
from ccl_dist.core.errors import UserError
from ccl_dist.data.image_names import kept_columns_of, match_rows
from ccl_dist.data.records import Records
from ccl_dist.tables.frames import EMBEDDING, column_of_vectors, holds_vectors, numbered_columns, with_embedding
from ccl_dist.tables.reading import read_users_table
from ccl_dist.tables.table import Table, stacked


def read_own_table(data: DataConfig) -> Records:
    """Read the user's own CSV, TSV, Excel or Parquet file."""
    if data.path is None:
        raise UserError(
            "data.path is not set. Give your file, as in data.path=loans.csv, or extend a preset.", code="no-data-path"
        )
    return Records(read_users_table(data.path, data))


def read_own_embeddings(data: DataConfig) -> Records:
    """Read the user's own embeddings: a .npy file with a sheet of the same rows, or a table with them as columns."""
    if data.path is None:
        raise UserError(
            "Set data.path to a .npy file and data.sheet to its table, or data.path to a Parquet file.",
            code="no-data-path",
        )
    if data.path.suffix.lower() == ".npy":
        table = _sheet_with_embeddings(data)
        inputs = [EMBEDDING]
    else:
        table = read_users_table(data.path, data)
        inputs = [column for column in table.columns if holds_vectors(table[column])]
    if not inputs:
        parts = numbered_columns(table)  # such as e0, e1 and so on, each with one dimension of the embeddings
        if not parts:
            raise UserError(
                f"{data.path} has no lists of numbers, and no columns e0, e1 and so on. For a plain table, use "
                "table-hide.",
                code="no-embeddings",
            )
        table = with_embedding(table.read_with(decimal=data.decimal), parts)
        inputs = [EMBEDDING]
    others = [column for column in table.columns if column not in inputs]
    return Records(table, not_inputs=dict.fromkeys(others, "only the embeddings are inputs"))


def _sheet_with_embeddings(data: DataConfig) -> Table:
    """Return the table of `data.sheet`, with the rows of the array in `data.path` as its column of embeddings.

    If `ccl embed` has listed the array's rows in a file beside it, the sheet's rows are matched with those. Otherwise
    both are taken to have the same order.
    """
    assert data.path is not None
    if not data.sheet:
        raise UserError(
            f"data.sheet is not set. Give the table that has one row for each of {data.path}, in its order.",
            code="no-sheet",
        )
    vectors = column_of_vectors(open_array(data.path), data.path)
    sheet = stacked([read_users_table(path, data) for path in data.sheet])
    order = match_rows(data.path, len(vectors), sheet, data.file_column)
    if order is not None:
        vectors = vectors.take(order)
    elif not kept_columns_of(data.path).is_file():
        note = f"its rows are paired with those of {data.path.name} by position; `ccl embed --keep ID` pairs them by id"
        sheet = replace(sheet, notes=(*sheet.notes, note))
    if len(vectors) != len(sheet):
        raise UserError(
            f"{data.path} has {len(vectors):,} rows, and {sheet.origin} has {len(sheet):,}. Give the sheet one row for "
            "each embedding, in the same order.",
            code="row-counts",
        )
    if EMBEDDING in sheet.columns:
        raise UserError(
            f"{sheet.origin} has a column {EMBEDDING!r}, which is the name that the array gets. Rename it.",
            code="repeated-column",
        )
    return sheet.with_column(EMBEDDING, vectors)
