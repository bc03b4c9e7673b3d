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
    LABELS = 5  # which rows keep their label, under eval.label_fraction
    SAMPLE = 6  # any other sample or shuffle of rows
    KNOWN = 7  # which rows keep their sensitive value, under data.known_fraction
    KERNEL = 8  # the random features with which a loss term approximates a kernel
    SKEW = 9  # which rows data.skew keeps


def generator(seed: int, stream: Stream, *position: int) -> np.random.Generator:
    """Return the generator of one stream. Each `position`, such as a step or an epoch, gets an independent one."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, *position)))
