"""The answers of a command that has not finished: a file for each part of its inputs, in a hidden folder."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
from filelock import Timeout

from ccl_dist.core.arrays import ROWS_AT_A_TIME, Ints
from ccl_dist.core.errors import UserError
from ccl_dist.core.storage import fingerprint, locked
from ccl_dist.data.listing import read_arrow
from ccl_dist.data.store import shard_images
from ccl_dist.model.stage import Opened


@dataclass(frozen=True)
class Parts:
    positions: list[Ints]
    """Of each part's inputs."""
    paths: list[Path]
    """Each is named after the model and the inputs, so no part outlives a change in either."""

    @classmethod
    def of(cls, opened: Opened, batch_size: int, folder: Path, model: str) -> "Parts":
        """A part is a whole number of batches. There is one even for no inputs, which gives the output its columns."""
        order, size = opened.stored_order(), -(-shard_images(len(opened)) // batch_size) * batch_size
        positions = [order[start : start + size] for start in range(0, max(len(order), 1), size)]
        names = (fingerprint(model, opened.take(part).fingerprint()) for part in positions)
        return cls(positions, [folder / f"{name}.arrow" for name in names])

    def lacking(self) -> list[int]:
        return [number for number, path in enumerate(self.paths) if not _is_whole(path)]

    def in_input_order(self, columns: list[str] | None = None) -> Iterator[tuple[slice, pa.Table]]:
        """A stretch of the inputs at a time, and its answers: all of them, or these `columns`."""

        def part(number: int) -> pa.Table:
            table = read_arrow(self.paths[number])
            return table.select(columns) if columns else table

        places, size = np.argsort(np.concatenate(self.positions)), len(self.positions[0])
        if not size:
            yield slice(0, 0), part(0)
        for start in range(0, len(places), ROWS_AT_A_TIME):
            numbers, rows = np.divmod(places[start : start + ROWS_AT_A_TIME], size)
            found = [part(number).take(rows[numbers == number]) for number in np.unique(numbers)]
            by_part = np.argsort(numbers, kind="stable")
            yield slice(start, start + len(rows)), pa.concat_tables(found).take(np.argsort(by_part))


def _is_whole(path: Path) -> bool:
    try:
        read_arrow(path)
    except (OSError, pa.ArrowException):
        return False
    return True


def folder_of_parts(out: Path) -> Path:
    return out.absolute().with_name(f".{out.name}.parts")


@contextmanager
def holding(folder: Path) -> Iterator[None]:
    """The folder stays only if the work is cut short, and has a part worth keeping."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with ExitStack() as held:
        try:
            held.enter_context(locked(folder / "lock", timeout=3))  # a killed job takes a moment to go
        except Timeout:
            raise UserError(
                f"Another command is writing to {folder}. Wait for it, or name another output.", code="busy"
            ) from None
        try:
            yield
        except BaseException:
            if not any(folder.glob("*.arrow")):
                shutil.rmtree(folder, ignore_errors=True)
            raise
        shutil.rmtree(folder, ignore_errors=True)
