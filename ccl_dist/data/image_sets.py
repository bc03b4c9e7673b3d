"""Images as sources hand them over: as files, or as arrays.

An image's digest is a hash of its content, and its key is the digest's first 64 bits (see `dataset.DIGEST`). A stamp is
a hash of a file's path, size and times, and so is known without reading the file (see `listing.py`). The survey is
the cache's record of what reading each file has shown (see `survey.py`).
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from ccl_dist.core.archives import FileReader, read_bytes
from ccl_dist.core.arrays import FULL_DEPTH, Ints, Keys, Mask
from ccl_dist.core.errors import UserError
from ccl_dist.data.dataset import DIGEST, keys_of
from ccl_dist.data.images import Picture, Pixels
from ccl_dist.data.listing import ABSENT, FILES_AT_A_TIME, Files
from ccl_dist.data.workers import on_threads
from ccl_dist.nn.encoders import Library

T = TypeVar("T")
Content = bytes | Pixels
Fetch = Callable[[], Content]
"""A function that returns an image's file content or its array. Any thread or process may call it."""


@dataclass(frozen=True, kw_only=True)
class _Images:
    """What `ImageArrays` and `ImageFiles` share. `dataset.Images` describes the fields and their methods."""

    bits: int = FULL_DEPTH
    crop: bool = True
    library: Library = None

    def read_as(self, library: Library) -> Self:
        return replace(self, library=library)

    def decoded(self, size: int) -> Iterator[tuple[int, Pixels]]:
        def decode_one(item: tuple[int, Fetch]) -> tuple[int, Pixels]:
            position, fetch = item
            return position, self.square(position, Picture(fetch(), self.library), size)

        order = self.stored_order()
        with FileReader() as reader:
            yield from on_threads(decode_one, zip(order.tolist(), self.fetches(order, reader), strict=True))

    def square(self, position: int, picture: Picture, size: int) -> Pixels:
        """Return the pixels [size, size, 3] of the image at `position`. One that does not decode is refused."""
        try:
            return picture.square(size, self.bits, self.crop)
        except ValueError as error:
            raise UserError(
                f"{self.name(position)} cannot be read ({error}). Replace or remove it.", code="bad-image"
            ) from error

    def name(self, position: int) -> str:
        """Return what messages call the image at `position`."""
        raise NotImplementedError

    def stored_order(self) -> Ints:
        """Return the images' positions, in the order in which they read fastest."""
        raise NotImplementedError

    def fetches(self, positions: Ints, reader: FileReader) -> Iterator[Fetch]:
        """Yield a `Fetch` for the image at each of `positions`. Members of archives are read with `reader`."""
        raise NotImplementedError


@dataclass(frozen=True)
class ImageArrays(_Images):
    """Images that are already in memory."""

    pixels: Sequence[Pixels] | Pixels
    """Each image is [height, width] or [height, width, 3]."""

    def __len__(self) -> int:
        return len(self.pixels)

    @cached_property
    def digests(self) -> NDArray[np.void]:
        return np.frombuffer(b"".join(digest(image.tobytes()) for image in self.pixels), DIGEST)

    @property
    def unread(self) -> Mask:
        return np.zeros(len(self), bool)

    @cached_property
    def keys(self) -> Keys:
        """The keys under which the cache keeps the images. Equal bytes in another shape are another image."""
        return keys_of(self) ^ np.array([hash(image.shape) for image in self.pixels]).astype(np.uint64)

    @property
    def stamps(self) -> Keys:
        """The keys stand in for stamps, since an array has no file."""
        return self.keys

    def take(self, positions: Ints) -> "ImageArrays":
        return replace(self, pixels=[self.pixels[i] for i in positions])

    def name(self, position: int) -> str:
        return f"Image {position}"

    def stored_order(self) -> Ints:
        return np.arange(len(self))

    def fetches(self, positions: Ints, reader: FileReader) -> Iterator[Fetch]:
        return (_ready(self.pixels[position]) for position in positions)


@dataclass(frozen=True)
class ImageFiles(_Images):
    """Images that are files on a disk, members of archives, or cells of Parquet files."""

    files: Files
    digests: NDArray[np.void]
    unread: Mask

    @classmethod
    def listed(cls, files: Files) -> "ImageFiles":
        """Return `files` as unread images. A stamp stands in for each digest, or the position if there is no file."""
        is_there = files.stamps != ABSENT
        digests = np.zeros(len(files), DIGEST)
        digests["key"] = np.where(is_there, files.stamps, np.arange(len(files), dtype=np.uint64))
        return cls(files, digests, unread=is_there)

    def __len__(self) -> int:
        return len(self.files)

    @property
    def keys(self) -> Keys:
        """The keys under which the cache keeps the images."""
        return keys_of(self)

    @property
    def stamps(self) -> Keys:
        """The stamp of each image's file, under which the survey keeps what it knows of that file."""
        return self.files.stamps

    def dead_links(self) -> dict[int, str]:
        """Return a message for each file that is listed and is not there, by position."""
        # A row without a name stands for no file at all, and so is no dead link.
        dead = np.flatnonzero((self.stamps == ABSENT) & self.files.names.is_valid().to_numpy())
        faults = (f"{file} (a link to a file that is not there)" for file in self.files.take(dead))
        return dict(zip(dead.tolist(), faults, strict=True))

    def take(self, positions: Ints) -> "ImageFiles":
        files = self.files.take(positions)
        return replace(self, files=files, digests=self.digests[positions], unread=self.unread[positions])

    def name(self, position: int) -> str:
        return str(self.files[position])

    def stored_order(self) -> Ints:
        return self.files.stored_order()

    def fetches(self, positions: Ints, reader: FileReader) -> Iterator[Fetch]:
        """Yield a `Fetch` for the image at each of `positions`.

        Members of archives are read here, in turn. A file outside any archive is read by whoever calls its `Fetch`, so
        that a slow disk gets many requests at once.
        """
        for start in range(0, len(positions), FILES_AT_A_TIME):
            files = self.files.take(positions[start : start + FILES_AT_A_TIME])
            if files.table["member"].null_count == len(files):  # none of them is in an archive
                yield from (partial(read_bytes, path) for path in files.table["path"].to_pylist())
            else:
                yield from (_ready(reader.read(file)) for file in files)


AnyImages = ImageArrays | ImageFiles


def digest(content: bytes) -> bytes:
    """Return the bytes of the `DIGEST` of `content`."""
    return hashlib.sha256(content).digest()[: DIGEST.itemsize]


def _ready(value: T) -> Callable[[], T]:
    """Return a function that returns `value`."""
    return partial(_itself, value)  # unlike a lambda, it can be pickled


def _itself(value: T) -> T:
    return value
