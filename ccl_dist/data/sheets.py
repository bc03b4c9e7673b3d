"""Match the rows of one or more sheets with the image files that they name.

A file's name is its path below the root, which is the folder or archive of `data.path`. A sheet's scope is the images
below the sheet's own folder, if those are the ones that it speaks of. A position is a place among the sorted images.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ccl_dist.core.arrays import Ints
from ccl_dist.core.errors import UserError, some
from ccl_dist.data.image_names import NOWHERE, SAMPLED_ROWS, FileFinder, path_parts
from ccl_dist.data.listing import Files
from ccl_dist.tables.table import Table, stacked


@dataclass(frozen=True)
class Described:
    """Images, and a table with a row for each."""

    table: Table
    files: Files
    """The file of each row. A row whose image is absent has no file."""
    column: str | None = None
    """The column that names the images, if there is one."""
    faults: dict[int, str] = field(default_factory=dict)
    """A message for each row whose image is absent, by position."""
    parts: Sequence[tuple[str, int]] = ()
    """The names of the files that the rows came from, in order, each with its number of rows."""

    def for_each_of(self, pictures: Files) -> Table:
        """Return the table with one row for each of `pictures` instead. A picture that it lacks gets an empty row."""
        # [pictures]: each picture's row in the table, or NOWHERE, for which `take` gives an empty cell.
        rows = FileFinder(self.files.names).find_exactly(pictures.names.combine_chunks())
        numbers = np.arange(len(rows))

        def fetch(column: str) -> pd.Series:
            return pd.Series(self.table[column].convert_dtypes().array.take(rows, allow_fill=True))

        return replace(self.table, fetch=fetch, lines=numbers, rows=numbers, place=None)


class Sheet(NamedTuple):
    """A table that names images, and where its file lies."""

    table: Table
    name: str
    """The sheet's path below the images' root, or else its base name."""
    is_relative: bool = False
    """Whether the paths in the sheet are known to start at the sheet's own folder."""

    @property
    def folder(self) -> str:
        """The sheet's folder below the root, with a slash at its end, or the empty string for the root itself."""
        return self.name[: self.name.rfind("/") + 1]


def described_by(sheets: Sequence[Sheet], pictures: Files, others: Files, root: Path, named: str | None) -> Described:
    """Return the rows of all `sheets`, one after another, each with the image that it names.

    Args:
        sheets: The sheets, in order.
        pictures: The image files, sorted by name.
        others: The files that may be images of a kind that we cannot read.
        root: The folder or archive that holds the files.
        named: The column of file names, if the user has chosen one.
    """
    everywhere = FileFinder(pictures.names)
    scopes = []
    columns: list[str] = []
    for sheet in sheets:
        expected = named
        if not expected and columns:  # a sheet is likely to use the same column as the one before
            expected = sheet.table.find(columns[-1])
        scope = _scope(sheet, pictures, expected) if len(sheets) > 1 or sheet.is_relative else None
        finder = scope.finder if scope else everywhere
        column = finder.column_in(sheet.table, expected)
        if column is None:
            raise UserError(
                f"No column of {sheet.table.origin} names images such as {pictures[0].name}. Check data.path, or set "
                "data.file_column.",
                code="no-file-column",
            )
        scopes.append(scope)
        columns.append(column)

    table = stacked([sheet.table for sheet in sheets])
    names = pa.concat_arrays([sheet.table.text(column) for sheet, column in zip(sheets, columns, strict=True)])
    positions = _positions(table, names, sheets, scopes, everywhere)
    # Where one sheet speaks of its own folder, the others may do so too, though their images are absent.
    homes = np.array([sheet.folder if any(scopes) else "" for sheet in sheets], object)
    homes = homes.repeat([len(sheet.table) for sheet in sheets])
    _refuse_two_folders_for_one_file(table, names, homes, positions, pictures)
    is_listed = np.bincount(positions[positions != NOWHERE], minlength=len(pictures)) > 0
    unlisted = int((~is_listed).sum())
    if unlisted:
        table = replace(table, notes=(*table.notes, f"{unlisted:,} image(s) in {root} are not in the sheet"))
    faults = _absent(table, names, np.flatnonzero(positions == NOWHERE), others, root)
    parts = [(sheet.name, len(sheet.table)) for sheet in sheets]
    return Described(table, pictures.take(positions), column=table.find(columns[0]), faults=faults, parts=parts)


class _Scope(NamedTuple):
    """The images below a sheet's own folder."""

    start: int
    """The position of the first of these images among all."""
    finder: FileFinder


def _scope(sheet: Sheet, pictures: Files, named: str | None) -> _Scope | None:
    """Return the images in the sheet's own folder if the sheet speaks of those, and otherwise None.

    It does if it is relative, or if its first rows name any image there. Names may then repeat from one folder to the
    next. `named` is the sheet's column of file names, if that is known.
    """
    if not sheet.folder:
        return _Scope(0, FileFinder(pictures.names)) if sheet.is_relative else None
    span = pictures.below(sheet.folder)
    names_within_folder = pc.utf8_slice_codeunits(pictures.names[span], len(sheet.folder))
    finder = FileFinder(names_within_folder)
    if sheet.is_relative:
        return _Scope(span.start, finder)
    column = finder.column_in(sheet.table, named)
    if column is None:
        return None
    positions, _ = finder.find(sheet.table.head(SAMPLED_ROWS).text(column))
    return _Scope(span.start, finder) if (positions != NOWHERE).any() else None


def _positions(
    table: Table, names: pa.Array, sheets: Sequence[Sheet], scopes: Sequence[_Scope | None], everywhere: FileFinder
) -> Ints:
    """Return the position [rows] among all images of the file that each row names, or NOWHERE.

    `table` is the `sheets`, one after another, and `names` [rows] is its file names. `everywhere` searches all images.

    A sheet with a scope is searched within it. But unless the sheet is relative, a whole path from the root means that
    file, if the scope has no file of exactly that name.
    """

    def find(finder: FileFinder, rows: Ints, are_whole: bool = False) -> Ints:
        """Return the positions that `finder` gives the names in these `rows`. An ambiguous name is refused."""
        matched, ambiguous = finder.find(names.take(rows), are_whole)
        if ambiguous:
            first = min(ambiguous)
            raise UserError(
                f"{table.where(rows[first])}: {names[rows[first]].as_py()!r} could be {some(ambiguous[first], 3)}. "
                "Give its folder and extension in the sheet.",
                code="which-image",
            )
        return matched

    positions = everywhere.find_exactly(names)
    is_unscoped = np.ones(len(table), bool)
    starts = np.cumsum([0, *(len(sheet.table) for sheet in sheets)])
    for sheet, scope, start, stop in zip(sheets, scopes, starts, starts[1:], strict=False):
        if scope is None:
            continue
        is_unscoped[start:stop] = False
        rows = np.arange(start, stop)
        if not sheet.is_relative:
            cells = names[start:stop]
            has_folder = pc.match_substring(cells, "/").to_numpy(zero_copy_only=False)
            is_from_root = has_folder & (positions[start:stop] != NOWHERE)
            is_from_root &= scope.finder.find_exactly(cells) == NOWHERE
            rows = rows[~is_from_root]
        in_scope = find(scope.finder, rows, are_whole=sheet.is_relative)
        positions[rows] = np.where(in_scope == NOWHERE, NOWHERE, scope.start + in_scope)

    rows = np.flatnonzero(is_unscoped)
    if NOWHERE in positions[rows]:
        positions[rows] = find(everywhere, rows)
    return positions


def _refuse_two_folders_for_one_file(
    table: Table, names: pa.Array, homes: NDArray[np.object_], positions: Ints, pictures: Files
) -> None:
    """Refuse rows that name different folders and lead to the same file.

    `a/1.jpg` and `b/1.jpg` both fit `1.jpg`, if data.path is one of those two folders. `homes` [rows] are the folders
    from which the `names` start, unless a name is its file's whole path.
    """
    rows_per_file = np.bincount(positions + 1)  # shifted by one, since NOWHERE is -1
    shares_its_file = (rows_per_file[positions + 1] > 1) & (positions != NOWHERE)
    rows = np.flatnonzero(shares_its_file)
    folders: dict[int, list[str]] = {}  # by a file's position, the folders that its first row names
    whole_paths = pictures.names.take(positions[rows]).to_pylist()
    for row, name, whole_path in zip(rows.tolist(), names.take(rows).to_pylist(), whole_paths, strict=True):
        folder = path_parts(name if name == whole_path else homes[row] + name)[:-1]
        if folders.setdefault(positions[row], folder) != folder:
            raise UserError(
                f"{table.where(row)}: {name!r} and an earlier row name different folders, and lead to "
                f"{pictures[positions[row]]}. If an image is absent, add it. Otherwise set data.path to the folder "
                "that the sheet's paths start from.",
                code="other-folders",
            )


def _absent(table: Table, names: pa.Array, rows: Ints, others: Files, root: Path) -> dict[int, str]:
    """Return a message, by row, for each of the `rows`, whose `names` fit no image.

    `others` are the files of kinds that we cannot read. If a name fits one of those, the message says to convert it.
    """
    if not len(rows):
        return {}
    cells = names.take(rows)
    positions, ambiguous = FileFinder(others.names).find(cells)
    faults = {}
    for number, (row, name) in enumerate(zip(rows.tolist(), cells.to_pylist(), strict=True)):
        is_of_another_kind = positions[number] != NOWHERE or number in ambiguous
        problem = "convert it to JPEG or PNG" if is_of_another_kind else f"no such image in {root}"
        faults[row] = f"{name!r} ({table.where(row)}: {problem})"
    return faults
