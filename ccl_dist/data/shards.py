"""Shards: files that hold one record for each of some keys. Pixels, features and the survey are all kept in them.

A shard never changes. Its seal, which is written after it, has its keys, where each record lies, and its checksum.
"""

import json
import mmap
import os
import random
import resource
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from ccl_dist.core.arrays import Ints, Keys, Mask
from ccl_dist.core.console import log
from ccl_dist.core.storage import fingerprint, sha256, write_bytes

ENTRY = np.dtype([("key", "<u8"), ("start", "<i8"), ("length", "<i4")])
SEAL = ".seal"
RESIDENT_BYTES = 1 << 28
"""Of larger sets, what has been read is left to the system's cache, and not kept in this process."""

Add = Callable[[int, bytes], None]
"""Takes a key and its record."""
Container = Callable[[Path], AbstractContextManager[Callable[[bytes], int]]]
"""Opens a new file, and gives a function that appends a record and returns where it starts."""


@contextmanager
def plain_file(path: Path) -> Iterator[Callable[[bytes], int]]:
    """The records one after another, and nothing else."""
    with path.open("wb") as file:

        def append(record: bytes) -> int:
            start = file.tell()
            file.write(record)
            return start

        yield append


@dataclass(frozen=True)
class Shard:
    path: Path
    entries: NDArray[np.void]
    checksum: str
    stamp: list[int]
    """The file's size and times when it last matched the checksum."""

    @classmethod
    def sealed_by(cls, seal: Path) -> "Shard | None":
        """None if the seal is gone or damaged."""
        try:
            head, _, entries = seal.read_bytes().partition(b"\n")
            stated = json.loads(head)
            if stated["entries"] != fingerprint(entries):
                return None
            return cls(seal.with_suffix(""), np.frombuffer(entries, ENTRY), stated["sha256"], stated["stamp"])
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def seal(self) -> None:
        """Vouch for the file as it is now."""
        entries = self.entries.tobytes()
        head = {"entries": fingerprint(entries), "sha256": self.checksum, "stamp": _stamp(self.path)}
        write_bytes(seal_of(self.path), json.dumps(head).encode() + b"\n" + entries)

    def is_intact(self) -> bool:
        """FFCV serves a cut or altered file without complaint. It is hashed again whenever its times have changed."""
        try:
            if _stamp(self.path) == self.stamp:
                return True
            if sha256(self.path) != self.checksum:
                return False
        except FileNotFoundError:
            return False
        with suppress(OSError):  # a read-only cache only costs time
            self.seal()
        return True

    def remove(self) -> None:
        for path in (seal_of(self.path), self.path):
            path.unlink(missing_ok=True)


def seal_of(shard: Path) -> Path:
    return shard.with_name(shard.name + SEAL)


def _stamp(path: Path) -> list[int]:
    stat = path.stat()
    return [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]


@dataclass(frozen=True)
class Located:
    """Where the record of each of some rows lies."""

    paths: list[Path]
    shard: NDArray[np.int32]
    """[rows]: a position in `paths`, or -1 where no shard has the record."""
    start: Ints
    length: NDArray[np.int32]

    @property
    def found(self) -> Mask:
        return self.shard >= 0

    def take(self, rows: Ints) -> "Located":
        """A negative row has no record."""
        shard = np.where(rows < 0, np.int32(-1), self.shard[rows])
        return Located(self.paths, shard, self.start[rows], self.length[rows])


@dataclass(frozen=True)
class Shards:
    """A folder of shards whose records were all made in the same way. Any number of processes may add to it."""

    folder: Path
    suffix: str = ".bin"

    @contextmanager
    def adding(self, scratch: Path, container: Container = plain_file) -> Iterator[Add]:
        """Yield a function that adds records. They become one shard at the end, which is written in `scratch` first."""
        entries: list[tuple[int, int, int]] = []
        partial = scratch / f"{self.folder.name}.partial"
        try:
            with container(partial) as append:
                yield lambda key, record: entries.append((key, append(record), len(record)))
            if entries:
                self.adopt(Shard(partial, np.array(entries, ENTRY), sha256(partial), []))
        finally:
            partial.unlink(missing_ok=True)

    def adopt(self, shard: Shard) -> Path:
        """Move a finished file here, under the name of its content, and seal it."""
        with shard.path.open("rb") as file:
            os.fsync(file.fileno())
        self.folder.mkdir(parents=True, exist_ok=True)
        name = fingerprint(shard.checksum, shard.entries.tobytes()) + self.suffix
        placed = replace(shard, path=shard.path.replace(self.folder / name))
        placed.seal()
        return placed.path

    def locate(self, keys: Keys) -> Located:
        """Find these keys in intact shards. A damaged shard that holds any is removed, so that it is made again."""
        wanted, rows = np.unique(keys, return_inverse=True)
        shard_of, start, length = (
            np.full(len(wanted), -1, np.int32),
            np.zeros(len(wanted), np.int64),
            np.zeros(len(wanted), np.int32),
        )
        seals = self.seals() if len(keys) else []
        # Processes that must hash the shards begin with different ones, and so share that work.
        for number in random.Random().sample(range(len(seals)), len(seals)):
            if (shard := Shard.sealed_by(seals[number])) is None:
                continue
            places, is_wanted = find(wanted, shard.entries["key"])
            is_wanted &= shard_of[places] < number  # of two records, all processes take the same
            if is_wanted.any() and self._is_kept(shard):
                places, entries = places[is_wanted], shard.entries[is_wanted]
                shard_of[places], start[places], length[places] = number, entries["start"], entries["length"]

        used = np.flatnonzero(np.bincount(shard_of + 1, minlength=1)[1:])
        renumbered = np.full(len(seals) + 1, -1, np.int32)
        renumbered[used] = np.arange(len(used))
        paths = [seals[number].with_suffix("") for number in used]
        return Located(paths, renumbered[shard_of][rows], start[rows], length[rows])

    def intact(self) -> Iterator[Shard]:
        return (shard for shard in map(Shard.sealed_by, self.seals()) if shard and shard.is_intact())

    def keys(self) -> Keys:
        """Those of all intact shards, sorted."""
        return np.sort(np.concatenate([np.empty(0, np.uint64), *(shard.entries["key"] for shard in self.intact())]))

    def seals(self) -> list[Path]:
        return sorted(self.folder.glob(f"*{SEAL}"))

    @staticmethod
    def _is_kept(shard: Shard) -> bool:
        if shard.is_intact():
            return True
        log.warning("%s was cut, altered or removed. It is made again.", shard.path)
        with suppress(OSError):
            shard.remove()
        return False


def find(sorted_keys: Keys, keys: Keys) -> tuple[Ints, Mask]:
    """Where each of `keys` stands among `sorted_keys`, of which there is at least one, and whether it is there."""
    places = np.searchsorted(sorted_keys, keys).clip(max=len(sorted_keys) - 1)
    return places, sorted_keys[places] == keys


class Mapped:
    """Located records, with their shards mapped into memory."""

    def __init__(self, located: Located) -> None:
        _allow_open_files()
        self.located = located
        self.addresses = np.zeros(len(located.paths), np.uint64)
        """[shards]: where each begins in memory, for compiled code."""
        self._maps: dict[int, mmap.mmap] = {}
        self._bytes: dict[int, NDArray[np.uint8]] = {}
        self._former: list[NDArray[np.uint8]] = []
        for number, path in enumerate(located.paths):
            self.read_from(number, path)
        self._is_large = sum(map(len, self._maps.values())) > RESIDENT_BYTES

    def __len__(self) -> int:
        return len(self.located.shard)

    def read_from(self, number: int, path: Path) -> None:
        """Serve a shard from this copy of it. Other threads may be reading meanwhile, so the former map stays."""
        with path.open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        if number in self._bytes:
            self._former.append(self._bytes[number])
        self._maps[number], self._bytes[number] = mapped, np.frombuffer(mapped, np.uint8)
        self.addresses[number] = self._bytes[number].ctypes.data

    def check(self, rows: Ints) -> None:
        """FFCV would answer a row that has no record with another row, or with a segmentation fault."""
        if len(rows) and (rows.min() < 0 or rows.max() >= len(self) or self.located.shard[rows].min() < 0):
            raise IndexError(f"a row is asked for that is not among the cache's {len(self)}")

    def records(self, rows: Ints) -> Iterator[NDArray[np.uint8]]:
        located = self.located
        spans = zip(
            located.shard[rows].tolist(), located.start[rows].tolist(), located.length[rows].tolist(), strict=True
        )
        return (self._bytes[shard][start : start + length] for shard, start, length in spans)

    def gather(self, rows: Ints, dtype: Any, count: int = 1) -> NDArray[Any]:
        """[rows, count]: the first `count` values of each row's record."""
        self.check(rows)
        width, shards = count * np.dtype(dtype).itemsize, self.located.shard[rows]
        gathered, order = np.empty((len(rows), width), np.uint8), np.argsort(shards, kind="stable")
        for part in np.split(order, np.flatnonzero(np.diff(shards[order])) + 1) if len(rows) else ():
            number = int(shards[part[0]])
            gathered[part] = sliding_window_view(self._bytes[number], width)[self.located.start[rows[part]]]
            if self._is_large:
                self._maps[number].madvise(mmap.MADV_DONTNEED)
        return gathered.view(dtype)


def _allow_open_files() -> None:
    """Each map holds a file open, and the usual soft limit is 1,024."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
