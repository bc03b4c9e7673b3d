"""Draw the training, validation and test rows. That depends on `data.split_seed`, never on labels or groups."""

from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from ccl_dist.core.arrays import Floats, Ints, Mask
from ccl_dist.core.config import DataConfig
from ccl_dist.core.errors import UserError
from ccl_dist.core.seeds import Stream, generator


class Split(IntEnum):
    TRAIN = 0
    VAL = 1
    TEST = 2


UNUSED = -1
"""The split of a row that `data.skew` has left out."""
SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], Split.TRAIN),
    **dict.fromkeys(["val", "valid", "validation", "dev"], Split.VAL),
    **dict.fromkeys(["test", "testing", "holdout"], Split.TEST),
}
MOST_FOLDS = 20  # no more test folds are checked for being empty


def draw_split(
    ids: Ints, given: NDArray[np.int8] | None, data: DataConfig, points: Floats | None = None
) -> NDArray[np.int8]:
    """Complete the `given` split: whichever of test and validation it lacks comes out of its training rows.

    Rows with the same `ids` stay together. `points` [rows] lie in [0, 1), and each part takes a stretch of that line.
    A row's split then does not depend on the other rows, unless they are too few to fill each part.
    """
    if not data.holds_rows_out:
        return np.full(len(ids), Split.TRAIN, np.int8)
    if data.fold and given is not None and (given == Split.TEST).any():
        raise UserError(
            "Folds cannot move a test set that the data itself names. Drop --folds, or set data.fold=0.",
            code="no-folds",
        )
    split = np.zeros(len(ids), np.int8) if given is None else given.copy()
    for part, fraction, fold in ((Split.TEST, data.test_fraction, data.fold), (Split.VAL, data.val_fraction, 0)):
        if (split == part).any():
            continue
        train = np.flatnonzero(split == Split.TRAIN)
        if points is not None and _can_split_by_points(points[train], fraction, part):
            split[train[(points[train] / fraction).astype(int) == fold]] = part
            points = (points - (fold + 1) * fraction) % 1 / (1 - fraction)  # the rest of the line, stretched to 1
        else:
            rng = generator(data.split_seed, Stream.SPLIT, part)
            split[train[_exact_fold(ids[train], ids.max() + 1, fraction, fold, rng)]] = part
    return split


def _can_split_by_points(points: Floats, fraction: float, part: Split) -> bool:
    """Tell whether the `points` leave no fold empty, and leave some rows for training.

    All test folds are checked, since their runs must split the same way, or some rows would be tested twice.
    """
    folds = min(int(1 / fraction + 1e-9), MOST_FOLDS) if part is Split.TEST else 1
    counts = np.bincount((points / fraction).astype(int), minlength=folds)
    return bool(counts[:folds].all() and counts[0] < len(points))


def _exact_fold(ids: Ints, n_people: int, fraction: float, fold: int, rng: np.random.Generator) -> Mask:
    """Return the rows of a `fold`. The people are shuffled, and each fold takes the next `fraction` of the rows."""
    sizes = np.bincount(ids, minlength=n_people)
    order = rng.permutation(n_people)
    before = sizes[order].cumsum() - sizes[order]
    start = round(fold * fraction * len(ids))
    stop = round((fold + 1) * fraction * len(ids))
    return np.isin(ids, order[(start <= before) & (before < stop)])
