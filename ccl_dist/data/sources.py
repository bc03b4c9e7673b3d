"""The readers of the user's own data, and the registry of all sources. Nothing later knows a source's name."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from ccl_dist.core import plugins
from ccl_dist.core.arrays import Ints
from ccl_dist.core.config import DataConfig
from ccl_dist.core.console import log
from ccl_dist.core.errors import UserError, did_you_mean
from ccl_dist.core.plugins import is_import_path
from ccl_dist.core.storage import fingerprint
from ccl_dist.data import own_images, published_digits, published_photos, published_tables
from ccl_dist.data.building import build_dataset
from ccl_dist.data.dataset import Dataset
from ccl_dist.data.image_names import match_rows
from ccl_dist.data.image_sets import ImageArrays, ImageFiles
from ccl_dist.data.listing import Files, Listing
from ccl_dist.data.records import Records
from ccl_dist.tables.features import Preprocessing
from ccl_dist.tables.frames import (
    EMBEDDING,
    column_of_vectors,
    holds_vectors,
    numbered_columns,
    open_array,
    with_embedding,
)
from ccl_dist.tables.reading import read_users_table
from ccl_dist.tables.table import Table, stacked

if TYPE_CHECKING:  # it loads torch, which reading a table does not need
    from ccl_dist.data.index import FirstRead


def read_own_table(data: DataConfig) -> Records:
    """The user's own CSV, TSV, Excel or Parquet file."""
    if data.path is None:
        raise UserError(
            "data.path is not set. Give your file, as in data.path=loans.csv, or extend a preset.", code="no-data-path"
        )
    return Records(read_users_table(data.path, data))


def read_own_embeddings(data: DataConfig) -> Records:
    """The user's own embeddings: a .npy file with a sheet of the same rows, or a table that has them as columns."""
    if data.path is None:
        raise UserError(
            "Set data.path to a .npy file and data.sheet to its table, or data.path to a Parquet file.",
            code="no-data-path",
        )
    if data.path.suffix.lower() == ".npy":
        table, inputs = _beside_its_sheet(data), [EMBEDDING]
    else:
        table = read_users_table(data.path, data)
        inputs = [column for column in table.columns if holds_vectors(table[column])]
    if not inputs and (parts := numbered_columns(table)):
        table, inputs = with_embedding(table.read_with(decimal=data.decimal), parts), [EMBEDDING]
    if not inputs:
        raise UserError(
            f"{data.path} has no lists of numbers, and no columns e0, e1 and so on. For a plain table, use table-hide.",
            code="no-embeddings",
        )
    others = [column for column in table.columns if column not in inputs]
    return Records(table, not_inputs=dict.fromkeys(others, "only the embeddings are inputs"))


def _beside_its_sheet(data: DataConfig) -> Table:
    assert data.path is not None
    if not data.sheet:
        raise UserError(
            f"data.sheet is not set. Give the table that has one row for each of {data.path}, in its order.",
            code="no-sheet",
        )
    vectors = column_of_vectors(open_array(data.path), data.path)
    sheet = stacked([read_users_table(path, data) for path in data.sheet])
    if (order := match_rows(data.path, len(vectors), sheet, data.file_column)) is not None:
        vectors = vectors.take(order)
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


def read_plugin(data: DataConfig) -> Records:
    """The function returns a DataFrame, or a DataFrame and one image for each of its rows."""
    function = plugins.resolve(data.source, "data.source")
    offered = {"path": data.path} if data.path else {}
    origin = f"what {function.__name__} returned"
    match plugins.call(function, data.options, "data.options", **offered):
        case pd.DataFrame() as frame if len(frame):
            return Records(Table.of_frame(frame, origin))
        case (pd.DataFrame() as frame, images) if 0 < len(frame) == len(images):
            return _with_images(Table.of_frame(frame, origin), list(images))
    raise UserError(
        f"{data.source} must return a DataFrame with rows, or (DataFrame, images) of equal lengths.",
        code="plugin-result",
    )


def _with_images(table: Table, images: list[Any]) -> Records:
    if all(isinstance(image, str | os.PathLike) for image in images):
        for row, path in enumerate(images):
            if not Path(path).is_file():
                raise UserError(f"{table.where(row)}: {path} is not a file. Check the path.", code="no-file")
        paths = [Path(path).absolute() for path in images]
        return Records(
            table, ImageFiles.listed(Files.at([os.fsencode(path.name) for path in paths], [*map(bytes, paths)]))
        )
    arrays = [np.asarray(image) for image in images]
    for row, pixels in enumerate(arrays):
        if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,)):
            raise UserError(
                f"{table.where(row)}: the image is {pixels.dtype} {list(pixels.shape)}. Give a path, or uint8 pixels "
                "[height, width] or [height, width, 3].",
                code="plugin-result",
            )
    return Records(table, ImageArrays(arrays))


class FileSource(NamedTuple):
    """A source of image files. It is asked only when a file has changed."""

    roots: Callable[[DataConfig], list[Path]]
    """The folders and archives to list."""
    read: Callable[[DataConfig, Listing], Records]


SOURCES: dict[str, Callable[[DataConfig], Records] | FileSource] = {
    "adult": published_tables.read_adult,
    "celeba": FileSource(published_photos.CELEBA.roots, published_photos.read_celeba),
    "color-mnist": published_digits.read_color_mnist,
    "compas": published_tables.read_compas,
    "crime": published_tables.read_crime,
    "demo": published_digits.read_demo,
    "embeddings": read_own_embeddings,
    "german": published_tables.read_german,
    "images": FileSource(own_images.own_roots, own_images.read_own_images),
    "law-school": published_tables.read_law_school,
    "mnist-usps": published_digits.read_mnist_usps,
    "mtfl": FileSource(published_photos.MTFL.roots, published_photos.read_mtfl),
    "office31": FileSource(published_photos.OFFICE.roots, published_photos.read_office31),
    "pacs": FileSource(published_photos.PACS.roots, published_photos.read_pacs),
    "reverse-mnist": published_digits.read_reverse_mnist,
    "table": read_own_table,
    "utkface": FileSource(published_photos.UTKFACE.roots, published_photos.read_utkface),
}
PUBLISHED = SOURCES.keys() - {"table", "images", "embeddings"}


def roots_of(data: DataConfig) -> list[Path]:
    """The folders and archives that a source of image files lists. Other sources have none."""
    source = SOURCES.get(data.source)
    return source.roots(data) if isinstance(source, FileSource) else []


def load_dataset(
    data: DataConfig,
    preprocessing: Preprocessing | None = None,
    trained_as: DataConfig | None = None,
    seen: Ints | None = None,
    first_read: "FirstRead | None" = None,
) -> Dataset:
    """A finished run passes what `build_dataset` needs of it. Ranks that load images call this together."""
    if not is_import_path(data.source) and data.source not in SOURCES:
        raise UserError(
            f"Unknown data.source {data.source!r}. {did_you_mean(data.source, SOURCES)}", code="unknown-source"
        )

    def build(records: Records) -> Dataset:
        if isinstance(images := records.images, ImageFiles | ImageArrays):
            crop = data.source in PUBLISHED if data.crop is None else data.crop
            records = replace(records, images=replace(images, bits=data.image_bits or images.bits, crop=crop))
        earlier = trained_as and _as_published(trained_as)
        return build_dataset(records, _as_published(data), preprocessing, earlier, seen)

    source = SOURCES.get(data.source, read_plugin)
    if not isinstance(source, FileSource):
        records = source(data)
        if not isinstance(records.images, ImageFiles):
            return build(records)
        source = FileSource(roots=lambda _: [], read=lambda *_: records)  # the user's own reader has named files

    from ccl_dist.data.index import FirstRead, Index

    key = fingerprint(trained_as and trained_as.content_settings, seen)
    read, sheets = partial(source.read, data), own_images.sheet_paths(data)
    dataset = Index(_as_published(data), read, build, source.roots(data), sheets, key, first_read or FirstRead()).load()
    for line in dataset.left_out:
        log.warning("%s", line)
    return dataset


def _as_published(data: DataConfig) -> DataConfig:
    """A benchmark keeps the rows, columns and split that others report on."""
    return data.model_copy(update={"screen": False, "stable_split": False}) if data.source in PUBLISHED else data
