"""Sheets that list images: which file each row means."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ccl_dist.core.arrays import Ints
from ccl_dist.core.errors import UserError, some
from ccl_dist.data.image_names import JUDGED_ROWS, NOWHERE, FileFinder, path_parts
from ccl_dist.data.listing import Files
from ccl_dist.tables.table import Table, stacked


@dataclass(frozen=True)
class Described:
    """Images, and a table with a row for each."""

    table: Table
    files: Files
    """A row whose image is absent has none."""
    column: str | None = None
    """The one that names the images."""
    faults: dict[int, str] = field(default_factory=dict)
    parts: Sequence[tuple[str, int]] = ()
    """The names of the files that the rows came from, in order, each with its number of rows."""

    def for_each_of(self, pictures: Files) -> Table:
        """The table with a row for each of these files instead, which is empty for one that it does not describe."""
        rows = FileFinder(self.files.names).find_exactly(pictures.names.combine_chunks())
        numbers = np.arange(len(rows))

        def fetch(column: str) -> pd.Series:
            return pd.Series(self.table[column].convert_dtypes().array.take(rows, allow_fill=True))

        return replace(self.table, fetch=fetch, lines=numbers, rows=numbers, place=None)


class Sheet(NamedTuple):
    table: Table
    name: str
    """Its path below the images' root, or else its base name."""
    is_relative: bool = False
    """Whether its names are known to start at its own folder."""

    @property
    def folder(self) -> str:
        return self.name[: self.name.rfind("/") + 1]


def described_by(sheets: Sequence[Sheet], pictures: Files, others: Files, root: Path, named: str | None) -> Described:
    """The rows of all `sheets`, one after another. `named` is the column of file names, if the user has said."""
    everywhere = FileFinder(pictures.names)
    scopes, columns = [], list[str]()
    for sheet in sheets:
        known = named or (sheet.table.find(columns[-1]) if columns else None)
        scopes.append(_scope(sheet, pictures, known) if len(sheets) > 1 or sheet.is_relative else None)
        column = (scopes[-1].finder if scopes[-1] else everywhere).column_in(sheet.table, known)
        if column is None:
            raise UserError(
                f"No column of {sheet.table.origin} names images such as {pictures[0].name}. Check data.path, or set "
                "data.file_column.",
                code="no-file-column",
            )
        columns.append(column)

    table = stacked([sheet.table for sheet in sheets])
    names = pa.concat_arrays([sheet.table.text(column) for sheet, column in zip(sheets, columns, strict=True)])
    positions = _positions(table, names, sheets, scopes, everywhere)
    _refuse_two_folders_for_one_file(table, names, positions, pictures)
    is_listed = np.bincount(positions[positions != NOWHERE], minlength=len(pictures)) > 0
    if unlisted := int((~is_listed).sum()):
        table = replace(table, notes=(*table.notes, f"{unlisted:,} image(s) in {root} are not in the sheet"))
    faults = _absent(table, names, np.flatnonzero(positions == NOWHERE), others, root)
    parts = [(sheet.name, len(sheet.table)) for sheet in sheets]
    return Described(table, pictures.take(positions), table.find(columns[0]), faults, parts)


class _Scope(NamedTuple):
    """The images below a sheet's own folder."""

    start: int
    """The position of the first of them."""
    finder: FileFinder


def _scope(sheet: Sheet, pictures: Files, named: str | None) -> _Scope | None:
    """One of several sheets speaks of the images in its own folder, if it names any there. Names may then repeat."""
    if not sheet.folder:
        return None
    own = pictures.below(sheet.folder)
    finder = FileFinder(pc.utf8_slice_codeunits(pictures.names[own], len(sheet.folder)))
    if sheet.is_relative:
        return _Scope(own.start, finder)
    column = finder.column_in(sheet.table, named)
    names_any = column is not None and (finder.find(sheet.table.head(JUDGED_ROWS).text(column))[0] != NOWHERE).any()
    return _Scope(own.start, finder) if names_any else None


def _positions(
    table: Table, names: pa.Array, sheets: Sequence[Sheet], scopes: Sequence[_Scope | None], everywhere: FileFinder
) -> Ints:
    """Each row's position among all images. A whole path from the root means that file, unless a sheet's own has it."""

    def find(finder: FileFinder, rows: Ints) -> Ints:
        found, ambiguous = finder.find(names.take(rows))
        if ambiguous:
            first = min(ambiguous)
            raise UserError(
                f"{table.where(rows[first])}: {names[rows[first]].as_py()!r} could be {some(ambiguous[first], 3)}. "
                "Give its folder and extension in the sheet.",
                code="which-image",
            )
        return found

    positions, is_left = everywhere.find_exactly(names), np.ones(len(table), bool)
    starts = np.cumsum([0, *(len(sheet.table) for sheet in sheets)])
    for sheet, scope, start, stop in zip(sheets, scopes, starts, starts[1:], strict=False):
        if scope is None:
            continue
        cells, is_left[start:stop] = names[start:stop], False
        is_from_root = (positions[start:stop] != NOWHERE) & pc.match_substring(cells, "/").to_numpy(
            zero_copy_only=False
        )
        is_from_root &= (scope.finder.find_exactly(cells) == NOWHERE) & (not sheet.is_relative)
        rows = start + np.flatnonzero(~is_from_root)
        found = find(scope.finder, rows)
        positions[rows] = np.where(found == NOWHERE, NOWHERE, scope.start + found)
    if len(rows := np.flatnonzero(is_left & (positions == NOWHERE))):
        positions[rows] = find(everywhere, rows)
    return positions


def _refuse_two_folders_for_one_file(table: Table, names: pa.Array, positions: Ints, pictures: Files) -> None:
    """`a/1.jpg` and `b/1.jpg` both fit `1.jpg`, if data.path is one of those two folders."""
    counts = np.bincount(positions + 1)
    rows = np.flatnonzero((counts[positions + 1] > 1) & (positions != NOWHERE))
    folders: dict[int, list[str]] = {}
    for row, name in zip(rows.tolist(), names.take(rows).to_pylist(), strict=True):
        folder = path_parts(name)[:-1]
        if folders.setdefault(positions[row], folder) != folder:
            raise UserError(
                f"{table.where(row)}: {name!r} and an earlier row name different folders, and lead to "
                f"{pictures[positions[row]]}. Set data.path to the folder that the sheet's paths start from.",
                code="other-folders",
            )


def _absent(table: Table, names: pa.Array, rows: Ints, others: Files, root: Path) -> dict[int, str]:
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
