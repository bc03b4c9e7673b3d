"""The partial output of `ccl embed` or `ccl predict`: a file for each part of the inputs, in a hidden folder.

An input is a row or an image, and its position is its place among all inputs. Its answers are its embedding or its
predictions. A part's file is an Arrow table with one row of answers for each of the part's inputs.
"""

import math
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
    """The division of the inputs into parts, each of which one rank answers and writes to a file of its own."""

    positions: list[Ints]
    """For each part, the positions of its inputs. All parts but the last have the same size."""
    paths: list[Path]
    """Each part's file. It is named after the model and the inputs, so no part outlives a change in either."""

    @classmethod
    def of(cls, opened: Opened, batch_size: int, folder: Path, model: str) -> "Parts":
        """Cut the inputs, in the order that reads fastest, into parts that are whole numbers of batches.

        `model` is any text that identifies the model. Even no inputs make one part, which gives the output its columns.
        """
        order = opened.stored_order()
        wanted_size = shard_images(len(opened))  # that of the cache's shards, which are also units of shared work
        size = math.ceil(wanted_size / batch_size) * batch_size
        positions = [order[start : start + size] for start in range(0, max(len(order), 1), size)]
        names = (fingerprint(model, opened.take(part).fingerprint()) for part in positions)
        return cls(positions, [folder / f"{name}.arrow" for name in names])

    def lacking(self) -> list[int]:
        """Return the numbers of the parts whose files are missing or damaged."""
        return [number for number, path in enumerate(self.paths) if not _is_whole(path)]

    def count_inputs(self, numbers: list[int]) -> int:
        """Return how many inputs the parts with these `numbers` hold between them."""
        return sum(len(self.positions[number]) for number in numbers)

    def in_input_order(self, columns: list[str] | None = None) -> Iterator[tuple[slice, pa.Table]]:
        """Yield consecutive slices of the inputs, each with its answers: all of them, or only these `columns`."""

        def read_part(number: int) -> pa.Table:
            table = read_arrow(self.paths[number])
            return table.select(columns) if columns else table

        places = np.argsort(np.concatenate(self.positions))  # each input's row, if the parts were laid end to end
        part_size = len(self.positions[0])
        if not part_size:  # there are no inputs
            yield slice(0, 0), read_part(0)
        for start in range(0, len(places), ROWS_AT_A_TIME):
            # For each input of this slice: the number of its part, and its row in that part's file.
            numbers, rows = np.divmod(places[start : start + ROWS_AT_A_TIME], part_size)
            pieces = [read_part(number).take(rows[numbers == number]) for number in np.unique(numbers)]
            # The pieces hold the inputs sorted by part. The inverse of that permutation restores the inputs' order.
            by_part = np.argsort(numbers, kind="stable")
            as_given = np.argsort(by_part)
            yield slice(start, start + len(rows)), pa.concat_tables(pieces).take(as_given)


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
    """Make and lock the folder of parts, and delete it at the end.

    It stays only if the work is cut short after a part has been written.
    """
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
