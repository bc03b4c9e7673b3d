"""The readers of the user's own data, and the registry of all sources. Nothing later knows a source's name."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ccl_dist.core import plugins
from ccl_dist.core.arrays import Ints
from ccl_dist.core.config import DataConfig
from ccl_dist.core.console import log
from ccl_dist.core.errors import UserError, did_you_mean, some
from ccl_dist.core.plugins import is_import_path
from ccl_dist.data import published_digits, published_photos, published_tables
from ccl_dist.data.image_names import FileIndex, left_out, list_images, match_rows, path_parts
from ccl_dist.data.images import ImageArrays, ImageFiles, scan
from ccl_dist.tables.dataset import Dataset, Records, build_dataset
from ccl_dist.tables.features import Preprocessing
from ccl_dist.tables.files import File
from ccl_dist.tables.frames import EMBEDDING, column_of_vectors, holds_vectors, open_array
from ccl_dist.tables.reading import read_table
from ccl_dist.tables.splits import SPLIT_WORDS
from ccl_dist.tables.table import Table


def read_own_table(data: DataConfig) -> Records:
    """The user's own CSV, TSV, Excel or Parquet file."""
    if data.path is None:
        raise UserError("data.path is not set. Give your file, as in data.path=loans.csv, or extend a preset.")
    return Records(_table(data.path, data))


def _table(path: Path, data: DataConfig) -> Table:
    named = [*data.sensitive, *data.label, *data.drop, data.split_column, data.id_column, data.file_column]
    return read_table(path, [name for name in named if name], data.worksheet, data.encoding)


def read_own_images(data: DataConfig) -> Records:
    """The user's own folder of images, with a sheet that names each file and its attributes."""
    if data.path is None:
        raise UserError("Set data.path to the folder of images, and data.sheet to any table that lists them.")
    if data.sheet is None:
        return _by_folder(data.path, data)
    # A bare name may mean the sheet inside the folder.
    inside = data.path / data.sheet.name
    table = _table(inside if not data.sheet.exists() and inside.is_file() else data.sheet, data)
    pictures, others = list_images(data.path)
    index, unreadable = FileIndex(pictures), FileIndex(others)
    if (column := index.column_in(table, data.file_column)) is None:
        raise UserError(
            f"No column of {table.origin} names images such as {pictures[0].name}. Check data.path, or set "
            "data.file_column."
        )

    files, faults = {}, {}
    folders: dict[File, list[str]] = {}
    for position, name in enumerate(table.text(column).to_pylist()):
        match index.lookup(name):
            case [file]:
                files[position] = file
                if folders.setdefault(file, path_parts(name)[:-1]) != path_parts(name)[:-1]:
                    raise UserError(
                        f"{table.where(position)}: {name!r} and an earlier row name different folders, and lead to "
                        f"{file}. Set data.path to the folder that the sheet's paths start from."
                    )
            case [] if unreadable.lookup(name):
                faults[position] = f"{name!r} ({table.where(position)}: convert it to JPEG or PNG)"
            case []:
                faults[position] = f"{name!r} ({table.where(position)}: no such image in {data.path})"
            case several:
                raise UserError(
                    f"{table.where(position)}: {name!r} could be {some([file.name for file in several], 3)}. "
                    "Give its folder and extension in the sheet."
                )
    found, undecodable = scan(list(files.values()), data.cache)
    positions = np.array(list(files), dtype=int)
    faults |= {int(positions[i]): fault for i, fault in undecodable.items()}
    digests = dict(zip(files, found.digests, strict=True))
    images = ImageFiles(
        [files.get(i, File.at(data.path)) for i in range(len(table))],  # a row with a fault never gets further
        [digests.get(i, f"absent {i}") for i in range(len(table))],
        found.bits,
    )
    if unlisted := len(set(pictures) - set(files.values())):
        table = replace(table, notes=(*table.notes, f"{unlisted:,} image(s) in {data.path} are not in the sheet"))
    return Records(table, images, dict(sorted(faults.items())), not_inputs={column: "names the image"})


def _by_folder(root: Path, data: DataConfig) -> Records:
    """One level of folders is the column `folder`, and more are `folder1`, `folder2` and so on.

    A first level of train, val and test is the split. Folders that all images share do not count.
    """
    pictures, others = list_images(root)
    paths = [file.name.split("/")[:-1] for file in pictures]
    if (
        odd := next((file for file, path in zip(pictures, paths, strict=True) if len(path) != len(paths[0])), None)
    ) and data.sensitive + data.label:
        raise UserError(f"{odd} and {pictures[0]} lie at different depths. Move one, or give a data.sheet.")
    levels, split = [level for level in zip(*paths, strict=False) if len(set(level)) > 1], None
    if levels and {name.lower() for name in levels[0]} <= SPLIT_WORDS.keys():
        split = np.array([SPLIT_WORDS[name.lower()] for name in levels.pop(0)], np.int8)
    names = ["folder"] if len(levels) == 1 else [f"folder{number}" for number in range(1, len(levels) + 1)]
    frame = pd.DataFrame({"file": [file.name for file in pictures]} | dict(zip(names, levels, strict=True)))
    table = Table.of_frame(frame, f"{root}, which has no data.sheet,")
    if others:
        log.warning("%s", left_out(others, root))  # their names may be people's, so they are kept nowhere
        table = replace(table, notes=(f"{len(others):,} file(s) that are no images are left out",))
    return Records(table, *scan(pictures, data.cache), split, not_inputs={"file": "names the image"})


def read_own_embeddings(data: DataConfig) -> Records:
    """The user's own embeddings: a .npy file with a sheet of the same rows, or a Parquet file with a list column."""
    if data.path is None:
        raise UserError("Set data.path to a .npy file and data.sheet to its table, or data.path to a Parquet file.")
    if data.path.suffix.lower() == ".npy":
        table, inputs = _beside_its_sheet(data), [EMBEDDING]
    else:
        table = _table(data.path, data)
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
    vectors, sheet = column_of_vectors(open_array(data.path), data.path), _table(data.sheet, data)
    if (order := match_rows(data.path, len(vectors), sheet, data.file_column)) is not None:
        vectors = vectors.take(order)
    if len(vectors) != len(sheet):
        raise UserError(
            f"{data.path} has {len(vectors):,} rows, and {data.sheet} has {len(sheet):,}. Give the sheet one row for "
            "each embedding, in the same order."
        )
    if EMBEDDING in sheet.columns:
        raise UserError(f"{data.sheet} has a column {EMBEDDING!r}, which is the name that the array gets. Rename it.")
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
            return _with_images(Table.of_frame(frame, origin), list(images), data.cache)
    raise UserError(f"{data.source} must return a DataFrame with rows, or (DataFrame, images) of equal lengths.")


def _with_images(table: Table, images: list[Any], cache: Path) -> Records:
    if all(isinstance(image, str | os.PathLike) for image in images):
        for row, path in enumerate(images):
            if not Path(path).is_file():
                raise UserError(f"{table.where(row)}: {path} is not a file. Check the path.")
        return Records(table, *scan([File.at(Path(path)) for path in images], cache))
    arrays = [np.asarray(image) for image in images]
    for row, pixels in enumerate(arrays):
        if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,)):
            raise UserError(
                f"{table.where(row)}: the image is {pixels.dtype} {list(pixels.shape)}. Give a path, or uint8 pixels "
                "[height, width] or [height, width, 3]."
            )
    return Records(table, ImageArrays(arrays))


SOURCES = {
    "adult": published_tables.read_adult,
    "celeba": published_photos.read_celeba,
    "color-mnist": published_digits.read_color_mnist,
    "compas": published_tables.read_compas,
    "crime": published_tables.read_crime,
    "demo": published_digits.read_demo,
    "embeddings": read_own_embeddings,
    "german": published_tables.read_german,
    "images": read_own_images,
    "law-school": published_tables.read_law_school,
    "mnist-usps": published_digits.read_mnist_usps,
    "mtfl": published_photos.read_mtfl,
    "office31": published_photos.read_office31,
    "pacs": published_photos.read_pacs,
    "reverse-mnist": published_digits.read_reverse_mnist,
    "table": read_own_table,
    "utkface": published_photos.read_utkface,
}
PUBLISHED = SOURCES.keys() - {"table", "images", "embeddings"}


def load_dataset(
    data: DataConfig,
    preprocessing: Preprocessing | None = None,
    trained_as: DataConfig | None = None,
    seen: Ints | None = None,
) -> Dataset:
    """A finished run passes what `build_dataset` needs of it."""
    if not is_import_path(data.source) and data.source not in SOURCES:
        raise UserError(f"Unknown data.source {data.source!r}. {did_you_mean(data.source, SOURCES)}")
    records = SOURCES.get(data.source, read_plugin)(data)
    if isinstance(images := records.images, ImageFiles | ImageArrays):
        crop = data.source in PUBLISHED if data.crop is None else data.crop
        records = replace(records, images=replace(images, bits=data.image_bits or images.bits, crop=crop))
    return build_dataset(records, _as_published(data), preprocessing, trained_as and _as_published(trained_as), seen)


def _as_published(data: DataConfig) -> DataConfig:
    """A benchmark keeps the rows, columns and split that others report on."""
    return data.model_copy(update={"screen": False}) if data.source in PUBLISHED else data
