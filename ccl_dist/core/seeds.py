"""One seed, as independent streams of random numbers."""

from enum import IntEnum, unique

import numpy as np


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
    SKEW = 9


def generator(seed: int, stream: Stream, *position: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, *position)))
