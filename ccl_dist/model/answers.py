"""A stream's batches, put together in the order of the inputs: in memory, or in a .npy file."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ccl_dist.core.arrays import Matrix
from ccl_dist.core.console import log
from ccl_dist.core.errors import UserError
from ccl_dist.core.outputs import starts_with
from ccl_dist.core.storage import atomic, write_csv
from ccl_dist.data.image_names import listing_of
from ccl_dist.model.stage import BatchStream, Predictor

ERROR = "error"
NPY_HEADER = 246  # numpy would pad it to 118 bytes, so by this length we know our own files
NPY_START = b"\x93NUMPY\x01\x00" + NPY_HEADER.to_bytes(2, "little")


def in_order(stream: BatchStream, shape: tuple[int, ...]) -> Matrix:
    """[inputs, *shape], with NaN for those that were skipped."""
    (values,) = _gathered(stream, lambda x: [x]) or [np.empty((len(stream.names), *shape), np.float32)]
    if stream.skipped:
        values[list(stream.skipped)] = np.nan
    return values


def frame_of_answers(
    stream: BatchStream, predictor: Predictor, keep: Sequence[str], lists_errors: bool
) -> pd.DataFrame:
    kept = _kept(stream, keep, own=[*predictor.columns, *[ERROR] * lists_errors])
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


def _kept(stream: BatchStream, names: Sequence[str], own: Sequence[str]) -> dict[str, Any]:
    kept = {}
    for name in names:
        if stream.table is None:
            raise UserError(f"Images have no column {name!r} to keep. Give a sheet that names them.")
        if name in (stream.key, *own):
            raise UserError(f"The output has a column {name!r} of its own. Rename yours to keep it.")
        kept[name] = stream.table[stream.table.require(name, "to keep")].array.copy()
    return kept


def are_answers(columns: list[str]) -> bool:
    """Whether these are the columns of a table that `predict` or `embed` wrote."""
    ends = {column.rpartition(".")[2] for column in columns}
    kinds = {"prediction", "class", "score"}, {"cluster", "confidence"}, {"embedding0"}
    return columns[0] in ("row", "file") and any(kind <= ends for kind in kinds)


def frame_of_embeddings(stream: BatchStream, dim: int) -> pd.DataFrame:
    frame = pd.DataFrame(in_order(stream, (dim,))).add_prefix("embedding")
    return pd.concat([pd.Series(stream.names, name=stream.key), frame], axis=1)


def companions(out: Path) -> dict[Path, Callable[[Path], bool]]:
    """The files that may go with a .npy of images, and how to tell ours."""
    return {
        listing_of(out): starts_with(b"row,file\r"),
        out.with_suffix(".skipped.csv"): starts_with(b"row,file,error\r"),
    }


def write_embeddings(stream: BatchStream, dim: int, out: Path) -> None:
    """Each batch goes straight to the disk. A skipped image keeps its row, as NaN."""
    with atomic(out) as scratch, scratch.open("wb") as file:
        header = repr({"descr": "<f4", "fortran_order": False, "shape": (stream.count, dim)})
        start = file.write(NPY_START + header.ljust(NPY_HEADER - 1).encode() + b"\n")

        def put(position: int, values: np.ndarray) -> None:
            file.seek(start + 4 * dim * position)
            file.write(values.astype("<f4").tobytes())

        for positions, x in stream.batches:
            if isinstance(positions, slice):
                put(positions.start, x)
            else:
                for position, row in zip(positions, x, strict=True):
                    put(position, row)
        for position in stream.skipped:
            put(position, np.full(dim, np.nan))
        file.flush()
        for path, is_ours in companions(out).items():
            if path.is_file() and is_ours(path):
                path.unlink()  # before the array changes, or it might be taken for the new one's

    listing, faults = companions(out)
    if stream.key == "file":
        write_csv(listing, ["row", "file"], enumerate(stream.names))
        log.info("%s names the image of each row", listing)
    if stream.skipped:
        rows = ((row, stream.names[row], error) for row, error in sorted(stream.skipped.items()))
        write_csv(faults, ["row", "file", "error"], rows)
        log.warning("%s image(s) were skipped. Their rows are NaN, and %s lists them.", len(stream.skipped), faults)
