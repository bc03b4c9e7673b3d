"""The X of a user's own estimator. It may hold what we cannot read, so we check what we can, and change little.

The estimator may expect every column. So one that must be no input is not dropped, but blanked: filled with a constant.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from ccl_dist.core.config import DataConfig
from ccl_dist.core.errors import UserError
from ccl_dist.tables.columns import InputColumns, preprocessing_of
from ccl_dist.tables.frames import table_of
from ccl_dist.tables.inference import Inference
from ccl_dist.tables.table import Table

MAX_SPARSE_COLUMNS = 200  # only the fullest columns are checked: any copy of an attribute or a label is among them


def indexable(X: Any) -> Any:
    """Return X in a form from which rows can be taken by position."""
    if sparse.issparse(X):
        return X.tocsr()
    if hasattr(X, "column_names"):  # Arrow's table, which scikit-learn's own estimators take as a frame
        return X.to_pandas()
    return X if hasattr(X, "shape") or isinstance(X, list) else np.asarray(X)


def readable_table(X: Any, names: Sequence[str] | None = None) -> Table:
    """Return as much of X as we can read as a table, which may be no column at all.

    Columns without a name of text are x0, x1 and so on. A sparse X gives the columns in `names`, or else its fullest.
    """
    if sparse.issparse(X):
        return _sparse_table(X, names)
    frame = X.to_pandas() if hasattr(X, "to_pandas") else X
    with suppress(ValueError):
        if isinstance(frame, pd.DataFrame) and all(isinstance(name, str) for name in frame.columns):
            return table_of(frame.loc[:, ~frame.columns.duplicated()])
        if isinstance(frame, pd.DataFrame):
            return table_of(frame.set_axis(range(frame.shape[1]), axis=1).add_prefix("x"))
        return table_of(np.array(frame, object) if isinstance(frame, list) else np.asarray(frame))
    return table_of(pd.DataFrame(index=range(len(X))))


def _sparse_table(X: Any, names: Sequence[str] | None) -> Table:
    n_columns = X.shape[1]
    if names is None:
        filled = np.bincount(X.indices, minlength=n_columns)  # [columns]: the stored values in each, since X is CSR
        chosen = np.sort(np.argsort(-filled)[:MAX_SPARSE_COLUMNS]).tolist()
    else:
        positions = [_position(name) for name in names]
        chosen = [position for position in positions if position < n_columns]
    return table_of(pd.DataFrame(X[:, chosen].toarray(), columns=chosen).add_prefix("x"))


def _position(name: str) -> int:
    """Return the position of a column with a name such as x12."""
    return int(name[1:])


def readable_columns(table: Table, ids: np.ndarray) -> InputColumns:
    """Parse the table's columns for the data checks, and skip any that we would refuse as inputs.

    `ids` [rows] are equal for one person's rows.
    """
    everyone = np.ones(len(table), bool)
    inference = Inference(table, everyone, ids=ids)
    verdicts = []  # each has a column's inferred type as its `feature`, or None if it is no input, and its `values`
    for column in table.columns:
        with suppress(UserError):
            verdicts.append(inference.verdict(column))
    values = [verdict.values for verdict in verdicts if verdict.feature]
    preprocessing = preprocessing_of(verdicts, everyone, DataConfig(), ids)
    return InputColumns(uses=[], preprocessing=preprocessing, values=values)


def row_keys(X: Any) -> np.ndarray:
    """Return keys [rows] that are equal for equal rows, of an X that is no table, such as texts or images."""
    if sparse.issparse(X):
        return X @ np.random.default_rng(0).random(X.shape[1])  # a random projection serves as a hash
    return np.array([hash(row.tobytes() if isinstance(row, np.ndarray) else repr(row)) for row in X])


def constants_for(X: Any, table: Table, columns: Sequence[str]) -> dict[int, Any]:
    """Choose the constant that blanks each of `columns`, and return them by their positions in X.

    It is the commonest value, if many rows share that or the column is categorical. Otherwise the value could be one
    person's id, so the empty value of its type is taken, such as 0 or "".
    """
    constants = {}
    for column in columns:
        values = table[column]
        counts = values.value_counts()
        commonest = counts.index[0]
        is_shared = counts.iloc[0] > 0.05 * len(values) or values.dtype == "category"
        position = _position(column) if sparse.issparse(X) else table.columns.index(column)
        constants[position] = commonest if is_shared else type(commonest)()
    return constants


def blanked(X: Any, constants: Mapping[int, Any]) -> Any:
    """Return X with some columns overwritten by their `constants`, which are keyed by position. X is not changed.

    A sparse X gets zeros instead.
    """
    if not constants:
        return X
    if sparse.issparse(X):
        is_kept = ~np.isin(np.arange(X.shape[1]), list(constants))
        return (X @ sparse.diags_array(is_kept, dtype=X.dtype)).tocsr()
    if hasattr(X, "to_pandas") or isinstance(X, pd.DataFrame):
        X = X.to_pandas() if hasattr(X, "to_pandas") else X.copy()
        for position, value in constants.items():
            dtype = X.dtypes.iloc[position]
            is_new_category = dtype == "category" and value not in dtype.categories
            X.isetitem(position, pd.Series(value, X.index, "category" if is_new_category else dtype))
        return X
    X = np.array(X, object if isinstance(X, list) else None)
    X[:, list(constants)] = list(constants.values())
    return X
