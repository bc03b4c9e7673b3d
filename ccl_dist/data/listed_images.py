"""The images that an argument of `embed` stands for: one, many, a folder, an archive or a sheet."""

import os
from collections.abc import Iterable, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from ccl_dist.console import log
from ccl_dist.data.arrays import table_of
from ccl_dist.data.files import ARCHIVES, File, list_files
from ccl_dist.data.image_names import FileIndex, left_out, list_images
from ccl_dist.data.images import SUFFIXES
from ccl_dist.data.tables.reading import TABLES, read_table
from ccl_dist.data.tables.table import Table
from ccl_dist.errors import UserError, some


@dataclass(frozen=True)
class Absent:
    """A name that leads to no one image."""

    name: str
    reason: str


@dataclass(frozen=True)
class Listed:
    images: Iterable[Any]
    """Each is a `File`, an `Absent` or something in memory. A generator is left to be read once, later."""
    count: int | None
    sheet: Table | None = None


def list_inputs(inputs: Any, folder: Path | None, file_column: str | None) -> Listed:
    """`folder` and `file_column` are for a sheet."""
    path = Path(inputs) if isinstance(inputs, str | os.PathLike) else None
    if isinstance(inputs, pd.DataFrame):
        return _of_sheet(table_of(inputs), folder, file_column)
    if path and path.name.lower().endswith((*TABLES, ".txt", ".csv.gz")):
        return _of_sheet(read_table(path), folder or path.parent, file_column)
    if folder or file_column:
        raise UserError("A folder of images and a file column go with a sheet, and this input is none. Drop them.")
    if path and (path.is_dir() or (path.is_file() and path.name.lower().endswith(ARCHIVES))):
        files, others = list_images(path)
        if others:
            log.warning("%s", left_out(others, path))
        return Listed(files, len(files))
    if _is_one(inputs):
        return Listed([_located(inputs)], 1)
    if isinstance(inputs, list | tuple | pd.Series | np.ndarray):  # they are in memory, so paths can be checked now
        return Listed([_located(image) for image in inputs], len(inputs))
    return Listed(map(_located, inputs), len(inputs) if isinstance(inputs, torch.Tensor) else None)


def _is_one(inputs: Any) -> bool:
    if isinstance(inputs, np.ndarray | torch.Tensor):
        return inputs.ndim not in (1, 4)
    if isinstance(inputs, str | bytes | bytearray | memoryview) or hasattr(inputs, "read"):
        return True
    return not isinstance(inputs, Iterable) and not (isinstance(inputs, Sized) and hasattr(inputs, "__getitem__"))


def _located(image: Any) -> Any:
    if not isinstance(image, str | os.PathLike):
        return image
    path = Path(image)
    return File(str(image), path) if path.is_file() else Absent(str(image), f"{path} is not a file. Check the path.")


def _of_sheet(sheet: Table, folder: Path | None, file_column: str | None) -> Listed:
    if folder and not folder.exists():
        raise UserError(f"{folder} does not exist. Give the folder or archive of images.")
    pictures = [file for file in list_files(folder) if file.name.lower().endswith(SUFFIXES)] if folder else []
    index, place = FileIndex(pictures, start=folder or Path()), folder or "the working folder"
    if not len(sheet):
        return Listed([], 0, sheet)
    if (column := index.column_in(sheet, file_column)) is None:
        raise UserError(
            f"This model takes images, and no column of {sheet.origin} names any in {place}. Say where they are, "
            "with --folder or folder=."
        )
    images: list[File | Absent] = []
    for row, name in enumerate(sheet.text(column).to_pylist()):
        match index.lookup(name):
            case [file]:
                images.append(file._replace(name=name))
            case []:
                images.append(Absent(name, f"{sheet.where(row)}: {name!r} is no image in {place}. Correct the name."))
            case several:
                names = some([file.name for file in several], 3)
                images.append(Absent(name, f"{sheet.where(row)}: {name!r} could be {names}. Give its whole path."))
    return Listed(images, len(images), sheet)
