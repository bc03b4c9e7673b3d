"""The batch plan: which rows make up the global batch, as a pure function of (seed, step)."""

import math
from enum import IntEnum, unique
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.int64]


@unique
class Stream(IntEnum):
    """The independent uses of a seed."""

    BATCHES = 1
    VIEWS = 2
    DROPOUT = 3
    SPLIT = 4
    LABELS = 5
    SAMPLE = 6
    KNOWN = 7
    KERNEL = 8


def generator(seed: int, stream: Stream, *position: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, *position)))


class BatchPlan:
    """Serves each row once an epoch, in batches of near-equal size that never exceed `batch_size`.

    Equal sizes leave no remainder to drop, and no tiny last batch with too few negatives. In `one-group`
    mode each group is cut on its own, so that groups get batches in proportion to their size.
    """

    def __init__(
        self, rows: Rows, groups: Rows, batch_size: int, seed: int, mode: Literal["mixed", "one-group"] = "mixed"
    ) -> None:
        self._pools = [rows] if mode == "mixed" else [rows[groups == group] for group in np.unique(groups)]
        self._cuts = [math.ceil(len(pool) / batch_size) for pool in self._pools]
        self._seed = seed
        self.steps_per_epoch = sum(self._cuts)
        self.smallest_batch = min(len(pool) // cuts for pool, cuts in zip(self._pools, self._cuts, strict=True))

    def epoch(self, epoch: int) -> list[Rows]:
        rng = generator(self._seed, Stream.BATCHES, epoch)
        batches = [
            batch
            for pool, cuts in zip(self._pools, self._cuts, strict=True)
            for batch in np.array_split(rng.permutation(pool), cuts)
        ]
        return [batches[i] for i in rng.permutation(len(batches))]


def shares(n: int, world_size: int) -> list[int]:
    """How many of a batch's `n` rows each rank takes."""
    return [n // world_size + (rank < n % world_size) for rank in range(world_size)]
