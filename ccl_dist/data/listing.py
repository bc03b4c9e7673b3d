"""The files of a dataset, as a table that holds millions, and the stamps that tell whether any has changed."""

import errno
import os
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ccl_dist.core.archives import ARCHIVES, File, FileReader, is_archive, is_parquet, members, walk
from ccl_dist.core.arrays import Ints, Keys, Mask
from ccl_dist.core.errors import UserError
from ccl_dist.core.storage import atomic, fingerprint
from ccl_dist.data.images import SUFFIXES

ABSENT = 0
"""The stamp of a file that is not there, such as the target of a dead link."""
SIDECARS = (".json", ".cls")
"""A file that describes the image beside it. In an archive it is read as it is listed."""
MAX_SIDECAR_BYTES = 1 << 24
FILES_AT_A_TIME = 65_536
COMPARED_TWINS = 32
SCHEMA = pa.schema(
    {
        "name": pa.large_string(),
        "path": pa.large_binary(),
        "member": pa.large_binary(),
        "offset": pa.int64(),
        "size": pa.int64(),
        "stamp": pa.uint64(),
        "sidecar": pa.large_binary(),
    }
)
"""The fields of a `File`, its stamp, and the content of a sidecar that lies in an archive."""


@dataclass(frozen=True)
class Files:
    """A sequence of `File`s that makes no object for a file until it is asked for."""

    table: pa.Table

    @classmethod
    def of(cls, **columns: Any) -> "Files":
        """From columns of `SCHEMA`. `name` is needed; the others are empty by default."""
        count = len(columns["name"])
        zeros = np.zeros(count, np.int64)
        columns = {"offset": zeros, "size": zeros} | columns
        return cls(pa.table({each.name: columns.get(each.name, pa.nulls(count)) for each in SCHEMA}).cast(SCHEMA))

    @classmethod
    def at(cls, names: Sequence[bytes], paths: Sequence[bytes]) -> "Files":
        """Files on a disk, with their stamps as they are now."""
        return cls.of(name=_as_text(names), path=pa.array(paths, pa.large_binary()), stamp=stamps_of(paths))

    @classmethod
    def joined(cls, parts: Iterable["Files"]) -> "Files":
        return cls(pa.concat_tables([SCHEMA.empty_table(), *(part.table for part in parts)]).combine_chunks())

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, position: int) -> File:
        return next(iter(Files(self.table.slice(position, 1))))

    def __iter__(self) -> Iterator[File]:
        for batch in self.table.select(File._fields).to_batches(FILES_AT_A_TIME):
            for name, path, member, offset, size in zip(*batch.to_pydict().values(), strict=True):
                yield File(name, Path(os.fsdecode(path)), member and os.fsdecode(member), offset, size)

    @property
    def names(self) -> pa.ChunkedArray:
        return self.table["name"]

    @property
    def stamps(self) -> Keys:
        return self.table["stamp"].fill_null(ABSENT).to_numpy()

    def take(self, positions: Ints) -> "Files":
        """A negative position gives a row without a file."""
        return Files(self.table.take(pa.array(positions, mask=positions < 0)))

    def where(self, mask: Mask) -> "Files":
        return self if mask.all() else Files(self.table.filter(mask))

    def end_in(self, *suffixes: str) -> Mask:
        ends = pc.utf8_lower(pc.utf8_slice_codeunits(self.names, -max(map(len, suffixes))))
        return np.any([pc.ends_with(ends, suffix).to_numpy() for suffix in suffixes], axis=0)

    def renamed(self, names: Any) -> "Files":
        return Files(self.table.set_column(0, "name", pc.cast(names, pa.large_string())))

    def sorted(self) -> "Files":
        return Files(self.table.sort_by("name"))

    def below(self, folder: str) -> slice:
        """Where the files lie whose names start with `folder`, which ends in a slash. The names must be sorted."""
        after = f"{folder[:-1]}0"  # the character after the slash
        start, stop = (bisect_left(self.names, end, key=lambda name: name.as_py()) for end in (folder, after))
        return slice(start, stop)

    def stored_order(self) -> Ints:
        """The order in which each archive takes one pass."""
        if self.table["member"].null_count == len(self):
            return np.arange(len(self))
        return pc.sort_indices(self.table, [("path", "ascending"), ("offset", "ascending")]).to_numpy().astype(np.int64)


def stamps_of(paths: Sequence[bytes]) -> Keys:
    """A hash of each file's path, size and times. Whoever copies a file's times changes its ctime in doing so."""
    times = np.fromiter(map(_hash_of_times, paths), np.int64, len(paths)).view(np.uint64)
    places = pd.util.hash_array(np.array(paths, object), categorize=False)
    return np.where(times == ABSENT, times, places ^ times)


def _hash_of_times(path: bytes) -> int:
    try:
        stat = os.stat(path)  # noqa: PTH116 (making a Path takes longer than the call)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            return ABSENT
        raise
    return hash((stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))


def stamps_inside(stamp: int, offsets: Any) -> Keys:
    """Those of the members of a file that has this stamp."""
    return pd.util.hash_array(np.asarray(offsets).astype(np.uint64) + np.uint64(stamp))


def _as_text(names: Sequence[bytes]) -> pa.Array:
    try:
        return pa.array(names, pa.large_binary()).cast(pa.large_string())
    except pa.ArrowInvalid:
        return pa.array([name.decode(errors="backslashreplace") for name in names], pa.large_string())


@dataclass(frozen=True)
class Listing:
    """What lies at or below some roots."""

    loose: Files
    archives: dict[str, Files]
    """By each archive's name, its members, which are named as if it were unpacked where it lies."""
    watched: Files
    """The folders and all files on the disk. While their stamps stay the same, so does the listing."""

    @classmethod
    def of(cls, roots: Sequence[Path], cache: Path | None = None) -> "Listing":
        """In a `cache`, each archive's members are kept until it changes."""
        folders, parts = [Files.at([b""] * len(roots), [bytes(root) for root in roots])], []
        subfolders: list[tuple[bytes, Keys]] = []
        found = (each for root in roots if root.exists() for each in _files_below(root, subfolders))
        while chunk := list(islice(found, FILES_AT_A_TIME)):
            parts.append(Files.at(*zip(*chunk, strict=True)))
        if subfolders:
            paths, stamps = zip(*subfolders, strict=True)
            folders.append(Files.of(name=[""] * len(paths), path=paths, stamp=np.array(stamps)))

        on_disk = Files.joined(parts)
        are_archives = on_disk.end_in(*ARCHIVES)
        archives = on_disk.where(are_archives)
        listed = {
            file.name: _members(file, int(stamp), cache) for file, stamp in zip(archives, archives.stamps, strict=True)
        }
        return cls(on_disk.where(~are_archives), listed, Files.joined([*folders, on_disk]))

    def unpacked(self) -> Files:
        """All files, sorted by name. Of several with one name, a loose one counts, or else the first."""
        files = Files.joined([self.loose, *self.archives.values()]).sorted()
        if not self.archives or not len(files):
            return files
        return files.where(np.append(True, pc.not_equal(files.names[1:], files.names[:-1]).to_numpy()))

    def distinct(self) -> Files:
        """All files, sorted by name, where no image hides another.

        If any of an archive's images has the name of another, all its members are called `archive/member`. Loose files
        that were unpacked from it stand in for its members.
        """
        archived = Files.joined(self.archives.values())
        if not len(archived):
            return self.loose.sorted()
        is_image = archived.end_in(*SUFFIXES)
        counts = pc.value_counts(archived.where(is_image).names)
        repeated = counts.field("values").filter(pc.greater(counts.field("counts"), 1))
        is_repeated = pc.is_in(archived.names, repeated).to_numpy()
        twins = pc.index_in(archived.names, self.loose.names.combine_chunks()).fill_null(-1).to_numpy()

        parts, start = [self.loose], 0
        for name, files in self.archives.items():
            own = slice(start, start + len(files))
            start = own.stop
            paired = np.flatnonzero((twins[own] >= 0) & is_image[own])
            if is_repeated[own].any() or not _are_unpacked(files.take(paired), self.loose.take(twins[own][paired])):
                _refuse_repeats(files.where(is_image[own]))
                parts.append(files.renamed(pc.utf8_replace_slice(files.names, 0, name.rfind("/") + 1, f"{name}/")))
            else:
                parts.append(files.where(twins[own] < 0))
        return Files.joined(parts).sorted()


def _are_unpacked(members: Files, twins: Files) -> bool:
    """Whether each loose twin has its member's size, and the first few its content. Reading all would take too long."""
    if not all(
        twin.path.exists() and twin.path.stat().st_size == member.size
        for member, twin in zip(members, twins, strict=True)
    ):
        return False
    with FileReader() as reader:
        pairs = islice(zip(members, twins, strict=True), COMPARED_TWINS)
        return all(reader.read(member) == reader.read(twin) for member, twin in pairs)


def _files_below(root: Path, subfolders: list[tuple[bytes, Keys]]) -> Iterator[tuple[bytes, bytes]]:
    """Each file's name and path. A subfolder's stamp is noted before it is listed, so that no change is missed."""
    for folder in walk(root):
        if paths := [folder.path + b"/" + name for name in folder.subfolders]:
            subfolders += zip(paths, stamps_of(paths), strict=True)
        for name in folder.files:
            yield folder.prefix + name, folder.path + b"/" + name


def _members(archive: File, stamp: int, cache: Path | None) -> Files:
    kept = cache / f"{fingerprint(stamp, archive.name)}.arrow" if cache else None
    if kept:
        with suppress(OSError, pa.ArrowException):
            return Files(read_arrow(kept))

    folder, rows = os.fsencode(archive.name.removesuffix(archive.base_name)), []
    for member in members(archive.path):
        is_sidecar = member.name.lower().endswith(SIDECARS) and member.size <= MAX_SIDECAR_BYTES
        sidecar = member.read() if is_sidecar else None
        rows.append((folder + os.fsencode(member.path), os.fsencode(member.name), member.offset, member.size, sidecar))
    if not rows:
        return Files.joined([])
    names, spelt, offsets, sizes, sidecars = zip(*rows, strict=True)
    paths, stamps = [bytes(archive.path)] * len(rows), stamps_inside(stamp, offsets)
    files = Files.of(
        name=_as_text(names), path=paths, member=spelt, offset=offsets, size=sizes, stamp=stamps, sidecar=sidecars
    )
    if kept:
        with suppress(OSError):  # a read-only cache only costs time
            write_arrow(kept, files.table)
    return files


def _refuse_repeats(images: Files) -> None:
    name, count = Counter(images.names.to_pylist()).most_common(1)[0]
    if count > 1:
        raise UserError(
            f"{images[0].path} holds {count} images called {name}. Make it again, with a name for each.",
            code="repeated-name",
        )


def is_quick_to_list(roots: Sequence[Path], max_files: int, max_bytes: int) -> bool:
    """Whether the files, and the bytes in archives, are few enough. It stops looking as soon as they are not."""
    for folder in (each for root in roots if root.exists() for each in walk(root)):
        max_files -= len(folder.files)
        if max_files < 0:
            return False
        paths = [Path(os.fsdecode(folder.path), name) for name in map(os.fsdecode, folder.files) if _holds_files(name)]
        max_bytes -= sum(path.stat().st_size for path in paths if path.exists())
        if max_bytes < 0:
            return False
    return True


def _holds_files(name: str) -> bool:
    return is_archive(name) or is_parquet(name)


def write_arrow(path: Path, table: pa.Table) -> None:
    with atomic(path) as scratch, scratch.open("wb") as file, pa.ipc.new_file(file, table.schema) as writer:
        writer.write_table(table)


def read_arrow(path: Path) -> pa.Table:
    """The table is mapped, and takes no memory of its own."""
    with pa.memory_map(str(path)) as file:
        return pa.ipc.open_file(file).read_all()
