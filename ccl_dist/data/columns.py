"""Give each column of a source its role, and fit the preprocessing of those that are inputs."""

from typing import NamedTuple

import numpy as np
import psutil
from numpy.typing import NDArray

from ccl_dist.config import DataConfig
from ccl_dist.data.sources import Records
from ccl_dist.data.tables.features import Feature, Preprocessing
from ccl_dist.data.tables.inference import Verdict, infer
from ccl_dist.data.tables.table import Table
from ccl_dist.data.tables.targets import Target
from ccl_dist.errors import UserError

MAX_FEATURES = 50_000


class ColumnUse(NamedTuple):
    name: str
    role: str
    why: str
    warning: str | None = None


def choose_inputs(
    records: Records,
    table: Table,
    data: DataConfig,
    sensitive: list[Target],
    labels: list[Target],
    train: NDArray[np.bool_],
    fitted: Preprocessing | None,
) -> tuple[list[ColumnUse], Preprocessing]:
    reserved = {column: ("left out", why) for column, why in records.not_inputs.items()}
    reserved |= dict.fromkeys(_named(table, data.drop, "data.drop"), ("left out", "named in data.drop"))
    if not data.sensitive_as_input or records.images is not None:
        reserved |= {target.column: ("sensitive", "named in data.sensitive; no input") for target in sensitive}
    for role, name in (("split", data.split_column), ("id", data.id_column)):
        if name:
            reserved[table.require(name, f"data.{role}_column")] = (role, f"named in data.{role}_column")
    reserved |= {target.column: ("label", "named in data.label; never an input") for target in labels}
    if records.images is not None:
        return [ColumnUse(c, *reserved[c]) for c in table.columns if c in reserved], Preprocessing(features=())

    kept = {feature.column: Verdict(feature, "as in training") for feature in fitted.features} if fitted else {}
    for target in labels:
        if target.column in kept:
            raise UserError(
                f"{target.column!r} was an input of this encoder, so it cannot be its label. Train with "
                f"data.drop={target.column} first."
            )
    categorical = _named(table, data.categorical, "data.categorical")
    uses: list[ColumnUse] = []
    features: list[Feature] = []
    for column in table.columns:
        if column in reserved and column not in kept:
            uses.append(ColumnUse(column, *reserved[column]))
            continue
        verdict = (
            kept.get(column, Verdict(None, "as in training"))
            if fitted
            else infer(table, column, train, categorical, data.bins)
        )
        features += [verdict.feature] if verdict.feature else []
        role = verdict.feature.kind if verdict.feature else "left out"
        if any(target.column == column for target in sensitive):
            role = f"sensitive, {role}"
        uses.append(ColumnUse(column, role, verdict.why, verdict.warning))
    preprocessing = fitted or Preprocessing(
        features=tuple(features), missing=tuple(data.missing), not_missing=tuple(data.not_missing)
    )
    _refuse_size(table, preprocessing.width)
    return uses, preprocessing


def _named(table: Table, names: list[str], setting: str) -> list[str]:
    """The columns that a list names. An entry that is no column may itself be a comma-separated list."""
    parts = (part for name in names for part in ([name] if table.find(name) else name.split(",")))
    return [table.require(part, setting) for part in parts]


def _refuse_size(table: Table, width: int) -> None:
    if not width:
        raise UserError(f"No column of {table.origin} is left as an input. Check data.drop and the separator.")
    needed, memory = 4 * width * len(table), psutil.virtual_memory().total
    if width > MAX_FEATURES or needed > memory:
        raise UserError(
            f"{table.origin} encodes to {width:,} features and {needed / 1e9:.1f} GB; the limits are {MAX_FEATURES:,} "
            f"and this machine's {memory / 1e9:.0f} GB. Add columns with many categories to data.drop."
        )
