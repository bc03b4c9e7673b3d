"""What in the cache is still used. Each dataset leaves a note in every folder that it takes something from.

A note is a JSON file in the folder's `uses/`. It names the dataset, the `places` on the disk that the dataset is read
from, and the shards that it uses. The file's modification time is the time of the last use.

The cache has these folders:

- `indexes`, `archives` and `shards` hold datasets' rows, archives' lists of members, and shards. Only these have notes.
- `plans` holds a folder for each job of reading images. The plan in it lists the images that are to be read, so that
  several processes can share the job, and so that a job that was cut short can go on (see `sharing.py`). A run whose
  results are not yet written has a folder there too, with the finished parts of its embeddings.
- `datasets`, `leakage` and `seen` hold downloads, attackers' scores on a dataset's inputs, and the rows that each
  export has trained on. They are never pruned.
"""

import json
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ccl_dist.core import migrations
from ccl_dist.core.config import DataConfig
from ccl_dist.core.storage import fingerprint, write_text

USES = "uses"
DAY = 86_400


def record(folder: Path, data: DataConfig, shards: Sequence[Path] | None = None, is_sample: bool = False) -> None:
    """Note that the dataset has just used these `shards` of the folder. None means that it may use all that is there.

    The note replaces the dataset's last one. `is_sample` says that only some of its rows were used. That gets a note of
    its own, so that the shards of the other rows still count as used.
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
    """The names of the datasets that still use the folder."""
    unused: list[Path]
    """The files and folders that nothing uses, which may include the folder itself."""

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
    """Yield the folders of the cache, each with what is unused in it.

    A use counts for so many `days`, and only while its dataset is still there. Only what we made is ever called unused.
    """
    for kind in ("indexes", "archives", "shards"):
        for notes in sorted(cache.glob(f"{kind}/*/{USES}")):
            yield _entry_from_notes(notes.parent, since=time.time() - days * DAY)
    # We name a plan's folder by a fingerprint, which has 20 hexadecimal digits.
    plan_folders = [path for path in cache.glob("plans/*") if re.fullmatch("[0-9a-f]{20}", path.name)]
    if plan_folders:
        yield Entry(cache / "plans", used_by=[], unused=[folder for folder in plan_folders if _is_abandoned(folder)])
    for name, pattern in migrations.FORMER_CACHES.items():  # what earlier releases kept, and nothing reads
        ours = [path for path in cache.glob(f"{name}/*") if re.fullmatch(pattern, path.name)]
        if ours:
            yield Entry(cache / name, used_by=[], unused=ours)
    for name in ("datasets", "leakage", "seen"):
        if (cache / name).is_dir():
            yield Entry(cache / name, used_by=["any run"], unused=[])


def _entry_from_notes(folder: Path, since: float) -> Entry:
    """Work out from a folder's notes who has used it after the time `since`, and what in it nobody has."""
    uses = []
    expired = []
    for note in (folder / USES).glob("*.json"):
        use = _current_use(note, since)
        if use is None:
            expired.append(note)
        else:
            uses.append(use)
    if not uses:
        return Entry(folder, used_by=[], unused=[folder])
    users = sorted({use["dataset"] for use in uses})
    if any(use["shards"] is None for use in uses):
        return Entry(folder, used_by=users, unused=expired)

    # A shard shares the first part of its name with its lock, any unfinished copy, and its seal (its checksum's file).
    used_stems = {name.partition(".")[0] for use in uses for name in use["shards"]}
    unused_files = []
    for path in folder.iterdir():
        stem = path.name.lstrip(".").partition(".")[0]
        if path.is_file() and stem not in used_stems:
            unused_files.append(path)
    return Entry(folder, used_by=users, unused=expired + unused_files)


def _current_use(note: Path, since: float) -> dict[str, Any] | None:
    """Return what a note says, or None if it is damaged, is older than `since`, or its dataset is gone."""
    with suppress(OSError, ValueError):
        use = json.loads(note.read_bytes())
        if note.stat().st_mtime >= since and all(Path(place).exists() for place in use["places"]):
            return use
    return None


def _is_abandoned(plan_folder: Path) -> bool:
    """Return whether nothing has changed for a day in a folder of `plans`, where a job keeps what it has done so far.

    A finished job leaves at most a lock file there. A job that was cut short is given that day in which to go on.
    """
    try:
        newest = max(path.stat().st_mtime for path in (plan_folder, *plan_folder.rglob("*")))
    except FileNotFoundError:  # a running job has just removed a file
        return False
    return newest < time.time() - DAY


def _size(root: Path) -> int:
    """Return the bytes in a file, or in all files below a folder."""
    total = 0
    for path in (root, *root.rglob("*")):
        with suppress(FileNotFoundError):  # a running job renames its files
            if path.is_file():
                total += path.stat().st_size
    return total
