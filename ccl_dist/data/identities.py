"""Find out which of a source's rows belong together, and which split the source or the user gives them.

This comes before any row is dropped, so that choosing another attribute or label leaves the split as it is.

Rows belong together if they are one person's, may be copies of each other, or share an image. `Screened.ids` then gives
them the same number, and they stay in one part of the split. A key is any value [rows] that ties equal rows together.
`data.former` is what screening found in a run of an earlier format, and is None for any other run.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ccl_dist.core import migrations
from ccl_dist.core.arrays import Ints
from ccl_dist.core.config import DataConfig
from ccl_dist.data.continuous import read_amounts
from ccl_dist.data.dataset import keys_of
from ccl_dist.data.own_split import find_split_column, read_split, refuse_straddling
from ccl_dist.data.records import Records
from ccl_dist.tables.categories import category_keys, read_categories
from ccl_dist.tables.columns import columns_named
from ccl_dist.tables.copies import combined, comparable
from ccl_dist.tables.ids import first_of_equals, join_ids, read_ids
from ccl_dist.tables.people import People, without_placeholders
from ccl_dist.tables.screening import Screened, screen
from ccl_dist.tables.table import Table, column_of
from ccl_dist.tables.targets import NO_AND_YES, parse_targets, read_groups, read_target


def with_conventions(table: Table, data: DataConfig) -> Table:
    """Return the table, set to read numbers, dates and missing values as the settings say.

    The empty cells of the columns in `data.blank_is_no` are filled in.
    """
    table = table.read_with(
        decimal=data.decimal,
        day_first=data.day_first,
        missing=data.missing,
        not_missing=data.not_missing,
        na_is_no_group=not data.screen,
        as_formerly=bool(data.former),
    )
    for name in data.blank_is_no:
        column = table.find(name)
        if column:
            table = _with_blanks_as_no(table, column)
    return table


def attribute_table(records: Records, table: Table, data: DataConfig) -> Table:
    """Return the table that holds the sensitive columns. It is `table` unless the records keep those apart."""
    return with_conventions(records.attributes, data) if records.attributes else table


def with_own_split(records: Records, data: DataConfig) -> DataConfig:
    """Return the settings with `split_column` set to a column of split names, if the records have such a column.

    The settings stay as they are if a split is already given, if `data.screen` is off, if no rows are held out, or if
    the run is of an earlier format.
    """
    has_split = data.split_column or records.split is not None
    if has_split or data.former or not (data.screen and data.holds_rows_out):
        return data
    table = with_conventions(records.table, data)
    taken = _declared_columns(table, data) | set(columns_named(table, data.drop, "data.drop"))
    split_column = find_split_column(table, [column for column in table.columns if column not in taken])
    return data.model_copy(update={"split_column": split_column})


def _declared_columns(table: Table, data: DataConfig) -> set[str]:
    """Return the columns to which the user has given a role."""
    rules = [*data.sensitive, *data.label]  # each is a column, or a rule on one, such as `age>25`
    names = [*rules, *map(column_of, rules), data.id_column, data.split_column]
    declared = set(columns_named(table, data.keep, "data.keep"))
    for name in filter(None, names):
        # A comma may be part of one column's name, or may separate several names.
        columns = [table.find(part) for part in (name, *name.split(","))]
        declared.update(column for column in columns if column)
    return declared


def identify_rows(records: Records, data: DataConfig) -> tuple[Screened, NDArray[np.int8] | None]:
    """Return which rows belong together, and the split [rows] that the source or the user gives, if there is one."""
    table = with_conventions(records.table, data)
    given_split = records.split
    if data.split_column:
        given_split = read_split(table, table.require(data.split_column, "data.split_column"))

    ids = records.ids
    if data.id_column:
        column = table.require(data.id_column, "data.id_column")
        ids = read_ids(table, column)
        if given_split is not None:
            refuse_straddling(table, column, ids, given_split)

    if data.screen:
        screened = _screened(records, table, data, ids)
    else:
        keys = [] if ids is None else [ids]
        screened = Screened.of(People(join_ids(keys, len(table))))
    if records.images is not None:
        screened = screened.tied_by(keys_of(records.images))
    return screened, given_split


def _screened(records: Records, table: Table, data: DataConfig, ids: Ints | None) -> Screened:
    """Find which rows are one person's or may be copies. `ids` [rows] number the people, if the user has named them."""
    sensitive_table = attribute_table(records, table, data)
    sensitive = parse_targets(sensitive_table, data.sensitive, "data.sensitive")
    labels = parse_targets(table, data.label, "data.label")
    if data.continuous:
        # The attribute's bins serve as groups. There is no split yet, so all rows decide the bins.
        _, sensitive_table = read_amounts(sensitive_table, sensitive, train=np.ones(len(table), bool))
    groups = read_groups(sensitive_table, sensitive)
    classes = [read_target(table, label) for label in labels]
    names = [data.id_column, data.split_column, *(target.column for target in (*sensitive, *labels))]
    columns_with_roles = {table.find(name) for name in names if name}
    image_keys = None if records.images is None else keys_of(records.images)

    if data.former:
        columns = [column for column in table.columns if column not in columns_with_roles]
        group_and_labels = combined(categories.codes for categories in (groups, *classes))
        return _as_formerly_screened(table, columns, group_and_labels, ids, image_keys, data.former)

    declared = {*filter(None, columns_with_roles), *columns_named(table, data.keep, "data.keep")}
    table = replace(table, columns=tuple(column for column in table.columns if column not in table.embedding_parts))
    if records.images is None:
        return screen(table, declared, groups, classes, ids)
    pixel_keys = image_keys if records.pixel_keys is None else records.pixel_keys
    declared |= set(records.not_inputs)
    return screen(table, declared, groups, classes, ids, whole_rows=pixel_keys, are_images=True)


def _as_formerly_screened(
    table: Table,
    columns: Sequence[str],
    group_and_labels: Ints,
    ids: Ints | None,
    image_keys: Any,
    former: migrations.Screening,
) -> Screened:
    """Repeat the screening of a run of an earlier format, so that the run keeps its split.

    Args:
        table: The source's rows.
        columns: The columns by which rows are compared, unless there are images.
        group_and_labels: A code [rows] that is equal for rows with the same group and the same labels.
        ids: The number [rows] of each row's person, if the user has named the people.
        image_keys: A key [rows] of each image's content, or None for a table.
        former: What that run's screening found.
    """
    keys = [] if ids is None else [ids]
    if former.tied_by:
        keys = [without_placeholders(read_ids(table, former.tied_by))]
    people = People(join_ids(keys, len(table)), former.identifiers, [former.tied_by] if former.tied_by else [])
    if not former.has_copies:
        return Screened.of(people)
    # [rows]: a code that is equal for rows with the same inputs and id, and the first row that each may be a copy of.
    inputs = combined(comparable(table, columns) if image_keys is None else [image_keys], ids)
    originals = first_of_equals(combined([group_and_labels], inputs))
    if ids is None:
        originals = migrations.originals(originals, inputs, group_and_labels)
    return Screened.of(people, originals)


def _with_blanks_as_no(table: Table, column: str) -> Table:
    """Fill the column's empty cells with the opposite of its word for yes, such as `false` where it has `true`."""
    whole = replace(table, rows=np.arange(len(table.lines)))  # with the rows that were dropped, as `with_column` needs
    names = read_categories(whole, column).names
    text = whole.text(column).to_pandas()
    opposites = {yes: no for no, yes in reversed(NO_AND_YES)}  # of two pairs with the same yes, the first counts
    words_for_no = [opposites[key] for key in category_keys(names) if key in opposites]
    fallback = f"not {names[0]}" if len(names) == 1 else "no"
    return table.with_column(column, text.mask(text == "", words_for_no[0] if words_for_no else fallback))
