"""Give each column of a source its role, and encode those that are inputs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

import numpy as np
import psutil

from ccl_dist.core.arrays import Ints, Mask
from ccl_dist.core.config import DataConfig
from ccl_dist.core.errors import UserError, for_all
from ccl_dist.tables.features import Columns, Histogram, Preprocessing
from ccl_dist.tables.ids import is_first_of_person
from ccl_dist.tables.inference import Inference, Verdict
from ccl_dist.tables.people import People
from ccl_dist.tables.table import Table
from ccl_dist.tables.targets import Target

MAX_FEATURES = 50_000
IDENTIFIER = "an identifier"
COPY_OF_ATTRIBUTE = "a copy of the attribute"


class Role(StrEnum):
    INPUT = "input"
    LEFT_OUT = "left out"
    SENSITIVE = "sensitive"
    LABEL = "label"
    SPLIT = "split"
    ID = "id"


@dataclass(frozen=True)
class ColumnUse:
    """The role of one column, and the reason for it."""

    name: str
    role: Role
    why: str
    kind: str | None = None
    """What an input holds: number, date, category and so on."""
    is_sensitive: bool = False
    warning: str | None = None

    @property
    def taken_as(self) -> str:
        taken = self.kind or self.role.value
        return f"sensitive, {taken}" if self.is_sensitive and self.role is not Role.SENSITIVE else taken


@dataclass(frozen=True)
class InputColumns:
    """A table's inputs, parsed but not yet one-hot. Images have none."""

    uses: list[ColumnUse]
    """One for every column, whether it is an input or not."""
    preprocessing: Preprocessing = field(default_factory=lambda: Preprocessing(features=()))
    values: Columns = ()

    def without(self, columns: Sequence[str], why: str) -> "InputColumns":
        """Return the inputs without these `columns`, which are left out because of `why`."""
        features = self.preprocessing.features
        histograms = self.preprocessing.histograms
        kept = [position for position, feature in enumerate(features) if feature.column not in columns]
        if not kept:
            raise UserError(f"No input is left, since each is {why}. Add other columns.", code="no-inputs")
        left = {"features": tuple(features[i] for i in kept), "histograms": tuple(histograms[i] for i in kept)}
        uses = [ColumnUse(use.name, Role.LEFT_OUT, why) if use.name in columns else use for use in self.uses]
        return InputColumns(uses, self.preprocessing.model_copy(update=left), [self.values[i] for i in kept])

    def refuse_too_many_features(self, table: Table) -> None:
        width = self.preprocessing.width
        needed = 4 * width * len(table)  # bytes of float32
        memory = psutil.virtual_memory().total
        if width > MAX_FEATURES or needed > memory:
            raise UserError(
                f"{table.origin} encodes to {width:,} features and {needed / 1e9:.1f} GB; the limits are "
                f"{MAX_FEATURES:,} and this machine's {memory / 1e9:.0f} GB. Add columns with many categories to "
                "data.drop.",
                code="too-many-features",
            )


def identifying_columns(people: People) -> dict[str, ColumnUse]:
    return {column: ColumnUse(column, Role.LEFT_OUT, IDENTIFIER) for column in people.named_by}


def read_columns(
    table: Table,
    data: DataConfig,
    reserved: Mapping[str, ColumnUse],
    sensitive: Sequence[Target],
    train: Mask,
    known: Preprocessing | None = None,
    ids: Ints | None = None,
) -> InputColumns:
    """Read the columns that are not `reserved`. Their encoding is learnt from the `train` rows, or else is `known`."""
    candidates = [column for column in table.columns if column not in reserved]
    if known:
        verdicts = dict.fromkeys(candidates, Verdict("as in training")) | _as_in_training(table, known, reserved)
    else:
        categorical = columns_named(table, data.categorical, "data.categorical")
        kept = columns_named(table, data.keep, "data.keep")
        inference = Inference(table, train, categorical=categorical, bins=data.bins, ids=ids, kept=kept)
        verdicts = dict(zip(candidates, for_all(inference.verdict, candidates), strict=True))
    if not any(verdict.feature for verdict in verdicts.values()):
        raise UserError(
            f"No column of {table.origin} is left as an input. Check data.drop and the separator.", code="no-inputs"
        )

    uses = dict(reserved)
    attributes = {target.column for target in sensitive}
    for column, verdict in verdicts.items():
        uses[column] = ColumnUse(
            name=column,
            role=Role.INPUT if verdict.feature else Role.LEFT_OUT,
            why=verdict.why,
            kind=verdict.feature.kind if verdict.feature else None,
            is_sensitive=column in attributes,
            warning=verdict.warning,
        )
    preprocessing = known or preprocessing_of(verdicts.values(), train, data, ids, table.encoding)
    values = [verdicts[feature.column].values for feature in preprocessing.features]
    return InputColumns([uses[column] for column in table.columns], preprocessing, values)


def preprocessing_of(
    verdicts: Iterable[Verdict], train: Mask, data: DataConfig, ids: Ints | None, encoding: str | None = None
) -> Preprocessing:
    """Collect the features of the `verdicts`, with a histogram of each over the `train` rows."""
    rows = np.flatnonzero(train)
    first_rows = rows if ids is None else rows[is_first_of_person(ids[rows])]
    inputs = [(verdict.feature, verdict.values) for verdict in verdicts if verdict.feature]
    return Preprocessing(
        features=tuple(feature for feature, _ in inputs),
        missing=tuple(data.missing),
        not_missing=tuple(data.not_missing),
        histograms=tuple(Histogram.of(feature, values, rows, first_rows) for feature, values in inputs),
        encoding=encoding,
    )


def _as_in_training(table: Table, known: Preprocessing, reserved: Mapping[str, ColumnUse]) -> dict[str, Verdict]:
    for column in (feature.column for feature in known.features):
        if column in reserved and reserved[column].role is Role.LABEL:
            raise UserError(
                f"{column!r} was an input of this encoder, so it cannot be its label. Train with data.drop={column} "
                "first.",
                code="label-was-input",
            )
    read = zip(known.features, known.read(table), strict=True)
    return {feature.column: Verdict("as in training", feature, values) for feature, values in read}


def columns_named(table: Table, names: list[str], setting: str) -> list[str]:
    """Return the columns that a list names. An entry that is no column may itself be a comma-separated list."""
    parts = (part for name in names for part in ([name] if table.find(name) else name.split(",")))
    return [table.require(part, setting) for part in parts]
