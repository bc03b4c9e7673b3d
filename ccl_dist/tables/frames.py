"""Frames, arrays and lists, as callers in Python pass them, and columns whose cells are embeddings."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ccl_dist.core.errors import UserError
from ccl_dist.tables.numbers import require_numbers
from ccl_dist.tables.table import Table

EMBEDDING = "embedding"
"""The name of the column that an array of embeddings becomes."""
EMBEDDING_WIDTH = 64  # fewer columns are never taken for an embedding


def table_of(inputs: pd.DataFrame | np.ndarray) -> Table:
    """Wrap a frame or an array. The columns of an array are called x0, x1 and so on."""
    if isinstance(inputs, pd.DataFrame):
        return Table.of_frame(inputs, "the DataFrame")
    if inputs.ndim != 2:
        raise UserError(f"The array has shape {inputs.shape}, and must be [rows, columns].", code="bad-shape")
    return Table.of_frame(pd.DataFrame(inputs, copy=False).add_prefix("x"), "the array")


def table_of_embeddings(array: np.ndarray, column: str = EMBEDDING, origin: str = "the array") -> Table:
    return Table.of_frame(column_of_vectors(array, origin).to_frame(column), origin)


def are_embeddings(x: pd.DataFrame | np.ndarray) -> bool:
    """Guess whether x holds embeddings: many columns on one scale, each with fractions and with no missing value."""
    kinds = {dtype.kind for dtype in (x.dtypes if isinstance(x, pd.DataFrame) else [x.dtype])}
    if kinds != {"f"} or x.shape[1] < EMBEDDING_WIDTH or pd.isna(x).any(axis=None):
        return False
    sample = np.asarray(x[:1000], float)
    spreads = sample.std(axis=0)
    all_have_fractions = (sample != sample.round()).any(axis=0).all()
    return bool(all_have_fractions and spreads.max() < 100 * np.median(spreads))


def numbered_columns(table: Table) -> list[str]:
    """Return the largest family of columns such as e0, e1 and e2, in which a table may hold embeddings."""
    families = defaultdict(list)
    for column in table.columns:
        if column[-1:].isdecimal():
            families[column.rstrip("0123456789")].append(column)
    return max((family for family in families.values() if len(family) > 1), key=len, default=[])


def with_embedding(table: Table, parts: Sequence[str]) -> Table:
    """Add a column of embeddings, made of the columns `parts`. The table must still have all its source's rows."""
    numbers = np.stack([require_numbers(table, part, "Correct it.").astype(np.float32) for part in parts], axis=1)
    return replace(table.with_column(EMBEDDING, column_of_vectors(numbers, table.origin)), embedding_parts=tuple(parts))


def attribute_columns(values: Any, name: str) -> dict[str, Any]:
    """Return the attributes by name. `values` is one attribute [n], or a DataFrame, dict or array [n, k] of several."""
    values = values.to_pandas() if hasattr(values, "to_pandas") else values  # Arrow's and Polars's
    if isinstance(values, pd.DataFrame | dict):
        names = [str(label) for label, _ in values.items()]
        twice = [label for label in names if names.count(label) > 1]
        if twice:
            raise UserError(f"{name} has two columns named {twice[0]!r}. Rename one.", code="repeated-column")
        return {str(label): column for label, column in values.items()}
    if np.ndim(values) == 2:
        return {f"{name}{number}": column for number, column in enumerate(np.asarray(values, dtype=object).T, start=1)}
    return {name: values}


def frame_of(columns: Mapping[str, Any]) -> pd.DataFrame:
    """Put arguments that have one value for each row side by side, matching them by position."""
    refuse_other_orders(columns)
    series = {name: _series(values, name) for name, values in columns.items()}
    lengths = {len(values) for values in series.values()}
    if len(lengths) > 1 or not any(lengths):
        counts = ", ".join(f"{name} has {len(values):,}" for name, values in series.items())
        raise UserError(f"The arguments need the same number of rows, one at least: {counts}.", code="row-counts")
    return pd.DataFrame(series)


def refuse_other_orders(arguments: Mapping[str, Any]) -> None:
    """Refuse two indexes with the same labels in different orders, which leave open which rows belong together."""
    indexed = []
    for name, argument in arguments.items():
        columns = argument.values() if isinstance(argument, Mapping) else [argument]
        indexed += [(name, column.index) for column in columns if isinstance(column, pd.Series | pd.DataFrame)]
    for position, (name, index) in enumerate(indexed):
        for other_name, other in indexed[:position]:
            if len(index) == len(other) and not index.equals(other) and index.isin(other).all():
                raise UserError(
                    f"{other_name} and {name} have the same index labels in different orders. Match them by label with "
                    ".loc or .reindex, or by position with .to_numpy().",
                    code="other-order",
                )


def _series(values: Any, name: str) -> pd.Series:
    if isinstance(values, pd.Series):
        return values.reset_index(drop=True)
    if isinstance(values, pd.api.extensions.ExtensionArray):
        return pd.Series(values)
    array = np.asarray(values, dtype=object if isinstance(values, list | tuple) else None)
    if array.ndim != 1 and array.shape[1:] != (1,):
        raise UserError(f"{name} has shape {array.shape}, and must have one value for each row.", code="bad-shape")
    return pd.Series(array.ravel())


def holds_vectors(cells: pd.Series) -> bool:
    if cells.dtype != object and not isinstance(cells.dtype, pd.ArrowDtype):
        return False
    first = next((cell for cell in cells if cell is not None and cell is not pd.NA), None)
    return isinstance(first, np.ndarray | list | tuple) and np.asarray(first).dtype.kind in "fiub"


def read_vectors(table: Table, column: str, length: int | None = None) -> NDArray[np.float32]:
    """Read a column of embeddings as [rows, length]. By default the first row gives the `length`."""
    cells = list(table[column])
    length = np.size(cells[0]) if length is None else length
    vectors = np.empty((len(cells), length), np.float32)
    for row, cell in enumerate(cells):
        if np.shape(cell) != (length,):
            raise UserError(
                f"{table.where(row)}: {column!r} must hold {length} numbers in every row. Fill it in.",
                code="uneven-embeddings",
            )
        vectors[row] = cell
    finite = np.isfinite(vectors).all(axis=1)
    if not finite.all():
        raise UserError(
            f"{table.where(int(finite.argmin()))}: {column!r} is not finite. Check the model that made it.",
            code="not-finite",
        )
    return vectors


def column_of_vectors(array: NDArray[Any], origin: object) -> pd.Series:
    """Return a column whose cells are views of the rows of array [rows, length]."""
    if array.ndim != 2 or array.dtype.kind not in "fiub" or not array.shape[1]:
        raise UserError(
            f"{origin} holds {array.dtype} {list(array.shape)}, and must be numbers [rows, length].", code="bad-shape"
        )
    return pd.Series(list(np.asarray(array)), dtype=object)
