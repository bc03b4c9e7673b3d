"""Ids number the rows, so that those which belong together, such as one person's, have the same number."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ccl_dist.core.arrays import Ints
from ccl_dist.tables.table import Table, is_missing


def read_ids(table: Table, column: str) -> Ints:
    """A number for each distinct id. A row without an id stands alone."""
    ids, distinct = pd.factorize(plain_words(table, column))
    absent = is_missing(table.text(column), table.conventions)
    return np.where(absent, len(distinct) + absent.cumsum(), ids)


def plain_words(table: Table, column: str) -> pd.Series:
    """A spreadsheet may change their case, and save 7 as 7.0."""
    return table.text(column).to_pandas().str.lower().str.removesuffix(".0")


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
