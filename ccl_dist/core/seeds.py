"""Independent streams of random numbers, all from one seed."""

from enum import IntEnum, unique

import numpy as np


@unique
class Stream(IntEnum):
    """The uses of a seed, each of which has a stream of its own. Changing a number here changes the results."""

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
    """Return the generator of one stream. Each `position`, such as a step or an epoch, gets an independent one."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, *position)))
