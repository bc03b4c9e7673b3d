"""Which rows train, validate and test. It follows from keys and `data.split_seed`, never from labels or groups."""

import re
from collections.abc import Sequence
from contextlib import suppress
from enum import IntEnum
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ccl_dist.core.arrays import Floats, Ints, Keys, Mask
from ccl_dist.core.config import DataConfig
from ccl_dist.core.errors import UserError
from ccl_dist.core.seeds import Stream, generator
from ccl_dist.tables.categories import Categories
from ccl_dist.tables.table import Table, is_missing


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
BLOCK = 100


def read_split(table: Table, column: str) -> NDArray[np.int8]:
    """Codes count only if all three occur: among two, 1 may well mean "is training"."""
    words = _plain_words(table, column)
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
            if is_named or set(_plain_words(table.head(3), column)) <= SPLIT_WORDS.keys():
                found = set(read_split(table, column))
                if Split.TRAIN in found and len(found) > 1:
                    return column
    return None


def read_ids(table: Table, column: str) -> Ints:
    """A number for each distinct id. A row without an id stands alone."""
    ids, distinct = pd.factorize(_plain_words(table, column))
    absent = is_missing(table.text(column), table.conventions)
    return np.where(absent, len(distinct) + absent.cumsum(), ids)


def _plain_words(table: Table, column: str) -> pd.Series:
    """A spreadsheet may change their case, and save 7 as 7.0."""
    return table.text(column).to_pandas().str.lower().str.removesuffix(".0")


def points_by_key(keys: Keys, seed: int) -> Floats:
    """A random point in [0, 1) for each key. A row's split is the stretch of that line on which its point lies."""
    salt = generator(seed, Stream.SPLIT).integers(2**64, dtype=np.uint64)
    return (pd.util.hash_array(keys ^ salt) >> 11) / 2**53


def points_by_place(rows: Ints, seed: int) -> Floats:
    """The same for a table's rows. Each hundred in a row has one point in each hundredth, so the shares are exact."""
    places = np.arange((rows.max(initial=0) // BLOCK + 1) * BLOCK, dtype=np.uint64)
    slots = points_by_key(places, seed).reshape(-1, BLOCK).argsort(axis=1).ravel()
    return (slots[rows] + points_by_key(~places[rows], seed)) / BLOCK


def keys_of_people(table: Table, column: str, ids: Ints) -> tuple[Keys, Mask]:
    """For each row, a key of the person that `column` names in it or in a row of the same id, and whether there is one.

    A blank names nobody, and nor does a placeholder, whose rows have not been given one id.
    """
    named, nobody = read_ids(table, column), np.uint64(2**64 - 1)
    is_person = np.bincount(named)[named] <= np.bincount(ids)[ids]
    is_person &= ~is_missing(table.text(column), table.conventions)
    names = pd.util.hash_array(_plain_words(table, column).to_numpy(object))
    keys = least_of_id(np.where(is_person, names, nobody), ids)
    return keys, keys != nobody


def least_of_id(values: Any, ids: Ints) -> Any:
    """For each row, the least of the `values` of all rows with its id."""
    least = np.full(ids.max(initial=0) + 1, values.max(initial=0))
    np.minimum.at(least, ids, values)
    return least[ids]


def join_ids(keys: Sequence[Ints], n: int) -> Ints:
    """A number for each set of rows that any of `keys` [n] ties together, in order of first appearance."""
    if not keys:
        return np.arange(n)
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    firsts = [np.unique(key, return_index=True, return_inverse=True)[1:] for key in keys]
    links = np.tile(np.arange(n), len(keys)), np.concatenate([first[inverse] for first, inverse in firsts])
    _, ids = connected_components(coo_array((np.ones(len(links[0]), bool), links), (n, n)), directed=False)
    return pd.factorize(ids)[0]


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


def goes_with(labels: Ints, groups: Ints, cycle: int) -> NDArray[np.bool_]:
    """Whether each class is paired with its group: the nth with the nth, starting again after `cycle` of them."""
    return labels % cycle == groups % cycle


def skewed(split: NDArray[np.int8], labels: Categories, groups: Categories, data: DataConfig) -> NDArray[np.int8]:
    """FSCL's bias protocol (Park et al., 2022), on as many rows as it allows.

    The nth class goes with the nth group. If there are more of one, the other starts again from its first.
    """
    shape, result = (len(labels.names), len(groups.names)), np.full_like(split, UNUSED)
    if min(shape) < 2:
        raise UserError(
            "data.skew ties classes to groups, and needs two of each. Set data.sensitive, or unset it.",
            code="cannot-skew",
        )
    classes, members = np.indices(shape).reshape(2, -1)
    is_paired = goes_with(classes, members, min(shape))
    skewed_shares = np.where(is_paired, (data.skew or 1) * (~is_paired).sum() / is_paired.sum(), 1)
    order = generator(data.split_seed, Stream.SKEW).permutation(len(split))
    for part in Split:
        rows = order[split[order] == part]
        cells = [rows[(labels.codes[rows] == y) & (groups.codes[rows] == g)] for y, g in np.ndindex(shape)]
        shares = skewed_shares if part is Split.TRAIN else np.ones(len(cells))
        unit = int(min(len(cell) / share for cell, share in zip(cells, shares, strict=True)))
        if not unit:
            raise UserError(
                f"The {part.name.lower()} rows are too few in some cell of label and group. Lower data.skew, or merge "
                "rare classes or groups.",
                code="too-few-rows",
            )
        for cell, share in zip(cells, shares, strict=True):
            result[cell[: round(unit * share)]] = part
    return result
