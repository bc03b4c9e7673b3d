"""The one door for data: rows from a file and rows from Python become a `Dataset` here, and get the same checks."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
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
from ccl_dist.tables.copies import combined
from ccl_dist.tables.features import Columns, Preprocessing
from ccl_dist.tables.people import People
from ccl_dist.tables.screening import Screened, as_formerly_screened, screen
from ccl_dist.tables.splits import (
    UNUSED,
    Split,
    draw_split,
    find_split_column,
    join_ids,
    read_ids,
    read_split,
    refuse_straddling,
    skewed,
)
from ccl_dist.tables.table import Table, column_of
from ccl_dist.tables.targets import (
    Target,
    parse_targets,
    read_amounts,
    read_attributes,
    read_groups,
    read_labels,
    read_target,
    with_blanks_as_no,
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
    pixel_keys: Keys | None = None
    """Equal for images that have the same pixels, however they were saved."""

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
    table, hold_out, asked = _with_conventions(records.table, data), data.holds_rows_out, data
    refuse_unknown_columns(table, data.model_copy(update={"sensitive": []}) if records.attributes else data)
    data, trained_as = _with_own_split(records, data), trained_as and _with_own_split(records, trained_as)
    if data.split_column != asked.split_column:
        note = f"the split is that of {data.split_column!r}, as if it were data.split_column; data.drop overrules that"
        table = replace(table, notes=(*table.notes, note))
    source = _with_conventions(records.attributes, data) if records.attributes else table
    sensitive = parse_targets(source, data.sensitive, "data.sensitive")
    labels = parse_targets(table, data.label, "data.label")

    # The split comes before any row is dropped, so that another attribute or label leaves it as it is.
    screened, given = _screened_and_given_split(records, trained_as or data)
    points = _split_points(records, table, screened, data) if data.stable_split and hold_out else None
    split = draw_split(screened.ids, given, data, points)
    if seen is not None:
        split[np.isin(screened.ids, screened.ids[np.isin(table.rows, seen)])] = Split.TRAIN
    values = None
    if data.continuous:
        values, source = read_amounts(source, sensitive, split == Split.TRAIN, screened.ids if data.screen else None)
    groups = read_groups(source, sensitive)
    keep, dropped = _usable_rows(records, source, groups, data)
    table, source, split, groups = table.keep(keep), source.keep(keep), split[keep], groups.keep(keep)
    screened = screened.keep(keep)
    groups = _with_names_of_many(groups, sensitive[0].column if sensitive else "", screened.people.ids, data)
    if sensitive and len(groups.names) < 2:
        raise UserError(
            f"All rows of {source.origin} are in one group, {some(groups.names)}. Check the attribute.",
            code="one-group",
        )
    tasks = {each.name: read_labels(table, each, _positive(data, each, labels), hold_out) for each in labels}
    for name in (name for name, classes in tasks.items() if len(classes.names) > 2):
        tasks[name] = _with_names_of_many(tasks[name], name, screened.people.ids, data)
    if data.skew:
        if len(tasks) != 1:
            raise UserError("data.skew ties one label to the groups. Name just one in data.label.", code="one-label")
        split = skewed(split, next(iter(tasks.values())), groups, data)
        unused = np.flatnonzero(split == UNUSED)
        dropped.append(Dropped("data.skew leaves it out", len(unused), [table.line(i) for i in unused[:10]]))
    if hold_out:
        _refuse_unprobeable(table, split, tasks)
    known = _partly_hidden(groups, split, data)
    groups = known if hold_out else groups  # a clustering is scored on all rows, each with its true group
    conditions = _conditions(known, split, data)
    attributes = {name: _partly_hidden(each, split, data) for name, each in read_attributes(source, sensitive).items()}
    attributes = {name: _with_names_of_many(each, name, screened.people.ids, data) for name, each in attributes.items()}

    in_table = [replace(each, column=column) for each in sensitive if (column := table.find(each.column))]
    hidden = [] if data.sensitive_as_input and records.images is None else in_table
    reserved = reserved_columns(table, data, records.not_inputs, hidden, labels)
    kept = columns_named(table, data.keep, "data.keep")
    if records.images is None:
        reserved = identifying_columns(screened.people) | reserved
        ids = screened.ids if data.screen else None
        columns = read_columns(table, data, reserved, in_table, split == Split.TRAIN, preprocessing, ids)
    else:
        columns = InputColumns(uses=[reserved[column] for column in table.columns if column in reserved])
    leaves_out = (
        data.screen and hold_out and not (preprocessing or data.former)
    )  # a clustering decides nothing about anyone
    checks = DataChecks(
        columns, split, groups, attributes, tasks, screened, kept, leaves_out, conditions, data, table.line
    )
    findings = checks.run()

    inputs: TableInputs | ImageInputs
    if records.images is None:
        columns = columns.without(findings.left_out, COPY_OF_ATTRIBUTE) if findings.left_out else columns
        columns.refuse_too_many_features(table)
        inputs = TableInputs(columns.preprocessing, columns.values)
    else:
        images = records.images if keep.all() else records.images.take(np.flatnonzero(keep))
        inputs = ImageInputs(images, data.image_size, data.stored_size, identity(images))
    annotations = table.rows, split, screened.ids, screened.is_copy, groups, attributes, conditions, tasks
    if values is not None:
        values = np.where(known.codes[:, None] == MISSING, np.nan, values[keep])
    left_out = records.left_out
    if records.bad_images:
        left_out += (f"Left out: {some(list(records.bad_images.values()), 10)}",)
    return Dataset(
        inputs, *annotations, columns.uses, dropped, table.notes, table.encoding, findings, asked, values, left_out
    )


def _with_conventions(table: Table, data: DataConfig) -> Table:
    table = table.read_with(decimal=data.decimal, day_first=data.day_first, na_is_no_group=not data.screen)
    table = table.read_with(missing=data.missing, not_missing=data.not_missing, as_formerly=bool(data.former))
    for column in filter(None, map(table.find, data.blank_is_no)):
        table = with_blanks_as_no(table, column)
    return table


def _with_own_split(records: Records, data: DataConfig) -> DataConfig:
    """A column that names the splits is the user's own split, even where the settings do not say so."""
    if data.split_column or records.split is not None or data.former or not (data.screen and data.holds_rows_out):
        return data
    table = _with_conventions(records.table, data)
    taken = _declared_columns(table, data) | set(columns_named(table, data.drop, "data.drop"))
    found = find_split_column(table, [column for column in table.columns if column not in taken])
    return data.model_copy(update={"split_column": found})


def _declared_columns(table: Table, data: DataConfig) -> set[str]:
    """Those to which the user has given a role."""
    names = [*(column_of(rule) for rule in (*data.sensitive, *data.label)), *data.sensitive, *data.label]
    parts = [part for name in (*names, data.id_column, data.split_column) if name for part in (name, *name.split(","))]
    return {*filter(None, map(table.find, parts)), *columns_named(table, data.keep, "data.keep")}


def _screened_and_given_split(records: Records, data: DataConfig) -> tuple[Screened, NDArray[np.int8] | None]:
    table, given, ids = _with_conventions(records.table, data), records.split, records.ids
    if data.split_column:
        given = read_split(table, table.require(data.split_column, "data.split_column"))
    if data.id_column:
        column = table.require(data.id_column, "data.id_column")
        ids = read_ids(table, column)
        if given is not None:
            refuse_straddling(table, column, ids, given)
    if data.screen:
        screened = _screened(records, table, data, ids)
    else:
        screened = Screened.of(People(join_ids([] if ids is None else [ids], len(table))))
    return screened if records.images is None else screened.tied_by(keys_of(records.images)), given


def _screened(records: Records, table: Table, data: DataConfig, ids: Ints | None) -> Screened:
    source = _with_conventions(records.attributes, data) if records.attributes else table
    sensitive, labels = parse_targets(source, data.sensitive, "data.sensitive"), parse_targets(table, data.label, "")
    if data.continuous:
        source = read_amounts(source, sensitive, np.ones(len(table), bool))[1]
    groups, classes = read_groups(source, sensitive), [read_target(table, each) for each in labels]
    names = [data.id_column, data.split_column, *(each.column for each in (*sensitive, *labels))]
    roles = {table.find(name) for name in names if name}
    keys = None if records.images is None else keys_of(records.images)
    if data.former:
        columns, cells = (
            [each for each in table.columns if each not in roles],
            [each.codes for each in (groups, *classes)],
        )
        return as_formerly_screened(table, columns, combined(cells), ids, keys, data.former)
    declared = {*filter(None, roles), *columns_named(table, data.keep, "data.keep")}
    table = replace(table, columns=tuple(each for each in table.columns if each not in table.embedding_parts))
    if records.images is None:
        return screen(table, declared, groups, classes, ids)
    pixels = keys if records.pixel_keys is None else records.pixel_keys
    return screen(table, declared | set(records.not_inputs), groups, classes, ids, pixels, are_images=True)


def _split_points(records: Records, table: Table, screened: Screened, data: DataConfig) -> Floats:
    """A row goes by its person, or else by its image. A table's has only its place, which appending keeps."""
    ids, tied_by = screened.ids, screened.people.tied_by
    if records.images is None:
        points = splits.points_by_place(splits.least_of_id(table.rows, ids), data.split_seed)
    else:
        points = splits.points_by_key(splits.least_of_id(keys_of(records.images), ids), data.split_seed)
    if not data.id_column and not tied_by:
        return points
    column = table.require(data.id_column, "data.id_column") if data.id_column else tied_by[-1]
    keys, has_person = splits.keys_of_people(table, column, ids)
    return np.where(has_person, splits.points_by_key(keys, data.split_seed), points)


def _with_names_of_many(categories: Categories, name: str, ids: Ints, data: DataConfig) -> Categories:
    return without_rare_names(categories, ids) if data.screen and name not in data.keep else categories


def _usable_rows(
    records: Records, table: Table, groups: Categories, data: DataConfig
) -> tuple[NDArray[np.bool_], list[Dropped]]:
    keep, dropped = np.ones(len(table), bool), list(records.dropped)
    if faults := list(records.bad_images.values()):
        if data.on_bad_image == "refuse":
            raise UserError(
                f"{len(faults):,} image(s) cannot be read: {some(faults, 3)}. Replace them, or set "
                "data.on_bad_image=drop to leave their rows out.",
                code="bad-image",
            )
        keep[list(records.bad_images)] = False
        dropped.append(Dropped("the image cannot be read", len(faults), [*map(table.line, records.bad_images)][:10]))
    if data.on_missing_sensitive != "keep" and (unknown := np.flatnonzero(keep & (groups.codes == MISSING))).size:
        if data.on_missing_sensitive == "refuse":
            raise UserError(
                f"{table.where(unknown[0])}: {some(data.sensitive)} is missing, as in {len(unknown):,} row(s) in all. "
                "Fill them in, or set data.on_missing_sensitive=drop or keep. If a word such as NA is a "
                "real group, set data.not_missing=NA.",
                code="missing-attribute",
            )
        keep[unknown] = False
        dropped.append(Dropped("the sensitive value is missing", len(unknown), [table.line(i) for i in unknown[:10]]))
    return keep, dropped


def _partly_hidden(groups: Categories, split: NDArray[np.int8], data: DataConfig) -> Categories:
    if data.known_fraction == 1:
        return groups
    if data.sensitive_as_input:
        raise UserError(
            "data.known_fraction hides nothing while the attribute is an input. Set data.sensitive_as_input=false.",
            code="no-effect",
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
        raise UserError(
            f"data.positive names {task!r}, which is no data.label. Correct it, or set it to null.",
            code="unknown-label",
        )
    return data.positive.get(label.name)


def _refuse_unprobeable(table: Table, split: NDArray[np.int8], tasks: dict[str, Categories]) -> None:
    train, val, test = (int((split == part).sum()) for part in Split)
    if train < 4 or not val or not test:
        raise UserError(
            f"{table.origin} leaves {train} training, {val} validation and {test} test rows, which is too few. Add "
            "rows, or check data.id_column and data.split_column.",
            code="too-few-rows",
        )
    for name, labels in tasks.items():
        n_classes = [len(labels.keep(split == part).names) for part in Split]
        if n_classes[Split.TRAIN] < 2 or not all(n_classes):
            raise UserError(
                f"The label {name!r} needs two classes among the training rows of {table.origin}, and labelled "
                "validation and test rows. Label more rows, or unset data.label to pre-train only.",
                code="too-few-labels",
            )
