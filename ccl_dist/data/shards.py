"""Shards: files that hold one record for each of some keys. Pixels, features and the survey are all kept in them.

A record is the bytes that are kept for one image, and its key is a 64-bit hash of the image or of its file. The survey
is what reading each file has shown (see `survey.py`).

A shard never changes. Its seal is a small file beside it, which is written last. The seal has a line of JSON with the
shard's checksum, and then an `ENTRY` for each record. A shard without a seal is not used.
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
"""A record's key, and where the record lies in its shard, in bytes."""
SEAL = ".seal"
RESIDENT_BYTES = 1 << 28
"""Of a larger set of shards, the pages that were read are left to the system's cache, and not kept in this process."""

Add = Callable[[int, bytes], None]
"""A function that takes a key and its record."""
Container = Callable[[Path], AbstractContextManager[Callable[[bytes], int]]]
"""A context manager that opens a new file, and yields a function that appends a record and returns where it starts."""


@contextmanager
def plain_file(path: Path) -> Iterator[Callable[[bytes], int]]:
    """Write the records one after another, and nothing else. This is the default `Container`."""
    with path.open("wb") as file:

        def append(record: bytes) -> int:
            start = file.tell()
            file.write(record)
            return start

        yield append


@dataclass(frozen=True)
class Shard:
    """One file of records, as its seal describes it."""

    path: Path
    entries: NDArray[np.void]
    """The `ENTRY` of each record."""
    checksum: str
    stamp: list[int]
    """The file's size and times when it last matched the checksum."""

    @classmethod
    def sealed_by(cls, seal: Path) -> "Shard | None":
        """Return the shard that a seal describes, or None if the seal is gone or damaged."""
        try:
            header, _, entries = seal.read_bytes().partition(b"\n")
            stated = json.loads(header)
            if stated["entries"] != fingerprint(entries):
                return None
            return cls(
                path=seal.with_suffix(""),
                entries=np.frombuffer(entries, ENTRY),
                checksum=stated["sha256"],
                stamp=stated["stamp"],
            )
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def seal(self) -> None:
        """Write the seal, which vouches for the file in its present state."""
        entries = self.entries.tobytes()
        header = {"entries": fingerprint(entries), "sha256": self.checksum, "stamp": _stamp(self.path)}
        write_bytes(seal_of(self.path), json.dumps(header).encode() + b"\n" + entries)

    def is_intact(self) -> bool:
        """Return whether the file matches its checksum. It is hashed again only if its size or times have changed.

        If it then still matches, the seal is renewed. The check matters because FFCV serves a cut or altered file
        without complaint.
        """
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
    """[rows]: the offset of the record in its shard, in bytes."""
    length: NDArray[np.int32]
    """[rows]: the length of the record, in bytes."""

    @property
    def found(self) -> Mask:
        """[rows]: whether a shard has the record."""
        return self.shard >= 0

    def take(self, rows: Ints) -> "Located":
        """Return the locations of some `rows`. A negative row gets no record."""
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

                def add(key: int, record: bytes) -> None:
                    start = append(record)
                    entries.append((key, start, len(record)))

                yield add
            if entries:
                self.adopt(Shard(partial, np.array(entries, ENTRY), checksum=sha256(partial), stamp=[]))
        finally:
            partial.unlink(missing_ok=True)

    def adopt(self, shard: Shard) -> Path:
        """Move a finished file into the folder, under a name made from its content, and seal it. Return its path."""
        with shard.path.open("rb") as file:
            os.fsync(file.fileno())
        self.folder.mkdir(parents=True, exist_ok=True)
        name = fingerprint(shard.checksum, shard.entries.tobytes()) + self.suffix
        placed = replace(shard, path=shard.path.replace(self.folder / name))
        placed.seal()
        return placed.path

    def locate(self, keys: Keys) -> Located:
        """Find the record of each of `keys` [rows] in the intact shards.

        A damaged shard that holds any of them is removed, so that it is made again.
        """
        wanted, place_of_row = np.unique(keys, return_inverse=True)
        # These three have an entry for each `wanted` key. A shard's number is its position in `seals`.
        shard_of = np.full(len(wanted), -1, np.int32)
        start = np.zeros(len(wanted), np.int64)
        length = np.zeros(len(wanted), np.int32)
        seals = self.seals() if len(keys) else []
        # Processes that must hash the shards begin with different ones, and so share that work.
        for number in random.Random().sample(range(len(seals)), len(seals)):
            shard = Shard.sealed_by(seals[number])
            if shard is None:
                continue
            # For each of the shard's entries: the place of its key among the `wanted`, and whether it is there.
            places, is_wanted = find(wanted, shard.entries["key"])
            is_wanted &= shard_of[places] < number  # if two shards have a key, all processes take the later one
            if is_wanted.any() and self._keep_if_intact(shard):
                places = places[is_wanted]
                entries = shard.entries[is_wanted]
                shard_of[places] = number
                start[places] = entries["start"]
                length[places] = entries["length"]

        # The shards that are used are numbered again from 0. The last entry of `renumbered` keeps -1 as -1.
        keys_per_shard = np.bincount(shard_of + 1, minlength=1)[1:]  # the first count is of keys that no shard has
        used = np.flatnonzero(keys_per_shard)
        renumbered = np.full(len(seals) + 1, -1, np.int32)
        renumbered[used] = np.arange(len(used))
        paths = [seals[number].with_suffix("") for number in used]
        return Located(
            paths, shard=renumbered[shard_of][place_of_row], start=start[place_of_row], length=length[place_of_row]
        )

    def intact(self) -> Iterator[Shard]:
        return (shard for shard in map(Shard.sealed_by, self.seals()) if shard and shard.is_intact())

    def keys(self) -> Keys:
        """Return the sorted keys of all intact shards."""
        return np.sort(np.concatenate([np.empty(0, np.uint64), *(shard.entries["key"] for shard in self.intact())]))

    def seals(self) -> list[Path]:
        return sorted(self.folder.glob(f"*{SEAL}"))

    @staticmethod
    def _keep_if_intact(shard: Shard) -> bool:
        """Return whether the shard is intact, and remove it if it is not."""
        if shard.is_intact():
            return True
        log.warning("%s was cut, altered or removed. It is made again.", shard.path)
        with suppress(OSError):
            shard.remove()
        return False


def find(sorted_keys: Keys, keys: Keys) -> tuple[Ints, Mask]:
    """Return where each of `keys` stands among `sorted_keys`, which must not be empty, and whether it is there."""
    places = np.searchsorted(sorted_keys, keys).clip(max=len(sorted_keys) - 1)
    return places, sorted_keys[places] == keys


class Mapped:
    """Located records, with their shards mapped into memory."""

    def __init__(self, located: Located) -> None:
        _allow_open_files()
        self.located = located
        self.addresses = np.zeros(len(located.paths), np.uint64)
        """[shards]: the address at which each shard begins in memory, for compiled code."""
        self._maps: dict[int, mmap.mmap] = {}
        self._bytes: dict[int, NDArray[np.uint8]] = {}
        self._former: list[NDArray[np.uint8]] = []
        """The maps that `read_from` has replaced. Holding them here keeps them valid."""
        for number, path in enumerate(located.paths):
            self.read_from(number, path)
        self._is_large = sum(map(len, self._maps.values())) > RESIDENT_BYTES

    def __len__(self) -> int:
        return len(self.located.shard)

    def read_from(self, number: int, path: Path) -> None:
        """Serve shard `number` from the file at `path`. Any former map stays, since other threads may be reading it."""
        with path.open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        if number in self._bytes:
            self._former.append(self._bytes[number])
        self._maps[number] = mapped
        self._bytes[number] = np.frombuffer(mapped, np.uint8)
        self.addresses[number] = self._bytes[number].ctypes.data

    def check(self, rows: Ints) -> None:
        """Raise IndexError if a row has no record. FFCV would serve another row, or crash with a segmentation fault."""
        if len(rows) and (rows.min() < 0 or rows.max() >= len(self) or self.located.shard[rows].min() < 0):
            raise IndexError(f"a row is asked for that is not among the cache's {len(self)}")

    def records(self, rows: Ints) -> Iterator[NDArray[np.uint8]]:
        """Yield the bytes of each row's record, without copying them."""
        shards = self.located.shard[rows].tolist()
        starts = self.located.start[rows].tolist()
        lengths = self.located.length[rows].tolist()
        spans = zip(shards, starts, lengths, strict=True)
        return (self._bytes[shard][start : start + length] for shard, start, length in spans)

    def gather(self, rows: Ints, dtype: Any, count: int = 1) -> NDArray[Any]:
        """Return the first `count` values of type `dtype` in each row's record, as [rows, count]."""
        self.check(rows)
        width = count * np.dtype(dtype).itemsize
        shards = self.located.shard[rows]
        gathered = np.empty((len(rows), width), np.uint8)
        if not len(rows):
            return gathered.view(dtype)

        # Each shard is visited once, for all of its rows.
        order = np.argsort(shards, kind="stable")
        boundaries = np.flatnonzero(np.diff(shards[order])) + 1
        for places in np.split(order, boundaries):  # the places in `rows` of one shard's rows
            number = int(shards[places[0]])
            starts = self.located.start[rows[places]]
            # Window i is the `width` bytes from byte i on, so this copies the beginning of each record.
            gathered[places] = sliding_window_view(self._bytes[number], width)[starts]
            if self._is_large:  # hand the pages back to the system's cache
                self._maps[number].madvise(mmap.MADV_DONTNEED)
        return gathered.view(dtype)


def _allow_open_files() -> None:
    """Raise the soft limit on open files, which is usually 1,024, to the hard limit. Each map holds a file open."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
