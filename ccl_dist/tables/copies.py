"""Rows that are no fresh evidence: those that may be copies of another, and those that were made up from two others."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from ccl_dist.core.arrays import Ints, Mask, Matrix
from ccl_dist.core.errors import UserError
from ccl_dist.tables.frames import holds_vectors, read_vectors
from ccl_dist.tables.ids import first_of_equals
from ccl_dist.tables.table import Table, is_called_a_row_number

FEW_REPEATS = 0.02  # a share of a class's distinct rows. So few repeats change no bound, even if they are copies.
NEIGHBOURS = 20  # a row is tested for lying between any two of so many nearest rows
TRIED_ROWS = 200  # so many rows are tested
SEARCHED_ROWS = 20_000  # their neighbours are sought among so many
MAX_AMOUNTS = 128  # the most columns in which rows are compared
STRAIGHT = 1e-4  # how far, in radians, three rows may bend and still lie on a line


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
    """Yield the columns by which rows are compared. Row numbers are left out, since they would hide copies."""
    for column in columns:
        with suppress(UserError):
            cells = table[column]
            if holds_vectors(cells):
                yield np.array([hash(row.tobytes()) for row in read_vectors(table, column)])
            elif not (is_called_a_row_number(column) and cells.astype(str).is_unique):
                yield cells.astype(str) if cells.dtype == object else cells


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


def share_made_up(amounts: Matrix) -> float:
    """Return the share of the rows [n, columns] that lie on a straight line between two others, as those of SMOTE do.

    Rows that lie on a grid, follow a curve or differ in one column alone are in line too, and do not count.
    """
    rng = np.random.default_rng(0)
    x = np.unique(rng.permutation(amounts[~np.isnan(amounts).any(axis=1)])[:SEARCHED_ROWS], axis=0).astype(float)
    if len(x) <= NEIGHBOURS or x.shape[1] < 2:
        return 0.0
    tried = rng.permutation(x)[:TRIED_ROWS]
    # The squared distances lack each tried row's own length, which does not change their order.
    nearest = (np.square(x).sum(axis=1) - 2 * tried @ x.T).argpartition(range(NEIGHBOURS + 1), axis=1)
    steps = x[nearest[:, 1 : NEIGHBOURS + 1]] - tried[:, None]  # [tried, neighbours, columns]
    lengths = np.linalg.norm(steps, axis=2).clip(1e-300)
    cosines = steps @ steps.transpose(0, 2, 1) / lengths[:, :, None] / lengths[:, None]  # for each two neighbours

    # On a grid, a row divides the line between two others at a simple fraction, such as 1/2 or 2/3.
    fraction = lengths[:, :, None] / (lengths[:, :, None] + lengths[:, None])
    multiples = fraction[..., None] * np.arange(2, 25)
    is_on_a_grid = (np.abs(multiples - multiples.round()) < 1e-3).any(axis=-1)
    is_oblique = np.count_nonzero(steps, axis=2) > 1
    are_oblique = is_oblique[:, :, None] & is_oblique[:, None]
    is_between = ((cosines < -np.cos(STRAIGHT)) & are_oblique & ~is_on_a_grid).any(axis=(1, 2))
    is_on_a_curve = (np.abs(cosines) > 0.99).all(axis=(1, 2))
    return float((is_between & ~is_on_a_curve).mean())


def fine_amounts(columns: Iterable[Any]) -> Matrix | None:
    """Stack the numeric columns and embedding entries that have many different values, or return None if none has."""
    parts = []
    for column in columns:
        for values in np.atleast_2d(column.T)[:MAX_AMOUNTS]:
            sample = values[:: 1 + len(values) // 2000]
            if len(np.unique(sample)) > len(sample) / 5:
                parts.append(values)
    return np.stack(parts[:MAX_AMOUNTS], axis=1) if parts else None
