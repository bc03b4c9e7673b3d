"""The user's own CSV, TSV, Excel or Parquet file."""

from pathlib import Path

from ccl_dist.config import DataConfig
from ccl_dist.data.sources.records import Records
from ccl_dist.data.tables.reading import read_table
from ccl_dist.data.tables.table import Table
from ccl_dist.errors import UserError


def read(data: DataConfig) -> Records:
    if data.path is None:
        raise UserError("data.path is not set. Give your file, as in data.path=loans.csv, or extend a preset.")
    return Records(read_users_table(data.path, data))


def read_users_table(path: Path, data: DataConfig) -> Table:
    named = [*data.sensitive, *data.label, *data.drop, data.split_column, data.id_column, data.file_column]
    return read_table(path, [name for name in named if name], data.worksheet)
