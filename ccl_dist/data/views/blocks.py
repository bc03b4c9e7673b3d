"""Random draws that do not depend on the number of ranks, and whose cost does not grow with it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

BLOCK_ROWS = 512


class Block(NamedTuple):
    """A stretch of the global batch with a generator of its own. Whoever holds a row of it draws for all of them."""

    rng: np.random.Generator
    size: int
    own: slice
    """This rank's rows, counted from the block's start."""
    held: slice
    """The same rows, counted from the rank's first."""


def own_blocks(rng: np.random.Generator, n: int, own: slice) -> Iterator[Block]:
    """Those blocks of a batch of `n` rows that hold the rows `own`. A rank without rows gets one all the same."""
    first = min(own.start, n - 1) // BLOCK_ROWS
    for start in range(first * BLOCK_ROWS, max(own.stop, first * BLOCK_ROWS + 1), BLOCK_ROWS):
        low, high = max(own.start, start), min(own.stop, start + BLOCK_ROWS)
        yield Block(
            rng=np.random.Generator(rng.bit_generator.jumped(start // BLOCK_ROWS)),  # type: ignore[attr-defined]
            size=min(BLOCK_ROWS, n - start),
            own=slice(low - start, high - start),
            held=slice(low - own.start, high - own.start),
        )
