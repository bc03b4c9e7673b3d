"""The files of a stored index: a table of the rows, a table of the watched files, and a description of the rest.

The watched files are those that the dataset was read from. Each is stored with its stamp, a hash of its path, size and
times, so that any change shows. The survey is the cache's record of what reading each image has shown (`survey.py`).
"""

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
import pyarrow as pa
from pydantic import TypeAdapter

from ccl_dist.core.arrays import Keys
from ccl_dist.core.config import DataConfig
from ccl_dist.core.storage import write_text
from ccl_dist.data.dataset import DIGEST, Dataset, Dropped, ImageInputs
from ccl_dist.data.image_sets import ImageFiles
from ccl_dist.data.listing import SCHEMA, Files, read_arrow, stamps_of, write_arrow
from ccl_dist.tables.categories import Categories
from ccl_dist.tables.checks import Findings
from ccl_dist.tables.columns import ColumnUse

DESCRIPTION = "index.json"
ROWS = "rows"
WATCHED = "watched"
_PER_ROW = ("source_rows", "split", "ids", "is_copy", "conditions")
"""The fields of a `Dataset` that are stored as they are, each as a column of the table of rows."""


@dataclass(frozen=True)
class Description:
    """All of a `Dataset` that has no entry for each row, and what the index needs to know of itself."""

    name: str
    """A random name for this version of the index. The file names of its tables start with it."""
    stamps: list[list[int]]
    """The size and modification time of each of the two tables."""
    unread: int
    """How many of the source's images had not been read. If there are any, the index is a draft."""
    survey: list[str]
    """The names of the survey's shards that the index was made from."""
    identity: str
    bits: int
    crop: bool
    groups: tuple[str, ...]
    """The names of the groups. Likewise, `attributes` and `tasks` hold only names, and the rows hold the codes."""
    attributes: dict[str, tuple[str, ...]]
    tasks: dict[str, tuple[str, ...]]
    n_sensitive_columns: int
    """How many columns a continuous attribute has."""
    columns: list[ColumnUse]
    dropped: list[Dropped]
    notes: tuple[str, ...]
    encoding: str | None
    findings: Findings
    left_out: tuple[str, ...]


@dataclass(frozen=True)
class StoredIndex:
    """An index in the cache, with its table of rows mapped into memory."""

    folder: Path
    description: Description
    rows: pa.Table

    @classmethod
    def in_folder(cls, folder: Path) -> "StoredIndex | None":
        """Open the index in `folder`. Return None if there is none, or if it is damaged."""
        with suppress(OSError, ValueError):
            content = json.loads((folder / DESCRIPTION).read_bytes())
            description = TypeAdapter(Description).validate_python(content)
            if _stamps(folder, description.name) == description.stamps:
                return cls(folder, description, read_arrow(_table_path(folder, description.name, ROWS)))
        return None

    def is_current(self, rank: int, ranks: int) -> bool:
        """Return whether this rank's share of the dataset's files and folders is unchanged."""
        try:
            watched = read_arrow(_table_path(self.folder, self.description.name, WATCHED))
        except OSError:  # another process has just replaced the index
            return False
        start = len(watched) * rank // ranks
        stop = len(watched) * (rank + 1) // ranks
        for batch in watched[start:stop].to_batches(max_chunksize=8192):
            current_stamps = stamps_of(batch["path"].to_pylist())
            if not np.array_equal(current_stamps, batch["stamp"]):
                return False
        return True

    def withdraw(self) -> None:
        """Remove the description, so that no process opens this index again."""
        (self.folder / DESCRIPTION).unlink(missing_ok=True)

    def dataset(self, data: DataConfig) -> Dataset:
        """Return the dataset. Its arrays are copies, since a later index replaces the file.

        Only the table of the images' files stays mapped.
        """
        stored = self.description

        def column(name: str) -> Any:
            return self.rows[name].to_numpy().copy()

        def categories(name: str, names: tuple[str, ...]) -> Categories:
            return Categories(column(name), names)

        _validity, digest_bytes = self.rows["digests"].combine_chunks().buffers()
        digests = np.frombuffer(digest_bytes, DIGEST, len(self.rows)).copy()
        files = Files(self.rows.select(SCHEMA.names))
        images = ImageFiles(files, digests, unread=column("unread"), bits=stored.bits, crop=stored.crop)
        sensitive_values = [column(f"sensitive value {number}") for number in range(stored.n_sensitive_columns)]
        return Dataset(
            inputs=ImageInputs(
                images,
                size=data.image_size,
                stored_size=data.stored_size,
                identity=stored.identity,
                pixel_keys=column("pixel keys"),
            ),
            **{name: column(name) for name in _PER_ROW},
            groups=categories("groups", stored.groups),
            attributes={name: categories(f"attribute {name}", names) for name, names in stored.attributes.items()},
            tasks={name: categories(f"task {name}", names) for name, names in stored.tasks.items()},
            sensitive_values=np.stack(sensitive_values, axis=1) if sensitive_values else None,
            columns=stored.columns,
            dropped=stored.dropped,
            notes=stored.notes,
            encoding=stored.encoding,
            findings=stored.findings,
            settings=data,
            left_out=stored.left_out,
        )


def write_index(folder: Path, dataset: Dataset, watched: Files, survey: list[Path], unread: int) -> None:
    """Store `dataset` as the folder's index, which replaces any other at one stroke. The caller holds the lock.

    Args:
        folder: The index's folder in the cache.
        dataset: A dataset of image files.
        watched: The files and folders whose change outdates the index.
        survey: The survey's shards that the dataset was made from.
        unread: How many of the source's images have not been read.
    """
    inputs = cast(ImageInputs, dataset.inputs)
    images = cast(ImageFiles, inputs.images)
    name = os.urandom(6).hex()
    write_arrow(_table_path(folder, name, ROWS), _table_of_rows(dataset, images, inputs.pixel_keys))
    write_arrow(_table_path(folder, name, WATCHED), watched.table.select(["path", "stamp"]))
    description = Description(
        name=name,
        stamps=_stamps(folder, name),
        unread=unread,
        survey=[path.name for path in survey],
        identity=inputs.identity,
        bits=images.bits,
        crop=images.crop,
        groups=dataset.groups.names,
        attributes={attribute: groups.names for attribute, groups in dataset.attributes.items()},
        tasks={task: labels.names for task, labels in dataset.tasks.items()},
        n_sensitive_columns=0 if dataset.sensitive_values is None else dataset.sensitive_values.shape[1],
        columns=dataset.columns,
        dropped=dataset.dropped,
        notes=dataset.notes,
        encoding=dataset.encoding,
        findings=dataset.findings,
        left_out=dataset.left_out,
    )
    write_text(folder / DESCRIPTION, json.dumps(TypeAdapter(Description).dump_python(description)))
    # Remove the tables of earlier versions, and whatever a killed writer has left.
    for path in [*folder.glob("*.arrow"), *folder.glob(".*.partial")]:
        if not path.name.startswith(name):
            path.unlink(missing_ok=True)


def _table_of_rows(dataset: Dataset, images: ImageFiles, pixel_keys: Keys) -> pa.Table:
    """Return a table with each image's file, and every array of `dataset` that has an entry for each row."""
    columns = dict(zip(SCHEMA.names, images.files.table.columns, strict=True))
    columns |= {field: getattr(dataset, field) for field in _PER_ROW}
    columns |= {"unread": images.unread, "pixel keys": pixel_keys, "groups": dataset.groups.codes}
    columns |= {f"attribute {name}": groups.codes for name, groups in dataset.attributes.items()}
    columns |= {f"task {name}": labels.codes for name, labels in dataset.tasks.items()}
    if dataset.sensitive_values is not None:
        columns |= {f"sensitive value {number}": values for number, values in enumerate(dataset.sensitive_values.T)}
    digest_bytes = pa.py_buffer(images.digests.tobytes())
    columns["digests"] = pa.Array.from_buffers(pa.binary(DIGEST.itemsize), len(images), [None, digest_bytes])
    return pa.table(columns)


def _table_path(folder: Path, name: str, kind: str) -> Path:
    return folder / f"{name}-{kind}.arrow"


def _stamps(folder: Path, name: str) -> list[list[int]]:
    """Return the size and modification time of both tables of the index called `name`, by which damage shows."""
    stats = (_table_path(folder, name, kind).stat() for kind in (ROWS, WATCHED))
    return [[stat.st_size, stat.st_mtime_ns] for stat in stats]
