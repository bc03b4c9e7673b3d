"""A pack: images as squares of one size, in shards, for the loader.

A record is the bytes of one image in a shard, and its `encoding` is "raw" or "jpeg". The backend, "ffcv" or "memmap",
decides the shards' file format and their reader. `store.Product` describes the fields and methods of `Pack`.
"""

import io
from collections.abc import Generator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import imagecodecs
import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ccl_dist.core.arrays import Ints
from ccl_dist.core.config import DataConfig
from ccl_dist.core.console import log
from ccl_dist.core.errors import UserError
from ccl_dist.core.storage import fingerprint
from ccl_dist.data import ffcv
from ccl_dist.data.dataset import Images
from ccl_dist.data.images import DECODING_VERSION, Pixels
from ccl_dist.data.loader import Reader
from ccl_dist.data.shards import Add, Mapped, Shards

JPEG_QUALITY = 90
JPEG_SHARE = 1 / 6  # of the raw size, for photographs
MAX_RAW_BYTES = 32e9  # more is unlikely to stay in a node's memory, and the disk would then set the pace


def choose_backend(wanted: str) -> str:
    """Return "ffcv" or "memmap" for the setting `data.loader`, which may be "auto"."""
    if wanted == "memmap":
        return wanted
    fault = ffcv.import_fault() if find_spec("ffcv") else "it is not installed"
    if fault and wanted == "ffcv":
        raise UserError(
            f"data.loader=ffcv, but {fault}. See docs/install.md, or set data.loader=memmap.", code="no-ffcv"
        )
    if fault and find_spec("ffcv"):
        log.warning("FFCV is installed, but %s. Using the memmap loader.", fault)
    return "memmap" if fault else "ffcv"


def choose_encoding(wanted: str, count: int, size: int) -> str:
    """Return "jpeg" or "raw" for the setting `data.pack_format`, given `count` images of `size` pixels a side."""
    if wanted != "auto":
        return wanted
    raw_bytes = count * 3 * size**2
    return "jpeg" if raw_bytes > MAX_RAW_BYTES else "raw"


class Pack:
    """The `store.Product` that holds pixels for the loader. By default `data.pack_format` decides the `encoding`."""

    def __init__(self, images: Images, data: DataConfig, size: int, encoding: str | None = None) -> None:
        self.size = size
        self.backend = choose_backend(data.loader)
        self.encoding = encoding or choose_encoding(data.pack_format, len(images), size)
        self.title = f"{self.encoding} pixels at {size} px"
        self.bytes_each = 3 * size**2 * (JPEG_SHARE if self.encoding == "jpeg" else 1.0)
        key = fingerprint(DECODING_VERSION, images.bits, images.crop, images.library)[:8]
        folder = data.cache / "shards" / f"pixels-{size}px-{self.encoding}-{self.backend}-{key}"
        self.shards = Shards(folder, ".beton" if self.backend == "ffcv" else ".memmap")

    def encode(self, pixels: Pixels) -> bytes:
        if self.encoding == "raw":
            return pixels.tobytes()
        return bytes(imagecodecs.jpeg8_encode(pixels, JPEG_QUALITY))  # the bytes that Pillow writes, in half its time

    def adding(self, scratch: Path, most: int) -> AbstractContextManager[Add]:
        """Yield a function that adds up to `most` encoded images to a new shard, which is begun in `scratch`."""
        if self.backend == "ffcv":
            return self.shards.adding(scratch, partial(ffcv.beton, most=most, size=self.size, encoding=self.encoding))
        return self.shards.adding(scratch)

    def open(self, records: Mapped) -> Reader:
        reader = ffcv.FfcvReader if self.backend == "ffcv" else MemmapReader
        return reader(records, self.size, self.encoding)


class MemmapReader:
    """A `loader.Reader` that serves a pack without FFCV."""

    name = "memmap"

    def __init__(self, records: Mapped, size: int, encoding: str) -> None:
        self._records = records
        self._shape = (size, size, 3)
        self._encoding = encoding

    def batches(self, batches: Sequence[Ints]) -> Generator[Tensor, None, None]:
        """Yield the uint8 images [rows, size, size, 3] of each batch of rows."""
        for rows in batches:
            self._records.check(rows)
            batch = np.empty((len(rows), *self._shape), np.uint8)
            for image, record in zip(batch, self._records.records(rows), strict=True):
                if self._encoding == "jpeg":
                    image[:] = np.asarray(Image.open(io.BytesIO(record.data)))
                else:
                    image[:] = record.reshape(self._shape)
            yield torch.from_numpy(batch)
