"""Read sidecars: a JSON or class file beside each image, as in WebDataset's shards and img2dataset's folders.

WebDataset's shards are tar archives. A member is a file in an archive, and a loose file lies on the disk by itself.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from ccl_dist.core.archives import FileReader
from ccl_dist.core.arrays import Ints
from ccl_dist.core.errors import UserError
from ccl_dist.data.listing import FILES_AT_A_TIME, Files
from ccl_dist.data.sheets import Described
from ccl_dist.tables.json_lines import frame_of_objects
from ccl_dist.tables.table import Table


def read_sidecars(pictures: Files, files: Files, root: Path) -> Described | None:
    """Describe the `pictures` by their sidecars among `files`. Return None if no picture has one.

    The keys of `NAME.json` are the columns of the image `NAME.jpg`, and `NAME.cls` is its column `cls`.
    """
    json_files = files.where(files.end_in(".json"))
    class_files = files.where(files.end_in(".cls"))
    json_positions = _beside(pictures, json_files)
    class_positions = _beside(pictures, class_files)
    if (json_positions < 0).all() and (class_positions < 0).all():
        return None

    # A picture without a JSON file gets an empty object. The function says where a row came from, for messages.
    texts = (content or b"{}" for content in _contents(json_files.take(json_positions)))
    frame = frame_of_objects(texts, lambda row: str(json_files[json_positions[row]]))
    if (class_positions >= 0).any():
        contents = _contents(class_files.take(class_positions))
        frame["cls"] = pd.Series([content.decode("utf-8-sig", "replace").strip() for content in contents])
    column = None if "file" in frame else "file"  # the images' names become a column, unless that name is taken
    if column:
        frame.insert(0, column, pictures.names.to_pandas())

    table = Table.of_frame(frame, f"what lies beside the images in {root}")
    table = replace(table, place=lambda row: str(pictures[row]))
    return Described(table, pictures, column, parts=pictures.archive_runs())


def _beside(pictures: Files, sidecars: Files) -> Ints:
    """Return the position of each picture's sidecar among `sidecars`, or -1. A member's must be in the same archive."""
    if not len(sidecars):
        return np.full(len(pictures), -1)
    by_stem = {place.rpartition(b".")[0]: position for position, (place, _) in enumerate(_places(sidecars))}

    def position_for(place: bytes, is_member: bool) -> int:
        folder, _, base = place.rpartition(b"/")
        stems = [place.rpartition(b".")[0], place]  # the sidecar of a.jpg is a.json, or a.jpg.json
        if is_member:  # in WebDataset, a sample's name ends at the first dot
            stems.append(folder + b"/" + base.partition(b".")[0])
        return next((by_stem[stem] for stem in stems if stem in by_stem), -1)

    return np.array([position_for(place, is_member) for place, is_member in _places(pictures)])


def _places(files: Files) -> Iterator[tuple[bytes, bool]]:
    """Yield each file's path, which for a member leads through its archive, and whether the file is a member."""
    for batch in files.table.select(["path", "member"]).to_batches(FILES_AT_A_TIME):
        for path, member in zip(*batch.to_pydict().values(), strict=True):
            yield (path, False) if member is None else (path + b"/" + member, True)


def _contents(sidecars: Files) -> Iterator[bytes]:
    """Yield the content of each sidecar. A row without a file gives empty bytes.

    Sidecars in archives were mostly read when those were listed, into the column `sidecar`. The others are read here.
    """
    with FileReader() as reader:
        for start in range(0, len(sidecars), FILES_AT_A_TIME):
            part = Files(sidecars.table.slice(start, FILES_AT_A_TIME))
            unread = part.names.is_valid().to_numpy() & part.table["sidecar"].is_null().to_numpy()
            files = iter(part.where(unread))
            for content, is_unread in zip(part.table["sidecar"].to_pylist(), unread, strict=True):
                if not is_unread:
                    yield content or b""
                    continue
                file = next(files)
                if not file.path.exists():
                    raise UserError(
                        f"{file} is a link to a file that is not there. Mount its disk, or remove it.", code="dead-link"
                    )
                yield reader.read(file)
