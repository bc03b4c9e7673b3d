"""Which rows train, validate and test. It depends on `data.split_seed`, never on labels or groups."""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ccl_dist.core.arrays import Ints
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


def read_split(table: Table, column: str) -> NDArray[np.int8]:
    split = table.text(column).to_pandas().str.lower().map(SPLIT_WORDS)
    if split.isna().any():
        first = int(split.isna().argmax())
        raise UserError(
            f"{table.where(first)}: {table.cell(column, first)!r} in {column!r} must be train, val or test."
        )
    return split.to_numpy(np.int8)


def read_ids(table: Table, column: str) -> Ints:
    """A number for each distinct id. A row without an id stands alone."""
    text = table.text(column)
    ids, distinct = pd.factorize(text.to_pandas().str.lower().str.removesuffix(".0"))
    absent = is_missing(text, table.conventions)
    return np.where(absent, len(distinct) + absent.cumsum(), ids)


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


def draw_split(ids: Ints, given: NDArray[np.int8] | None, data: DataConfig) -> NDArray[np.int8]:
    """Complete the `given` split: whichever of test and validation it lacks comes out of its training rows."""
    if not data.holds_rows_out:
        return np.full(len(ids), Split.TRAIN, np.int8)
    if data.fold and given is not None and (given == Split.TEST).any():
        raise UserError("Folds cannot move a test set that the data itself names. Drop --folds, or set data.fold=0.")
    split = np.zeros(len(ids), np.int8) if given is None else given.copy()
    for held_out, fraction, fold in ((Split.TEST, data.test_fraction, data.fold), (Split.VAL, data.val_fraction, 0)):
        if not (split == held_out).any():
            train = split == Split.TRAIN
            sizes = np.bincount(ids[train], minlength=ids.max() + 1)
            order = generator(data.split_seed, Stream.SPLIT, held_out).permutation(len(sizes))
            before = sizes[order].cumsum() - sizes[order]
            start, stop = (round(end * fraction * train.sum()) for end in (fold, fold + 1))
            split[train & np.isin(ids, order[(start <= before) & (before < stop)])] = held_out
    return split


def refuse_straddling(table: Table, column: str, ids: Ints, split: NDArray[np.int8]) -> None:
    _, first, inverse = np.unique(ids, return_index=True, return_inverse=True)
    if (strays := np.flatnonzero(split != split[first[inverse]])).size:
        raise UserError(
            f"{table.where(strays[0])}: {column} {table.cell(column, strays[0])!r} is in two splits. Move its rows "
            "into one, or unset data.split_column or data.id_column."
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
        raise UserError("data.skew ties classes to groups, and needs two of each. Set data.sensitive, or unset it.")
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
                "rare classes or groups."
            )
        for cell, share in zip(cells, shares, strict=True):
            result[cell[: round(unit * share)]] = part
    return result
