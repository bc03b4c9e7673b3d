"""Parquet files that hold images as bytes, as those of the Hugging Face hub do."""

import json
from contextlib import suppress
from itertools import islice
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

JUDGED_CELLS = 8


def read_parquet_images(files: Files, named: str | None) -> Described | None:
    """Of all Parquet files among these. An image is called `FILE/ROW`, and its row's other cells describe it."""
    loose = files.where(files.end_in(".parquet") & files.table["member"].is_null().to_numpy())
    tables, images, parts, without = [], [], [], []
    for file, stamp in zip(loose, loose.stamps.tolist(), strict=True):
        with open_parquet(file) as parquet:
            rows, column = np.arange(parquet.metadata.num_rows), _image_column(parquet, file, named)
            if column is None:
                without.append(file.name)
            elif len(rows):
                tables.append(_described(file, parquet, column))
                places = {"path": [bytes(file.path)] * len(rows), "member": [column.encode()] * len(rows)}
                names = [f"{file.name}/{row}" for row in rows]
                images.append(Files.of(name=names, offset=rows, stamp=stamps_inside(stamp, rows), **places))
                parts.append((file.name, len(rows)))
    if not tables:
        return None
    if without:
        raise UserError(
            f"{some(without)} hold no images, and {parts[0][0]} does. Move them away, or fetch them again.",
            code="mixed-collection",
        )
    return Described(stacked(tables), Files.joined(images), parts=parts)


def _image_column(parquet: Any, file: File, named: str | None) -> str | None:
    fields = [field for field in parquet.schema_arrow if _holds_files(field.type)]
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
    return (named or columns[0]) if columns else None


def _has_images(parquet: Any, column: str) -> bool:
    """Bytes may as well be a hash."""
    for batch in islice(parquet.iter_batches(JUDGED_CELLS, columns=[column]), 1):
        for content in batch.column(0).drop_null().to_pylist():
            with suppress(ValueError):
                Picture(content).used_bits(8)
                return True
    return False


def _holds_files(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return "bytes" in {field.name for field in kind}
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)


def _described(file: File, parquet: Any, column: str) -> Table:
    """All but the columns of bytes, with the path that an image may have been saved with."""
    table, schema = read_parquet(file), parquet.schema_arrow
    files = {tidy(field.name) for field in schema if _holds_files(field.type)}
    cells = {name: table[name] for name in table.columns if name not in files}
    for name, classes in _class_names(schema).items():
        if name in cells:
            cells[name] = cells[name].map(dict(enumerate(classes)))
    kind = schema.field(column).type
    if pa.types.is_struct(kind) and "path" in {field.name for field in kind}:
        cells[f"{column}.path"] = parquet.read([f"{column}.path"]).flatten().column(0).to_pandas()
    return Table.of_frame(pd.DataFrame(cells, index=table.rows), str(file), table.rows, unit="row")


def _class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """The hub stores a class as its number, and the names in the file's metadata."""
    with suppress(KeyError, TypeError, ValueError):
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        return {tidy(name): each["names"] for name, each in features.items() if "names" in each}
    return {}
