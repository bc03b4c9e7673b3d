"""A stream's batches, put together in memory in the order of the inputs.

A stream yields each batch with the positions of its inputs, in any order, and leaves out images that were skipped. The
answers are the columns that a model's last stage computes, such as `prediction` and `score`.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ccl_dist.core.arrays import Matrix
from ccl_dist.core.errors import UserError
from ccl_dist.model.stage import BatchStream, Predictor
from ccl_dist.tables.table import Table

ERROR = "error"


def in_order(stream: BatchStream, shape: tuple[int, ...]) -> Matrix:
    """Read the stream into one array [inputs, *shape], with NaN for the inputs that were skipped."""
    arrays = _gathered(stream, lambda x: [x])
    values = arrays[0] if arrays else np.empty((len(stream.names), *shape), np.float32)
    if stream.skipped:
        values[list(stream.skipped)] = np.nan
    return values


def frame_of_answers(
    stream: BatchStream, predictor: Predictor, keep: Sequence[str], lists_errors: bool
) -> pd.DataFrame:
    """Read a stream of embeddings into the DataFrame of `Model.predict`. `lists_errors` adds the column `error`."""
    output_columns = [stream.key, *predictor.columns]
    if lists_errors:
        output_columns.append(ERROR)
    kept = kept_columns(stream.table, keep, output_columns)
    gathered = _gathered(stream, predictor.answers) or [np.empty(len(stream.names)) for _ in predictor.columns]
    answers: dict[str, Any] = dict(zip(predictor.columns, gathered, strict=True))
    if lists_errors:
        errors = pd.Series([stream.skipped.get(position) for position in range(len(stream.names))], dtype=object)
        answers = {name: _with_gaps(values, errors.notna()) for name, values in answers.items()} | {ERROR: errors}
    return pd.DataFrame({stream.key: stream.names} | kept | answers, copy=False)


def _gathered(stream: BatchStream, answer: Callable[[Matrix], list[NDArray[Any]]]) -> list[NDArray[Any]]:
    """Apply `answer` to every batch, and join each of its arrays [n, ...] into one [inputs, ...].

    The entries of skipped inputs are left uninitialised. With no batch, return no arrays.
    """
    answered: Iterable[tuple[Any, list[NDArray[Any]]]] = ((positions, answer(x)) for positions, x in stream.batches)
    count = stream.count
    if count is None:  # a generator's inputs are counted by reading them
        answered = list(answered)
        count = len(stream.names)
    wholes: list[NDArray[Any]] = []
    for positions, parts in answered:
        if not wholes:
            wholes = [np.empty((count, *part.shape[1:]), part.dtype) for part in parts]
        for whole, part in zip(wholes, parts, strict=True):
            whole[positions] = part
    return wholes


def _with_gaps(values: NDArray[Any], is_gap: pd.Series) -> pd.Series:
    """Blank the values of the skipped rows. Integers stay integers."""
    return pd.Series(values, dtype="Int64" if values.dtype.kind == "i" else None).mask(is_gap)


def kept_columns(table: Table | None, names: Sequence[str], output_columns: Sequence[str]) -> dict[str, Any]:
    """Copy the input's columns of these `names`. Refuse a name that is also among the `output_columns`."""
    kept = {}
    for name in names:
        if table is None:
            raise UserError(f"Images have no column {name!r} to keep. Give a sheet that names them.", code="no-column")
        if name in output_columns:
            raise UserError(
                f"The output has a column {name!r} of its own. Rename yours to keep it.", code="repeated-column"
            )
        kept[name] = table[table.require(name, "to keep")].array.copy()
    return kept
