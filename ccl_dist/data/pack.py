"""The image cache: each set of images is decoded once into a pack, named after its content and settings."""

import math
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import numpy as np

from ccl_dist.config import DataConfig
from ccl_dist.console import log, progress
from ccl_dist.data import ffcv_pack, memmap_pack
from ccl_dist.data.images import DECODING_VERSION, Images, Pixels, identity
from ccl_dist.data.loaders import Loader
from ccl_dist.errors import UserError
from ccl_dist.storage import atomic, fingerprint, one_at_a_time, read_json, remove_partials, sha256, write_json

FORMAT = 1
SPARE_BYTES = 32 << 20
BACKENDS = {"ffcv": ffcv_pack, "memmap": memmap_pack}


@dataclass(frozen=True)
class Pack:
    folder: Path
    backend: str
    count: int
    size: int
    encoding: Literal["raw", "jpeg"]

    @property
    def path(self) -> Path:
        return self.folder / f"images{BACKENDS[self.backend].SUFFIX}"

    @property
    def seal(self) -> Path:
        """Holds the pack's size and checksum, and is written last."""
        return self.folder / "seal.json"

    def is_intact(self) -> bool:
        """FFCV serves a cut or altered file without complaint. It is hashed again whenever its times have changed."""
        try:
            seal, stamp = read_json(self.seal, FORMAT), self._stamp()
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

    def loader(self) -> Loader:
        return BACKENDS[self.backend].Reader(self.path, self.count, self.size, self.encoding)


def choose_backend(wanted: str) -> str:
    """Resolve `data.loader`."""
    if wanted == "memmap":
        return wanted
    fault = ffcv_pack.import_fault() if find_spec("ffcv") else "it is not installed"
    if fault and wanted == "ffcv":
        raise UserError(f"data.loader=ffcv, but {fault}. See docs/install.md, or set data.loader=memmap.")
    if fault and find_spec("ffcv"):
        log.warning("FFCV is installed, but %s. Using the memmap loader.", fault)
    return "memmap" if fault else "ffcv"


def ensure_pack(images: Images, data: DataConfig) -> Pack:
    """The intact pack of `images`, which is written first if need be. Any number of processes may call it."""
    backend, digests = choose_backend(data.loader), images.digests
    key = fingerprint(FORMAT, DECODING_VERSION, identity(images))
    folder = data.cache / "packs" / f"{key}-{data.stored_size}px-{data.pack_format}-{backend}"
    pack = Pack(folder, backend, len(digests), data.stored_size, data.pack_format)
    with one_at_a_time(folder / "lock"):  # the first process hashes or writes, and the others find that done
        if not pack.is_intact():
            if pack.seal.exists():
                log.warning("%s was cut or altered; packing it again.", pack.path)
            _write(pack, images)
    return pack


def _write(pack: Pack, images: Images) -> None:
    pack.seal.unlink(missing_ok=True)
    pack.path.unlink(missing_ok=True)
    remove_partials(pack.folder)
    needed, free = expected_bytes(images, pack.size, pack.encoding), shutil.disk_usage(pack.folder).free
    if needed > free:
        raise UserError(
            f"The pack needs about {needed / 1e9:.2f} GB, and {pack.folder.parent} has {free / 1e9:.2f} GB free. "
            "Set data.cache_dir to a larger disk, data.pack_format=jpeg, or a smaller data.pack_size."
        )
    log.info("Packing %s images at %d px into %s", f"{pack.count:,}", pack.size, pack.folder)
    with atomic(pack.path) as scratch, progress("Packing", pack.count) as advance:

        def decoded() -> Iterator[tuple[int, Pixels]]:
            for item in images.decoded(pack.size):
                yield item
                advance()

        BACKENDS[pack.backend].write(scratch, decoded(), pack.count, pack.size, pack.encoding)
        seal = {"format": FORMAT, "bytes": scratch.stat().st_size, "sha256": sha256(scratch)}
    write_json(pack.seal, seal)


def expected_bytes(images: Images, size: int, encoding: str) -> int:
    count, each = len(images.digests), 3.0 * size**2
    if encoding == "jpeg":
        sample = images.take(np.arange(min(count, 32))).decoded(size)
        each = 1.3 * float(np.mean([len(memmap_pack.to_jpeg(pixels)) for _, pixels in sample]))
    return math.ceil(1.02 * each * count) + SPARE_BYTES
