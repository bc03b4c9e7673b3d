"""Which image a sheet's row means."""

import csv
import io
import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property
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
from ccl_dist.tables.table import Table, matches

NOWHERE = -1
MAX_ALIKE = 100  # names that differ only in case or extension
JUDGED_ROWS = 200  # of a sheet, to find its column of file names
_ARCHIVE_SUFFIX = re.compile(f"({'|'.join(map(re.escape, ARCHIVES))})$", re.IGNORECASE)


class FileFinder:
    """Finds an image however a sheet spells it: with backslashes, part of its path, or no extension."""

    def __init__(self, names: Any) -> None:
        """`names` is an Arrow array of the files' names, of which no two are the same."""
        self._names = names.combine_chunks() if isinstance(names, pa.ChunkedArray) else names

    def find(self, cells: pa.Array) -> tuple[Ints, dict[int, list[str]]]:
        """Each cell's position among the files, or NOWHERE. Also, by row, the names that an unclear cell fits."""
        positions = self.find_exactly(cells)
        rows, ambiguous = np.flatnonzero(positions == NOWHERE), {}
        if len(rows):
            inexact = cells.take(rows)
            spellings = self._spellings_near(inexact)
            for row, name in zip(rows.tolist(), inexact.to_pylist(), strict=True):
                found = spellings.lookup(name)
                if len(found) == 1:
                    positions[row] = found[0]
                elif found:
                    ambiguous[row] = self._names.take(found[:MAX_ALIKE]).to_pylist()
        return positions, ambiguous

    def find_exactly(self, cells: pa.Array) -> Ints:
        return pc.index_in(cells, self._names).fill_null(NOWHERE).to_numpy().astype(np.int64)

    def column_in(self, table: Table, named: str | None) -> str | None:
        """The column that names the images, if there is one."""
        if named:
            return table.require(named, "data.file_column")
        scores = {column: self._fit(table, column) for column in table.columns}
        best = [column for column in table.columns if scores[column] == max(scores.values())]
        if not any(scores[best[0]]):
            return None
        if len(best) > 1:
            raise UserError(
                f"{some(best)} in {table.origin} all name images. Choose one with data.file_column.",
                code="which-file-column",
            )
        return best[0]

    def _fit(self, table: Table, column: str) -> tuple[int, int]:
        cells = table.head(JUDGED_ROWS).text(column)
        names = cells.unique()
        if matches(cells, r"[\d.,]*").all() and len(names) < 0.9 * len(cells):
            return 0, 0  # numbers that repeat, such as ages, fit 1.jpg and 2.jpg by chance
        spellings = self._spellings_near(names)
        found = [name for name in names.to_pylist() if spellings.lookup(name)]
        return sum(name.lower().endswith(SUFFIXES) for name in found), len(found)

    def _spellings_near(self, cells: pa.Array) -> "_Spellings":
        """Those of the files that these cells could mean. For all of millions, they would take gigabytes."""
        near = np.flatnonzero(pc.is_in(self._digits, _digits_of(cells)).to_numpy(zero_copy_only=False))
        return _Spellings(dict(zip(near.tolist(), self._names.take(near).to_pylist(), strict=True)))

    @cached_property
    def _digits(self) -> pa.Array:
        return _digits_of(self._names)


def _digits_of(names: pa.Array) -> pa.Array:
    """Those of each base name before any dot or comma. All spellings of a name have the same."""
    return pc.replace_substring_regex(names, r"^.*[/\\]|[.,].*|[^\d.,]+", "")


class _Spellings:
    """All the ways in which some files may be named."""

    def __init__(self, names: Mapping[int, str]) -> None:
        self._by_path: dict[tuple[str, ...], list[int]] = defaultdict(list)
        self._by_end: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for position, name in names.items():
            *folders, base = path_parts(name)
            for last in (base, base.rpartition(".")[0]):
                self._by_path[*folders, last].append(position)
                for start in range(1, len(folders) + 1):
                    self._by_end[*folders[start:], last].append(position)

    def lookup(self, name: str) -> list[int]:
        """The positions of the files that fit `name` best."""
        *folders, base = path_parts(name)
        whole = re.sub(r"^(\d+)[.,]0+$", r"\1", base)  # a column of ids with a gap is saved as 1.0, 2.0
        for last in (base, whole):
            # One path must end in the other: the sheet may leave folders out, or start above this one.
            path = (*folders, last)
            tails = (self._by_path.get(path[start:]) for start in range(1, len(path)))
            if found := self._by_path.get(path) or self._by_end.get(path) or next(filter(None, tails), None):
                return found
        return []


def path_parts(name: str) -> list[str]:
    path = unicodedata.normalize("NFC", name).casefold().replace("\\", "/")
    *folders, base = [part for part in path.split("/") if part not in ("", ".")] or [""]
    return [*map(without_archive_suffix, folders), base]


def without_archive_suffix(folder: str) -> str:
    """An archive in a path is the folder that it would unpack to."""
    return _ARCHIVE_SUFFIX.sub("", folder) if "." in folder else folder


def listing_of(embeddings: Path) -> Path:
    """Where `ccl embed` names the image of each row."""
    return embeddings.with_suffix(".files.csv")


def kept_columns_of(embeddings: Path) -> Path:
    """Where `ccl embed --keep` writes the columns that it copies from a table."""
    return embeddings.with_suffix(".rows.csv")


def _match_kept_columns(listing: Path, sheet: Table) -> Ints | None:
    """None means that the sheet has those columns in the same order, or has none of them."""
    if not listing.is_file():
        return None
    kept = read_table(listing)
    if not (shared := {column: name for column in kept.columns[1:] if (name := sheet.find(column))}):
        return None
    ours, theirs = (
        pd.MultiIndex.from_arrays(
            [[category_key(cell.removeprefix("'")) for cell in table.text(each).to_pylist()] for each in names]
        )
        for table, names in ((kept, shared), (sheet, shared.values()))
    )
    if ours.equals(theirs):
        return None
    if not ours.is_unique or not theirs.isin(ours).all():
        raise UserError(
            f"{sheet.origin} differs from {listing} in {some([*map(repr, shared)])}, so its rows are not those that "
            "were embedded, in their order. Give that table, or embed again with --keep and a column of ids.",
            code="other-rows",
        )
    return ours.get_indexer(theirs)


def match_rows(embeddings: Path, count: int, sheet: Table, named: str | None) -> Ints | None:
    """Each sheet row's place among the `count` embeddings. None means in order."""
    if not (listing := listing_of(embeddings)).is_file():
        return _match_kept_columns(kept_columns_of(embeddings), sheet)
    header, *rows = [*csv.reader(io.StringIO(decode_text(listing.read_bytes(), listing)[0]))] or [[]]
    if len(rows) != count or len(header) < 2 or any(len(row) != len(header) for row in rows):
        raise UserError(
            f"{listing} does not list the {count:,} rows of {embeddings}. Embed again, or delete it.", code="other-rows"
        )
    # As they were before they were made safe for spreadsheets.
    places = {re.sub(r"^'(?=[=+@-])", "", row[1]): place for place, row in enumerate(rows)}
    finder = FileFinder(pa.array(list(places), pa.large_string()))
    if (column := finder.column_in(sheet, named)) is None:
        raise UserError(
            f"No column of {sheet.origin} names the images in {listing}, so its rows cannot be matched with them. Add "
            "one, or delete that file if both have the same order.",
            code="no-file-column",
        )
    positions, ambiguous = finder.find(sheet.text(column))
    if (positions == NOWHERE).any():
        row = int(positions.argmin())
        raise UserError(
            f"{sheet.where(row)}: {sheet.cell(column, row)!r} fits {len(ambiguous.get(row, []))} of the images in "
            f"{listing}. Spell it as that file does, or remove the row.",
            code="which-image",
        )
    return np.array(list(places.values()))[positions]
