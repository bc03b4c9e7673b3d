"""Listing and reading the files in a folder, also those inside zip and tar archives and Parquet files.

A file inside an archive is a "member" of it. In a Parquet file, one row's value in a column of bytes counts as a
member. Nothing is ever unpacked onto the disk.
"""

import bz2
import gzip
import io
import lzma
import os
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import lru_cache, partial
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

import numpy as np

from ccl_dist.core.errors import UserError

MAX_EXPANSION = 200  # times the archive's size; photographs reach 1 and tables about 20
ALWAYS_ALLOWED_BYTES = 1 << 30  # any archive may expand to this much, however small it is
MAX_MEMBER_BYTES = 1 << 30  # the limit on any file that is read whole, in an archive or on the disk
ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_DAMAGED = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, gzip.BadGzipFile, EOFError, RuntimeError)


class File(NamedTuple):
    """A file that lies on the disk, or inside an archive."""

    name: str
    """The file's path below the folder that was listed, as if each archive were unpacked where it lies."""
    path: Path
    """The path on the disk of the file itself, or of the archive that holds it."""
    member: str | None = None
    """The file's name in its archive, or its column in a Parquet file. It is None for a file on the disk."""
    offset: int = 0
    """The file's offset in its archive, in bytes, or its row in a Parquet file."""
    size: int = 0
    """The size in bytes of a file in an archive."""

    @classmethod
    def at(cls, path: Path) -> "File":
        """Return the file that lies on the disk at `path`."""
        return cls(path.name, path)

    @property
    def base_name(self) -> str:
        return self.name.rpartition("/")[2]

    def __str__(self) -> str:
        if self.member is None:
            return str(self.path)
        return f"{self.path}, row {self.offset}" if is_parquet(self.path.name) else f"{self.path}:{self.member}"

    def open(self) -> IO[bytes]:
        if self.member is None:
            return self.path.open("rb")
        return io.BytesIO(_read_one(self))


class Member(NamedTuple):
    """A file in an archive that is being listed."""

    name: str
    """The name as the archive spells it."""
    offset: int
    size: int
    read: Callable[[], bytes]
    """Returns the content. It works only until the next member is asked for."""

    @property
    def path(self) -> str:
        """The name with forward slashes, and without a leading `./`."""
        return self.name.replace("\\", "/").removeprefix("./")


def is_archive(name: str) -> bool:
    return name.lower().endswith(ARCHIVES)


def is_parquet(name: str) -> bool:
    return name.lower().endswith(".parquet")


def list_files(root: Path) -> list[File]:
    """List every file at or below `root`, sorted by name. An unpacked file hides its twin in an archive."""
    by_name: dict[str, File] = {}
    for folder in walk(root):
        prefix = os.fsdecode(folder.prefix)
        for base_name in map(os.fsdecode, folder.files):
            path = Path(os.fsdecode(folder.path), base_name)
            if not is_archive(base_name):
                by_name[prefix + base_name] = File(prefix + base_name, path)
                continue
            for member in members(path):
                name = prefix + member.path
                by_name.setdefault(name, File(name, path, member.name, member.offset, member.size))
    return [by_name[name] for name in sorted(by_name)]


class FileReader(ExitStack):
    """Reads files one after another. The last archive stays open, so that members in their order take one pass."""

    _archive: Path | None = None

    def read(self, file: File) -> bytes:
        """Return the file's content. A file that is too large, or a damaged archive, raises a `UserError`."""
        if file.member is None:
            return read_bytes(file.path)
        _check_size(file, file.size)
        with _explaining_damage(file.path):
            if file.path != self._archive:
                self.close()
                self._read_member = self._open(file)
                self._archive = file.path
                self.callback(setattr, self, "_archive", None)  # on closing, forget it
            return self._read_member(file)

    def _open(self, first: File) -> Callable[[File], bytes]:
        """Open the archive that holds `first`, and return a function that reads any file in that archive."""
        if is_parquet(first.path.name):
            return self._open_parquet(first)
        if first.path.suffix.lower() == ".zip":
            zipped = self.enter_context(zipfile.ZipFile(first.path))
            return lambda file: zipped.read(file.member or "")
        return partial(_read_from_tar, self.enter_context(tarfile.open(first.path)))

    def _open_parquet(self, first: File) -> Callable[[File], bytes]:
        """Do `_open` for a Parquet file. The reader serves the column of `first`, and keeps the last row group."""
        import pyarrow.parquet as pq

        parquet = self.enter_context(pq.ParquetFile(first.path))
        row_counts = [parquet.metadata.row_group(i).num_rows for i in range(parquet.num_row_groups)]
        first_rows = np.cumsum([0, *row_counts])  # where each row group starts

        @lru_cache(1)
        def values_of(row_group: int) -> Any:
            return parquet.read_row_group(row_group, [first.member]).column(0)

        def read(file: File) -> bytes:
            row_group = int(np.searchsorted(first_rows, file.offset, side="right")) - 1
            try:
                value = values_of(row_group)[file.offset - first_rows[row_group]].as_py()
            except (OSError, ValueError) as error:
                raise UserError(
                    f"{file.path} is not a whole Parquet file ({error}). Download it again.", code="damaged-file"
                ) from error
            # Hugging Face stores an image as a struct with the field "bytes". A null counts as an empty file.
            return (value["bytes"] if isinstance(value, dict) else value) or b""

        return read


def read_bytes(path: Path | bytes) -> bytes:
    """Read a file on the disk. One that is over `MAX_MEMBER_BYTES` raises a `UserError`."""
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (making a Path takes as long as reading a small image)
        _check_size(os.fsdecode(path), os.fstat(file.fileno()).st_size)
        return file.readall()


def read_each(files: Sequence[File], reader: FileReader | None = None) -> Iterator[tuple[int, bytes]]:
    """Yield each file's position in `files` and its content, in the order that takes one pass over each archive.

    A `reader` that the caller gives is left open, so that the next call can go on in the same archive.
    """
    with nullcontext(reader) if reader else FileReader() as reader:
        for position in sorted(range(len(files)), key=lambda i: (files[i].path, files[i].offset)):
            yield position, reader.read(files[position])


def _read_one(file: File) -> bytes:
    with FileReader() as reader:
        return reader.read(file)


def allowance(packed_bytes: int) -> int:
    """Return the most bytes that a compressed file of this size may expand to."""
    return max(ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * packed_bytes)


def decompressed(file: File) -> bytes:
    """Return a file's content, decompressed if its first bytes show gzip or bzip2, whatever the file is called."""
    content = _read_one(file)
    if not content.startswith((b"\x1f\x8b", b"BZh")):
        return content
    codec = bz2 if content.startswith(b"BZh") else gzip
    try:
        with codec.open(io.BytesIO(content)) as stream:
            content = stream.read(MAX_MEMBER_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{file} is cut off or damaged ({error}). Download it again.", code="damaged-file") from error
    _check_size(str(file), len(content))
    return content


class Folder(NamedTuple):
    """A folder that `walk` has listed. Its paths are bytes, since a file's name need not be valid text."""

    path: bytes
    prefix: bytes
    """The folder's path below the root, with a slash at the end. It is empty for the root itself."""
    files: list[bytes]
    subfolders: list[bytes]


def walk(root: Path) -> Iterator[Folder]:
    """Yield each folder at or below `root`, before its subfolders are listed. Hidden names are left out.

    If `root` is a file, it stands for a folder that holds only that file.
    """
    if not root.is_dir():
        yield Folder(bytes(root.parent), prefix=b"", files=[os.fsencode(root.name)], subfolders=[])
        return
    top = bytes(root)
    seen = set()  # links are followed, and could lead in a circle
    for path, subfolders, files in os.walk(top, followlinks=True, onerror=_fail):
        seen.add(os.path.realpath(path))
        subfolders[:] = sorted(  # in place, since os.walk descends into what this list holds
            name for name in subfolders if not _is_litter(name) and os.path.realpath(path + b"/" + name) not in seen
        )
        prefix = b"" if path == top else path[len(top) :].lstrip(b"/") + b"/"
        visible_files = sorted(name for name in files if not name.startswith(b"."))
        yield Folder(path, prefix, visible_files, subfolders)


def _fail(error: OSError) -> None:
    raise error


def _is_litter(name: bytes) -> bool:
    """Whether a file or folder is hidden, or is what macOS adds to an archive."""
    return name.startswith(b".") or name == b"__MACOSX"


def members(path: Path) -> Iterator[Member]:
    """Yield the regular files of an archive, in their stored order. Links and hidden files are left out.

    An archive that is absent, is damaged or expands beyond its `allowance` raises a `UserError`.
    """
    if not path.exists():
        raise UserError(
            f"{path} is a link to a file that is not there. Mount its disk, or remove the link.", code="dead-link"
        )
    bytes_left = allowance(path.stat().st_size)
    list_members = _zip_members if path.suffix.lower() == ".zip" else _tar_members
    with _explaining_damage(path):
        for member in list_members(path):
            bytes_left -= max(member.size, 512)  # so that countless empty files count too
            if bytes_left < 0:
                raise UserError(
                    f"{path} expands to over {MAX_EXPANSION} times its size. If you trust it, unpack it and "
                    "move the archive away.",
                    code="expands-too-far",
                )
            if not any(map(_is_litter, os.fsencode(member.path).split(b"/"))):
                yield member


def _zip_members(path: Path) -> Iterator[Member]:
    with zipfile.ZipFile(path) as zipped:
        for info in zipped.infolist():
            if not info.is_dir():
                yield Member(info.filename, info.header_offset, info.file_size, partial(zipped.read, info))


class _StrictHeader(tarfile.TarInfo):
    """A header that must be whole. By itself, tarfile takes a cut or damaged one for the end of the archive."""

    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(tar)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]  # the block of zeros that ends an archive
            raise
        except tarfile.HeaderError as error:
            raise tarfile.ReadError(str(error)) from error


def _tar_members(path: Path) -> Iterator[Member]:
    with tarfile.open(path, tarinfo=_StrictHeader) as tar:
        while info := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]  # or it would keep millions
            if info.isfile():
                file = File(info.name, path, info.name, info.offset_data, info.size)
                yield Member(info.name, info.offset_data, info.size, partial(_read_from_tar, tar, file))


def _read_from_tar(tar: tarfile.TarFile, file: File) -> bytes:
    tar.fileobj.seek(file.offset)
    content = tar.fileobj.read(file.size)
    if len(content) < file.size:
        raise EOFError("unexpected end of data")
    return content


@contextmanager
def _explaining_damage(path: Path) -> Iterator[None]:
    """Turn the errors that a damaged archive raises into a `UserError`."""
    try:
        yield
    except _DAMAGED as error:
        raise UserError(
            f"{path} is not a whole, readable archive ({str(error).splitlines()[0]}). It may be a cut-off "
            "download, or a web page saved under its name. Download it again.",
            code="damaged-archive",
        ) from error


def _check_size(name: object, size: int) -> None:
    if size > MAX_MEMBER_BYTES:
        raise UserError(
            f"{name} is over {MAX_MEMBER_BYTES >> 30} GiB. Shrink an image; unpack a table.", code="file-too-large"
        )
