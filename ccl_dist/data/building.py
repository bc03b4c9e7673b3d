"""Build a `Dataset`. Rows from a file and rows from Python both come through here, and get the same checks.

A `Target` is one entry of `data.sensitive` or `data.label`: a column, or a rule on one, such as `age>25`. `Screened`
says which rows belong together: its `ids` [rows] are equal for one person's rows, and for possible copies of a row.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ccl_dist.core.arrays import Ints, Mask
from ccl_dist.core.config import DataConfig
from ccl_dist.core.errors import UserError, some
from ccl_dist.data.annotations import Annotations, UsableRows, annotate
from ccl_dist.data.continuous import read_amounts
from ccl_dist.data.dataset import Dataset, Dropped, ImageInputs, TableInputs, identity, keys_of
from ccl_dist.data.identities import attribute_table, identify_rows, with_conventions, with_own_split
from ccl_dist.data.records import Records
from ccl_dist.data.roles import refuse_unknown_columns, reserved_columns
from ccl_dist.data.split_points import split_points
from ccl_dist.tables.categories import MISSING, Categories
from ccl_dist.tables.checks import DataChecks, Findings
from ccl_dist.tables.columns import COPY_OF_ATTRIBUTE, InputColumns, columns_named, identifying_columns, read_columns
from ccl_dist.tables.features import Preprocessing
from ccl_dist.tables.screening import Screened
from ccl_dist.tables.splits import UNUSED, Split, draw_split
from ccl_dist.tables.table import Table
from ccl_dist.tables.targets import Target, parse_targets, read_groups


def build_dataset(
    records: Records,
    data: DataConfig,
    preprocessing: Preprocessing | None = None,
    trained_as: DataConfig | None = None,
    seen: Ints | None = None,
) -> Dataset:
    """Split, check and encode what a source has handed over.

    Args:
        records: The source's rows.
        data: The settings under which they are read.
        preprocessing: How a finished model encodes its columns. Without it, that is learnt from the training rows.
        trained_as: The settings that drew a finished model's split.
        seen: The places in the source of rows that a model has learnt from. They go into the training part, together
            with all other rows of the same people.
    """
    given_settings = data
    table, data = _table_and_settings(records, given_settings)
    sensitive_table = attribute_table(records, table, data)
    sensitive = parse_targets(sensitive_table, data.sensitive, "data.sensitive")
    labels = parse_targets(table, data.label, "data.label")

    split_settings = with_own_split(records, trained_as) if trained_as else data
    screened, given_split = identify_rows(records, split_settings)
    split = _split(records, table, screened, given_split, data, seen)
    amounts = None  # [rows, attributes]: the values of a continuous attribute, whose bins then become the groups
    if data.continuous:
        ids = screened.ids if data.screen else None
        amounts, sensitive_table = read_amounts(sensitive_table, sensitive, train=split == Split.TRAIN, ids=ids)
    groups = read_groups(sensitive_table, sensitive)

    is_usable, dropped = _usable(records, sensitive_table, groups, data)
    rows = UsableRows(
        table=table, attribute_table=sensitive_table, split=split, screened=screened, groups=groups, amounts=amounts
    ).keep(is_usable)
    annotations = annotate(rows, sensitive, labels, data)
    if data.skew:
        dropped.append(Dropped.of("data.skew leaves it out", rows.table, np.flatnonzero(annotations.split == UNUSED)))

    columns = _columns(
        records, rows, annotations, data, sensitive=sensitive, labels=labels, preprocessing=preprocessing
    )
    findings = _check(columns, rows, annotations, data, inputs_are_fixed=preprocessing is not None)
    inputs: TableInputs | ImageInputs
    if records.images is None:
        if findings.left_out:
            columns = columns.without(findings.left_out, COPY_OF_ATTRIBUTE)
        columns.refuse_too_many_features(rows.table)
        inputs = TableInputs(columns.preprocessing, columns.values)
    else:
        images = records.images if is_usable.all() else records.images.take(np.flatnonzero(is_usable))
        pixel_keys = keys_of(images) if records.pixel_keys is None else records.pixel_keys[is_usable]
        inputs = ImageInputs(
            images, size=data.image_size, stored_size=data.stored_size, identity=identity(images), pixel_keys=pixel_keys
        )

    return Dataset(
        inputs=inputs,
        source_rows=rows.table.rows,
        split=annotations.split,
        ids=rows.screened.ids,
        is_copy=rows.screened.is_copy,
        groups=annotations.groups,
        attributes=annotations.attributes,
        conditions=annotations.conditions,
        tasks=annotations.tasks,
        sensitive_values=annotations.sensitive_values,
        columns=columns.uses,
        dropped=dropped,
        notes=table.notes,
        encoding=table.encoding,
        findings=findings,
        settings=given_settings,
        left_out=records.warnings_of_files(),
    )


def _table_and_settings(records: Records, given: DataConfig) -> tuple[Table, DataConfig]:
    """Return the records' table, and the `given` settings with any column of split names that the table has.

    A setting that names an unknown column is refused.
    """
    table = with_conventions(records.table, given)
    if records.attributes:  # the sensitive columns are in a table of their own
        refuse_unknown_columns(table, given.model_copy(update={"sensitive": []}))
    else:
        refuse_unknown_columns(table, given)
    data = with_own_split(records, given)
    if data.split_column != given.split_column:
        note = f"the split is that of {data.split_column!r}, as if it were data.split_column; data.drop overrules that"
        table = replace(table, notes=(*table.notes, note))
    return table, data


def _split(
    records: Records,
    table: Table,
    screened: Screened,
    given: NDArray[np.int8] | None,
    data: DataConfig,
    seen: Ints | None,
) -> NDArray[np.int8]:
    """Return the split [rows]. Any part that the `given` split lacks is drawn, and all are if none is given.

    `seen` are the places in the source of rows that a model has learnt from. Their people go into the training part.
    """
    points = None
    if data.stable_split and data.holds_rows_out:
        points = split_points(table, records.images, screened, data)
    split = draw_split(screened.ids, given, data, points)
    if seen is not None:
        seen_people = screened.ids[np.isin(table.rows, seen)]
        split[np.isin(screened.ids, seen_people)] = Split.TRAIN
    return split


def _usable(records: Records, table: Table, groups: Categories, data: DataConfig) -> tuple[Mask, list[Dropped]]:
    """Return which rows are kept, and an account of the others. By default a row that cannot be used is refused."""
    is_usable = np.ones(len(table), bool)
    dropped = list(records.dropped)
    if records.bad_images:
        faults = list(records.bad_images.values())
        if data.on_bad_image == "refuse":
            raise UserError(
                f"{len(faults):,} image(s) cannot be read: {some(faults, 3)}. Replace them, or set "
                "data.on_bad_image=drop to leave their rows out.",
                code="bad-image",
            )
        bad = np.array(list(records.bad_images))
        is_usable[bad] = False
        dropped.append(Dropped.of("the image cannot be read", table, bad))

    unknown = np.flatnonzero(is_usable & (groups.codes == MISSING))
    if len(unknown) and data.on_missing_sensitive == "refuse":
        raise UserError(
            f"{table.where(unknown[0])}: {some(data.sensitive)} is missing, as in {len(unknown):,} row(s) in all. "
            "Fill them in, or set data.on_missing_sensitive=drop or keep. If a word such as NA is a "
            "real group, set data.not_missing=NA.",
            code="missing-attribute",
        )
    if len(unknown) and data.on_missing_sensitive == "drop":
        is_usable[unknown] = False
        dropped.append(Dropped.of("the sensitive value is missing", table, unknown))
    return is_usable, dropped


def _columns(
    records: Records,
    rows: UsableRows,
    annotations: Annotations,
    data: DataConfig,
    *,
    sensitive: Sequence[Target],
    labels: Sequence[Target],
    preprocessing: Preprocessing | None,
) -> InputColumns:
    """Give every column its role, and read the columns that are inputs. In a dataset of images, no column is."""
    table = rows.table
    attributes = []  # those of `sensitive` that this table has, under its own spelling of their columns
    for target in sensitive:
        column = table.find(target.column)
        if column:
            attributes.append(replace(target, column=column))
    attributes_are_inputs = data.sensitive_as_input and records.images is None
    reserved_attributes = [] if attributes_are_inputs else attributes
    # A reserved column is one that cannot be an input.
    reserved = reserved_columns(table, data, records.not_inputs, hidden=reserved_attributes, labels=labels)
    if records.images is not None:
        return InputColumns(uses=[reserved[column] for column in table.columns if column in reserved])

    reserved = identifying_columns(rows.screened.people) | reserved
    ids = rows.screened.ids if data.screen else None
    is_train = annotations.split == Split.TRAIN
    return read_columns(table, data, reserved, attributes, train=is_train, known=preprocessing, ids=ids)


def _check(
    columns: InputColumns, rows: UsableRows, annotations: Annotations, data: DataConfig, inputs_are_fixed: bool
) -> Findings:
    """Run the checks of the data, which give warnings and name any copies of the attribute to leave out of the inputs.

    They name none if `inputs_are_fixed` by a finished model, or for a run of an earlier format (`data.former`).
    """
    # A clustering holds no rows out. It decides nothing about anyone, so it keeps any copy of the attribute.
    leaves_out = data.screen and data.holds_rows_out and not inputs_are_fixed and not data.former
    checks = DataChecks(
        columns=columns,
        split=annotations.split,
        groups=annotations.groups,
        attributes=annotations.attributes,
        tasks=annotations.tasks,
        screened=rows.screened,
        kept=columns_named(rows.table, data.keep, "data.keep"),
        leaves_out=leaves_out,
        conditions=annotations.conditions,
        data=data,
        line=rows.table.line,
    )
    return checks.run()
