"""`data.local_cache` copies shards to a node's own disk during training. A copied shard is then read from there.

A `Mapped` serves the records, pixels or features, of a dataset's rows from their shards. A seal is the small file
beside a shard that holds its checksum and its keys. `shards.py` describes both.
"""

import os
import shutil
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from filelock import Timeout

from ccl_dist.core.config import DataConfig
from ccl_dist.core.console import log
from ccl_dist.core.errors import UserError
from ccl_dist.core.storage import locked, sha256
from ccl_dist.data import usage
from ccl_dist.data.shards import Mapped, Shard, Shards, seal_of

SPARE_BYTES = 1 << 30
"""So much of the node's disk is left free, since other programs need it too."""


def copy_in_background(sets: Sequence[Mapped], data: DataConfig) -> threading.Thread:
    """Start a thread that copies the shards of these sets of records. A shard that does not fit stays where it is.

    All ranks of a node call this, and each shard is copied by one of them.
    """
    thread = threading.Thread(target=_copy_all, args=(sets, data), name="local cache", daemon=True)
    thread.start()
    return thread


def _copy_all(sets: Sequence[Mapped], data: DataConfig) -> None:
    """Copy the shards of all `sets` to `data.local_cache`. The first failure ends the copying, with only a warning."""
    root = Path(os.path.expandvars(data.local_cache or "")).expanduser().absolute()
    try:
        if "$" in str(root):
            raise OSError("a variable in it is not set")
        for records in sets:
            _copy(records, root, data)
    except (OSError, UserError) as error:
        log.warning("data.local_cache=%s takes no more shards (%s). The rest is read from the cache.", root, error)


def _copy(records: Mapped, root: Path, data: DataConfig) -> None:
    """Copy the shards of `records` into a folder below `root`, and switch `records` to each copy once it is there."""
    paths = records.located.paths
    local = Shards(root / "shards" / paths[0].parent.name, suffix=paths[0].suffix)
    local.folder.mkdir(parents=True, exist_ok=True)
    usage.record(local.folder, data, shards=paths)
    remaining = dict(enumerate(paths))
    for waits in (False, True):  # first the shards that no other rank is copying
        for number, path in list(remaining.items()):
            with suppress(Timeout), locked(local.folder / f"{path.name}.lock", timeout=-1 if waits else 0):
                del remaining[number]
                records.read_from(number, _local_copy(path, local))
    log.info("%s shard(s) are now read from %s", f"{len(paths):,}", local.folder)


def _local_copy(path: Path, local: Shards) -> Path:
    """Return the path of an intact copy in `local` of the shard at `path`. If there is none yet, it is made."""
    existing = Shard.sealed_by(seal_of(local.folder / path.name))
    if existing and existing.is_intact():
        return existing.path
    if shutil.disk_usage(local.folder).free < path.stat().st_size + SPARE_BYTES:
        raise OSError("its disk is nearly full")
    shard = Shard.sealed_by(seal_of(path))
    partial = local.folder / f"{path.name}.partial"
    try:
        shutil.copyfile(path, partial)
        if shard is None or sha256(partial) != shard.checksum:
            raise OSError(f"the copy of {path} does not match its checksum")
        return local.adopt(replace(shard, path=partial))  # which gives the copy its final name, and its seal
    finally:
        partial.unlink(missing_ok=True)
