"""Give each row a random point in [0, 1), from which its split follows.

A point depends only on the row's own key and the seed, so a row keeps its split when other rows are added.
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


def split_points(table: Table, images: Images | None, screened: Screened, data: DataConfig) -> Floats:
    """Return the point of each row, as [rows].

    A row's key is its person, or else its image. A row of a table has only its place, which appending does not change.
    """
    ids = screened.ids
    tied_by = screened.people.tied_by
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
    names = pd.util.hash_array(plain_words(table, column).to_numpy(object))
    keys = least_of_id(np.where(is_person, names, nobody), ids)
    return keys, keys != nobody


def least_of_id(values: Any, ids: Ints) -> Any:
    """For each row, the least of the `values` of all rows with its id."""
    least = np.full(ids.max(initial=0) + 1, values.max(initial=0))
    np.minimum.at(least, ids, values)
    return least[ids]
