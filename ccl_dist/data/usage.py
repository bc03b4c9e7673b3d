"""What in the cache is still used. Each dataset leaves a note in every folder that it takes something from."""

import json
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ccl_dist.core import migrations
from ccl_dist.core.config import DataConfig
from ccl_dist.core.storage import fingerprint, write_text

USES = "uses"
DAY = 86_400


def record(folder: Path, data: DataConfig, shards: Sequence[Path] | None = None, is_sample: bool = False) -> None:
    """Note that this dataset has just used these shards of the folder, or else may use all that is in it.

    The note replaces the dataset's last one. That of a sample of its rows does not replace that of all.
    """
    places = [str(path) for path in (data.path, *data.sheet) if path]
    names = None if shards is None else sorted(path.name for path in shards)
    text = json.dumps({"dataset": str(data.path or data.source), "places": places, "shards": names})
    note = folder / USES / f"{fingerprint(data.content_settings, is_sample)}.json"
    with suppress(OSError):  # a read-only cache is never pruned either
        if note.is_file() and note.read_text() == text:
            note.touch()
        else:
            write_text(note, text)


@dataclass(frozen=True)
class Entry:
    """A folder of the cache."""

    path: Path
    used_by: list[str]
    unused: list[Path]
    """The files and folders in it that nothing uses."""

    @property
    def bytes(self) -> int:
        return _size(self.path)

    @property
    def unused_bytes(self) -> int:
        return sum(map(_size, self.unused))

    def prune(self) -> None:
        for path in self.unused:
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)


def entries(cache: Path, days: float) -> Iterator[Entry]:
    """A use counts while its dataset is there, for so many `days`. Only what we made is ever called unused."""
    for kind in ("indexes", "archives", "shards"):
        for notes in sorted(cache.glob(f"{kind}/*/{USES}")):
            yield _noted(notes.parent, time.time() - days * DAY)
    if plans := [path for path in cache.glob("plans/*") if re.fullmatch("[0-9a-f]{20}", path.name)]:
        yield Entry(cache / "plans", [], [plan for plan in plans if _is_abandoned(plan)])
    for name, pattern in migrations.FORMER_CACHES.items():
        if ours := [path for path in cache.glob(f"{name}/*") if re.fullmatch(pattern, path.name)]:
            yield Entry(cache / name, [], ours)
    for name in ("datasets", "leakage", "seen"):
        if (cache / name).is_dir():
            yield Entry(cache / name, ["any run"], [])


def _noted(folder: Path, since: float) -> Entry:
    uses, expired = [], []
    for note in (folder / USES).glob("*.json"):
        with suppress(OSError, ValueError):
            use = json.loads(note.read_bytes())
            if note.stat().st_mtime >= since and all(Path(place).exists() for place in use["places"]):
                uses.append(use)
                continue
        expired.append(note)
    if not uses:
        return Entry(folder, [], [folder])
    users = sorted({use["dataset"] for use in uses})
    if any(use["shards"] is None for use in uses):
        return Entry(folder, users, expired)
    used = {name.partition(".")[0] for use in uses for name in use["shards"]}
    files = [
        path for path in folder.iterdir() if path.is_file() and path.name.lstrip(".").partition(".")[0] not in used
    ]
    return Entry(folder, users, expired + files)


def _is_abandoned(plan: Path) -> bool:
    """A finished plan leaves only its lock. One that was cut short is given a day in which to go on."""
    newest = max(path.stat().st_mtime for path in (plan, *plan.rglob("*")))
    return newest < time.time() - DAY


def _size(path: Path) -> int:
    total = 0
    for each in (path, *path.rglob("*")):
        with suppress(FileNotFoundError):  # a running job renames its files
            total += each.stat().st_size if each.is_file() else 0
    return total
