"""The user's own folder of images, with a sheet that names each file and its attributes."""

import unicodedata
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from ccl_dist.config import DataConfig
from ccl_dist.data.files import File, list_files
from ccl_dist.data.images import SUFFIXES, ImageFiles, scan
from ccl_dist.data.sources.records import Records
from ccl_dist.data.sources.user_table import read_users_table
from ccl_dist.data.tables.table import Table
from ccl_dist.errors import UserError, some


def read(data: DataConfig) -> Records:
    if data.path is None or data.sheet is None:
        raise UserError("Set data.path to the folder of images, and data.sheet to the table that lists them.")
    # A bare name may mean the sheet inside the folder.
    inside = data.path / data.sheet.name
    table = read_users_table(inside if not data.sheet.exists() and inside.is_file() else data.sheet, data)
    index = FileIndex(data.path)
    column = table.require(data.file_column, "data.file_column") if data.file_column else _file_column(table, index)

    files, faults = {}, {}
    folders: dict[File, list[str]] = {}
    for position, name in enumerate(table.text(column).to_pylist()):
        match index.lookup(name):
            case [file]:
                files[position] = file
                if folders.setdefault(file, _parts(name)[:-1]) != _parts(name)[:-1]:
                    raise UserError(
                        f"{table.where(position)}: {name!r} and an earlier row name different folders, and lead to "
                        f"{file}. Set data.path to the folder that the sheet's paths start from."
                    )
            case []:
                faults[position] = f"{name!r} ({table.where(position)}: no such image in {data.path})"
            case several:
                raise UserError(
                    f"{table.where(position)}: {name!r} could be {some([file.name for file in several], 3)}. "
                    "Give its folder and extension in the sheet."
                )
    found, undecodable = scan(list(files.values()), data.cache)
    positions = np.array(list(files), dtype=int)
    faults |= {int(positions[i]): fault for i, fault in undecodable.items()}
    digests = dict(zip(files, found.digests, strict=True))
    images = ImageFiles(
        [files.get(i, File.at(data.path)) for i in range(len(table))],  # a row with a fault never gets further
        [digests.get(i, f"absent {i}") for i in range(len(table))],
    )
    if unlisted := len(set(index.files) - set(files.values())):
        table = replace(table, notes=(*table.notes, f"{unlisted:,} image(s) in {data.path} are not in the sheet"))
    return Records(table, images, dict(sorted(faults.items())), not_inputs={column: "names the image"})


class FileIndex:
    """Finds an image however a sheet spells it: with backslashes, part of its path, or no extension."""

    def __init__(self, root: Path) -> None:
        if not root.exists():
            raise UserError(f"{root} does not exist. Give the folder or archive of images.")
        self.files = [file for file in list_files(root) if file.name.lower().endswith(SUFFIXES)]
        if not self.files:
            raise UserError(f"{root} holds no image. The known kinds are {', '.join(SUFFIXES)}.")
        self._by_base: dict[str, list[File]] = defaultdict(list)
        for file in self.files:
            base = _parts(file.base_name)[-1]
            self._by_base[base].append(file)
            self._by_base[base.rpartition(".")[0]].append(file)

    def lookup(self, name: str) -> list[File]:
        """The images that fit `name` best."""
        *folders, base = _parts(name)
        fitting = []
        for file in self._by_base.get(base, []):
            own = _parts(file.name)[:-1]
            # One path must end in the other: the sheet may leave folders out, or start above this one.
            if all(a == b for a, b in zip(reversed(folders), reversed(own), strict=False)):
                fitting.append(((file.name == name, own == folders, min(len(own), len(folders))), file))
        best = max((fit for fit, _ in fitting), default=None)
        return [file for fit, file in fitting if fit == best]


def _parts(name: str) -> list[str]:
    path = unicodedata.normalize("NFC", name).casefold().replace("\\", "/")
    return [part for part in path.split("/") if part not in ("", ".")] or [""]


def _file_column(table: Table, index: FileIndex) -> str:
    def score(column: str) -> tuple[int, int]:
        names = table.head(200).text(column).unique().to_pylist()
        found = [name for name in names if index.lookup(name)]
        return sum(name.lower().endswith(SUFFIXES) for name in found), len(found)

    scores = {column: score(column) for column in table.columns}
    best = [column for column in table.columns if scores[column] == max(scores.values())]
    if not any(scores[best[0]]):
        raise UserError(
            f"No column of {table.origin} names images such as {index.files[0].name}. Check data.path, or set "
            "data.file_column."
        )
    if len(best) > 1:
        raise UserError(f"{some(best)} in {table.origin} all name images. Choose one with data.file_column.")
    return best[0]
