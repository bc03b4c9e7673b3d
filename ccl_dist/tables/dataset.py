"""The one door for data: rows from a file and rows from Python become a `Dataset` here, and get the same checks."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ccl_dist.core.arrays import Floats, Ints, Keys, Mask, Matrix
from ccl_dist.core.config import DataConfig
from ccl_dist.core.errors import UserError, some
from ccl_dist.core.seeds import Stream, generator
from ccl_dist.core.storage import fingerprint
from ccl_dist.tables import splits
from ccl_dist.tables.categories import MISSING, Categories, without_rare_names
from ccl_dist.tables.checks import DataChecks, Findings
from ccl_dist.tables.columns import (
    COPY_OF_ATTRIBUTE,
    ColumnUse,
    InputColumns,
    columns_named,
    identifying_columns,
    read_columns,
    refuse_unknown_columns,
    reserved_columns,
)
from ccl_dist.tables.features import Columns, Preprocessing
from ccl_dist.tables.people import People, find_people
from ccl_dist.tables.splits import UNUSED, Split, draw_split, join_ids, read_ids, read_split, refuse_straddling, skewed
from ccl_dist.tables.table import Table
from ccl_dist.tables.targets import (
    Target,
    parse_targets,
    read_amounts,
    read_attributes,
    read_groups,
    read_labels,
    read_target,
)

FULL_DEPTH = 16
DIGEST = np.dtype([("key", ">u8"), ("rest", ">u4")])
"""The first twelve bytes of a SHA-256."""
Library = Literal["timm", "transformers"] | None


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
    reason: str
    rows: int
    examples: list[str]


@dataclass(frozen=True)
class Records:
    """What a source hands over."""

    table: Table
    """One row for each example: its annotations and, without `images`, its features."""
    images: Images | None = None
    bad_images: dict[int, str] = field(default_factory=dict)
    """By position in the table, what is wrong."""
    split: NDArray[np.int8] | None = None
    """The publisher's split."""
    dropped: tuple[Dropped, ...] = ()
    not_inputs: dict[str, str] = field(default_factory=dict)
    """Columns that must not be features, each with the reason."""
    attributes: Table | None = None
    """The sensitive columns of the same rows, if they stand apart from the table."""
    ids: Ints | None = None
    """Likewise the people's ids."""
    left_out: tuple[str, ...] = ()
    """Warnings that name files. A file's name may be a person's, so they are shown and go into no output."""

    def keep(self, mask: Any, reason: str, names: Any = None) -> "Records":
        """Drop the other rows, on the record. Call it before attaching images."""
        mask = np.asarray(mask, dtype=bool)
        if mask.all():
            return self
        gone = np.flatnonzero(~mask)
        examples = [self.table.line(i) if names is None else str(names[i]) for i in gone[:10]]
        return replace(
            self,
            table=self.table.keep(mask),
            split=None if self.split is None else self.split[mask],
            dropped=(*self.dropped, Dropped(reason, len(gone), examples)),
        )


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
    """Whether it repeats an earlier row."""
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
        }


def build_dataset(
    records: Records,
    data: DataConfig,
    preprocessing: Preprocessing | None = None,
    trained_as: DataConfig | None = None,
    seen: Ints | None = None,
) -> Dataset:
    """A finished model passes its `preprocessing`, which is not fitted again, and the settings that drew its split.

    `seen` are rows that a model has learnt from, by their place in the source. They train, with all of their person.
    """
    table, hold_out = _with_conventions(records.table, data), data.holds_rows_out
    refuse_unknown_columns(table, data.model_copy(update={"sensitive": []}) if records.attributes else data)
    source = _with_conventions(records.attributes, data) if records.attributes else table
    sensitive = parse_targets(source, data.sensitive, "data.sensitive")
    labels = parse_targets(table, data.label, "data.label")

    # The split comes before any row is dropped, so that another attribute or label leaves it as it is.
    people, given = _people_and_given_split(records, trained_as or data)
    points = _split_points(records, table, people, data) if data.stable_split and hold_out else None
    split = draw_split(people.ids, given, data, points)
    if seen is not None:
        split[np.isin(people.ids, people.ids[np.isin(table.rows, seen)])] = Split.TRAIN
    values = None
    if data.continuous:
        values, source = read_amounts(source, sensitive, split == Split.TRAIN)
    groups = read_groups(source, sensitive)
    keep, dropped = _usable_rows(records, source, groups, data)
    table, source, split, groups = table.keep(keep), source.keep(keep), split[keep], groups.keep(keep)
    people = replace(people, ids=people.ids[keep], is_copy=people.is_copy[keep])
    groups = without_rare_names(groups, people.ids) if data.screen else groups
    if sensitive and len(groups.names) < 2:
        raise UserError(f"All rows of {source.origin} are in one group, {some(groups.names)}. Check the attribute.")
    tasks = {each.name: read_labels(table, each, _positive(data, each, labels), hold_out) for each in labels}
    if data.skew:
        if len(tasks) != 1:
            raise UserError("data.skew ties one label to the groups. Name just one in data.label.")
        split = skewed(split, next(iter(tasks.values())), groups, data)
        unused = np.flatnonzero(split == UNUSED)
        dropped.append(Dropped("data.skew leaves it out", len(unused), [table.line(i) for i in unused[:10]]))
    if hold_out:
        _refuse_unprobeable(table, split, tasks)
    known = _partly_hidden(groups, split, data)
    groups = known if hold_out else groups  # a clustering is scored on all rows, each with its true group
    conditions = _conditions(known, split, data)
    attributes = {name: _partly_hidden(each, split, data) for name, each in read_attributes(source, sensitive).items()}
    if data.screen:
        attributes = {name: without_rare_names(each, people.ids) for name, each in attributes.items()}

    in_table = [replace(each, column=column) for each in sensitive if (column := table.find(each.column))]
    hidden = [] if data.sensitive_as_input and records.images is None else in_table
    reserved = reserved_columns(table, data, records.not_inputs, hidden, labels)
    kept = columns_named(table, data.keep, "data.keep")
    if records.images is None:
        reserved = identifying_columns(people, kept) | reserved
        ids = people.ids if data.screen else None
        columns = read_columns(table, data, reserved, in_table, split == Split.TRAIN, preprocessing, ids)
    else:
        columns = InputColumns(uses=[reserved[column] for column in table.columns if column in reserved])
    leaves_out = data.screen and hold_out and not preprocessing  # a clustering decides nothing about anyone
    findings = DataChecks(columns, split, groups, attributes, tasks, people, kept, leaves_out, conditions, data).run()

    inputs: TableInputs | ImageInputs
    if records.images is None:
        columns = columns.without(findings.left_out, COPY_OF_ATTRIBUTE) if findings.left_out else columns
        columns.refuse_too_many_features(table)
        inputs = TableInputs(columns.preprocessing, columns.values)
    else:
        images = records.images if keep.all() else records.images.take(np.flatnonzero(keep))
        inputs = ImageInputs(images, data.image_size, data.stored_size, identity(images))
    annotations = table.rows, split, people.ids, people.is_copy, groups, attributes, conditions, tasks
    if values is not None:
        values = np.where(known.codes[:, None] == MISSING, np.nan, values[keep])
    left_out = records.left_out
    if records.bad_images:
        left_out += (f"Left out: {some(list(records.bad_images.values()), 10)}",)
    return Dataset(
        inputs, *annotations, columns.uses, dropped, table.notes, table.encoding, findings, data, values, left_out
    )


def _with_conventions(table: Table, data: DataConfig) -> Table:
    table = table.read_with(decimal=data.decimal, day_first=data.day_first, na_is_no_group=not data.screen)
    return table.read_with(missing=data.missing, not_missing=data.not_missing)


def _people_and_given_split(records: Records, data: DataConfig) -> tuple[People, NDArray[np.int8] | None]:
    table, given, ids = _with_conventions(records.table, data), records.split, records.ids
    if data.split_column:
        given = read_split(table, table.require(data.split_column, "data.split_column"))
    if data.id_column:
        column = table.require(data.id_column, "data.id_column")
        ids = read_ids(table, column)
        if given is not None:
            refuse_straddling(table, column, ids, given)
    people = People(join_ids([] if ids is None else [ids], len(table)), np.zeros(len(table), bool))
    if data.screen:
        people = _found_people(records, table, data, ids)
    if records.images is not None:
        people = replace(people, ids=join_ids([people.ids, pd.factorize(keys_of(records.images))[0]], len(table)))
    return people, given


def _split_points(records: Records, table: Table, people: People, data: DataConfig) -> Floats:
    """A row goes by its person, or else by its image. A table's has only its place, which appending keeps."""
    if records.images is None:
        points = splits.points_by_place(splits.least_of_id(table.rows, people.ids), data.split_seed)
    else:
        points = splits.points_by_key(splits.least_of_id(keys_of(records.images), people.ids), data.split_seed)
    column = table.require(data.id_column, "data.id_column") if data.id_column else people.tied_by
    if column is None:
        return points
    keys, has_person = splits.keys_of_people(table, column, people.ids)
    return np.where(has_person, splits.points_by_key(keys, data.split_seed), points)


def _found_people(records: Records, table: Table, data: DataConfig, ids: Ints | None) -> People:
    source = _with_conventions(records.attributes, data) if records.attributes else table
    sensitive, labels = parse_targets(source, data.sensitive, "data.sensitive"), parse_targets(table, data.label, "")
    if data.continuous:
        source = read_amounts(source, sensitive, np.ones(len(table), bool))[1]
    taken = {table.find(name) for name in (data.id_column, data.split_column) if name}
    taken |= {table.find(each.column) for each in (*sensitive, *labels)}
    columns = [column for column in table.columns if column not in taken]
    images = None if records.images is None else [keys_of(records.images)]
    classes = [read_target(table, each) for each in labels]
    return find_people(table, columns, read_groups(source, sensitive), classes, ids, images)


def _usable_rows(
    records: Records, table: Table, groups: Categories, data: DataConfig
) -> tuple[NDArray[np.bool_], list[Dropped]]:
    keep, dropped = np.ones(len(table), bool), list(records.dropped)
    if faults := list(records.bad_images.values()):
        if data.on_bad_image == "refuse":
            raise UserError(
                f"{len(faults):,} image(s) cannot be read: {some(faults, 3)}. Replace them, or set "
                "data.on_bad_image=drop to leave their rows out."
            )
        keep[list(records.bad_images)] = False
        dropped.append(Dropped("the image cannot be read", len(faults), [*map(table.line, records.bad_images)][:10]))
    if data.on_missing_sensitive != "keep" and (unknown := np.flatnonzero(keep & (groups.codes == MISSING))).size:
        if data.on_missing_sensitive == "refuse":
            raise UserError(
                f"{table.where(unknown[0])}: {some(data.sensitive)} is missing, as in {len(unknown):,} row(s) in all. "
                "Fill them in, or set data.on_missing_sensitive=drop or keep. If a word such as NA is a "
                "real group, set data.not_missing=NA."
            )
        keep[unknown] = False
        dropped.append(Dropped("the sensitive value is missing", len(unknown), [table.line(i) for i in unknown[:10]]))
    return keep, dropped


def _partly_hidden(groups: Categories, split: NDArray[np.int8], data: DataConfig) -> Categories:
    if data.known_fraction == 1:
        return groups
    if data.sensitive_as_input:
        raise UserError(
            "data.known_fraction hides nothing while the attribute is an input. Set data.sensitive_as_input=false."
        )
    hidden = generator(data.split_seed, Stream.KNOWN).random(len(split)) >= data.known_fraction
    return Categories(np.where(hidden & (split != Split.TEST), MISSING, groups.codes), groups.names)


def _conditions(groups: Categories, split: NDArray[np.int8], data: DataConfig) -> Ints:
    """A row of a rare group would hardly ever meet a negative, and so would not train at all."""
    codes, counts = np.unique(groups.codes[split == Split.TRAIN], return_counts=True)
    return np.where(np.isin(groups.codes, codes[counts >= data.min_group_size]), groups.codes, MISSING)


def _positive(data: DataConfig, label: Target, labels: list[Target]) -> str | None:
    if not isinstance(data.positive, dict):
        return data.positive
    for task in data.positive.keys() - {each.name for each in labels}:
        raise UserError(f"data.positive names {task!r}, which is no data.label. Correct it, or set it to null.")
    return data.positive.get(label.name)


def _refuse_unprobeable(table: Table, split: NDArray[np.int8], tasks: dict[str, Categories]) -> None:
    train, val, test = (int((split == part).sum()) for part in Split)
    if train < 4 or not val or not test:
        raise UserError(
            f"{table.origin} leaves {train} training, {val} validation and {test} test rows, which is too few. Add "
            "rows, or check data.id_column and data.split_column."
        )
    for name, labels in tasks.items():
        n_classes = [len(labels.keep(split == part).names) for part in Split]
        if n_classes[Split.TRAIN] < 2 or not all(n_classes):
            raise UserError(
                f"The label {name!r} needs two classes among the training rows of {table.origin}, and labelled "
                "validation and test rows. Label more rows, or unset data.label to pre-train only."
            )
