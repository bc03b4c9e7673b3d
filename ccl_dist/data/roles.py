"""The roles that the settings give to a source's columns."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from ccl_dist.core.config import DataConfig
from ccl_dist.core.errors import UserError, for_all
from ccl_dist.tables.columns import COPY_OF_ATTRIBUTE, ColumnUse, Role, columns_named
from ccl_dist.tables.table import Table
from ccl_dist.tables.targets import Target, parse_targets


def refuse_unknown_columns(table: Table, data: DataConfig) -> None:
    """Refuse, in one error, every setting that names a column which the table lacks."""
    checks: list[Callable[[], object]] = []
    for key in ("sensitive", "label"):
        checks += [partial(parse_targets, table, [name], f"data.{key}") for name in getattr(data, key)]
    for key in ("drop", "keep", "categorical", "blank_is_no"):
        checks += [partial(columns_named, table, [name], f"data.{key}") for name in getattr(data, key)]
    for key in ("split_column", "id_column"):
        if getattr(data, key):
            checks.append(partial(table.require, getattr(data, key), f"data.{key}"))
    for_all(lambda check: check(), checks)


def reserved_columns(
    table: Table, data: DataConfig, not_inputs: Mapping[str, str], hidden: Sequence[Target], labels: Sequence[Target]
) -> dict[str, ColumnUse]:
    """Return the role of each column that is no input whatever it holds, by the column's name.

    `not_inputs` are the columns that the source rules out, each with its reason. `hidden` are the sensitive attributes
    that are kept from the inputs. `data.blank_is_no` is refused if it names any column but those and the `labels`.
    """
    dropped = columns_named(table, data.drop, "data.drop")
    target_columns = {target.column for target in (*hidden, *labels)}
    misnamed = [column for column in columns_named(table, data.blank_is_no, "") if column not in target_columns]
    if misnamed:
        raise UserError(
            f"data.blank_is_no names {misnamed[0]!r}, which is no label. An input's blanks need no setting.",
            code="no-effect",
        )
    uses = [ColumnUse(column, Role.LEFT_OUT, why) for column, why in not_inputs.items()]
    # A run of an earlier format keeps leaving out the columns that it took for copies of the attribute.
    former_copies = data.former.copies_of_attribute if data.former else ()
    uses += [ColumnUse(column, Role.LEFT_OUT, COPY_OF_ATTRIBUTE) for column in former_copies]
    uses += [ColumnUse(column, Role.LEFT_OUT, "a part of the embedding") for column in table.embedding_parts]
    uses += [ColumnUse(column, Role.LEFT_OUT, "named in data.drop") for column in dropped]
    for attribute in hidden:
        uses.append(ColumnUse(attribute.column, Role.SENSITIVE, "named in data.sensitive; no input", is_sensitive=True))
    for role, name in ((Role.SPLIT, data.split_column), (Role.ID, data.id_column)):
        if name:
            uses.append(ColumnUse(table.require(name, f"data.{role}_column"), role, f"named in data.{role}_column"))
    uses += [ColumnUse(label.column, Role.LABEL, "named in data.label; never an input") for label in labels]
    return {use.name: use for use in uses}  # of a column's several roles, the last counts
