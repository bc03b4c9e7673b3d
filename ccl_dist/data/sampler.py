"""The batch sampler: which rows make up the global batch, as a pure function of (seed, step).

The global batch is a step's rows on all ranks together. Each rank holds one slice of it, which is called `local`.
"""

import math
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import numpy as np

from ccl_dist.core.arrays import Ints
from ccl_dist.core.seeds import Stream, generator
from ccl_dist.nn.distributed import shares

BLOCK_ROWS = 512
"""The random draws for a batch's views are made in blocks of this many rows, so that no rank draws for all rows."""


class BatchSampler:
    """Serves each row once an epoch, in batches of near-equal size that never exceed `batch_size`.

    Equal sizes leave no remainder to drop, and no tiny last batch with too few negatives. In `one-group`
    mode each group is cut on its own, so that groups get batches in proportion to their size.
    """

    def __init__(
        self,
        rows: Ints,
        groups: Ints,
        batch_size: int,
        seed: int,
        mode: Literal["mixed", "one-group"] = "mixed",
        rank_shares: Callable[[int, int], list[int]] = shares,
    ) -> None:
        """Make batches of the dataset `rows` [n]. `groups` [n] are their groups, which only `one-group` mode uses."""
        self.rank_shares = rank_shares
        """A function of a batch's number of rows and the number of ranks: how many rows each rank loads."""
        self._pools = [rows] if mode == "mixed" else [rows[groups == group] for group in np.unique(groups)]
        """The sets of rows that may share a batch."""
        self._cuts = [math.ceil(len(pool) / batch_size) for pool in self._pools]
        """How many batches each pool is cut into."""
        self._seed = seed
        self.steps_per_epoch = sum(self._cuts)
        self.smallest_batch = min(len(pool) // cuts for pool, cuts in zip(self._pools, self._cuts, strict=True))

    def epoch(self, epoch: int) -> list[Ints]:
        """Return the dataset rows of each global batch of this epoch, in the order of the steps."""
        rng = generator(self._seed, Stream.BATCHES, epoch)
        batches = []
        for pool, cuts in zip(self._pools, self._cuts, strict=True):
            batches += np.array_split(rng.permutation(pool), cuts)
        return [batches[i] for i in rng.permutation(len(batches))]


class Block(NamedTuple):
    """A stretch of the global batch with a generator of its own. A rank with any of its rows draws for all of them."""

    rng: np.random.Generator
    size: int
    local: slice
    """This rank's rows, counted from the block's start."""
    held: slice
    """The same rows, counted from the rank's first."""


def local_blocks(rng: np.random.Generator, n: int, local: slice) -> Iterator[Block]:
    """Yield the blocks that hold the rows `local` of a global batch of `n` rows. A rank without rows still gets one.

    A block's generator is `rng`, jumped ahead by the block's number, so it is the same on every rank.
    """
    first_row = min(local.start, n - 1)
    first_start = first_row // BLOCK_ROWS * BLOCK_ROWS  # the start of the block that holds that row
    stop = max(local.stop, first_start + 1)
    for start in range(first_start, stop, BLOCK_ROWS):
        # This rank's rows in the block are `low` to `high` - 1, counted in the global batch.
        low = max(local.start, start)
        high = min(local.stop, start + BLOCK_ROWS)
        yield Block(
            rng=np.random.Generator(rng.bit_generator.jumped(start // BLOCK_ROWS)),  # type: ignore[attr-defined]
            size=min(BLOCK_ROWS, n - start),
            local=slice(low - start, high - start),
            held=slice(low - local.start, high - local.start),
        )
