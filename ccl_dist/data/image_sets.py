"""Images as sources hand them over: as files, or as arrays."""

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
"""Gives an image's file or array. Any thread or process may call it."""


@dataclass(frozen=True, kw_only=True)
class _Images:
    """What both kinds share. `data.dataset.Images` describes the fields."""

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
        """For an image that is known to be sound."""
        try:
            return picture.square(size, self.bits, self.crop)
        except ValueError as error:
            raise UserError(
                f"{self.name(position)} cannot be read ({error}). Replace or remove it.", code="bad-image"
            ) from error

    def name(self, position: int) -> str:
        raise NotImplementedError

    def stored_order(self) -> Ints:
        """The order in which the images read fastest."""
        raise NotImplementedError

    def fetches(self, positions: Ints, reader: FileReader) -> Iterator[Fetch]:
        raise NotImplementedError


@dataclass(frozen=True)
class ImageArrays(_Images):
    pixels: Sequence[Pixels] | Pixels
    """Each is [height, width] or [height, width, 3]."""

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
        """Under which the cache keeps them. Equal bytes in another shape are another image."""
        return keys_of(self) ^ np.array([hash(image.shape) for image in self.pixels]).astype(np.uint64)

    @property
    def stamps(self) -> Keys:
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
    files: Files
    digests: NDArray[np.void]
    unread: Mask

    @classmethod
    def listed(cls, files: Files) -> "ImageFiles":
        """Files that have not been read. A stamp stands in for each digest, or the position where there is no file."""
        digests, is_there = np.zeros(len(files), DIGEST), files.stamps != ABSENT
        digests["key"] = np.where(is_there, files.stamps, np.arange(len(files), dtype=np.uint64))
        return cls(files, digests, unread=is_there)

    def __len__(self) -> int:
        return len(self.files)

    @property
    def keys(self) -> Keys:
        """Under which the cache keeps them."""
        return keys_of(self)

    @property
    def stamps(self) -> Keys:
        return self.files.stamps

    def dead_links(self) -> dict[int, str]:
        """By position, the fault of each file that is listed and is not there."""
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
        """Members are read here, in turn. A loose file is read by whoever calls, so a slow disk gets many requests."""
        for start in range(0, len(positions), FILES_AT_A_TIME):
            files = self.files.take(positions[start : start + FILES_AT_A_TIME])
            if files.table["member"].null_count == len(files):
                yield from (partial(read_bytes, path) for path in files.table["path"].to_pylist())
            else:
                yield from (_ready(reader.read(file)) for file in files)


AnyImages = ImageArrays | ImageFiles


def digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[: DIGEST.itemsize]


def _ready(value: T) -> Callable[[], T]:
    return partial(_itself, value)  # unlike a lambda, it can be pickled


def _itself(value: T) -> T:
    return value
