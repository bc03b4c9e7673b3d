"""Sheets that list images: which file each row means."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ccl_dist.core.arrays import Ints
from ccl_dist.core.errors import UserError, some
from ccl_dist.data.image_names import NOWHERE, FileFinder, path_parts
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
    finder, columns, found = FileFinder(pictures.names), [], []
    for sheet in sheets:
        start, own = _scope(sheet, pictures, named) if len(sheets) > 1 or sheet.is_relative else (0, None)
        column = (own or finder).column_in(sheet.table, named)
        if column is None:
            raise UserError(
                f"No column of {sheet.table.origin} names images such as {pictures[0].name}. Check data.path, or set "
                "data.file_column."
            )
        positions = _positions(sheet.table, column, own or finder)
        columns.append(column)
        found.append(np.where(positions == NOWHERE, NOWHERE, start + positions))

    table, positions = stacked([sheet.table for sheet in sheets]), np.concatenate(found)
    names = pa.concat_arrays([sheet.table.text(column) for sheet, column in zip(sheets, columns, strict=True)])
    _refuse_two_folders_for_one_file(table, names, positions, pictures)
    is_listed = np.bincount(positions[positions != NOWHERE], minlength=len(pictures)) > 0
    if unlisted := int((~is_listed).sum()):
        table = replace(table, notes=(*table.notes, f"{unlisted:,} image(s) in {root} are not in the sheet"))
    faults = _absent(table, names, np.flatnonzero(positions == NOWHERE), others, root)
    parts = [(sheet.name, len(sheet.table)) for sheet in sheets]
    return Described(table, pictures.take(positions), table.find(columns[0]), faults, parts)


def _scope(sheet: Sheet, pictures: Files, named: str | None) -> tuple[int, FileFinder | None]:
    """One of several sheets speaks of the images in its own folder, if it names any there. Names may then repeat.

    This gives the position of the first of those images, and a finder of them.
    """
    if not sheet.folder:
        return 0, None
    own = pictures.below(sheet.folder)
    finder = FileFinder(pc.utf8_slice_codeunits(pictures.names[own], len(sheet.folder)))
    if sheet.is_relative:
        return own.start, finder
    column = finder.column_in(sheet.table, named)
    names_any = column is not None and (finder.find(sheet.table.head(200).text(column))[0] != NOWHERE).any()
    return (own.start, finder) if names_any else (0, None)


def _positions(table: Table, column: str, finder: FileFinder) -> Ints:
    positions, ambiguous = finder.find(table.text(column))
    if ambiguous:
        row = min(ambiguous)
        raise UserError(
            f"{table.where(row)}: {table.cell(column, row)!r} could be {some(ambiguous[row], 3)}. Give its folder and "
            "extension in the sheet."
        )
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
                f"{pictures[positions[row]]}. Set data.path to the folder that the sheet's paths start from."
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
