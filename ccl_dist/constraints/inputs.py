"""The X of a user's own estimator. It may hold what we cannot read, so we check what we can, and change little."""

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

MAX_SPARSE_COLUMNS = 200  # the fullest, among which any copy of an attribute or a label would be


def indexable(X: Any) -> Any:
    if sparse.issparse(X):
        return X.tocsr()
    if hasattr(X, "column_names"):  # Arrow's table, which scikit-learn's own estimators take as a frame
        return X.to_pandas()
    return X if hasattr(X, "shape") or isinstance(X, list) else np.asarray(X)


def readable_table(X: Any, names: Sequence[str] | None = None) -> Table:
    """Columns without a name of text are x0, x1 and so on. Of a sparse X it has those `names`, or the fullest."""
    if sparse.issparse(X):
        fullest = np.sort(np.argsort(-np.bincount(X.indices, minlength=X.shape[1]))[:MAX_SPARSE_COLUMNS])
        chosen = fullest if names is None else [position for name in names if (position := int(name[1:])) < X.shape[1]]
        return table_of(pd.DataFrame(X[:, chosen].toarray(), columns=chosen).add_prefix("x"))
    frame = X.to_pandas() if hasattr(X, "to_pandas") else X
    with suppress(ValueError):
        if isinstance(frame, pd.DataFrame) and all(isinstance(name, str) for name in frame.columns):
            return table_of(frame.loc[:, ~frame.columns.duplicated()])
        if isinstance(frame, pd.DataFrame):
            return table_of(frame.set_axis(range(frame.shape[1]), axis=1).add_prefix("x"))
        return table_of(np.array(frame, object) if isinstance(frame, list) else np.asarray(frame))
    return table_of(pd.DataFrame(index=range(len(X))))


def readable_columns(table: Table, ids: np.ndarray) -> InputColumns:
    verdicts, everyone = [], np.ones(len(table), bool)
    inference = Inference(table, everyone, ids=ids)
    for column in table.columns:
        with suppress(UserError):
            verdicts.append(inference.verdict(column))
    values = [each.values for each in verdicts if each.feature]
    return InputColumns([], preprocessing_of(verdicts, everyone, DataConfig(), ids), values)


def row_keys(X: Any) -> np.ndarray:
    """For an X that is no table, such as texts or images: something [rows] that is equal for equal rows."""
    if sparse.issparse(X):
        return X @ np.random.default_rng(0).random(X.shape[1])
    return np.array([hash(row.tobytes() if isinstance(row, np.ndarray) else repr(row)) for row in X])


def constants_for(X: Any, table: Table, columns: Sequence[str]) -> dict[int, Any]:
    """By each column's position in X, a value of its type. That of a person is nobody's own."""
    constants = {}
    for column in columns:
        cells = table[column]
        commonest = cells.value_counts()
        is_shared = commonest.iloc[0] > 0.05 * len(cells) or cells.dtype == "category"
        position = int(column[1:]) if sparse.issparse(X) else table.columns.index(column)
        constants[position] = commonest.index[0] if is_shared else type(commonest.index[0])()
    return constants


def blanked(X: Any, constants: Mapping[int, Any]) -> Any:
    """X in the form that the estimator expects, with nothing to read in those columns."""
    if not constants:
        return X
    if sparse.issparse(X):
        is_kept = ~np.isin(np.arange(X.shape[1]), list(constants))
        return (X @ sparse.diags_array(is_kept, dtype=X.dtype)).tocsr()
    if hasattr(X, "to_pandas") or isinstance(X, pd.DataFrame):
        X = X.to_pandas() if hasattr(X, "to_pandas") else X.copy()
        for position, value in constants.items():
            dtype = X.dtypes.iloc[position]
            is_foreign = dtype == "category" and value not in dtype.categories
            X.isetitem(position, pd.Series(value, X.index, "category" if is_foreign else dtype))
        return X
    X = np.array(X, object if isinstance(X, list) else None)
    X[:, list(constants)] = list(constants.values())
    return X
