"""Which image a sheet's row means."""

import csv
import io
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ccl_dist.core.console import log
from ccl_dist.core.errors import UserError, some
from ccl_dist.core.storage import decode_text
from ccl_dist.data.images import SUFFIXES
from ccl_dist.tables.files import File, list_files
from ccl_dist.tables.table import Table, matches

MAX_ALIKE = 100  # names that differ only in case or extension
NOT_PICTURES = (".csv", ".tsv", ".txt", ".md", ".json", ".xml", ".yaml", ".xlsx", ".parquet", ".npy", ".db", ".ini")


def list_images(root: Path) -> tuple[list[File], list[File]]:
    """The images at or below `root`, and the files that may be pictures of a kind that we cannot read."""
    if not root.exists():
        raise UserError(f"{root} does not exist. Give the folder or archive of images.")
    files = list_files(root)
    images = [file for file in files if file.name.lower().endswith(SUFFIXES)]
    if not images:
        raise UserError(f"{root} holds no image. The known kinds are {', '.join(SUFFIXES)}.")
    return images, [file for file in files if not file.name.lower().endswith(SUFFIXES + NOT_PICTURES)]


def left_out(others: Sequence[File], root: Path) -> str:
    names = some([file.name for file in others], 10)
    return (
        f"{len(others):,} file(s) in {root} are left out: {names}. If they are pictures, convert them to JPEG or PNG."
    )


class FileIndex:
    """Finds an image however a sheet spells it: with backslashes, part of its path, or no extension."""

    def __init__(self, files: Sequence[File], start: Path | None = None) -> None:
        """A name that is an image's path as it stands, absolute or from `start`, needs no entry in `files`."""
        self._start = start
        self._by_path: dict[tuple[str, ...], list[File]] = defaultdict(list)
        self._by_end: dict[tuple[str, ...], list[File]] = defaultdict(list)
        for file in files:
            *folders, base = path_parts(file.name)
            for name in (base, base.rpartition(".")[0]):
                self._by_path[*folders, name].append(file)
                for start_at in range(1, len(folders) + 1):
                    self._by_end[*folders[start_at:], name].append(file)

    def lookup(self, name: str) -> list[File]:
        """The images that fit `name` best."""
        if self._start and name.lower().endswith(SUFFIXES) and os.path.isfile(self._start / name):  # noqa: PTH113
            return [File(name, self._start / name)]  # pathlib's test would raise for a cell too long to be a name
        *folders, base = path_parts(name)
        whole = re.sub(r"^(\d+)[.,]0+$", r"\1", base)  # a column of ids with a gap is saved as 1.0, 2.0
        for last in (base, whole):
            # One path must end in the other: the sheet may leave folders out, or start above this one.
            path = (*folders, last)
            tails = (self._by_path.get(path[start_at:]) for start_at in range(1, len(path)))
            if found := self._by_path.get(path) or self._by_end.get(path) or next(filter(None, tails), None):
                return [file for file in found[:MAX_ALIKE] if file.name == name] or found
        return []

    def column_in(self, table: Table, named: str | None) -> str | None:
        """The column that names the images, if there is one."""
        if named:
            return table.require(named, "data.file_column")
        scores = {column: self._fit(table, column) for column in table.columns}
        best = [column for column in table.columns if scores[column] == max(scores.values())]
        if not any(scores[best[0]]):
            return None
        if len(best) > 1:
            raise UserError(f"{some(best)} in {table.origin} all name images. Choose one with data.file_column.")
        return best[0]

    def _fit(self, table: Table, column: str) -> tuple[int, int]:
        cells = table.head(200).text(column)
        names = cells.unique().to_pylist()
        if matches(cells, r"[\d.,]*").all() and len(names) < 0.9 * len(cells):
            return 0, 0  # numbers that repeat, such as ages, fit 1.jpg and 2.jpg by chance
        found = [name for name in names if self.lookup(name)]
        return sum(name.lower().endswith(SUFFIXES) for name in found), len(found)


def path_parts(name: str) -> list[str]:
    path = unicodedata.normalize("NFC", name).casefold().replace("\\", "/")
    return [part for part in path.split("/") if part not in ("", ".")] or [""]


def listing_of(embeddings: Path) -> Path:
    """Where `ccl embed` names the image of each row."""
    return embeddings.with_suffix(".files.csv")


def match_rows(embeddings: Path, count: int, sheet: Table, named: str | None) -> NDArray[np.int64] | None:
    """Each sheet row's place among the `count` embeddings. None means in order."""
    if not (listing := listing_of(embeddings)).is_file():
        return None
    rows = list(csv.reader(io.StringIO(decode_text(listing.read_bytes(), listing)[0])))[1:]
    if len(rows) != count or any(len(row) != 2 for row in rows):
        raise UserError(f"{listing} does not list the {count:,} rows of {embeddings}. Embed again, or delete it.")
    # As they were before they were made safe for spreadsheets.
    names = [re.sub(r"^'(?=[=+@-])", "", name) for _, name in rows]
    positions = {File(name, listing): position for position, name in enumerate(names)}
    index = FileIndex(list(positions))
    if (column := index.column_in(sheet, named)) is None:
        log.warning(
            "No column of %s names the images in %s, so rows are matched in their order.", sheet.origin, listing
        )
        return None
    order = []
    for row, name in enumerate(sheet.text(column).to_pylist()):
        if len(found := index.lookup(name)) != 1:
            raise UserError(
                f"{sheet.where(row)}: {name!r} fits {len(found)} of the images in {listing}. Spell it as that "
                "file does, or remove the row."
            )
        order.append(positions[found[0]])
    return np.array(order)
