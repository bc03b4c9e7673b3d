"""Columns whose cells are embeddings: lists of numbers, all of one length."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.lib.format import open_memmap
from numpy.typing import NDArray

from ccl_dist.data.tables.table import Table
from ccl_dist.errors import UserError

EMBEDDING = "embedding"
"""The name of the column that an array of embeddings becomes."""


def holds_vectors(cells: pd.Series) -> bool:
    if cells.dtype != object and not isinstance(cells.dtype, pd.ArrowDtype):
        return False
    first = next((cell for cell in cells if cell is not None and cell is not pd.NA), None)
    return isinstance(first, np.ndarray | list | tuple) and np.asarray(first).dtype.kind in "fiub"


def read_vectors(table: Table, column: str, length: int | None = None) -> NDArray[np.float32]:
    """[rows, length]. The first row gives the `length`, unless a model does."""
    cells = list(table[column])
    length = np.size(cells[0]) if length is None else length
    vectors = np.empty((len(cells), length), np.float32)
    for row, cell in enumerate(cells):
        if np.shape(cell) != (length,):
            raise UserError(f"{table.where(row)}: {column!r} must hold {length} numbers in every row. Fill it in.")
        vectors[row] = cell
    if not (finite := np.isfinite(vectors).all(axis=1)).all():
        raise UserError(f"{table.where(int(finite.argmin()))}: {column!r} is not finite. Check the model that made it.")
    return vectors


def column_of_vectors(array: NDArray[Any], origin: object) -> pd.Series:
    """Each cell is a view of one row of array [rows, length]."""
    if array.ndim != 2 or array.dtype.kind not in "fiub" or not array.shape[1]:
        raise UserError(f"{origin} holds {array.dtype} {list(array.shape)}, and must be numbers [rows, length].")
    return pd.Series(list(np.asarray(array)), dtype=object)


def open_array(path: Path) -> NDArray[Any]:
    try:
        return open_memmap(path, mode="r")  # it cannot hold objects, so nothing is unpickled
    except (OSError, ValueError) as error:
        raise UserError(f"{path} is not a .npy file of numbers ({error}). Write it with numpy.save.") from error
