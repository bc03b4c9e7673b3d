"""The files of a dataset, as a table that holds millions, and the stamps that tell whether any has changed.

A loose file lies on the disk by itself, and a member lies in an archive. A loose file with a member's name is its twin.
A file's name is its path below the root that was listed, and its path is where it, or its archive, is on the disk. Its
stamp is a 64-bit hash of that path, its size and its times.
"""

import errno
import os
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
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
"""The suffixes of files that describe the image beside them. Those in an archive are read while it is listed."""
MAX_SIDECAR_BYTES = 1 << 24
FILES_AT_A_TIME = 65_536
COMPARED_TWINS = 32
"""So many of an archive's members are compared with their twins byte by byte."""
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
        """Make the table from columns of `SCHEMA`. Only `name` is needed, and the others are empty by default."""
        count = len(columns["name"])
        zeros = np.zeros(count, np.int64)
        columns = {"offset": zeros, "size": zeros} | columns
        table = pa.table({name: columns.get(name, pa.nulls(count)) for name in SCHEMA.names})
        return cls(table.cast(SCHEMA))

    @classmethod
    def at(cls, names: Sequence[bytes], paths: Sequence[bytes]) -> "Files":
        """Return the loose files at `paths`, under these `names` and with their current stamps."""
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
        """Return the files at `positions`. A negative position gives a row without a file."""
        return Files(self.table.take(pa.array(positions, mask=positions < 0)))

    def where(self, mask: Mask) -> "Files":
        return self if mask.all() else Files(self.table.filter(mask))

    def end_in(self, *suffixes: str) -> Mask:
        """Return whether each name, in lower case, ends in one of the `suffixes`."""
        longest = max(map(len, suffixes))
        ends = pc.utf8_lower(pc.utf8_slice_codeunits(self.names, -longest))
        return np.any([pc.ends_with(ends, suffix).to_numpy() for suffix in suffixes], axis=0)

    def renamed(self, names: Any) -> "Files":
        return Files(self.table.set_column(0, "name", pc.cast(names, pa.large_string())))

    def sorted(self) -> "Files":
        return Files(self.table.sort_by("name"))

    def below(self, folder: str) -> slice:
        """Return the positions of the files in `folder`, whose name ends in a slash. The files must be sorted."""

        def first_from(bound: str) -> int:
            return bisect_left(self.names, bound, key=lambda name: name.as_py())

        after = f"{folder[:-1]}0"  # "0" is the character after the slash
        return slice(first_from(folder), first_from(after))

    def archive_runs(self) -> list[tuple[str, int]]:
        """Return each run of files from one archive, as that archive's base name and their number.

        Loose files have the empty string for an archive.
        """
        archives = pc.if_else(self.table["member"].is_valid(), self.table["path"], b"").combine_chunks()
        runs = pc.run_end_encode(archives)
        names = [Path(os.fsdecode(path)).name for path in runs.values.to_pylist()]
        return list(zip(names, np.diff(runs.run_ends, prepend=0).tolist(), strict=True))

    def stored_order(self) -> Ints:
        """Return the files' positions in the order that takes one pass over each archive."""
        if self.table["member"].null_count == len(self):  # all files are loose
            return np.arange(len(self))
        return pc.sort_indices(self.table, [("path", "ascending"), ("offset", "ascending")]).to_numpy().astype(np.int64)


def stamps_of(paths: Sequence[bytes]) -> Keys:
    """Return a hash of each file's path, size and times, or ABSENT for a file that is not there.

    The ctime counts too, because whoever copies a file's other times changes its ctime in doing so.
    """
    stat_hashes = np.fromiter(map(_hash_of_times, paths), np.int64, len(paths)).view(np.uint64)
    path_hashes = pd.util.hash_array(np.array(paths, object), categorize=False)
    return np.where(stat_hashes == ABSENT, stat_hashes, path_hashes ^ stat_hashes)


def _hash_of_times(path: bytes) -> int:
    """Return a hash of a file's size and times, or ABSENT if it is not there."""
    try:
        stat = os.stat(path)  # noqa: PTH116 (making a Path takes longer than the call)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            return ABSENT
        raise
    return hash((stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))


def stamps_inside(stamp: int, offsets: Any) -> Keys:
    """Return the stamps of the members at `offsets` in an archive or a Parquet file that has this `stamp`."""
    return pd.util.hash_array(np.asarray(offsets).astype(np.uint64) + np.uint64(stamp))


def _as_text(names: Sequence[bytes]) -> pa.Array:
    """Return file names as an Arrow array of text, in which bytes that are not UTF-8 are escaped."""
    try:
        return pa.array(names, pa.large_binary()).cast(pa.large_string())
    except pa.ArrowInvalid:
        return pa.array([name.decode(errors="backslashreplace") for name in names], pa.large_string())


@dataclass(frozen=True)
class Listing:
    """All files that lie at or below some roots."""

    loose: Files
    """The files on the disk, other than archives."""
    archives: dict[str, Files]
    """Each archive's members, by the archive's name. They are named as if it were unpacked where it lies."""
    watched: Files
    """The folders and all files on the disk. While their stamps stay the same, so does the listing."""

    @classmethod
    def of(cls, roots: Sequence[Path], cache: Path | None = None) -> "Listing":
        """List the `roots`. In a `cache` folder, each archive's list of members is kept until the archive changes."""
        on_disk, folders = _files_and_folders(roots)
        are_archives = on_disk.end_in(*ARCHIVES)
        archives = on_disk.where(are_archives)
        members_by_archive = {}
        for archive, stamp in zip(archives, archives.stamps, strict=True):
            members_by_archive[archive.name] = _members(archive, int(stamp), cache)
        return cls(
            loose=on_disk.where(~are_archives), archives=members_by_archive, watched=Files.joined([*folders, on_disk])
        )

    def unpacked(self) -> Files:
        """Return all files, sorted by name. Of several with one name, the loose one is kept, or else the first."""
        files = Files.joined([self.loose, *self.archives.values()]).sorted()
        if not self.archives or not len(files):
            return files
        differs_from_previous = pc.not_equal(files.names[1:], files.names[:-1]).to_numpy()
        return files.where(np.append(True, differs_from_previous))

    def distinct(self) -> Files:
        """Return all files, sorted by name, under names with which no image hides another.

        If any of an archive's images has the name of another, all its members are called `archive/member`. But if its
        only clashes are with loose files that were unpacked from it, those twins stand in for their members.
        """
        archived = Files.joined(self.archives.values())
        if not len(archived):
            return self.loose.sorted()
        # `is_image`, `is_repeated` and `twins` have an entry for each file of `archived`.
        is_image = archived.end_in(*SUFFIXES)
        counts = pc.value_counts(archived.where(is_image).names)
        repeated = counts.field("values").filter(pc.greater(counts.field("counts"), 1))
        is_repeated = pc.is_in(archived.names, repeated).to_numpy()
        # The position of each member's twin among the loose files, or -1 if it has none.
        twins = pc.index_in(archived.names, self.loose.names.combine_chunks()).fill_null(-1).to_numpy()

        parts = [self.loose]
        start = 0
        for name, files in self.archives.items():
            span = slice(start, start + len(files))  # where this archive's members lie in `archived`
            start = span.stop
            paired = np.flatnonzero((twins[span] >= 0) & is_image[span])  # this archive's images that have a twin
            if is_repeated[span].any() or not _are_unpacked(files.take(paired), self.loose.take(twins[span][paired])):
                _refuse_repeats(files.where(is_image[span]))
                # In the archive `photos/a.zip`, the member `photos/1.jpg` becomes `photos/a.zip/1.jpg`.
                folder_length = name.rfind("/") + 1
                parts.append(files.renamed(pc.utf8_replace_slice(files.names, 0, folder_length, f"{name}/")))
            else:
                parts.append(files.where(twins[span] < 0))
        return Files.joined(parts).sorted()


def _are_unpacked(members: Files, twins: Files) -> bool:
    """Return whether the loose `twins` seem to have been unpacked from the `members`.

    Each must have its member's size, and the first few must have its content. Reading all would take too long.
    """
    for member, twin in zip(members, twins, strict=True):
        if not twin.path.exists() or twin.path.stat().st_size != member.size:
            return False
    with FileReader() as reader:
        pairs = islice(zip(members, twins, strict=True), COMPARED_TWINS)
        return all(reader.read(member) == reader.read(twin) for member, twin in pairs)


def _files_and_folders(roots: Sequence[Path]) -> tuple[Files, list[Files]]:
    """Return the files on the disk at or below the `roots`, and tables of the roots and their subfolders."""
    folders = [Files.at(names=[b""] * len(roots), paths=[bytes(root) for root in roots])]
    subfolders: list[tuple[bytes, Keys]] = []  # each one's path and stamp, which `_files_below` adds as it goes
    names_and_paths = chain.from_iterable(_files_below(root, subfolders) for root in roots if root.exists())
    parts = []
    while chunk := list(islice(names_and_paths, FILES_AT_A_TIME)):
        names, paths = zip(*chunk, strict=True)
        parts.append(Files.at(names, paths))
    if subfolders:
        paths, stamps = zip(*subfolders, strict=True)
        folders.append(Files.of(name=[""] * len(paths), path=paths, stamp=np.array(stamps)))
    return Files.joined(parts), folders


def _files_below(root: Path, subfolders: list[tuple[bytes, Keys]]) -> Iterator[tuple[bytes, bytes]]:
    """Yield the name and path of each file below `root`, and append the path and stamp of each folder to `subfolders`.

    A subfolder's stamp is taken before it is listed, so that no change is missed.
    """
    for folder in walk(root):
        if folder.subfolders:
            paths = [folder.path + b"/" + name for name in folder.subfolders]
            subfolders += zip(paths, stamps_of(paths), strict=True)
        for name in folder.files:
            yield folder.prefix + name, folder.path + b"/" + name


def _members(archive: File, stamp: int, cache: Path | None) -> Files:
    """Return the members of an archive that has this `stamp`. With a `cache` folder, it is listed only once."""
    cached = cache / f"{fingerprint(stamp, archive.name)}.arrow" if cache else None
    if cached:
        with suppress(OSError, pa.ArrowException):
            return Files(read_arrow(cached))

    folder = os.fsencode(archive.name.removesuffix(archive.base_name))  # where the archive lies, below the root
    rows = []
    for member in members(archive.path):
        is_sidecar = member.name.lower().endswith(SIDECARS) and member.size <= MAX_SIDECAR_BYTES
        sidecar = member.read() if is_sidecar else None
        rows.append((folder + os.fsencode(member.path), os.fsencode(member.name), member.offset, member.size, sidecar))
    if not rows:
        return Files.joined([])
    names, member_names, offsets, sizes, sidecars = zip(*rows, strict=True)
    files = Files.of(
        name=_as_text(names),
        path=[bytes(archive.path)] * len(rows),
        member=member_names,
        offset=offsets,
        size=sizes,
        stamp=stamps_inside(stamp, offsets),
        sidecar=sidecars,
    )
    if cached:
        with suppress(OSError):  # a read-only cache only costs time
            write_arrow(cached, files.table)
    return files


def _refuse_repeats(images: Files) -> None:
    """Raise an error if two of one archive's `images` have the same name."""
    name, count = Counter(images.names.to_pylist()).most_common(1)[0]
    if count > 1:
        raise UserError(
            f"{images[0].path} holds {count} images called {name}. Make it again, with a name for each.",
            code="repeated-name",
        )


def is_quick_to_list(roots: Sequence[Path], max_files: int, max_bytes: int) -> bool:
    """Return whether the `roots` hold at most `max_files` files, and at most `max_bytes` of archives and Parquet files.

    The search stops as soon as a limit is passed.
    """
    n_files = 0
    n_bytes = 0
    for folder in chain.from_iterable(walk(root) for root in roots if root.exists()):
        n_files += len(folder.files)
        if n_files > max_files:
            return False
        paths = [Path(os.fsdecode(folder.path), name) for name in map(os.fsdecode, folder.files) if _holds_files(name)]
        n_bytes += sum(path.stat().st_size for path in paths if path.exists())
        if n_bytes > max_bytes:
            return False
    return True


def _holds_files(name: str) -> bool:
    return is_archive(name) or is_parquet(name)


def write_arrow(path: Path, table: pa.Table) -> None:
    with atomic(path) as scratch, scratch.open("wb") as file, pa.ipc.new_file(file, table.schema) as writer:
        writer.write_table(table)


def read_arrow(path: Path) -> pa.Table:
    """Map the table in an Arrow file into memory. It takes no memory of its own."""
    with pa.memory_map(str(path)) as file:
        return pa.ipc.open_file(file).read_all()
