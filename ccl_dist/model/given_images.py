"""Images as a caller hands them to a model: paths, sheets, bytes, PIL images, arrays and tensors."""

import os
from collections.abc import Iterable, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import torch
from PIL import Image, ImageOps

from ccl_dist.core.arrays import Matrix
from ccl_dist.core.console import log
from ccl_dist.core.errors import UserError, some
from ccl_dist.data.image_names import FileIndex, left_out, list_images
from ccl_dist.data.images import FORMATS, SUFFIXES, decode, eight_bit, faults_as_value_errors, square
from ccl_dist.tables.dataset import Library
from ccl_dist.tables.files import ARCHIVES, File, list_files, read_each
from ccl_dist.tables.frames import table_of
from ccl_dist.tables.reading import TABLES, read_table
from ccl_dist.tables.table import Table

OneImage: TypeAlias = str | os.PathLike[str] | bytes | Image.Image | np.ndarray | torch.Tensor


CHANNELS = (1, 3, 4)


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


def list_inputs(inputs: Any, folder: Path | None, file_column: str | None, encoding: str | None) -> Listed:
    """The other arguments are for a sheet."""
    path = Path(inputs) if isinstance(inputs, str | os.PathLike) else None
    if isinstance(inputs, pd.DataFrame):
        return _of_sheet(table_of(inputs), folder, file_column)
    if path and path.name.lower().endswith((*TABLES, ".txt", ".csv.gz")):
        return _of_sheet(read_table(path, encoding=encoding), folder or path.parent, file_column)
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


def detached(image: Any) -> Any:
    """What a thread can decode while the caller goes on, and closes its file. Anything else stays as it is."""
    if _is_unread(image):  # as a file it is decoded just as in training, and the caller's object stays small
        image.fp.seek(0)
        return image.fp.read()
    return image.read() if hasattr(image, "read") else image


def _is_unread(image: Any) -> bool:
    """Whether it is fresh from `Image.open`, and so cannot have been changed."""
    if not isinstance(image, Image.Image) or image.format not in FORMATS:
        return False
    return bool(getattr(image, "tile", None) and getattr(image, "fp", None)) and image.tell() == 0


def square_of(image: Any, size: int, bits: int, crop: bool, library: Library) -> Matrix:
    """[size, size, 3] in [0, 1]. Whatever is wrong with the image becomes a ValueError."""
    if isinstance(image, np.ndarray | torch.Tensor):
        return _square_of_array(_channels_last(image), size, bits, crop, library)
    with faults_as_value_errors():
        if isinstance(image, File):
            image = dict(read_each([image]))[0]
        if isinstance(image, bytes | bytearray | memoryview):
            return _scaled(decode(bytes(image), size, bits, crop, library))
        if isinstance(image, Image.Image):
            return _scaled(square(ImageOps.exif_transpose(image), size, bits, crop, library))
    raise ValueError(f"a {type(image).__name__} is no path, bytes, PIL image, array or tensor")


def _channels_last(image: np.ndarray | torch.Tensor) -> np.ndarray:
    """[height, width, channels]. Where both ends could be channels, each library's own habit decides."""
    is_tensor = isinstance(image, torch.Tensor)
    if isinstance(image, torch.Tensor):
        image = (image.float() if image.is_floating_point() else image).numpy(force=True)
    if image.ndim == 2 and image.size:
        return image[:, :, None]
    if image.ndim == 3 and image.size:
        if image.shape[0] in CHANNELS and (is_tensor or image.shape[2] not in CHANNELS):
            return image.transpose(1, 2, 0)
        if image.shape[2] in CHANNELS:
            return image
    raise ValueError(
        f"its shape is {list(image.shape)}, and must have 1, 3 or 4 channels first or last; several grey images are "
        "[n, height, width, 1]"
    )


def _square_of_array(pixels: np.ndarray, size: int, bits: int, crop: bool, library: Library) -> Matrix:
    if pixels.dtype.kind == "f":
        if not 0 <= pixels.min() <= pixels.max() <= 1:
            raise ValueError("floats must lie in [0, 1]: divide by 255, and leave normalising to the model")
        if pixels.shape == (size, size, 3):
            return pixels.astype(np.float32)
        pixels = (pixels * 255).round().astype(np.uint8)
    elif pixels.dtype == np.uint16:
        return _scaled(square(eight_bit(pixels, bits), size, bits, crop, library))
    elif pixels.dtype != np.uint8:
        raise ValueError(f"{pixels.dtype} has no known range: use uint8, uint16, or floats in [0, 1]")
    if pixels.shape == (size, size, 3):
        return _scaled(pixels)
    return _scaled(
        square(Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels), size, bits, crop, library)
    )


def _scaled(pixels: np.ndarray) -> Matrix:
    return np.divide(pixels, 255, dtype=np.float32)
