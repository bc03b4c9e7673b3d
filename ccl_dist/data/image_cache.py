"""The image cache: each set of images is decoded once into a file, named after its content and settings."""

import io
import math
import shutil
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ccl_dist.core.arrays import Ints
from ccl_dist.core.config import DataConfig
from ccl_dist.core.console import log, progress
from ccl_dist.core.errors import UserError
from ccl_dist.core.storage import atomic, fingerprint, one_at_a_time, read_json, remove_partials, sha256, write_json
from ccl_dist.data import ffcv
from ccl_dist.data.images import DECODING_VERSION, JPEG_QUALITY, Pixels
from ccl_dist.data.loader import Reader, check_rows
from ccl_dist.tables.dataset import Images, identity

VERSION = 1  # part of every cache key
SPARE_BYTES = 32 << 20


@dataclass(frozen=True)
class ImageCache:
    folder: Path
    backend: str
    count: int
    size: int
    encoding: Literal["raw", "jpeg"]

    @property
    def path(self) -> Path:
        return self.folder / ("images.beton" if self.backend == "ffcv" else "images.memmap")

    @property
    def seal(self) -> Path:
        """Holds the file's size and checksum, and is written last."""
        return self.folder / "seal.json"

    def is_intact(self) -> bool:
        """FFCV serves a cut or altered file without complaint. It is hashed again whenever its times have changed."""
        try:
            seal, stamp = read_json(self.seal), self._stamp()
            if seal.get("checked") == stamp:
                return True
            if self.path.stat().st_size != seal["bytes"] or sha256(self.path) != seal["sha256"]:
                return False
        except (UserError, OSError, KeyError):
            return False
        with suppress(OSError):  # a read-only cache only costs time
            write_json(self.seal, seal | {"checked": stamp})
        return True

    def _stamp(self) -> list[int]:
        stat = self.path.stat()
        return [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]

    def reader(self) -> Reader:
        reader = ffcv.FfcvReader if self.backend == "ffcv" else MemmapReader
        return reader(self.path, self.count, self.size, self.encoding)


def choose_backend(wanted: str) -> str:
    """Resolve `data.loader`."""
    if wanted == "memmap":
        return wanted
    fault = ffcv.import_fault() if find_spec("ffcv") else "it is not installed"
    if fault and wanted == "ffcv":
        raise UserError(f"data.loader=ffcv, but {fault}. See docs/install.md, or set data.loader=memmap.")
    if fault and find_spec("ffcv"):
        log.warning("FFCV is installed, but %s. Using the memmap loader.", fault)
    return "memmap" if fault else "ffcv"


def cached_images(images: Images, data: DataConfig, size: int | None = None) -> ImageCache:
    """The intact cache of `images`, which is written first if need be. Any number of processes may call it."""
    size = size or data.stored_size
    backend, digests = choose_backend(data.loader), images.digests
    key = fingerprint(VERSION, DECODING_VERSION, identity(images), *filter(None, [images.library]))
    folder = data.cache / "packs" / f"{key}-{size}px-{data.pack_format}-{backend}"
    cache = ImageCache(folder, backend, len(digests), size, data.pack_format)
    with one_at_a_time(folder / "lock"):  # the first process hashes or writes, and the others find that done
        if not cache.is_intact():
            if cache.seal.exists():
                log.warning("%s was cut or altered; packing it again.", cache.path)
            _write(cache, images)
    return cache


def _write(cache: ImageCache, images: Images) -> None:
    cache.seal.unlink(missing_ok=True)
    cache.path.unlink(missing_ok=True)
    remove_partials(cache.folder)
    needed, free = expected_bytes(images, cache.size, cache.encoding), shutil.disk_usage(cache.folder).free
    if needed > free:
        raise UserError(
            f"The cache needs about {needed / 1e9:.2f} GB, and {cache.folder.parent} has {free / 1e9:.2f} GB free. "
            "Set data.cache_dir to a larger disk, data.pack_format=jpeg, or a smaller data.pack_size."
        )
    log.info("Packing %s images at %d px into %s", f"{cache.count:,}", cache.size, cache.folder)
    with atomic(cache.path) as scratch, progress("Packing", cache.count) as advance:

        def decoded() -> Iterator[tuple[int, Pixels]]:
            for item in images.decoded(cache.size):
                yield item
                advance()

        write = ffcv.write if cache.backend == "ffcv" else _write_memmap
        write(scratch, decoded(), cache.count, cache.size, cache.encoding)
        seal = {"bytes": scratch.stat().st_size, "sha256": sha256(scratch)}
    write_json(cache.seal, seal)


def expected_bytes(images: Images, size: int, encoding: str) -> int:
    count, each = len(images.digests), 3.0 * size**2
    if encoding == "jpeg":
        sample = images.take(np.arange(min(count, 32))).decoded(size)
        each = 1.3 * float(np.mean([len(_to_jpeg(pixels)) for _, pixels in sample]))
    return math.ceil(1.02 * each * count) + SPARE_BYTES


def _to_jpeg(pixels: Pixels) -> bytes:
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG", quality=JPEG_QUALITY)
    return buffer.getvalue()


def _from_jpeg(content: bytes) -> Pixels:
    return np.asarray(Image.open(io.BytesIO(content)))


def _write_memmap(path: Path, images: Iterable[tuple[int, Pixels]], count: int, size: int, encoding: str) -> None:
    """Without FFCV: an offset and a length for each image, and then the images."""
    spans = np.zeros((count, 2), "<i8")
    with path.open("wb") as file:
        file.seek(spans.nbytes)
        for position, pixels in images:
            spans[position] = (file.tell(), file.write(_to_jpeg(pixels) if encoding == "jpeg" else pixels.tobytes()))
        file.seek(0)
        file.write(spans.tobytes())


class MemmapReader:
    name = "memmap"

    def __init__(self, path: Path, count: int, size: int, encoding: str) -> None:
        self._bytes = np.asarray(np.memmap(path, np.uint8, mode="r"))
        self._spans = self._bytes[: 16 * count].view("<i8").reshape(count, 2)
        self._shape, self._encoding = (size, size, 3), encoding

    def batches(self, batches: Sequence[Ints]) -> Generator[Tensor, None, None]:
        check_rows(batches, len(self._spans))
        for rows in batches:
            batch = np.empty((len(rows), *self._shape), np.uint8)
            for image, (start, length) in zip(batch, self._spans[rows].tolist(), strict=True):
                stored = self._bytes[start : start + length]
                image[:] = _from_jpeg(stored.tobytes()) if self._encoding == "jpeg" else stored.reshape(self._shape)
            yield torch.from_numpy(batch)
