"""A dataset of image files on disk: a table with a row for each image, and a description that names that table."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
import pyarrow as pa
from pydantic import TypeAdapter

from ccl_dist.core.config import DataConfig
from ccl_dist.core.storage import write_text
from ccl_dist.data.dataset import DIGEST, Dataset, Dropped, ImageInputs
from ccl_dist.data.image_sets import ImageFiles
from ccl_dist.data.listing import SCHEMA, Files, read_arrow, stamps_of, write_arrow
from ccl_dist.tables.categories import Categories
from ccl_dist.tables.checks import Findings
from ccl_dist.tables.columns import ColumnUse

DESCRIPTION = "index.json"
ROWS, WATCHED = "rows", "watched"
_PER_ROW = ("source_rows", "split", "ids", "is_copy", "conditions")


@dataclass(frozen=True)
class Description:
    """All of a `Dataset` that has no entry for each row, and what the index needs to know of itself."""

    name: str
    """Of this version of the index, whose tables it starts the names of."""
    stamps: list[list[int]]
    """The sizes and times of those tables."""
    unread: int
    """How many of the source's images had not been read. Unless that is none, it is a draft."""
    survey: list[str]
    """The survey's shards that it was made from."""
    identity: str
    bits: int
    crop: bool
    groups: tuple[str, ...]
    attributes: dict[str, tuple[str, ...]]
    tasks: dict[str, tuple[str, ...]]
    amounts: int
    """How many columns a continuous attribute has."""
    columns: list[ColumnUse]
    dropped: list[Dropped]
    notes: tuple[str, ...]
    encoding: str | None
    findings: Findings
    left_out: tuple[str, ...]


@dataclass(frozen=True)
class StoredIndex:
    folder: Path
    description: Description
    rows: pa.Table

    @classmethod
    def in_folder(cls, folder: Path) -> "StoredIndex | None":
        """None if there is none, or it is damaged."""
        with suppress(OSError, ValueError):
            description = TypeAdapter(Description).validate_python(json.loads((folder / DESCRIPTION).read_bytes()))
            if _stamps(folder, description.name) == description.stamps:
                return cls(folder, description, read_arrow(_table(folder, description.name, ROWS)))
        return None

    def is_current(self, rank: int, ranks: int) -> bool:
        """Whether this rank's share of the dataset's files and folders is as it was."""
        try:
            watched = read_arrow(_table(self.folder, self.description.name, WATCHED))
        except OSError:  # another process has just replaced it
            return False
        share = watched[len(watched) * rank // ranks : len(watched) * (rank + 1) // ranks]
        return all(
            np.array_equal(stamps_of(batch["path"].to_pylist()), batch["stamp"]) for batch in share.to_batches(8192)
        )

    def withdraw(self) -> None:
        (self.folder / DESCRIPTION).unlink(missing_ok=True)

    def dataset(self, data: DataConfig) -> Dataset:
        """Its arrays are copied, since a later index replaces the file. Only the names of the files stay mapped."""
        stored = self.description

        def column(name: str) -> Any:
            return self.rows[name].to_numpy().copy()

        def categories(name: str, names: tuple[str, ...]) -> Categories:
            return Categories(column(name), names)

        digests = np.frombuffer(self.rows["digests"].combine_chunks().buffers()[1], DIGEST, len(self.rows)).copy()
        files = Files(self.rows.select(SCHEMA.names))
        images = ImageFiles(files, digests, column("unread"), bits=stored.bits, crop=stored.crop)
        amounts = [column(f"amount {number}") for number in range(stored.amounts)]
        return Dataset(
            ImageInputs(images, data.image_size, data.stored_size, stored.identity),
            **{name: column(name) for name in _PER_ROW},
            groups=categories("groups", stored.groups),
            attributes={name: categories(f"attribute {name}", names) for name, names in stored.attributes.items()},
            tasks={name: categories(f"task {name}", names) for name, names in stored.tasks.items()},
            sensitive_values=np.stack(amounts, axis=1) if amounts else None,
            columns=stored.columns,
            dropped=stored.dropped,
            notes=stored.notes,
            encoding=stored.encoding,
            findings=stored.findings,
            settings=data,
            left_out=stored.left_out,
        )


def write_index(folder: Path, dataset: Dataset, watched: Files, survey: list[Path], unread: int) -> None:
    """It takes the place of any other at one stroke. The caller holds the folder's lock."""
    inputs = cast(ImageInputs, dataset.inputs)
    images, name = cast(ImageFiles, inputs.images), os.urandom(6).hex()
    amounts = [] if dataset.sensitive_values is None else list(dataset.sensitive_values.T)
    columns = {each: getattr(dataset, each) for each in _PER_ROW}
    columns |= {"unread": images.unread, "groups": dataset.groups.codes}
    columns |= {f"attribute {each}": groups.codes for each, groups in dataset.attributes.items()}
    columns |= {f"task {each}": labels.codes for each, labels in dataset.tasks.items()}
    columns |= {f"amount {number}": values for number, values in enumerate(amounts)}
    digests = [None, pa.py_buffer(images.digests.tobytes())]
    columns["digests"] = pa.Array.from_buffers(pa.binary(DIGEST.itemsize), len(images), digests)

    files = dict(zip(SCHEMA.names, images.files.table.columns, strict=True))
    write_arrow(_table(folder, name, ROWS), pa.table(files | columns))
    write_arrow(_table(folder, name, WATCHED), watched.table.select(["path", "stamp"]))
    description = Description(
        name=name,
        stamps=_stamps(folder, name),
        unread=unread,
        survey=[path.name for path in survey],
        identity=inputs.identity,
        bits=images.bits,
        crop=images.crop,
        groups=dataset.groups.names,
        attributes={each: groups.names for each, groups in dataset.attributes.items()},
        tasks={each: labels.names for each, labels in dataset.tasks.items()},
        amounts=len(amounts),
        columns=dataset.columns,
        dropped=dataset.dropped,
        notes=dataset.notes,
        encoding=dataset.encoding,
        findings=dataset.findings,
        left_out=dataset.left_out,
    )
    write_text(folder / DESCRIPTION, json.dumps(TypeAdapter(Description).dump_python(description)))
    for path in [*folder.glob("*.arrow"), *folder.glob(".*.partial")]:
        if not path.name.startswith(name):
            path.unlink(missing_ok=True)


def _table(folder: Path, name: str, kind: str) -> Path:
    return folder / f"{name}-{kind}.arrow"


def _stamps(folder: Path, name: str) -> list[list[int]]:
    stats = (_table(folder, name, kind).stat() for kind in (ROWS, WATCHED))
    return [[stat.st_size, stat.st_mtime_ns] for stat in stats]
