"""Find the image that a sheet's row names, among a collection's files or among the rows that `ccl embed` wrote.

A collection is the files in a user's folder or archive. A cell is one entry of a sheet, here a name of an image.
"""

import csv
import io
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ccl_dist.core.archives import ARCHIVES
from ccl_dist.core.arrays import Ints
from ccl_dist.core.errors import UserError, some
from ccl_dist.core.text import decode_text
from ccl_dist.data.images import SUFFIXES
from ccl_dist.tables.categories import category_key
from ccl_dist.tables.reading import read_table
from ccl_dist.tables.table import Table, matches, thinned

NOWHERE = -1
"""The position of a name that fits no file."""
MAX_ALIKE = 100
"""At most so many files are reported for an ambiguous name, such as files that differ only in case or extension."""
SAMPLED_ROWS = 200
"""So many of a sheet's first rows are looked at to find its column of file names."""
_ARCHIVE_SUFFIX = re.compile(f"({'|'.join(map(re.escape, ARCHIVES))})$", re.IGNORECASE)


class FileFinder:
    """Finds an image however a sheet spells it: with backslashes, part of its path, or no extension."""

    def __init__(self, names: Any) -> None:
        """Search among `names`, an Arrow array of the files' names, of which no two are the same."""
        self._names = names.combine_chunks() if isinstance(names, pa.ChunkedArray) else names

    def find(self, cells: pa.Array, are_whole: bool = False) -> tuple[Ints, dict[int, list[str]]]:
        """Return the position [cells] of the file that each cell names, and the cells that fit several files.

        The position is NOWHERE if no file fits, or several do. The dict gives the names of those several, by row.

        The end of a path is enough, unless the cells are known to be whole paths. They are if `are_whole`, or if some
        cell is the whole path of one file and the end of another's. An absent `1.jpg` is then not `thumbs/1.jpg`.
        """
        positions = self.find_exactly(cells)
        inexact_rows = np.flatnonzero(positions == NOWHERE)
        if not len(inexact_rows):
            return positions, {}

        @cache
        def allows_ends() -> bool:
            sample = thinned(cells, SAMPLED_ROWS)
            return not are_whole and not any(map(self._spellings_near(sample).has_namesake, sample.to_pylist()))

        inexact = cells.take(inexact_rows)
        spellings = self._spellings_near(inexact)
        ambiguous = {}
        for row, name in zip(inexact_rows.tolist(), inexact.to_pylist(), strict=True):
            candidates = spellings.lookup(name, allows_ends)
            if len(candidates) == 1:
                positions[row] = candidates[0]
            elif candidates:
                ambiguous[row] = self._names.take(candidates[:MAX_ALIKE]).to_pylist()
        return positions, ambiguous

    def find_exactly(self, cells: pa.Array) -> Ints:
        """Return the position of the file that has exactly each cell's name, or NOWHERE."""
        return pc.index_in(cells, self._names).fill_null(NOWHERE).to_numpy().astype(np.int64)

    def column_in(self, table: Table, named: str | None) -> str | None:
        """Return the column of `table` that names the images, or None. `named` is the user's choice, if any."""
        if named:
            return table.require(named, "data.file_column")
        scores = {column: self._score(table, column) for column in table.columns}
        best = [column for column in table.columns if scores[column] == max(scores.values())]
        if not any(scores[best[0]]):
            return None
        if len(best) > 1:
            raise UserError(
                f"{some(best)} in {table.origin} all name images. Choose one with data.file_column.",
                code="which-file-column",
            )
        return best[0]

    def _score(self, table: Table, column: str) -> tuple[int, int]:
        """Return how many distinct names in a column's first rows fit a file, as (with an image's extension, in all).

        The pairs are compared in that order, so a column of `1.jpg` beats a column of `1`.
        """
        cells = table.head(SAMPLED_ROWS).text(column)
        names = cells.unique()
        if matches(cells, r"[\d.,]*").all() and len(names) < 0.9 * len(cells):
            return 0, 0  # numbers that repeat, such as ages, fit 1.jpg and 2.jpg by chance
        spellings = self._spellings_near(names)
        fitting = [name for name in names.to_pylist() if spellings.lookup(name)]
        with_extension = sum(name.lower().endswith(SUFFIXES) for name in fitting)
        return with_extension, len(fitting)

    def _spellings_near(self, cells: pa.Array) -> "_Spellings":
        """Return the spellings of only the files that `cells` could mean, which are those with a cell's digits.

        The spellings of millions of files would take gigabytes.
        """
        near = np.flatnonzero(pc.is_in(self._digits, _digits_of(cells)).to_numpy(zero_copy_only=False))
        return _Spellings(dict(zip(near.tolist(), self._names.take(near).to_pylist(), strict=True)))

    @cached_property
    def _digits(self) -> pa.Array:
        return _digits_of(self._names)


def _digits_of(names: pa.Array) -> pa.Array:
    """Return the digits of each base name, up to any dot or comma. All spellings of a name have the same digits."""
    # This deletes the folders, all from the first dot or comma on, and whatever else is no digit.
    return pc.replace_substring_regex(names, r"^.*[/\\]|[.,].*|[^\d.,]+", "")


class _Spellings:
    """All the ways in which some files may be named."""

    def __init__(self, names: Mapping[int, str]) -> None:
        """Index the files' `names`, which are given by position. Each counts with and without its extension."""
        self._by_path: dict[tuple[str, ...], list[int]] = defaultdict(list)
        """The positions of the files, by their whole path."""
        self._by_end: dict[tuple[str, ...], list[int]] = defaultdict(list)
        """The positions of the files, by their path without one or more of its first folders."""
        for position, name in names.items():
            *folders, base = path_parts(name)
            for last in (base, base.rpartition(".")[0]):
                self._by_path[*folders, last].append(position)
                for start in range(1, len(folders) + 1):
                    self._by_end[*folders[start:], last].append(position)

    def has_namesake(self, name: str) -> bool:
        """Tell whether `name` is the whole path of a file, and also the end of another's."""
        path = tuple(path_parts(name))
        return path in self._by_path and path in self._by_end

    def lookup(self, name: str, allows_ends: Callable[[], bool] = lambda: True) -> list[int]:
        """Return the positions of the files that fit `name` best. Several make it ambiguous, and none may fit.

        `allows_ends` is asked only if `name` is no whole path, and is the end of one.
        """
        *folders, base = path_parts(name)
        as_integer = re.sub(r"^(\d+)[.,]0+$", r"\1", base)  # a column of ids with a gap is saved as 1.0, 2.0
        for last in (base, as_integer):
            # One path must end in the other. The sheet may leave out the first folders...
            path = (*folders, last)
            if path in self._by_path:
                return self._by_path[path]
            if path in self._by_end and allows_ends():
                return self._by_end[path]
            # ...or start above the collection's root.
            for start in range(1, len(path)):
                positions = self._by_path.get(path[start:])
                if positions:
                    return positions
        return []


def path_parts(name: str) -> list[str]:
    """Split a path into its folders and its base name, in a form that ignores case and the kind of slash."""
    path = unicodedata.normalize("NFC", name).casefold().replace("\\", "/")
    *folders, base = [part for part in path.split("/") if part not in ("", ".")] or [""]
    return [*map(without_archive_suffix, folders), base]


def without_archive_suffix(folder: str) -> str:
    """Return a part of a path without any archive's suffix, since an archive stands for the folder it unpacks to."""
    return _ARCHIVE_SUFFIX.sub("", folder) if "." in folder else folder


def listing_of(embeddings: Path) -> Path:
    """Return the path of the file in which `ccl embed` names the image of each row."""
    return embeddings.with_suffix(".files.csv")


def kept_columns_of(embeddings: Path) -> Path:
    """Return the path of the file to which `ccl embed --keep` writes the columns that it copies from a table."""
    return embeddings.with_suffix(".rows.csv")


def _match_kept_columns(kept_file: Path, sheet: Table) -> Ints | None:
    """Return each sheet row's place among the embeddings, going by the columns that `ccl embed` kept in `kept_file`.

    None means that the rows are to be taken in order: there is no such file, the sheet has none of its columns, or
    the rows have the same order in both.
    """
    if not kept_file.is_file():
        return None
    kept = read_table(kept_file)
    shared = {}  # the sheet's name for each kept column that it has
    for column in kept.columns[1:]:  # the first only numbers the rows
        name = sheet.find(column)
        if name:
            shared[column] = name
    if not shared:
        return None

    embedded_keys = _row_keys(kept, shared.keys())
    sheet_keys = _row_keys(sheet, shared.values())
    if embedded_keys.equals(sheet_keys):
        return None
    if not embedded_keys.is_unique or not sheet_keys.isin(embedded_keys).all():
        raise UserError(
            f"{sheet.origin} differs from {kept_file} in {some([*map(repr, shared)])}, so its rows are not those "
            "that were embedded, in their order. Give that table, or embed again with --keep and a column of ids.",
            code="other-rows",
        )
    return embedded_keys.get_indexer(sheet_keys)


def _row_keys(table: Table, columns: Iterable[str]) -> pd.MultiIndex:
    """Return a key for each row, which is equal for rows whose cells in `columns` differ only in spelling."""
    keys_by_column = []
    for column in columns:
        # A cell that a spreadsheet would run as a formula was written with an apostrophe before it.
        keys_by_column.append([category_key(cell.removeprefix("'")) for cell in table.text(column).to_pylist()])
    return pd.MultiIndex.from_arrays(keys_by_column)


def match_rows(embeddings: Path, count: int, sheet: Table, named: str | None) -> Ints | None:
    """Return each sheet row's place among the `count` embeddings, or None if the rows are to be taken in order.

    `named` is the sheet's column of file names, if the user has chosen one.
    """
    listing = listing_of(embeddings)
    if not listing.is_file():
        return _match_kept_columns(kept_columns_of(embeddings), sheet)
    header, *rows = _csv_rows(listing) or [[]]
    if len(rows) != count or len(header) < 2 or any(len(row) != len(header) for row in rows):
        raise UserError(
            f"{listing} does not list the {count:,} rows of {embeddings}. Embed again, or delete it.", code="other-rows"
        )
    # Each line of the listing has a row's number, and then its image's name.
    # A name that a spreadsheet would run as a formula was written with an apostrophe before it.
    places = {re.sub(r"^'(?=[=+@-])", "", row[1]): place for place, row in enumerate(rows)}
    finder = FileFinder(pa.array(list(places), pa.large_string()))
    column = finder.column_in(sheet, named)
    if column is None:
        raise UserError(
            f"No column of {sheet.origin} names the images in {listing}, so its rows cannot be matched with them. Add "
            "one, or delete that file if both have the same order.",
            code="no-file-column",
        )
    positions, ambiguous = finder.find(sheet.text(column))
    if (positions == NOWHERE).any():
        row = int(positions.argmin())  # the first that is NOWHERE
        raise UserError(
            f"{sheet.where(row)}: {sheet.cell(column, row)!r} fits {len(ambiguous.get(row, []))} of the images in "
            f"{listing}. Spell it as that file does, or remove the row.",
            code="which-image",
        )
    return np.array(list(places.values()))[positions]


def _csv_rows(path: Path) -> list[list[str]]:
    text = decode_text(path.read_bytes(), path)[0]
    return list(csv.reader(io.StringIO(text)))
