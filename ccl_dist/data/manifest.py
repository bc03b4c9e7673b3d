"""The manifest: what every source becomes. Nothing after it knows a dataset's name."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ccl_dist.config import DataConfig
from ccl_dist.data import splits
from ccl_dist.data.columns import ColumnUse, fit_inputs, known_inputs, refuse_unknown_columns, reserved_columns
from ccl_dist.data.images import with_bits
from ccl_dist.data.inputs import ImageInputs, Inputs
from ccl_dist.data.plan import Rows, Stream, generator
from ccl_dist.data.sources import Dropped, Records, read_source
from ccl_dist.data.splits import Split
from ccl_dist.data.tables.categories import MISSING, Categories
from ccl_dist.data.tables.features import Preprocessing
from ccl_dist.data.tables.table import Table
from ccl_dist.data.tables.targets import Target, parse_targets, read_attributes, read_groups, read_labels
from ccl_dist.errors import UserError, some
from ccl_dist.storage import fingerprint


@dataclass(frozen=True)
class Manifest:
    """Arrays with one entry for each usable row. Everything later refers to a row by its position here."""

    inputs: Inputs
    source_rows: Rows
    """Counted from zero, before any row was dropped."""
    split: NDArray[np.int8]
    units: Rows
    """Equal for rows that share an id or an image."""
    groups: Categories
    attributes: dict[str, Categories]
    """Each on its own. The groups are their combinations."""
    conditions: Rows
    """The groups as training sees them: a rare one counts as MISSING."""
    tasks: dict[str, Categories]
    columns: list[ColumnUse]
    dropped: list[Dropped]
    notes: tuple[str, ...]

    def rows(self, split: Split) -> Rows:
        return np.flatnonzero(self.split == split)

    def labelled(self, task: str, fraction: float, seed: int) -> Rows:
        """The training rows whose label may be used: `fraction` of each class, and at least one."""
        labels = self.tasks[task].codes
        rows = generator(seed, Stream.LABELS).permutation(self.rows(Split.TRAIN))
        by_class = (rows[labels[rows] == label] for label in range(len(self.tasks[task].names)))
        return np.sort(np.concatenate([part[: max(1, round(fraction * len(part)))] for part in by_class]))

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        """Digests that tell whether a run's data is still the same."""
        return {
            "inputs": self.inputs.fingerprint(),
            "split": fingerprint(self.split),
            "groups": fingerprint(self.groups.codes),
            "labels": fingerprint(*(labels.codes for labels in self.tasks.values())),
        }


def build_manifest(data: DataConfig, preprocessing: Preprocessing | None = None) -> Manifest:
    """Read the source. A finished run passes its `preprocessing`, which is then not fitted again."""
    if not data.sensitive:
        raise UserError("data.sensitive is not set. Name the column that holds the groups, as in data.sensitive=sex.")
    records = read_source(data)
    table = with_conventions(records.table, data)
    refuse_unknown_columns(table, data)
    sensitive = parse_targets(table, data.sensitive, "data.sensitive")
    labels = parse_targets(table, data.label, "data.label")

    # The split comes before any row is dropped, so that another attribute or label leaves it as it is.
    units, split = _units_and_split(records, table, data)
    groups = read_groups(table, sensitive)
    keep, dropped = usable_rows(records, table, groups, data)
    table, units, split, groups = table.keep(keep), units[keep], split[keep], groups.keep(keep)
    tasks = {each.name: read_labels(table, each, _positive(data, each, labels), data.holds_rows_out) for each in labels}
    known = partly_hidden(groups, split, data)
    if data.holds_rows_out:  # otherwise all rows are scored, each with its true group
        groups = known
    if len(groups.names) < 2:
        raise UserError(f"All rows of {table.origin} are in one group, {some(groups.names)}. Check data.sensitive.")
    if data.holds_rows_out:
        _refuse_unprobeable(table, split, tasks)

    hidden = [] if data.sensitive_as_input and records.images is None else sensitive
    reserved = reserved_columns(table, data, records.not_inputs, hidden, labels)
    inputs: Inputs
    if records.images is not None:
        images = records.images.take(np.flatnonzero(keep))
        inputs = ImageInputs(with_bits(images, data.image_bits), data.image_size, data.stored_size)
        columns = [reserved[column] for column in table.columns if column in reserved]
    elif preprocessing:
        inputs, columns = known_inputs(table, preprocessing, reserved, sensitive)
    else:
        inputs, columns = fit_inputs(table, data, reserved, sensitive, split == Split.TRAIN)
    conditions = conditions_of(known, split, data)
    attributes = {name: partly_hidden(each, split, data) for name, each in read_attributes(table, sensitive).items()}
    return Manifest(
        inputs, table.rows, split, units, groups, attributes, conditions, tasks, columns, dropped, table.notes
    )


def with_conventions(table: Table, data: DataConfig) -> Table:
    return table.read_with(
        decimal=data.decimal, day_first=data.day_first, missing=data.missing, not_missing=data.not_missing
    )


def _units_and_split(records: Records, table: Table, data: DataConfig) -> tuple[Rows, NDArray[np.int8]]:
    given, keys = records.split, []
    if data.split_column:
        given = splits.read_split(table, table.require(data.split_column, "data.split_column"))
    if data.id_column:
        column = table.require(data.id_column, "data.id_column")
        keys.append(splits.read_ids(table, column))
        if given is not None:
            splits.refuse_straddling(table, column, keys[0], given)
    if records.images is not None:
        keys.append(pd.factorize(np.array(records.images.digests, dtype=object))[0])
    units = splits.join_units(keys, len(table))
    return units, splits.draw_split(units, given, data)


def usable_rows(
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
        dropped.append(Dropped("the image cannot be read", len(faults), faults[:10]))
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


def partly_hidden(groups: Categories, split: NDArray[np.int8], data: DataConfig) -> Categories:
    if data.known_fraction == 1:
        return groups
    if data.sensitive_as_input:
        raise UserError(
            "data.known_fraction hides nothing while the attribute is an input. Set data.sensitive_as_input=false."
        )
    hidden = generator(data.split_seed, Stream.KNOWN).random(len(split)) >= data.known_fraction
    return Categories(np.where(hidden & (split != Split.TEST), MISSING, groups.codes), groups.names)


def conditions_of(groups: Categories, split: NDArray[np.int8], data: DataConfig) -> Rows:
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
    train, val, test = np.bincount(split, minlength=3)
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
