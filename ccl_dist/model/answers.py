"""A stream's batches, put together in memory in the order of the inputs."""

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
    """[inputs, *shape], with NaN for those that were skipped."""
    (values,) = _gathered(stream, lambda x: [x]) or [np.empty((len(stream.names), *shape), np.float32)]
    if stream.skipped:
        values[list(stream.skipped)] = np.nan
    return values


def frame_of_answers(
    stream: BatchStream, predictor: Predictor, keep: Sequence[str], lists_errors: bool
) -> pd.DataFrame:
    kept = kept_columns(stream.table, keep, own=[stream.key, *predictor.columns, *[ERROR] * lists_errors])
    gathered = _gathered(stream, predictor.answers) or [np.empty(len(stream.names)) for _ in predictor.columns]
    answers: dict[str, Any] = dict(zip(predictor.columns, gathered, strict=True))
    if lists_errors:
        errors = pd.Series([stream.skipped.get(position) for position in range(len(stream.names))], dtype=object)
        answers = {name: _with_gaps(values, errors.notna()) for name, values in answers.items()} | {ERROR: errors}
    return pd.DataFrame({stream.key: stream.names} | kept | answers, copy=False)


def _gathered(stream: BatchStream, answer: Callable[[Matrix], list[NDArray[Any]]]) -> list[NDArray[Any]]:
    """Each array that `answer` gives, for all inputs. With no batch at all, there are none."""
    answered: Iterable[tuple[Any, list[NDArray[Any]]]] = ((positions, answer(x)) for positions, x in stream.batches)
    if (count := stream.count) is None:
        answered = list(answered)
        count = len(stream.names)
    wholes: list[NDArray[Any]] = []
    for positions, parts in answered:
        wholes = wholes or [np.empty((count, *part.shape[1:]), part.dtype) for part in parts]
        for whole, part in zip(wholes, parts, strict=True):
            whole[positions] = part
    return wholes


def _with_gaps(values: NDArray[Any], is_gap: pd.Series) -> pd.Series:
    return pd.Series(values, dtype="Int64" if values.dtype.kind == "i" else None).mask(is_gap)


def kept_columns(table: Table | None, names: Sequence[str], own: Sequence[str]) -> dict[str, Any]:
    """The input's columns of these `names`, for an output that has `own` columns besides."""
    kept = {}
    for name in names:
        if table is None:
            raise UserError(f"Images have no column {name!r} to keep. Give a sheet that names them.", code="no-column")
        if name in own:
            raise UserError(
                f"The output has a column {name!r} of its own. Rename yours to keep it.", code="repeated-column"
            )
        kept[name] = table[table.require(name, "to keep")].array.copy()
    return kept
