"""The manifest of rows that a caller holds in memory. All of them train."""

from dataclasses import replace

import numpy as np
import pandas as pd

from ccl_dist.config import DataConfig
from ccl_dist.data.columns import fit_inputs, reserved_columns
from ccl_dist.data.manifest import Manifest, conditions_of, partly_hidden, usable_rows, with_conventions
from ccl_dist.data.sources import Records
from ccl_dist.data.splits import Split
from ccl_dist.data.tables.categories import Categories
from ccl_dist.data.tables.table import Table
from ccl_dist.data.tables.targets import Target, parse_targets, read_groups
from ccl_dist.errors import UserError, some


def training_manifest(table: Table, attributes: pd.DataFrame | None, data: DataConfig) -> Manifest:
    """The groups are those of `attributes`, or of the columns in `data.sensitive`. With neither, there is one."""
    table = with_conventions(table, data)
    if attributes is None:
        source, targets = table, parse_targets(table, data.sensitive, "data.sensitive")
    else:
        source = with_conventions(Table.of_frame(attributes, "sensitive_features"), data)
        rules = parse_targets(source, data.sensitive, "data.sensitive")
        targets = rules or [Target(column, column) for column in source.columns]
    groups = read_groups(source, targets) if targets else Categories(np.zeros(len(table), np.int64), ("all",))
    if targets and len(groups.names) < 2:
        raise UserError(f"All rows are in one group, {some(groups.names)}. Check the sensitive features.")
    named = data.model_copy(update={"sensitive": [target.name for target in targets]})
    keep, dropped = usable_rows(Records(source), source, groups, named)
    table, groups = table.keep(keep), groups.keep(keep)

    # An attribute may be a column of the inputs as well.
    sensitive = [replace(target, column=column) for target in targets if (column := table.find(target.column))]
    reserved = reserved_columns(table, data, {}, [] if data.sensitive_as_input else sensitive, [])
    inputs, columns = fit_inputs(table, data, reserved, sensitive, train=np.ones(len(table), bool))
    split = np.full(len(table), Split.TRAIN, np.int8)
    conditions = conditions_of(partly_hidden(groups, split, data), split, data)
    return Manifest(inputs, table.rows, split, np.arange(len(table)), groups, {}, conditions, {}, columns, dropped, ())
