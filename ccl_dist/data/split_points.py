"""Give each row a random point in [0, 1), from which its split follows.

`tables.splits.draw_split` gives each part of the split a stretch of [0, 1). A point depends only on the seed and on the
row's key, a 64-bit number for its person, its image or its place. So a row keeps its split when other rows are added.

`ids` [rows] are equal for rows that must stay in one part, such as one person's. Those rows get the same point.
"""

from typing import Any

import numpy as np
import pandas as pd

from ccl_dist.core.arrays import Floats, Ints, Keys, Mask
from ccl_dist.core.config import DataConfig
from ccl_dist.core.seeds import Stream, generator
from ccl_dist.data.dataset import Images, keys_of
from ccl_dist.tables.ids import plain_words, read_ids
from ccl_dist.tables.screening import Screened
from ccl_dist.tables.table import Table, is_missing

BLOCK = 100
"""So many consecutive rows of a table have their points spread evenly over [0, 1)."""


def split_points(table: Table, images: Images | None, screened: Screened, data: DataConfig) -> Floats:
    """Return the point of each row, as [rows].

    A row's key is its person, or else its image. A row of a table has only its place, which appending does not change.
    """
    ids = screened.ids
    tied_by = screened.people.tied_by  # the columns by which screening has told people apart, with the coarsest last
    if images is None:
        points = points_by_place(least_of_id(table.rows, ids), data.split_seed)
    else:
        points = points_by_key(least_of_id(keys_of(images), ids), data.split_seed)
    if not data.id_column and not tied_by:
        return points
    column = table.require(data.id_column, "data.id_column") if data.id_column else tied_by[-1]
    keys, has_person = keys_of_people(table, column, ids)
    return np.where(has_person, points_by_key(keys, data.split_seed), points)


def points_by_key(keys: Keys, seed: int) -> Floats:
    """Return a random point in [0, 1) for each key. A row's split is the stretch on which its point lies."""
    salt = generator(seed, Stream.SPLIT).integers(2**64, dtype=np.uint64)
    return (pd.util.hash_array(keys ^ salt) >> 11) / 2**53  # a float holds 53 of the hash's 64 bits


def points_by_place(rows: Ints, seed: int) -> Floats:
    """Return a random point in [0, 1) for each of a table's `rows`, which are places in the source.

    Each block of a hundred consecutive rows has one point in each hundredth, so the shares of the split are exact.
    """
    n_blocks = rows.max(initial=0) // BLOCK + 1
    places = np.arange(n_blocks * BLOCK, dtype=np.uint64)
    # A slot is a hundredth of [0, 1). Sorting random numbers shuffles the slots 0 to 99 among each block's places.
    slots = points_by_key(places, seed).reshape(-1, BLOCK).argsort(axis=1).ravel()
    within_slot = points_by_key(~places[rows], seed)  # inverting the bits gives other keys, and so independent points
    return (slots[rows] + within_slot) / BLOCK


def keys_of_people(table: Table, column: str, ids: Ints) -> tuple[Keys, Mask]:
    """Return a key of each row's person, and whether the row has a person.

    The person is the one that `column` names in that row, or in a row with the same id. A blank names nobody, and nor
    does a placeholder such as `unknown`, which shows in that its rows have not all been given one id.
    """
    nobody = np.uint64(2**64 - 1)
    name_codes = read_ids(table, column)  # [rows]: equal for rows with the same name in the column
    rows_with_same_name = np.bincount(name_codes)[name_codes]
    rows_with_same_id = np.bincount(ids)[ids]
    is_person = rows_with_same_name <= rows_with_same_id
    is_person &= ~is_missing(table.text(column), table.conventions)
    name_hashes = pd.util.hash_array(plain_words(table, column).to_numpy(object))
    keys = least_of_id(np.where(is_person, name_hashes, nobody), ids)  # `nobody` is the greatest, so any name wins
    return keys, keys != nobody


def least_of_id(values: Any, ids: Ints) -> Any:
    """Return, for each row, the least of the `values` of all rows with its id."""
    least = np.full(ids.max(initial=0) + 1, values.max(initial=0))
    np.minimum.at(least, ids, values)
    return least[ids]
