"""A dataset holds the inputs, split, groups and labels of every usable row. `building.py` makes one."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ccl_dist.core.arrays import FULL_DEPTH, Ints, Keys, Mask, Matrix
from ccl_dist.core.config import DataConfig
from ccl_dist.core.seeds import Stream, generator
from ccl_dist.core.storage import fingerprint
from ccl_dist.metrics.scored import KEPT_EMBEDDINGS, ScoredRows
from ccl_dist.nn.encoders import Library
from ccl_dist.tables.categories import Categories
from ccl_dist.tables.checks import Findings
from ccl_dist.tables.columns import ColumnUse
from ccl_dist.tables.features import Columns, Preprocessing
from ccl_dist.tables.splits import Split
from ccl_dist.tables.table import Table

DIGEST = np.dtype([("key", ">u8"), ("rest", ">u4")])
"""The first twelve bytes of a SHA-256."""


class Images(Protocol):
    """A sequence of images. Those that have been read are known to decode."""

    def __len__(self) -> int: ...

    @property
    def digests(self) -> NDArray[np.void]:
        """[images] of `DIGEST`: equal for identical images. One that has not been read has a stand-in."""

    @property
    def unread(self) -> Mask: ...

    @property
    def bits(self) -> int:
        """How many of their bits the 16-bit images use. The brightest value that they can hold becomes white."""

    @property
    def crop(self) -> bool:
        """Whether each is cut to its centre square. If not, it is squeezed into one."""

    @property
    def library(self) -> Library:
        """The one whose way of decoding and resizing they follow, so that an exported network gets the same pixels."""

    def read_as(self, library: Library) -> "Images": ...

    def take(self, positions: Ints) -> "Images": ...

    def decoded(self, size: int) -> Iterator[tuple[int, NDArray[np.uint8]]]:
        """(position, [size, size, 3]) for each image, in whatever order reads fastest."""


def keys_of(images: Images) -> Keys:
    return images.digests["key"].astype(np.uint64)


def identity(images: Images) -> str:
    """Equal for sets that decode to the same pixels, if the same library reads them."""
    digests = images.digests.tobytes().hex(" ", DIGEST.itemsize).split()
    return fingerprint(
        [*digests, *[f"{images.bits} bits"] * (images.bits != FULL_DEPTH), *["whole"] * (not images.crop)]
    )


class Dropped(NamedTuple):
    """An account of some rows that are not used."""

    reason: str
    rows: int
    examples: list[str]

    @classmethod
    def of(cls, reason: str, table: Table, positions: Ints) -> "Dropped":
        """Give the lines of the first few of these rows as the examples."""
        return cls(reason, len(positions), [table.line(position) for position in positions[:10]])


@dataclass(frozen=True)
class TableInputs:
    preprocessing: Preprocessing
    columns: Columns

    @cached_property
    def matrix(self) -> Matrix:
        """[rows, features]."""
        return self.preprocessing.encode(self.columns)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one row, as a network sees it."""
        return (self.preprocessing.width,)


@dataclass(frozen=True)
class ImageInputs:
    images: Images
    size: int
    """The side that a network sees."""
    stored_size: int
    """The side of the squares that views are cut from."""
    identity: str

    @property
    def shape(self) -> tuple[int, ...]:
        return (3, self.size, self.size)


@dataclass(frozen=True)
class Dataset:
    """Arrays with one entry for each usable row. Everything later refers to a row by its position here."""

    inputs: TableInputs | ImageInputs
    source_rows: Ints
    """Counted from zero, before any row was dropped."""
    split: NDArray[np.int8]
    ids: Ints
    """Equal for one person's rows, and for those that share an image."""
    is_copy: Mask
    """Whether it equals an earlier row, and may be a copy of that."""
    groups: Categories
    attributes: dict[str, Categories]
    """Each on its own. The groups are their combinations."""
    conditions: Ints
    """The groups as training sees them: a rare one counts as MISSING."""
    tasks: dict[str, Categories]
    columns: list[ColumnUse]
    dropped: list[Dropped]
    notes: tuple[str, ...]
    encoding: str | None
    findings: Findings
    settings: DataConfig
    """Under which it was read."""
    sensitive_values: Matrix | None = None
    """[rows, columns]: a continuous attribute, standardised, and NaN where unknown. The groups are then its bins."""
    left_out: tuple[str, ...] = ()
    """As in `Records`."""

    @property
    def unread(self) -> int:
        """How many of its images have not been read. Until all are, it is a draft, whose split may still change."""
        return int(self.inputs.images.unread.sum()) if isinstance(self.inputs, ImageInputs) else 0

    def rows(self, split: Split) -> Ints:
        return np.flatnonzero(self.split == split)

    def scored_rows(self, rows: Ints, x: Matrix) -> ScoredRows:
        """Return what a run stores about the `rows` [n] that it is scored on, whose embeddings are x [n, dim]."""
        sample = np.sort(np.random.default_rng(0).permutation(len(rows))[:KEPT_EMBEDDINGS])
        return ScoredRows(
            source_rows=self.source_rows[rows],
            ids=self.ids[rows],
            groups=self.groups.take(rows),
            labels={task: labels.take(rows) for task, labels in self.tasks.items()},
            sample=sample,
            embeddings=x[sample],
        )

    def for_network(self, size: int, library: Library) -> "Dataset":
        """With its images as a network of that library takes them, at a side of `size`."""
        assert isinstance(self.inputs, ImageInputs)
        stored_size = max(size, self.inputs.stored_size)
        images = self.inputs.images.read_as(library)
        return replace(self, inputs=replace(self.inputs, images=images, size=size, stored_size=stored_size))

    def labelled(self, task: str, fraction: float, seed: int) -> Ints:
        """The training rows whose label may be used: `fraction` of each class, and at least one."""
        labels = self.tasks[task].codes
        rows = generator(seed, Stream.LABELS).permutation(self.rows(Split.TRAIN))
        by_class = (rows[labels[rows] == label] for label in range(len(self.tasks[task].names)))
        return np.sort(np.concatenate([part[: max(1, round(fraction * len(part)))] for part in by_class]))

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        """Digests that tell whether a run's data is still the same."""
        inputs = self.inputs
        return {
            "inputs": fingerprint(inputs.matrix) if isinstance(inputs, TableInputs) else inputs.identity,
            "split": fingerprint(self.split),
            "groups": fingerprint(
                self.groups.codes, *([] if self.sensitive_values is None else [self.sensitive_values])
            ),
            "labels": fingerprint(*(labels.codes for labels in self.tasks.values())),
            "names or units": fingerprint(
                inputs.preprocessing.names_and_units if isinstance(inputs, TableInputs) else None,
                [each.names for each in (self.groups, *self.tasks.values())],
            ),
        }
