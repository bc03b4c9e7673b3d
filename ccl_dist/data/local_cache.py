"""`data.local_cache`: copy shards to a node's own disk while training goes on, and read each from there once it is."""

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
"""Of the node's disk, which other programs need too."""


def copy_in_background(sets: Sequence[Mapped], data: DataConfig) -> threading.Thread:
    """All ranks of a node call it, and each shard is copied by one of them. What does not fit stays where it is."""
    thread = threading.Thread(target=_copy_all, args=(sets, data), name="local cache", daemon=True)
    thread.start()
    return thread


def _copy_all(sets: Sequence[Mapped], data: DataConfig) -> None:
    root = Path(os.path.expandvars(data.local_cache or "")).expanduser().absolute()
    try:
        if "$" in str(root):
            raise OSError("a variable in it is not set")
        for records in sets:
            _copy(records, root, data)
    except (OSError, UserError) as error:
        log.warning("data.local_cache=%s takes no more shards (%s). The rest is read from the cache.", root, error)


def _copy(records: Mapped, root: Path, data: DataConfig) -> None:
    paths = records.located.paths
    local = Shards(root / "shards" / paths[0].parent.name, paths[0].suffix)
    local.folder.mkdir(parents=True, exist_ok=True)
    usage.record(local.folder, data, paths)
    left = dict(enumerate(paths))
    for waits in (False, True):  # first those that no other rank is copying
        for number, path in list(left.items()):
            with suppress(Timeout), locked(local.folder / f"{path.name}.lock", timeout=-1 if waits else 0):
                records.read_from(number, _local_copy(left.pop(number), local))
    log.info("%s shard(s) are now read from %s", f"{len(paths):,}", local.folder)


def _local_copy(path: Path, local: Shards) -> Path:
    there = Shard.sealed_by(seal_of(local.folder / path.name))
    if there and there.is_intact():
        return there.path
    if shutil.disk_usage(local.folder).free < path.stat().st_size + SPARE_BYTES:
        raise OSError("its disk is nearly full")
    shard, partial = Shard.sealed_by(seal_of(path)), local.folder / f"{path.name}.partial"
    try:
        shutil.copyfile(path, partial)
        if shard is None or sha256(partial) != shard.checksum:
            raise OSError(f"the copy of {path} does not match its checksum")
        return local.adopt(replace(shard, path=partial))
    finally:
        partial.unlink(missing_ok=True)
