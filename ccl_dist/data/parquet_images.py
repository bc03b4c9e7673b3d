"""Parquet files that hold images as bytes, as those of the Hugging Face hub do."""

import json
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from ccl_dist.core.archives import File
from ccl_dist.core.errors import UserError, some
from ccl_dist.data.images import Picture
from ccl_dist.data.listing import Files, stamps_inside
from ccl_dist.data.sheets import Described
from ccl_dist.tables.reading import open_parquet, read_parquet
from ccl_dist.tables.table import Table, stacked, tidy

TRIED_CELLS = 8
"""So many of a column's first cells are decoded to see whether it holds images."""


def read_parquet_images(files: Files, named: str | None) -> Described | None:
    """Return the images in the Parquet files among `files`, or None if those hold none. Files in archives are skipped.

    An image is called `FILE/ROW`, and its row's other cells describe it. `named` is the column of images, if the user
    has chosen one.
    """
    loose = files.where(files.end_in(".parquet") & files.table["member"].is_null().to_numpy())
    tables = []
    images = []
    parts = []  # the name and the number of rows of each file with images
    without_images = []
    for file, stamp in zip(loose, loose.stamps.tolist(), strict=True):
        with open_parquet(file) as parquet:
            n_rows = parquet.metadata.num_rows
            column = _image_column(parquet, file, named)
            if column is None:
                without_images.append(file.name)
            elif n_rows:
                tables.append(_table_without_bytes(file, parquet, column))
                images.append(_cells_as_files(file, stamp, column, n_rows))
                parts.append((file.name, n_rows))
    if not tables:
        return None
    if without_images:
        raise UserError(
            f"{some(without_images)} hold no images, and {parts[0][0]} does. Move them away, or fetch them again.",
            code="mixed-collection",
        )
    return Described(stacked(tables), Files.joined(images), parts=parts)


def _cells_as_files(file: File, stamp: int, column: str, n_rows: int) -> Files:
    """Return each cell of `column` as a file, as if the Parquet file were an archive and the row were an offset in it.

    `stamp` is the hash of the Parquet file's path, size and times. Each cell gets a stamp that changes with it.
    """
    rows = np.arange(n_rows)
    return Files.of(
        name=[f"{file.name}/{row}" for row in rows],
        path=[bytes(file.path)] * n_rows,
        member=[column.encode()] * n_rows,
        offset=rows,
        stamp=stamps_inside(stamp, rows),
    )


def _image_column(parquet: Any, file: File, named: str | None) -> str | None:
    """Return the column that holds the file's images, or None. If several do, the user must have `named` one."""
    fields = [field for field in parquet.schema_arrow if _holds_files(field.type)]
    # A struct with a field `bytes` is how the hub stores an image. Plain bytes could be anything, and so are tried.
    columns = [field.name for field in fields if pa.types.is_struct(field.type) or _has_images(parquet, field.name)]
    if named and columns and named not in columns:
        raise UserError(
            f"data.file_column is {named!r}, and the images of {file} are in {some(columns)}. Correct it.",
            code="no-file-column",
        )
    if len(columns) > 1 and not named:
        raise UserError(
            f"{some(columns)} in {file} could all hold the images. Choose one with data.file_column.",
            code="which-file-column",
        )
    if not columns:
        return None
    return named or columns[0]


def _has_images(parquet: Any, column: str) -> bool:
    """Return whether any of the first cells of a column of bytes decodes as an image. They could also be hashes."""
    first_batch = next(parquet.iter_batches(TRIED_CELLS, columns=[column]), None)
    if first_batch is None:
        return False
    for content in first_batch.column(0).drop_null().to_pylist():
        with suppress(ValueError):
            Picture(content).used_bits(size=8)  # this decodes it
            return True
    return False


def _holds_files(kind: pa.DataType) -> bool:
    """Return whether cells of this type are bytes, or structs with a field `bytes`."""
    if pa.types.is_struct(kind):
        return "bytes" in {field.name for field in kind}
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)


def _table_without_bytes(file: File, parquet: Any, column: str) -> Table:
    """Return the file's table without its columns of bytes, and with the names of classes in place of their numbers.

    If the `column` of images also gives their paths, those become the column `COLUMN.path`.
    """
    table = read_parquet(file)
    schema = parquet.schema_arrow
    byte_columns = {tidy(field.name) for field in schema if _holds_files(field.type)}
    cells = {name: table[name] for name in table.columns if name not in byte_columns}
    for name, classes in _class_names(schema).items():
        if name in cells:
            cells[name] = cells[name].map(dict(enumerate(classes)))
    kind = schema.field(column).type
    if pa.types.is_struct(kind) and "path" in {field.name for field in kind}:
        cells[f"{column}.path"] = parquet.read([f"{column}.path"]).flatten().column(0).to_pandas()
    return Table.of_frame(pd.DataFrame(cells, index=table.rows), str(file), lines=table.rows, unit="row")


def _class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """Return the names of the classes, by column. The hub stores a class as a number, and the names as metadata."""
    with suppress(KeyError, TypeError, ValueError):
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        return {tidy(name): feature["names"] for name, feature in features.items() if "names" in feature}
    return {}
