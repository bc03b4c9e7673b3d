"""Guards for a command's output. It never replaces an input, and replaces only what a command of ours wrote."""

import ctypes
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from ccl_dist.core.errors import UserError

# These are Linux's constants for renameat2.
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


def refuse_overwriting(out: Path, is_ours: Callable[[Path], bool], inputs: Iterable[Path | None] = ()) -> None:
    """Refuse to write the file `out` if it is a folder or one of the `inputs`, or if it exists and is not ours.

    `is_ours` tells whether an existing file is an earlier output of the same command. Links are followed. An empty
    file holds nothing to lose, so it may be replaced.
    """
    if out.is_dir():
        raise UserError(f"{out} is a folder. Name a file.", code="output-is-folder")
    if not out.exists():
        return
    if any(path and path.exists() and out.samefile(path) for path in inputs):
        raise UserError(
            f"{out} is an input of this command or of its model, and would be lost. Name a new file.",
            code="output-is-input",
        )
    if not out.is_file() or (out.stat().st_size and not is_ours(out)):
        raise UserError(
            f"{out} is there already, and this command did not write it. Move it, or write elsewhere.",
            code="output-exists",
        )


def starts_with(*starts: bytes) -> Callable[[Path], bool]:
    """Return an `is_ours` test that accepts a file which begins with any of `starts`."""

    def is_ours(path: Path) -> bool:
        with path.open("rb") as file:
            return file.read(max(map(len, starts))).startswith(starts)

    return is_ours


@contextmanager
def atomic_folder(folder: Path, replaced: Collection[str]) -> Iterator[Path]:
    """Yield an empty folder, which takes the place of `folder` at one stroke once the block has succeeded.

    The old folder's files are kept, except for those named in `replaced`.
    """
    folder = folder.resolve()
    if folder.is_mount() or Path.cwd().is_relative_to(folder):
        raise UserError(
            f"{folder} is a mount point or holds the working folder. Name a new folder inside it.",
            code="output-is-mount",
        )
    folder.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(folder)
    scratch = folder.with_name(f".{folder.name}.{os.getpid()}.partial")
    try:
        scratch.mkdir()
        yield scratch
        if folder.exists():
            _carry_over(folder, scratch, replaced)
            _exchange(scratch, folder)
        else:
            scratch.rename(folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _remove_abandoned(folder: Path) -> None:
    """Delete the scratch folders that killed processes have left beside `folder`.

    Their names are `.FOLDER.PID.partial`. One with our own PID goes too, since we have not made ours yet.
    """
    for path in folder.parent.iterdir():
        pid = path.name.removeprefix(f".{folder.name}.").removesuffix(".partial")
        is_scratch = path.name == f".{folder.name}.{pid}.partial" and pid.isdecimal()
        if is_scratch and (int(pid) == os.getpid() or not psutil.pid_exists(int(pid))):
            shutil.rmtree(path, ignore_errors=True)


def _carry_over(old: Path, new: Path, replaced: Collection[str]) -> None:
    """Copy all but the `replaced` names from `old` to `new`. A new file gets its old namesake's permissions."""

    def skipped(folder: str, names: list[str]) -> Collection[str]:
        return replaced if Path(folder) == old else ()

    for path in new.iterdir():
        if (old / path.name).exists():
            shutil.copymode(old / path.name, path)
    shutil.copytree(old, new, symlinks=True, ignore=skipped, dirs_exist_ok=True)


def _exchange(new: Path, old: Path) -> None:
    """Swap two folders.

    Linux does that in one step. Elsewhere, and on NFS, it takes three renames, and for a moment nothing lies at `old`.
    """
    swap = getattr(ctypes.CDLL(None), "renameat2", None)
    is_swapped = swap and swap(_AT_FDCWD, bytes(new), _AT_FDCWD, bytes(old), _RENAME_EXCHANGE) == 0
    if not is_swapped:
        aside = old.rename(new.with_suffix(".old"))
        new.rename(old)
        aside.rename(new)
