"""The first stage of a model of tables."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import nn

from ccl_dist.console import log
from ccl_dist.data.arrays import table_of, table_of_embeddings
from ccl_dist.data.tables.drift import warn_of_drift
from ccl_dist.data.tables.features import Preprocessing, Vector
from ccl_dist.data.tables.reading import read_table
from ccl_dist.data.tables.table import Table
from ccl_dist.data.tables.vectors import open_array
from ccl_dist.errors import UserError
from ccl_dist.stages.stage import Preprocess, Reading, State, Stream


@dataclass(frozen=True)
class TableColumns(Preprocess):
    kind = "table"
    example = "frame"

    preprocessing: Preprocessing

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.preprocessing.width,)

    def stream(self, inputs: Any, reading: Reading) -> Stream:
        if reading.skip_bad or reading.folder or reading.file_column:
            raise UserError("Skipping, a folder and a file column are for images, and this model takes a table.")
        conventions, batch_size = reading.conventions, reading.batch_size
        table = self._open(inputs).read_with(decimal=conventions.decimal, day_first=conventions.day_first)
        columns = self.preprocessing.read(table)
        warn_of_drift(self.preprocessing, columns)
        parts = (slice(start, start + batch_size) for start in range(0, len(table), batch_size))
        batches = ((part, self.preprocessing.encode(columns, part)) for part in parts)
        return Stream(range(len(table)), len(table), batches, table)

    def to_torch(self) -> nn.Module:
        return nn.Identity()

    def describe(self) -> str:
        return f"Input columns: {', '.join(self._names)}"

    def state(self) -> State:
        return State(self.kind, self.preprocessing.model_dump(mode="json"))

    @classmethod
    def restore(cls, state: State, trust_code: bool) -> Self:
        return cls(Preprocessing.model_validate(state.settings))

    @property
    def _names(self) -> list[str]:
        return [feature.column for feature in self.preprocessing.features]

    def _open(self, inputs: Any) -> Table:
        is_path, origin = isinstance(inputs, str | os.PathLike), "the array"
        if isinstance(inputs, torch.Tensor):
            inputs = inputs.double().numpy(force=True)
        if is_path and Path(inputs).suffix.lower() == ".npy":
            inputs, origin = open_array(Path(inputs)), str(inputs)
        if isinstance(inputs, np.ndarray) and [type(each) for each in self.preprocessing.features] == [Vector]:
            return table_of_embeddings(inputs, self._names[0], origin)
        if isinstance(inputs, pd.DataFrame | np.ndarray):
            return table_of(inputs)
        if not is_path:
            raise UserError(
                "This model was trained on a table. Give it a DataFrame, an array or the path of a table file."
            )
        table = read_table(Path(inputs), self._names)
        if table.notes or np.ptp(table.lines) >= len(table):
            skipped = "; ".join(["blank rows are skipped", *table.notes])
            log.warning("The output follows the %s data rows of %s, not its lines: %s.", len(table), inputs, skipped)
        return table
