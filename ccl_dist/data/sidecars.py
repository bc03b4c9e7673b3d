"""A JSON or class file beside each image, as in WebDataset's shards and img2dataset's folders."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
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
    """The keys of `NAME.json` are the columns of the image `NAME.jpg`, and `NAME.cls` is its column `cls`."""
    objects, classes = (files.where(files.end_in(suffix)) for suffix in (".json", ".cls"))
    own_objects, own_classes = _beside(pictures, objects), _beside(pictures, classes)
    if (own_objects < 0).all() and (own_classes < 0).all():
        return None

    texts = (content or b"{}" for content in _contents(objects.take(own_objects)))
    frame = frame_of_objects(texts, lambda row: str(objects[own_objects[row]]))
    if (own_classes >= 0).any():
        words = [content.decode("utf-8-sig", "replace").strip() for content in _contents(classes.take(own_classes))]
        frame["cls"] = pd.Series(words)
    column = None if "file" in frame else "file"
    if column:
        frame.insert(0, column, pictures.names.to_pandas())

    table = replace(
        Table.of_frame(frame, f"what lies beside the images in {root}"), place=lambda row: str(pictures[row])
    )
    shards = [(Path(path).name, len(list(rows))) for path, rows in groupby(_archives(pictures))]
    return Described(table, pictures, column, parts=shards)


def _beside(pictures: Files, sidecars: Files) -> Ints:
    """Each picture's position among the `sidecars`, or -1. A member's must lie in the same archive."""
    if not len(sidecars):
        return np.full(len(pictures), -1)
    by_stem = {place.rpartition(b".")[0]: position for position, (place, _) in enumerate(_places(sidecars))}

    def position_for(place: bytes, is_member: bool) -> int:
        folder, _, base = place.rpartition(b"/")
        stems = [place.rpartition(b".")[0], place]
        if is_member:  # in WebDataset, a sample's name ends at the first dot
            stems.append(folder + b"/" + base.partition(b".")[0])
        return next((by_stem[stem] for stem in stems if stem in by_stem), -1)

    return np.array([position_for(*each) for each in _places(pictures)])


def _places(files: Files) -> Iterator[tuple[bytes, bool]]:
    """Each file's path, which for a member leads through its archive, and whether it is one."""
    for batch in files.table.select(["path", "member"]).to_batches(FILES_AT_A_TIME):
        for path, member in zip(*batch.to_pydict().values(), strict=True):
            yield (path, False) if member is None else (path + b"/" + member, True)


def _archives(pictures: Files) -> Iterator[str]:
    return (str(file.path) if file.member else "" for file in pictures)


def _contents(sidecars: Files) -> Iterator[bytes]:
    """A row without a file has none."""
    with FileReader() as reader:
        for start in range(0, len(sidecars), FILES_AT_A_TIME):
            part = Files(sidecars.table.slice(start, FILES_AT_A_TIME))
            unread = (part.names.is_valid().to_numpy()) & part.table["sidecar"].is_null().to_numpy()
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
