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
"""An image's digest is the first twelve bytes of the SHA-256 of its content. The first eight are its key."""


class Images(Protocol):
    """A sequence of images. Those that have been read are known to decode."""

    def __len__(self) -> int: ...

    @property
    def digests(self) -> NDArray[np.void]:
        """The `DIGEST` of each image, which is equal for identical images. An unread image has a stand-in."""

    @property
    def unread(self) -> Mask:
        """[images]: whether each image's file has yet to be read."""

    @property
    def bits(self) -> int:
        """How many of their bits the 16-bit images use. The brightest value that they can hold becomes white."""

    @property
    def crop(self) -> bool:
        """Whether each image is cut to its centre square. If not, the whole image is squeezed into a square."""

    @property
    def library(self) -> Library:
        """The library whose decoding and resizing we follow, so that an exported network gets the same pixels."""

    def read_as(self, library: Library) -> "Images":
        """Return the same images, to be decoded and resized as `library` does it."""

    def take(self, positions: Ints) -> "Images": ...

    def decoded(self, size: int) -> Iterator[tuple[int, NDArray[np.uint8]]]:
        """Yield each image's position and its pixels [size, size, 3], in whatever order reads fastest."""


def keys_of(images: Images) -> Keys:
    """Return a 64-bit key of each image's content, as [images]."""
    return images.digests["key"].astype(np.uint64)


def identity(images: Images) -> str:
    """Return a fingerprint that is equal for sets that decode to the same pixels, if the same library reads them."""
    parts = images.digests.tobytes().hex(" ", DIGEST.itemsize).split()  # each image's digest, in hexadecimal
    if images.bits != FULL_DEPTH:
        parts.append(f"{images.bits} bits")
    if not images.crop:
        parts.append("whole")
    return fingerprint(parts)


class Dropped(NamedTuple):
    """An account of some rows that are not used."""

    reason: str
    rows: int
    """How many rows were left out for this reason."""
    examples: list[str]
    """The lines or names of the first few."""

    @classmethod
    def of(cls, reason: str, table: Table, positions: Ints) -> "Dropped":
        """Account for the rows of `table` at `positions`. The lines of the first few are the examples."""
        return cls(reason, len(positions), [table.line(position) for position in positions[:10]])


@dataclass(frozen=True)
class TableInputs:
    """The input columns of a table, with the preprocessing that turns them into features."""

    preprocessing: Preprocessing
    columns: Columns

    @cached_property
    def matrix(self) -> Matrix:
        """The encoded inputs, as [rows, features]."""
        return self.preprocessing.encode(self.columns)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one row, as a network sees it."""
        return (self.preprocessing.width,)


@dataclass(frozen=True)
class ImageInputs:
    """The images of a dataset, with the sizes at which they are used."""

    images: Images
    size: int
    """The side, in pixels, of the squares that a network sees."""
    stored_size: int
    """The side of the squares that views are cut from."""
    identity: str
    """The fingerprint of the images, from the function `identity`."""
    pixel_keys: Keys
    """[images]: keys that are equal for images with the same pixels, however they were saved."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one image, as a network sees it."""
        return (3, self.size, self.size)


@dataclass(frozen=True)
class Dataset:
    """Arrays with one entry for each usable row. Everything later refers to a row by its position here."""

    inputs: TableInputs | ImageInputs
    source_rows: Ints
    """The place of each row in the source, counted from zero before any row was dropped."""
    split: NDArray[np.int8]
    """The `Split` of each row, or `UNUSED` for a row that `data.skew` leaves out."""
    ids: Ints
    """One person's rows have the same id, and so do rows that share an image."""
    is_copy: Mask
    """Whether each row equals an earlier row, and so may be a copy."""
    groups: Categories
    attributes: dict[str, Categories]
    """Each sensitive attribute on its own, by name. The groups are the combinations of their values."""
    conditions: Ints
    """The code of the group on which training conditions each row. It is MISSING if the group is rare or unknown."""
    tasks: dict[str, Categories]
    """The class of each row for each label, by the label's name."""
    columns: list[ColumnUse]
    """The role that each of the source's columns was given."""
    dropped: list[Dropped]
    notes: tuple[str, ...]
    """What the reader skipped, repaired or assumed."""
    encoding: str | None
    """The text encoding of the source, if that is a text file."""
    findings: Findings
    """What the checks of the data found."""
    settings: DataConfig
    """The settings under which the dataset was read."""
    sensitive_values: Matrix | None = None
    """[rows, columns]: a continuous attribute, standardised, and NaN where unknown. The groups are then its bins."""
    left_out: tuple[str, ...] = ()
    """Warnings that name files. A file's name may be a person's, so they are shown and go into no output."""

    @property
    def unread(self) -> int:
        """The number of unread images. Until all are read, the dataset is a draft, whose split may still change."""
        return int(self.inputs.images.unread.sum()) if isinstance(self.inputs, ImageInputs) else 0

    def rows(self, split: Split) -> Ints:
        """Return the positions of the rows in one part of the split."""
        return np.flatnonzero(self.split == split)

    def scored_rows(self, rows: Ints, x: Matrix) -> ScoredRows:
        """Return what a run stores about the `rows` [n] that it is scored on, whose embeddings are x [n, dim].

        Only a fixed random sample of the embeddings is kept, for plots.
        """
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
        """Return the dataset with its images as a network of `library` takes them, at a side of `size`."""
        assert isinstance(self.inputs, ImageInputs)
        stored_size = max(size, self.inputs.stored_size)
        images = self.inputs.images.read_as(library)
        return replace(self, inputs=replace(self.inputs, images=images, size=size, stored_size=stored_size))

    def labelled(self, task: str, fraction: float, seed: int) -> Ints:
        """Return the training rows whose label may be used: `fraction` of each class, and at least one row of it."""
        labels = self.tasks[task]
        shuffled = generator(seed, Stream.LABELS).permutation(self.rows(Split.TRAIN))
        chosen = []
        for code in range(len(labels.names)):
            class_rows = shuffled[labels.codes[shuffled] == code]
            count = max(1, round(fraction * len(class_rows)))
            chosen.append(class_rows[:count])
        return np.sort(np.concatenate(chosen))

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        """Digests that tell whether a run's data is still the same."""
        if isinstance(self.inputs, TableInputs):
            inputs = fingerprint(self.inputs.matrix)
            names_and_units = self.inputs.preprocessing.names_and_units
        else:
            inputs = self.inputs.identity
            names_and_units = None
        if self.sensitive_values is None:
            groups = fingerprint(self.groups.codes)
        else:
            groups = fingerprint(self.groups.codes, self.sensitive_values)
        category_names = [categories.names for categories in (self.groups, *self.tasks.values())]
        return {
            "inputs": inputs,
            "split": fingerprint(self.split),
            "groups": groups,
            "labels": fingerprint(*(labels.codes for labels in self.tasks.values())),
            "names or units": fingerprint(names_and_units, category_names),
        }
