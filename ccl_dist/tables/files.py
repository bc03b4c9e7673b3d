"""Files in a folder, seen through zip and tar archives. Nothing is ever unpacked onto the disk."""

import bz2
import gzip
import io
import os
import tarfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from ccl_dist.core.errors import UserError

MAX_EXPANSION = 200  # times the archive's size; photographs reach 1 and tables about 20
ALWAYS_ALLOWED_BYTES = 1 << 30
MAX_MEMBER_BYTES = 1 << 30
ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")


class File(NamedTuple):
    name: str
    """The path below the folder that was listed, as if each archive were unpacked where it lies."""
    path: Path
    """The file on disk: this one, or the archive that holds it."""
    member: str | None = None

    @classmethod
    def at(cls, path: Path) -> "File":
        return cls(path.name, path)

    @property
    def base_name(self) -> str:
        return self.name.rpartition("/")[2]

    def __str__(self) -> str:
        return str(self.path) if self.member is None else f"{self.path}:{self.member}"

    def open(self) -> IO[bytes]:
        if self.member is None:
            return self.path.open("rb")
        return io.BytesIO(dict(read_each([self]))[0])


def list_files(root: Path) -> list[File]:
    """Every file at or below `root`, sorted by name. An unpacked file hides its twin in an archive."""
    found: dict[str, File] = {}
    for name, path in _walk(root):
        if path.name.lower().endswith(ARCHIVES):
            folder = name.removesuffix(path.name)
            for member in _members(path):
                inner = folder + member.replace("\\", "/").removeprefix("./")
                if not any(map(_is_litter, inner.split("/"))):
                    found.setdefault(inner, File(inner, path, member))
        else:
            found[name] = File(name, path)
    return [found[name] for name in sorted(found)]


def read_each(files: Sequence[File]) -> Iterator[tuple[int, bytes]]:
    """(position, content) for each of `files`, in the order that takes one pass over each archive."""
    archived: dict[Path, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for position, file in enumerate(files):
        if file.member is None:
            _check_size(str(file), file.path.stat().st_size)
            yield position, file.path.read_bytes()
        else:
            archived[file.path][file.member].append(position)
    for path, wanted in archived.items():
        with _archive(path) as entries:
            for name, size, open_member in entries:
                if positions := wanted.pop(name, None):
                    _check_size(f"{path}:{name}", size)
                    content = open_member().read(size)
                    yield from ((position, content) for position in positions)


def allowance(packed_bytes: int) -> int:
    """The most that a compressed file may expand to."""
    return max(ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * packed_bytes)


def decompressed(file: File) -> bytes:
    """The content of a file, which may be compressed with gzip or bzip2, whatever it is called."""
    content = dict(read_each([file]))[0]
    if not content.startswith((b"\x1f\x8b", b"BZh")):
        return content
    try:
        with (bz2 if content.startswith(b"BZh") else gzip).open(io.BytesIO(content)) as stream:
            content = stream.read(MAX_MEMBER_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{file} is cut off or damaged ({error}). Download it again.") from error
    _check_size(str(file), len(content))
    return content


def _walk(root: Path) -> Iterator[tuple[str, Path]]:
    if not root.is_dir():
        yield root.name, root
    seen = set()
    for folder, subfolders, names in os.walk(root, followlinks=True, onerror=_unless_a_file):
        here = Path(folder)
        seen.add(here.resolve())
        subfolders[:] = sorted(s for s in subfolders if not _is_litter(s) and (here / s).resolve() not in seen)
        prefix = "" if here == root else here.relative_to(root).as_posix() + "/"
        yield from ((prefix + name, here / name) for name in sorted(names) if not _is_litter(name))


def _unless_a_file(error: OSError) -> None:
    if not isinstance(error, NotADirectoryError):
        raise error


def _is_litter(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _members(path: Path) -> Iterator[str]:
    left = allowance(path.stat().st_size)
    with _archive(path) as entries:
        for name, size, _ in entries:
            if (left := left - max(size, 512)) < 0:
                raise UserError(
                    f"{path} expands to over {MAX_EXPANSION} times its size. If you trust it, unpack it and "
                    "move the archive away."
                )
            yield name


@contextmanager
def _archive(path: Path) -> Iterator[Iterator[tuple[str, int, Callable[[], Any]]]]:
    """The regular files of an archive, as (name, size, a function that opens it). Links are left out."""
    try:
        if path.suffix.lower() == ".zip":
            with zipfile.ZipFile(path) as zipped:
                files = (info for info in zipped.infolist() if not info.is_dir())
                yield ((info.filename, info.file_size, partial(zipped.open, info)) for info in files)
        else:
            with tarfile.open(path) as tar:
                yield ((info.name, info.size, partial(tar.extractfile, info)) for info in tar if info.isfile())
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, gzip.BadGzipFile, EOFError, RuntimeError) as error:
        raise UserError(
            f"{path} is not a whole, readable archive ({str(error).splitlines()[0]}). It may be a cut-off "
            "download, or a web page saved under its name. Download it again."
        ) from error


def _check_size(name: str, size: int) -> None:
    if size > MAX_MEMBER_BYTES:
        raise UserError(f"{name} is over {MAX_MEMBER_BYTES >> 30} GiB. Shrink an image; unpack a table.")
