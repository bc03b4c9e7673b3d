"""The files that `ccl embed` and `ccl predict` write, a part at a time, and how to tell them from a user's own.

The output is a table, or else an array of embeddings in a .npy file. An array has no names, so CSV files beside it, its
companions, say what each row is and which images were skipped. `sources` are the files that the command depends on.
"""

from collections.abc import Callable, Iterable
from pathlib import Path

import pyarrow as pa

from ccl_dist.core.arrays import Matrix
from ccl_dist.core.outputs import refuse_overwriting, starts_with
from ccl_dist.core.storage import atomic
from ccl_dist.data.image_names import kept_columns_of, listing_of
from ccl_dist.model.table_files import has_columns, refuse_unknown_suffix

NPY_HEADER_BYTES = 246  # bytes; numpy would pad a header to 118, so by this length we know our own files
NPY_START = b"\x93NUMPY\x01\x00" + NPY_HEADER_BYTES.to_bytes(2, "little")  # the magic, version 1.0, and that length


def is_array(out: Path) -> bool:
    return out.suffix.lower() == ".npy"


def names_beside(array: Path, key: str) -> Path:
    """Return the path of the table that names each row of a .npy file, and has any columns that `--keep` copied.

    `key` is `file` if the rows are images, and `row` if they are a table's.
    """
    return listing_of(array) if key == "file" else kept_columns_of(array)


def skipped_beside(array: Path) -> Path:
    """Return the path of the table that lists the images that were skipped."""
    return array.with_suffix(".skipped.csv")


def refuse_as_output(out: Path, may_be_array: bool, sources: list[Path | None]) -> None:
    """Refuse an output in an unknown format, or one that would replace any of the `sources` or a user's own file."""
    if may_be_array and is_array(out):
        refuse_overwriting(out, starts_with(NPY_START), sources)
        return
    refuse_unknown_suffix(out, also_known=[".npy"] if may_be_array else [])
    refuse_overwriting(out, has_columns(_are_answers), sources)


def refuse_as_companion(path: Path, array: Path, sources: list[Path | None]) -> None:
    """Refuse to write the table `path` beside the `array`, if it would replace a source or a user's own file."""
    refuse_overwriting(path, _companions(array)[path], sources)


def write_array(parts: Iterable[Matrix], shape: tuple[int, int], out: Path) -> None:
    """Write consecutive rows as one .npy file of this `shape`, and delete the tables that described an earlier one."""
    with atomic(out) as scratch, scratch.open("wb") as file:
        header = repr({"descr": "<f4", "fortran_order": False, "shape": shape})
        file.write(NPY_START + header.ljust(NPY_HEADER_BYTES - 1).encode() + b"\n")
        for part in parts:
            file.write(part.astype("<f4").tobytes())
        file.flush()
        for path, is_ours in _companions(out).items():
            if path.is_file() and is_ours(path):
                path.unlink()  # before the array changes, or it might be taken for the new one's


def as_column(embeddings: Matrix) -> pa.Array:
    """Turn embeddings [n, dim] into an Arrow column of n lists."""
    return pa.FixedSizeListArray.from_arrays(embeddings.ravel(), embeddings.shape[1])


def as_matrix(column: pa.ChunkedArray) -> Matrix:
    """Turn an Arrow column of n lists back into embeddings [n, dim]."""
    return column.combine_chunks().flatten().to_numpy().reshape(len(column), column.type.list_size)


def _companions(array: Path) -> dict[Path, Callable[[Path], bool]]:
    """Return the tables that may go with a .npy file, each with a test of whether we wrote the file at that path.

    A table with kept columns counts as ours only while an array of ours is there.
    """

    def lists_rows(start: bytes) -> Callable[[Path], bool]:
        """Test for a header that is just `start`, or has further columns after it. Our CSV lines end in CR LF."""
        has_array = array.is_file() and starts_with(NPY_START)(array)
        if has_array:
            return starts_with(start + b"\r", start + b",")
        return starts_with(start + b"\r")

    return {
        names_beside(array, "file"): lists_rows(b"row,file"),
        names_beside(array, "row"): lists_rows(b"row"),
        skipped_beside(array): starts_with(b"row,file,error\r"),
    }


def _are_answers(columns: list[str]) -> bool:
    """Whether these are the columns of a table that `predict` or `embed` wrote."""
    without_task = {column.rpartition(".")[2] for column in columns}  # with several tasks, a column is <task>.<name>
    telltale_sets = {"prediction", "class", "score"}, {"cluster", "confidence"}, {"embedding0"}
    return columns[0] in ("row", "file") and any(names <= without_task for names in telltale_sets)
