"""Columns as model inputs: standardised numbers and one-hot categories, fitted on training rows alone."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from ccl_dist.data.tables.categories import MISSING, category_key, read_categories
from ccl_dist.data.tables.dates import read_dates
from ccl_dist.data.tables.numbers import require_numbers
from ccl_dist.data.tables.table import Table

Matrix = NDArray[np.float32]


class Number(BaseModel, frozen=True):
    """A standardised number or date. A missing value becomes the mean."""

    kind: Literal["number", "date"]
    column: str
    mean: float
    scale: float
    flags_missing: bool
    """Whether a second feature marks missing values, because training rows had some."""
    edges: tuple[float, ...] = ()
    """In standard units. A further feature rises from 0 to 1 between each two (Gorishniy et al., 2022)."""
    decimal: str | None = None
    day_first: bool | None = None

    @property
    def width(self) -> int:
        return 1 + len(self.edges[1:]) + self.flags_missing

    def read(self, table: Table, column: str) -> Matrix:
        if self.kind == "date":
            values, _ = read_dates(table.read_with(day_first=self.day_first), column)
        else:
            remedy = "It held numbers in training; correct the cell or leave it empty."
            values = require_numbers(table.read_with(trained_decimal=self.decimal), column, remedy)
        return ((values - self.mean) / self.scale).astype(np.float32)

    def encode(self, values: Matrix, out: Matrix) -> None:
        out[:, 0] = np.nan_to_num(values)
        for position, ramp in enumerate(pairwise(self.edges), start=1):
            out[:, position] = np.interp(out[:, 0], ramp, (0, 1))
        if self.flags_missing:
            out[:, -1] = np.isnan(values)


class Category(BaseModel, frozen=True):
    """One feature for each value seen in training. Any other value sets none of them."""

    kind: Literal["category"] = "category"
    column: str
    values: tuple[str, ...]
    flags_missing: bool

    @property
    def width(self) -> int:
        return len(self.values) + self.flags_missing

    def read(self, table: Table, column: str) -> NDArray[np.int16]:
        # A few new rows cannot show whether NA is a code, so training decides.
        if "NA" in self.values:
            table = table.read_with(not_missing=[*table.conventions.not_missing, "NA"])
        else:
            table = table.read_with(missing=[*table.conventions.missing, "NA"])
        found = read_categories(table, column)
        known = {category_key(value): position for position, value in enumerate(self.values)}
        slots = [known.get(category_key(name), MISSING) for name in found.names]
        return np.array([*slots, len(self.values) if self.flags_missing else MISSING], np.int16)[found.codes]

    def encode(self, slots: NDArray[np.int16], out: Matrix) -> None:
        seen = np.flatnonzero(slots != MISSING)
        out[seen, slots[seen]] = 1


Feature = Annotated[Number | Category, Field(discriminator="kind")]


class Preprocessing(BaseModel, frozen=True):
    """How a table becomes a matrix. It is stored as JSON."""

    features: tuple[Feature, ...]
    missing: tuple[str, ...] = ()
    not_missing: tuple[str, ...] = ()

    @property
    def width(self) -> int:
        return sum(feature.width for feature in self.features)

    def spans(self) -> Iterator[tuple[Feature, slice]]:
        """Each column's features, and where they lie in the matrix."""
        start = 0
        for feature in self.features:
            yield feature, slice(start, start := start + feature.width)

    def transform(self, table: Table) -> Matrix:
        """[rows, width]."""
        matrix = np.zeros((len(table), self.width), np.float32)
        for (feature, span), values in zip(self.spans(), self._read(table), strict=True):
            feature.encode(values, matrix[:, span])
        return matrix

    def batches(self, table: Table, size: int) -> Iterator[Matrix]:
        """`transform`, a few rows at a time: only the compact columns are held, never the one-hot matrix."""
        columns = list(self._read(table))
        for start in range(0, len(table), size):
            matrix = np.zeros((min(size, len(table) - start), self.width), np.float32)
            for (feature, span), values in zip(self.spans(), columns, strict=True):
                feature.encode(values[start : start + size], matrix[:, span])
            yield matrix

    def _read(self, table: Table) -> Iterator[Any]:
        table = table.read_with(missing=self.missing, not_missing=self.not_missing)
        names = [table.require(feature.column, "an input of the model") for feature in self.features]
        return (feature.read(table, name) for feature, name in zip(self.features, names, strict=True))
