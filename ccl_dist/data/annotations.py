"""What is known about each usable row besides its inputs: its split, its groups and its labels.

A `Target` is one entry of `data.sensitive` or `data.label`: a column, or a rule on one, such as `age>25`. `Categories`
hold the `names` of some groups or classes, and for each row a code, which is a position among the names, or MISSING.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ccl_dist.core.arrays import Ints, Mask, Matrix
from ccl_dist.core.config import DataConfig
from ccl_dist.core.errors import UserError, some
from ccl_dist.core.seeds import Stream, generator
from ccl_dist.data.skew import skewed
from ccl_dist.tables.categories import MISSING, Categories, without_rare_names
from ccl_dist.tables.screening import Screened
from ccl_dist.tables.splits import Split
from ccl_dist.tables.table import Table
from ccl_dist.tables.targets import Target, read_attributes, read_labels


@dataclass(frozen=True)
class Annotations:
    """The fields of a `Dataset` that `annotate` works out. Each has one entry for each usable row."""

    split: NDArray[np.int8]
    groups: Categories
    attributes: dict[str, Categories]
    conditions: Ints
    tasks: dict[str, Categories]
    sensitive_values: Matrix | None


@dataclass(frozen=True)
class UsableRows:
    """The rows that are left once those with a bad image, or without an attribute, have been dealt with."""

    table: Table
    attribute_table: Table
    """The table that holds the sensitive columns."""
    split: NDArray[np.int8]
    screened: Screened
    """Which rows are one person's, or may be copies of each other."""
    groups: Categories
    amounts: Matrix | None
    """[rows, columns]: the values of the attribute, if it is continuous."""

    def keep(self, mask: Mask) -> "UsableRows":
        return UsableRows(
            table=self.table.keep(mask),
            attribute_table=self.attribute_table.keep(mask),
            split=self.split[mask],
            screened=self.screened.keep(mask),
            groups=self.groups.keep(mask),
            amounts=None if self.amounts is None else self.amounts[mask],
        )


def annotate(rows: UsableRows, sensitive: Sequence[Target], labels: Sequence[Target], data: DataConfig) -> Annotations:
    """Read the labels and attributes of the rows, and apply `data.skew` and `data.known_fraction`.

    Names of groups and classes that may be a person's are replaced. Rows that are all in one group, or too few for a
    probe, are refused.
    """
    people = rows.screened.people.ids  # [rows]: equal for the rows of one person
    first_column = sensitive[0].column if sensitive else ""
    groups = _without_personal_names(rows.groups, first_column, people, data)
    if sensitive and len(groups.names) < 2:
        raise UserError(
            f"All rows of {rows.attribute_table.origin} are in one group, {some(groups.names)}. Check the attribute.",
            code="one-group",
        )
    tasks = _read_tasks(rows.table, labels, people, data)

    split = rows.split
    if data.skew:
        if len(tasks) != 1:
            raise UserError("data.skew ties one label to the groups. Name just one in data.label.", code="one-label")
        (classes,) = tasks.values()
        split = skewed(split, classes, groups, data)
    if data.holds_rows_out:
        _refuse_unprobeable(rows.table, split, tasks)

    known_groups = _partly_hidden(groups, split, data)
    attributes = {
        name: _without_personal_names(_partly_hidden(values, split, data), name, people, data)
        for name, values in read_attributes(rows.attribute_table, sensitive).items()
    }
    amounts = rows.amounts
    if amounts is not None:
        amounts = np.where(known_groups.codes[:, None] == MISSING, np.nan, amounts)
    return Annotations(
        split=split,
        # A clustering is scored on all rows, with their true groups.
        groups=known_groups if data.holds_rows_out else groups,
        attributes=attributes,
        conditions=_conditions(known_groups, split, data),
        tasks=tasks,
        sensitive_values=amounts,
    )


def _read_tasks(table: Table, labels: Sequence[Target], people: Ints, data: DataConfig) -> dict[str, Categories]:
    """Return the class of each row for each label, by the label's name. `people` [rows] number each row's person."""
    tasks = {}
    for label in labels:
        classes = read_labels(table, label, _positive_class(data, label, labels), has_sides=data.holds_rows_out)
        if len(classes.names) > 2:
            classes = _without_personal_names(classes, label.name, people, data)
        tasks[label.name] = classes
    return tasks


def _positive_class(data: DataConfig, label: Target, labels: Sequence[Target]) -> str | None:
    """Return the class that `data.positive` names for `label`, which is one of `labels`, or None if it names none."""
    if not isinstance(data.positive, dict):
        return data.positive
    unknown = data.positive.keys() - {target.name for target in labels}
    if unknown:
        raise UserError(
            f"data.positive names {min(unknown)!r}, which is no data.label. Correct it, or set it to null.",
            code="unknown-label",
        )
    return data.positive.get(label.name)


def _without_personal_names(categories: Categories, column: str, people: Ints, data: DataConfig) -> Categories:
    """Replace the names of categories that very few people have, since such a name may be a person's own.

    `people` [rows] number each row's person. Nothing is replaced without screening, or if `data.keep` has the `column`.
    """
    if data.screen and column not in data.keep:
        return without_rare_names(categories, people)
    return categories


def _partly_hidden(groups: Categories, split: NDArray[np.int8], data: DataConfig) -> Categories:
    """Mark the groups of all but `data.known_fraction` of the training and validation rows as missing."""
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
    """Return the group [rows] on which training conditions each row: its own, or MISSING if that group is rare.

    A rare group's rows would hardly ever meet a negative in a batch, and so would not train at all.
    """
    codes, counts = np.unique(groups.codes[split == Split.TRAIN], return_counts=True)
    common_codes = codes[counts >= data.min_group_size]
    return np.where(np.isin(groups.codes, common_codes), groups.codes, MISSING)


def _refuse_unprobeable(table: Table, split: NDArray[np.int8], tasks: dict[str, Categories]) -> None:
    """Refuse a split on which no probe could be fitted, chosen and tested."""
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
