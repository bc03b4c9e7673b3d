"""Ids number the rows, so that those which belong together, such as one person's, have the same number."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ccl_dist.core.arrays import Ints, Mask
from ccl_dist.tables.table import Table, is_missing


def read_ids(table: Table, column: str) -> Ints:
    """Number the distinct ids in the column. A row without an id stands alone."""
    ids, distinct = pd.factorize(plain_words(table, column))
    absent = is_missing(table.text(column), table.conventions)
    return np.where(absent, len(distinct) + absent.cumsum(), ids)


def plain_words(table: Table, column: str) -> pd.Series:
    """Return the cells in lower case and without a final `.0`, since a spreadsheet may change both."""
    return table.text(column).to_pandas().str.lower().str.removesuffix(".0")


def join_ids(keys: Sequence[Ints], n: int) -> Ints:
    """Number the sets of rows that any of `keys` [n] ties together, in order of first appearance."""
    if not keys:
        return np.arange(n)
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    # Each row is linked to the first row that shares a key with it.
    rows = np.tile(np.arange(n), len(keys))
    firsts = np.concatenate([first_of_equals(key) for key in keys])
    links = coo_array((np.ones(len(rows), bool), (rows, firsts)), (n, n))
    _, ids = connected_components(links, directed=False)
    return pd.factorize(ids)[0]


def first_of_equals(keys: Ints) -> Ints:
    """Return for each row the first row that has the same key."""
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return first[inverse]


def is_first_of_person(ids: Ints) -> Mask:
    return ~pd.Series(ids).duplicated().to_numpy()
