"""Images as a caller hands them to a model: paths, sheets, bytes, PIL images, arrays and tensors.

The first half lists them, under the caller's options, which are a `Reading`. A collection is a folder, an archive or a
set of Parquet files. The second half, from `detached` on, decodes one image into a square of pixels.
"""

import os
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import torch
from PIL import Image, ImageOps

from ccl_dist.core.archives import File, is_archive, is_parquet, read_bytes
from ccl_dist.core.arrays import Ints, Matrix
from ccl_dist.core.console import log
from ccl_dist.core.errors import UserError, some
from ccl_dist.core.storage import fingerprint
from ccl_dist.data.image_names import NOWHERE, SAMPLED_ROWS, FileFinder
from ccl_dist.data.image_sets import ImageFiles
from ccl_dist.data.images import FORMATS, SUFFIXES, decode, eight_bit, faults_as_value_errors, square
from ccl_dist.data.listing import Files, Listing
from ccl_dist.data.own_images import Collection, self_described
from ccl_dist.data.parquet_images import read_parquet_images
from ccl_dist.model.stage import Opened, Reading
from ccl_dist.nn.encoders import Library
from ccl_dist.tables.frames import table_of
from ccl_dist.tables.reading import TABLES, read_table
from ccl_dist.tables.table import Table

OneImage: TypeAlias = str | os.PathLike[str] | bytes | Image.Image | np.ndarray | torch.Tensor


CHANNELS = (1, 3, 4)
"""The numbers of channels that an image may have: grey, RGB and RGBA."""


@dataclass(frozen=True)
class Absent:
    """A name that leads to no image, or that fits several."""

    name: str
    reason: str


@dataclass(frozen=True)
class Listed:
    """The images that a caller gave, before any is read."""

    images: Iterable[Any]
    """Each is a `File`, an `Absent` or an image in memory. A generator is left to be read once, later."""
    count: int | None
    """The number of images, or None if only reading them will tell."""
    sheet: Table | None = None


@dataclass(frozen=True)
class ListedFiles(Opened):
    """The image files that a path or a sheet leads to."""

    key = "file"

    files: Files
    """An entry for each input, named as the caller named it. That of an absent image is a placeholder."""
    absent: dict[int, str]
    """By position, the reason for each name that leads to no image, or that fits several."""
    table: Table | None = None

    def __len__(self) -> int:
        return len(self.files)

    def __iter__(self) -> Iterator[File | Absent]:
        present = iter(self.files.take(np.setdiff1d(np.arange(len(self)), list(self.absent))))
        for position in range(len(self)):
            if position in self.absent:
                yield Absent(self.files.names[position].as_py(), self.absent[position])
            else:
                yield next(present)

    def names(self, rows: slice) -> pa.ChunkedArray:
        return self.files.names[rows]

    def stored_order(self) -> Ints:
        return self.files.stored_order()

    def take(self, positions: Ints) -> "ListedFiles":
        absent = {new: self.absent[old] for new, old in enumerate(positions.tolist()) if old in self.absent}
        return ListedFiles(self.files.take(positions), absent)

    def fingerprint(self) -> str:
        return fingerprint(self.files.stamps, self.absent)  # a stamp is a hash of a file's path, size and times


def list_inputs(inputs: Any, reading: Reading) -> Listed:
    """List the images in any form of input that an image model takes."""
    if isinstance(inputs, str | os.PathLike) and _holds_many(Path(inputs)):
        inputs = list_path(Path(inputs), reading)
    elif isinstance(inputs, pd.DataFrame):
        inputs = _checked(_list_sheet(table_of(inputs), reading.folder, reading.file_column), reading)
    if isinstance(inputs, ListedFiles):
        return Listed(inputs, len(inputs), inputs.table)
    _refuse_a_sheets_arguments(reading)
    if _is_one_image(inputs):
        inputs = [inputs]
    if not isinstance(inputs, list | tuple | pd.Series | np.ndarray):
        return Listed(map(_located, inputs), len(inputs) if isinstance(inputs, torch.Tensor) else None)
    # They are in memory, so paths can be checked at once.
    images = [_located(image) for image in inputs]
    absent = [image for image in images if isinstance(image, Absent)]
    if absent and not reading.skip_bad:
        raise UserError(absent[0].reason, code="bad-image")
    return Listed(images, len(images))


def list_path(path: Path, reading: Reading) -> ListedFiles:
    """List the images of a sheet, a folder, an archive or Parquet files, or the one image at `path`."""
    if is_parquet(path.name) and path.is_file() and not reading.folder:
        described = read_parquet_images(Listing.of([path]).loose, reading.file_column)
        if described:  # it holds the images themselves; if it only names them, it is a sheet
            return ListedFiles(described.files, absent={}, table=described.table)
    if _is_sheet(path):
        sheet = read_table(path, encoding=reading.encoding)
        return _checked(_list_sheet(sheet, reading.folder or path.parent, reading.file_column), reading)
    if _holds_many(path):
        return _checked(_list_collection(path, reading), reading)
    _refuse_a_sheets_arguments(reading)
    absent = {} if path.is_file() else {0: f"{path} is not a file. Check the path."}
    return _checked(ListedFiles(Files.at(names=[bytes(path)], paths=[bytes(path)]), absent), reading)


def _is_sheet(path: Path) -> bool:
    return path.name.lower().endswith((*TABLES, ".txt", ".csv.gz"))


def _holds_many(path: Path) -> bool:
    return _is_sheet(path) or path.is_dir() or (path.is_file() and is_archive(path.name))


def _refuse_a_sheets_arguments(reading: Reading) -> None:
    if reading.folder or reading.file_column:
        raise UserError(
            "A folder of images and a file column go with a sheet, and this input is none. Drop them.", code="no-sheet"
        )


def _checked(listed: ListedFiles, reading: Reading) -> ListedFiles:
    """Return the listing, but refuse one with an absent image unless bad images are to be skipped."""
    if listed.absent and not reading.skip_bad:
        raise UserError(listed.absent[min(listed.absent)], code="bad-image")
    return listed


def _list_collection(root: Path, reading: Reading) -> ListedFiles:
    """List the images in a folder, an archive or Parquet files.

    The listing's table has the Parquet files' other columns or, if columns are wanted, any metadata beside the images.
    """
    collection = Collection.of(root, Listing.of([root]).distinct())
    described = collection.in_parquet(reading.file_column)
    if described:
        return ListedFiles(described.files, absent={}, table=described.table)
    _refuse_a_sheets_arguments(reading)
    collection.refuse_if_empty()
    for line in collection.left_out:
        log.warning("%s", line)
    pictures = collection.pictures
    described = self_described(collection, column=None, encoding=reading.encoding) if reading.wants_columns else None
    table = described.for_each_of(pictures) if described else None
    return ListedFiles(pictures, _dead_links(pictures), table)


def _dead_links(files: Files) -> dict[int, str]:
    """Return a message, by position, for each file that is a link whose target is not there."""
    faults = ImageFiles.listed(files).dead_links()
    return {position: f"{fault} cannot be read. Mount its disk, or remove it." for position, fault in faults.items()}


def _is_one_image(inputs: Any) -> bool:
    """Whether the input is a single image, and not a collection of them."""
    if isinstance(inputs, np.ndarray | torch.Tensor):
        return inputs.ndim not in (1, 4)  # one axis is a list of paths or images, and four are a batch
    if isinstance(inputs, str | bytes | bytearray | memoryview) or hasattr(inputs, "read"):
        return True
    is_indexable = isinstance(inputs, Sized) and hasattr(inputs, "__getitem__")  # as torch's datasets are
    return not isinstance(inputs, Iterable) and not is_indexable


def _located(image: Any) -> Any:
    """Turn a path into a `File`, or an `Absent` if there is no such file. An image in memory stays as it is."""
    if not isinstance(image, str | os.PathLike):
        return image
    path = Path(image)
    return File(str(image), path) if path.is_file() else Absent(str(image), f"{path} is not a file. Check the path.")


def _list_sheet(sheet: Table, folder: Path | None, file_column: str | None) -> ListedFiles:
    """List the image that each row of a sheet names, in `folder` or else by its path from the working folder."""
    if folder and not folder.exists():
        raise UserError(f"{folder} does not exist. Give the folder or archive of images.", code="no-folder")
    if not len(sheet):
        return ListedFiles(Files.joined([]), absent={}, table=sheet)
    pictures = Collection.of(folder, Listing.of([folder]).distinct()).pictures if folder else Files.joined([])
    start = folder or Path()
    place = folder or "the working folder"
    # Without a `file_column`, the first cells of any column may be paths.
    first_cells = [] if file_column else [sheet.head(SAMPLED_ROWS).text(column) for column in sheet.columns]
    column = FileFinder(_with_paths(pictures, first_cells, start).names).column_in(sheet, file_column)
    if column is None:
        raise UserError(
            f"This model takes images, and no column of {sheet.origin} names any in {place}. Say where they are, "
            "with --folder or folder=.",
            code="no-file-column",
        )

    names = sheet.text(column)
    pictures = _with_paths(pictures, [names], start)
    # For each row, its image's position among the `pictures`; and by row, the files that an ambiguous name fits.
    positions, ambiguous = FileFinder(pictures.names).find(names)
    files = pictures.take(positions)
    absent = _dead_links(files)
    for row in np.flatnonzero(positions == NOWHERE).tolist():
        if row in ambiguous:
            problem = f"could be {some(ambiguous[row], 3)}. Give its whole path."
        else:
            problem = f"is no image in {place}. Correct the name."
        absent[row] = f"{sheet.where(row)}: {names[row].as_py()!r} {problem}"
    return ListedFiles(files.renamed(names), absent, sheet)


def _with_paths(pictures: Files, columns: list[pa.Array], start: Path) -> Files:
    """Add to the `pictures` any other images whose paths stand in these columns, as absolute ones or from `start`."""
    cells = pa.chunked_array(columns, pa.large_string()).unique()
    others = cells.filter(pc.invert(pc.is_in(cells, pictures.names.combine_chunks()))).to_pylist()
    # pathlib's test would raise for a cell that is too long to be a name.
    paths = [name for name in others if name.lower().endswith(SUFFIXES) and os.path.isfile(start / name)]  # noqa: PTH113
    added = Files.at(names=[name.encode() for name in paths], paths=[bytes(start / name) for name in paths])
    return Files.joined([pictures, added])


def detached(image: Any) -> Any:
    """Read an open file into bytes, so that a thread can decode it even after the caller has closed it.

    Any other image is returned as it is.
    """
    if _is_unread(image):  # as a file it is decoded just as in training, and the caller's object stays small
        image.fp.seek(0)
        return image.fp.read()
    return image.read() if hasattr(image, "read") else image


def _is_unread(image: Any) -> bool:
    """Whether `image` is a PIL image fresh from `Image.open`, which therefore cannot have been changed."""
    if not isinstance(image, Image.Image) or image.format not in FORMATS:
        return False
    # PIL empties `tile` once it has decoded the pixels. `fp` is the open file, and `tell` gives the current frame.
    return bool(getattr(image, "tile", None) and getattr(image, "fp", None)) and image.tell() == 0


def square_of(image: Any, size: int, bits: int, crop: bool, library: Library) -> Matrix:
    """Decode and resize an image to [size, size, 3] in [0, 1]. Whatever is wrong with it becomes a ValueError.

    `bits` is how many of a 16-bit image's bits are in use. With `crop`, the centre square is cut out, and otherwise the
    image is squeezed. `library` names the library whose decoding and resizing is followed, or is None for our own.
    """
    if isinstance(image, np.ndarray | torch.Tensor):
        return _square_of_array(_channels_last(image), size, bits, crop, library)
    with faults_as_value_errors():
        if isinstance(image, File):
            image = read_bytes(image.path)
        if isinstance(image, bytes | bytearray | memoryview):
            return _scaled(decode(bytes(image), size, bits, crop, library))
        if isinstance(image, Image.Image):
            return _scaled(square(ImageOps.exif_transpose(image), size, bits, crop, library))
    raise ValueError(f"a {type(image).__name__} is no path, bytes, PIL image, array or tensor")


def _channels_last(image: np.ndarray | torch.Tensor) -> np.ndarray:
    """Return the pixels as [height, width, channels].

    If both the first and the last axis could be the channels, a tensor is taken to have them first, and an array last.
    """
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
    """Do as `square_of` does, for pixels [height, width, channels]."""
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
    image = Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)
    return _scaled(square(image, size, bits, crop, library))


def _scaled(pixels: np.ndarray) -> Matrix:
    return np.divide(pixels, 255, dtype=np.float32)
