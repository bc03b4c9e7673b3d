"""The user's own embeddings: a .npy file with a sheet of the same rows, or a Parquet file with a list column."""

from dataclasses import replace

import pandas as pd

from ccl_dist.config import DataConfig
from ccl_dist.data.image_names import match_rows
from ccl_dist.data.sources.records import Records
from ccl_dist.data.sources.user_table import read_users_table
from ccl_dist.data.tables.table import Table
from ccl_dist.data.tables.vectors import EMBEDDING, column_of_vectors, holds_vectors, open_array
from ccl_dist.errors import UserError


def read(data: DataConfig) -> Records:
    if data.path is None:
        raise UserError("Set data.path to a .npy file and data.sheet to its table, or data.path to a Parquet file.")
    if data.path.suffix.lower() == ".npy":
        table, inputs = _beside_its_sheet(data), [EMBEDDING]
    else:
        table = read_users_table(data.path, data)
        inputs = [column for column in table.columns if holds_vectors(table[column])]
    if not inputs:
        raise UserError(f"No column of {data.path} holds lists of numbers. For an ordinary table, use table-hide.")
    others = [column for column in table.columns if column not in inputs]
    return Records(table, not_inputs=dict.fromkeys(others, "only the embeddings are inputs"))


def _beside_its_sheet(data: DataConfig) -> Table:
    assert data.path is not None
    if data.sheet is None:
        raise UserError(
            f"data.sheet is not set. Give the table that has one row for each of {data.path}, in its order."
        )
    vectors, sheet = column_of_vectors(open_array(data.path), data.path), read_users_table(data.sheet, data)
    if (order := match_rows(data.path, len(vectors), sheet, data.file_column)) is not None:
        vectors = vectors.take(order)
    if len(vectors) != len(sheet):
        raise UserError(
            f"{data.path} has {len(vectors):,} rows, and {data.sheet} has {len(sheet):,}. Give the sheet one row for "
            "each embedding, in the same order."
        )
    if EMBEDDING in sheet.columns:
        raise UserError(f"{data.sheet} has a column {EMBEDDING!r}, which is the name that the array gets. Rename it.")

    def fetch(column: str) -> pd.Series:
        return vectors if column == EMBEDDING else sheet.fetch(column)

    return replace(sheet, columns=(*sheet.columns, EMBEDDING), fetch=fetch)
