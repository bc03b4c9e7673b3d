"""Rows that may be copies of another, and so are no fresh evidence."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from ccl_dist.core.arrays import Ints, Mask
from ccl_dist.core.errors import UserError
from ccl_dist.tables.frames import holds_vectors, read_vectors
from ccl_dist.tables.ids import first_of_equals
from ccl_dist.tables.table import Table, is_called_a_row_number, matches

FEW_REPEATS = 0.02  # a share of a class's distinct rows. So few repeats change no bound, even if they are copies.


def combined(columns: Iterable[Any], codes: Ints | None = None) -> Ints:
    """Return numbers [rows] that are equal for rows which are alike in all `columns`, and in `codes`."""
    keys = None if codes is None else codes.astype(np.uint64)
    for column in columns:
        numbered, values = pd.factorize(column, use_na_sentinel=False)
        keys = numbered.astype(np.uint64) if keys is None else pd.util.hash_array(keys) + numbered.astype(np.uint64)
        if len(values) > len(keys) / 50 and len(pd.unique(keys)) == len(keys):  # no further column can matter
            break
    return np.zeros(0, np.int64) if keys is None else pd.factorize(keys)[0]


def comparable(table: Table, columns: Sequence[str]) -> Iterator[Any]:
    """Yield the columns by which rows are compared. What may number the rows is left out: it would hide copies."""
    for column in columns:
        with suppress(UserError):
            cells = table[column]
            if holds_vectors(cells):
                yield np.array([hash(row.tobytes()) for row in read_vectors(table, column)])
            elif not (_may_number_rows(table, column) and cells.astype(str).is_unique):
                yield cells.astype(str) if cells.dtype == object else cells


def _may_number_rows(table: Table, column: str) -> bool:
    first_cells = table.head(100).text(column)
    are_different_counts = matches(first_cells, r"\d+(\.0)?").all() and len(first_cells.unique()) == len(first_cells)
    return is_called_a_row_number(column) or bool(are_different_counts)


def possible_originals(columns: Callable[[], Iterable[Any]], classes: Ints, whole_rows: Ints | None = None) -> Ints:
    """Return for each row the first row that it may be a copy of, or else the row itself.

    Where rows are equal by chance, nearly equal rows are common too. Copying makes no such rows. So a class may have
    copies if clearly more of its rows recur than have a twin with the next value in some column. Each call of `columns`
    yields the columns as arrays [rows]. `whole_rows` are keys of inputs that have no columns, such as texts.
    """
    rows = np.arange(len(classes))
    keys = combined(columns(), combined([classes], whole_rows))
    originals = first_of_equals(keys)
    distinct = np.flatnonzero(originals == rows)
    count_by_class = partial(np.bincount, classes[distinct])
    sizes = count_by_class(np.ones(len(distinct)))
    recurring = count_by_class(np.bincount(keys)[keys[distinct]] > 1)
    if (recurring <= FEW_REPEATS * sizes).all():
        return rows
    codes = [pd.factorize(cells, sort=True, use_na_sentinel=False)[0][distinct] for cells in (*columns(), classes)]
    twins = _with_a_twin(codes, None if whole_rows is None else whole_rows[distinct])
    by_chance = np.max([count_by_class(has_twin) for has_twin in twins], axis=0)
    excess = recurring - by_chance
    allowance = np.minimum(by_chance, sizes - recurring)
    has_copies = (excess > FEW_REPEATS * sizes) & (excess > allowance + 3 * np.sqrt(2 * by_chance) + 2)
    return np.where(has_copies[classes], originals, rows)


def _with_a_twin(codes: list[Ints], whole_rows: Ints | None) -> Iterator[Mask]:
    """Yield for each column whether each row has a twin: a row that differs only by the next value in that column."""

    def hashed(values: Ints, column: int) -> Any:
        return pd.util.hash_array(values * (len(codes) + 1) + column + 1)

    total = sum(hashed(values, column) for column, values in enumerate(codes))
    total = total if whole_rows is None else total + hashed(whole_rows, len(codes))
    for column, values in enumerate(codes):  # `^ 1` swaps the codes 0 and 1, 2 and 3, and so on
        yield np.isin(total - hashed(values, column) + hashed(values ^ 1, column), total)
