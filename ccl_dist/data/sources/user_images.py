"""The user's own folder of images, with a sheet that names each file and its attributes."""

from dataclasses import replace

import numpy as np

from ccl_dist.config import DataConfig
from ccl_dist.data.files import File
from ccl_dist.data.image_names import FileIndex, list_images, path_parts
from ccl_dist.data.images import ImageFiles, scan
from ccl_dist.data.sources.records import Records
from ccl_dist.data.sources.user_table import read_users_table
from ccl_dist.errors import UserError, some


def read(data: DataConfig) -> Records:
    if data.path is None or data.sheet is None:
        raise UserError("Set data.path to the folder of images, and data.sheet to the table that lists them.")
    # A bare name may mean the sheet inside the folder.
    inside = data.path / data.sheet.name
    table = read_users_table(inside if not data.sheet.exists() and inside.is_file() else data.sheet, data)
    pictures, others = list_images(data.path)
    index, unreadable = FileIndex(pictures), FileIndex(others)
    if (column := index.column_in(table, data.file_column)) is None:
        raise UserError(
            f"No column of {table.origin} names images such as {pictures[0].name}. Check data.path, or set "
            "data.file_column."
        )

    files, faults = {}, {}
    folders: dict[File, list[str]] = {}
    for position, name in enumerate(table.text(column).to_pylist()):
        match index.lookup(name):
            case [file]:
                files[position] = file
                if folders.setdefault(file, path_parts(name)[:-1]) != path_parts(name)[:-1]:
                    raise UserError(
                        f"{table.where(position)}: {name!r} and an earlier row name different folders, and lead to "
                        f"{file}. Set data.path to the folder that the sheet's paths start from."
                    )
            case [] if unreadable.lookup(name):
                faults[position] = f"{name!r} ({table.where(position)}: convert it to JPEG or PNG)"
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
        found.bits,
    )
    if unlisted := len(set(pictures) - set(files.values())):
        table = replace(table, notes=(*table.notes, f"{unlisted:,} image(s) in {data.path} are not in the sheet"))
    return Records(table, images, dict(sorted(faults.items())), not_inputs={column: "names the image"})
