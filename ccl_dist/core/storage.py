"""Writing files that are either whole or absent and that state their format, with locks and fingerprints."""

import csv
import errno
import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from ccl_dist.core.errors import UserError

FORMAT = 5
"""The version of the format of everything that a user stores. `migrations.py` knows the older versions."""
# Spreadsheets run a cell that starts like this, unless it is a plain number.
_FORMULA = re.compile(r"(?![+-]?\d+(\.\d+)?(e[+-]?\d+)?$)[=+\-@\t\r]")


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` once the block has succeeded and the bytes are on disk."""
    path = path.resolve() if path.is_symlink() else path
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        if path.exists():  # first, so that a private file is never readable meanwhile
            scratch.touch()
            scratch.chmod(path.stat().st_mode | 0o600)
        yield scratch
        with scratch.open("rb") as written:
            os.fsync(written.fileno())
        if path.exists():
            shutil.copymode(path, scratch)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def remove_partials(folder: Path) -> None:
    """Delete the scratch files of `atomic` that killed writers left below `folder`.

    The caller must hold the folder's lock, or a live writer would lose its file.
    """
    for scratch in folder.rglob(".*.partial"):
        scratch.unlink(missing_ok=True)


def write_bytes(path: Path, data: bytes) -> None:
    with atomic(path) as scratch:
        scratch.write_bytes(data)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Write `content` as JSON, with today's format under the key `format`."""
    write_text(path, json.dumps({**content, "format": FORMAT}, indent=2, allow_nan=False) + "\n")


def remembered(path: Path, compute: Callable[[], Any]) -> Any:
    """Return the result of `compute`, which is cached at `path` as JSON.

    One process computes it, and the others wait and read its answer.
    """
    with one_at_a_time(path.with_suffix(".lock")):
        with suppress(OSError, ValueError):
            return json.loads(path.read_bytes())
        result = compute()
        with suppress(OSError):  # a read-only cache only costs time
            write_text(path, json.dumps(result))
        return result


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]], separator: str = ",") -> None:
    """Write a CSV file, whole or not at all, in which no cell runs as a formula."""
    with atomic(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter=separator)
        writer.writerow(inert(header))
        writer.writerows(map(inert, rows))


def inert(row: Sequence[object]) -> list[object]:
    """Put an apostrophe before each cell of `row` that a spreadsheet would run as a formula."""
    return [f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in row]


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that `write_json` wrote. A damaged file, or one of a newer format, is refused."""
    try:
        content = json.loads(path.read_bytes())
        stored = int(content["format"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{path} is missing or damaged ({error}). Restore it, or make it again.", code="damaged-file"
        ) from error
    check_format(stored, path)
    return content


def check_format(stored: int, path: Path) -> None:
    """Refuse the file at `path` if its `stored` format is newer than this release's."""
    if stored > FORMAT:
        raise UserError(
            f"{path} has format {stored}, and this ccl-dist reads up to {FORMAT}. Upgrade ccl-dist.",
            code="newer-format",
        )


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def locked(path: Path, timeout: float = -1) -> Iterator[None]:
    """Hold the operating system's lock on this file, which ends with the process. By default it waits without limit.

    A disk that has no such locks is refused. A marker file in their place would outlive a killed job.
    """
    try:
        lock = FileLock(path, fallback_to_soft=False).acquire(timeout)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        raise UserError(
            f"The disk of {path.parent} has no file locks, so jobs could overwrite each other's work. Put `out` and "
            "data.cache_dir on one that has, or have it mounted with them (on Lustre, `flock`).",
            code="no-locks",
        ) from error
    with lock:
        yield


@contextmanager
def one_at_a_time(lock: Path) -> Iterator[None]:
    """Wait for the lock file `lock`, which lies in a cache, and hold it within the block.

    If the file cannot be made, the block runs without a lock, since nobody writes to a read-only cache.
    """
    with ExitStack() as held:
        with suppress(OSError):
            lock.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(locked(lock))
        yield


def fingerprint(*parts: object) -> str:
    """Return a short digest of arrays, bytes and values that JSON can write."""
    digest = hashlib.sha256()
    for part in parts:
        try:
            view = memoryview(part)  # type: ignore[arg-type]
        except TypeError:
            view = memoryview(json.dumps(part, sort_keys=True, default=str).encode())
        digest.update(hashlib.sha256(view if view.c_contiguous else view.tobytes()).digest())
    return digest.hexdigest()[:20]


def slug(text: str) -> str:
    """Return a safe file name that recalls `text`, and that differs for different texts."""
    safe = re.sub(r"[^A-Za-z0-9_.=,-]+", "_", text).lstrip(".-")[:100]
    return safe if safe == text else f"{safe}-{fingerprint(text)[:6]}"
