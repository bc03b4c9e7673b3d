"""Which rows train, validate and test. It follows from keys and `data.split_seed`, never from labels or groups."""

import re
from collections.abc import Sequence
from contextlib import suppress
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from ccl_dist.core.arrays import Floats, Ints, Mask
from ccl_dist.core.config import DataConfig
from ccl_dist.core.errors import UserError
from ccl_dist.core.seeds import Stream, generator
from ccl_dist.tables.ids import plain_words
from ccl_dist.tables.table import Table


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
SPLIT_CODES = {"0": Split.TRAIN, "1": Split.VAL, "2": Split.TEST}
MOST_FOLDS = 20


def read_split(table: Table, column: str) -> NDArray[np.int8]:
    """Codes count only if all three occur: among two, 1 may well mean "is training"."""
    words = plain_words(table, column)
    split = words.map(SPLIT_CODES if set(words.unique()) >= SPLIT_CODES.keys() else SPLIT_WORDS)
    if split.isna().any():
        first = int(split.isna().argmax())
        raise UserError(
            f"{table.where(first)}: {table.cell(column, first)!r} in {column!r} must be train, val or test. The codes "
            "0, 1 and 2 stand for those, in a column that has all three and nothing else.",
            code="bad-split",
        )
    return split.to_numpy(np.int8)


def find_split_column(table: Table, columns: Sequence[str]) -> str | None:
    """One that holds nothing but the names of splits, or their codes under a header such as `split`."""
    for column in columns:
        is_named = re.search("split|partition", column, re.IGNORECASE)
        with suppress(UserError):
            if is_named or set(plain_words(table.head(3), column)) <= SPLIT_WORDS.keys():
                found = set(read_split(table, column))
                if Split.TRAIN in found and len(found) > 1:
                    return column
    return None


def draw_split(
    ids: Ints, given: NDArray[np.int8] | None, data: DataConfig, points: Floats | None = None
) -> NDArray[np.int8]:
    """Complete the `given` split: whichever of test and validation it lacks comes out of its training rows.

    With `points` [rows], a row's split does not depend on the other rows, unless they are too few to fill each part.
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
        if points is not None and _fill_each_fold(points[train], fraction, part):
            split[train[(points[train] / fraction).astype(int) == fold]] = part
            points = (points - (fold + 1) * fraction) % 1 / (1 - fraction)  # the rest of the line, stretched to 1
        else:
            rng = generator(data.split_seed, Stream.SPLIT, part)
            split[train[_exact_fold(ids[train], ids.max() + 1, fraction, fold, rng)]] = part
    return split


def _fill_each_fold(points: Floats, fraction: float, part: Split) -> bool:
    """The runs of all test folds must come to the same answer, or some rows would be tested twice."""
    folds = min(int(1 / fraction + 1e-9), MOST_FOLDS) if part is Split.TEST else 1
    counts = np.bincount((points / fraction).astype(int), minlength=folds)
    return bool(counts[:folds].all() and counts[0] < len(points))


def _exact_fold(ids: Ints, people: int, fraction: float, fold: int, rng: np.random.Generator) -> Mask:
    """The people are shuffled, and each fold takes the next `fraction` of the rows."""
    sizes, order = np.bincount(ids, minlength=people), rng.permutation(people)
    before = sizes[order].cumsum() - sizes[order]
    start, stop = (round(end * fraction * len(ids)) for end in (fold, fold + 1))
    return np.isin(ids, order[(start <= before) & (before < stop)])


def refuse_straddling(table: Table, column: str, ids: Ints, split: NDArray[np.int8]) -> None:
    _, first, inverse = np.unique(ids, return_index=True, return_inverse=True)
    if (strays := np.flatnonzero(split != split[first[inverse]])).size:
        raise UserError(
            f"{table.where(strays[0])}: {column} {table.cell(column, strays[0])!r} is in two splits. Move its rows "
            "into one, or unset data.split_column or data.id_column.",
            code="divided-person",
        )
