"""Columns as model inputs: standardised numbers, one-hot categories and embeddings.

A feature holds all that fitting learnt about its column, and reads new rows by that alone. Its `read` parses the column
into a compact array, and its `encode` writes that array into `out` [rows, width], which starts as zeros.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Annotated, Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from ccl_dist.core import migrations
from ccl_dist.core.arrays import Floats, Ints, Matrix
from ccl_dist.core.errors import UserError, for_all
from ccl_dist.tables.categories import FEW_PEOPLE, MISSING, Categories, category_keys, read_spellings
from ccl_dist.tables.dates import read_dates
from ccl_dist.tables.frames import read_vectors, with_embedding
from ccl_dist.tables.numbers import read_known_numbers
from ccl_dist.tables.table import CellType, Table, cell_type, thinned

HISTOGRAM_BINS = 8
HISTOGRAM_ROWS = 20_000


class Stored(BaseModel, frozen=True):
    """A part of a saved estimator. A field that was added since it was saved takes its default."""

    def __setstate__(self, state: dict[Any, Any]) -> None:
        super().__setstate__(migrations.with_later_fields(state, type(self).model_fields))


class Number(Stored, frozen=True):
    """A standardised number, date or duration. A missing value becomes the mean."""

    kind: Literal["number", "date", "duration"]
    column: str
    mean: float
    scale: float
    flags_missing: bool
    """Whether a second feature marks missing values, because training rows had some."""
    edges: tuple[float, ...] = ()
    """Bin edges, in standard units. A further feature rises from 0 to 1 between each two (Gorishniy et al., 2022)."""
    decimal: str | None = None
    day_first: bool | None = None

    @property
    def width(self) -> int:
        return 1 + len(self.edges[1:]) + self.flags_missing

    def read(self, table: Table, column: str) -> Matrix:
        if self.kind == "date":
            return self.standardised(read_dates(table, column, self.day_first, "Correct it or leave it empty.").days)
        if self.kind == "duration":
            return self.standardised(read_seconds(table, column))
        numbers = read_known_numbers(table, column, self.decimal)
        remedy = "It held numbers in training; correct the cell or leave it empty."
        return self.standardised(numbers.required(table, column, remedy))

    def standardised(self, values: Floats) -> Matrix:
        return ((values - self.mean) / self.scale).astype(np.float32)

    def encode(self, values: Matrix, out: Matrix) -> None:
        missing = np.isnan(values)
        filled = np.where(missing, 0, values)
        out[:, 0] = filled
        for position, ramp in enumerate(pairwise(self.edges), start=1):
            out[:, position] = np.interp(filled, ramp, (0, 1))
        if self.flags_missing:
            out[:, -1] = missing


class Category(Stored, frozen=True):
    """One feature for each value seen in training. Any other value sets none of them."""

    kind: Literal["category"] = "category"
    column: str
    values: tuple[str, ...]
    flags_missing: bool
    spellings: tuple[str, ...] = ()
    """The other spellings of the `values` in the training table. ONNX needs them, since it can only look text up."""

    @property
    def width(self) -> int:
        return len(self.values) + self.flags_missing

    def with_spellings_of(self, table: Table) -> "Category":
        """Return the feature with the `spellings` that occur in this table."""
        cells = [cell for cell in table[self.column].unique() if isinstance(cell, str) and cell not in self.values]
        others = (cell for cell, slot in zip(cells, self._slots(cells), strict=True) if slot != MISSING)
        return self.model_copy(update={"spellings": tuple(sorted(others))})

    def read(self, table: Table, column: str) -> NDArray[np.int16]:
        codes, cells, missing = read_spellings(table, column)
        # Whether NA is a code or a missing value was settled in training.
        names = [
            None if absent and cell not in self.values else cell for cell, absent in zip(cells, missing, strict=True)
        ]
        return self._slots(names)[codes]

    def slots_of(self, categories: Categories) -> NDArray[np.int16]:
        return self._slots([*categories.names, None])[categories.codes]

    def encode(self, slots: NDArray[np.int16], out: Matrix) -> None:
        seen = np.flatnonzero(slots != MISSING)
        out[seen, slots[seen]] = 1

    def _slots(self, names: Sequence[str | None]) -> NDArray[np.int16]:
        """Return each name's slot, which is the one-hot column that it sets, or MISSING. None is a missing value."""
        flag = len(self.values) if self.flags_missing else MISSING
        keys = (None if name is None else category_keys([name], self._positions)[0] for name in names)
        slots = [flag if key is None else self._positions.get(key, MISSING) for key in keys]
        return np.array(slots, np.int16)

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {key: position for position, key in enumerate(category_keys(self.values))}


class Vector(Stored, frozen=True):
    """A centred embedding. It has one scale, since a scale for each entry would blow quiet entries up into noise."""

    kind: Literal["vector"] = "vector"
    column: str
    mean: tuple[float, ...]
    scale: float
    parts: tuple[str, ...] = ()
    """The columns that held the embedding's numbers, if each number had a column of its own."""

    @property
    def width(self) -> int:
        return len(self.mean)

    def read(self, table: Table, column: str) -> Matrix:
        return read_vectors(table, column, self.width)

    def encode(self, vectors: Matrix, out: Matrix) -> None:
        np.subtract(vectors, np.array(self.mean, np.float32), out=out)
        out /= self.scale


Feature = Annotated[Number | Category | Vector, Field(discriminator="kind")]
Columns = Sequence[NDArray[Any]]
"""The array that each feature's `read` gives. These arrays are far smaller than the one-hot matrix."""


class Histogram(BaseModel, frozen=True):
    """How a column was spread in training. The first bin holds the missing numbers, or the unknown categories."""

    edges: tuple[float, ...] = ()
    counts: tuple[int, ...] = ()

    @classmethod
    def of(cls, feature: Feature, values: NDArray[Any], rows: Ints, first_rows: Ints) -> "Histogram":
        """Count a sample of the `values` in these `rows`. The edges come from `first_rows`, one for each person."""
        edges: tuple[float, ...] = ()
        if not isinstance(feature, Category):
            amounts = _amounts(feature, values[thinned(first_rows, HISTOGRAM_ROWS)])
            known = amounts[~np.isnan(amounts)]
            can_be_binned = len(known) >= FEW_PEOPLE and ((known > known.min()) & (known < known.max())).any()
            edges = tuple(bin_edges(known, HISTOGRAM_BINS, FEW_PEOPLE)) if can_be_binned else (0,)
        counts = cls(edges=edges).count(feature, values[thinned(rows, HISTOGRAM_ROWS)])
        return cls(edges=edges, counts=tuple(counts))

    def count(self, feature: Feature, values: NDArray[Any]) -> Floats:
        if isinstance(feature, Category):
            return np.bincount(values - MISSING, minlength=1 + feature.width).astype(float)
        amounts = _amounts(feature, values)
        bins = np.where(np.isnan(amounts), 0, 1 + np.searchsorted(self.edges, amounts))
        return np.bincount(bins, minlength=2 + len(self.edges)).astype(float)


def _amounts(feature: Number | Vector, values: Matrix) -> Matrix:
    """Return one number for each row. That of an embedding is its distance from the mean."""
    return np.linalg.norm(values - feature.mean, axis=1) if isinstance(feature, Vector) else values


class Preprocessing(Stored, frozen=True):
    """How a table becomes a matrix. It is stored as JSON."""

    features: tuple[Feature, ...]
    missing: tuple[str, ...] = ()
    not_missing: tuple[str, ...] = ()
    histograms: tuple[Histogram, ...] = ()
    """One for each feature. A model of an early format has none."""
    encoding: str | None = None
    """The training file's encoding. A new file that is not Unicode is taken to have it too."""

    @property
    def width(self) -> int:
        return sum(feature.width for feature in self.features)

    @property
    def names_and_units(self) -> list[Any]:
        """The columns' names, categories and scales, which the encoded matrix does not show.

        The scales are rounded, since processors differ in the last digits.
        """
        return [
            [each.column, each.values if isinstance(each, Category) else f"{np.mean(each.mean):.5g} {each.scale:.5g}"]
            for each in self.features
        ]

    def spans(self) -> Iterator[tuple[Feature, slice]]:
        """Yield each column's feature, and the columns of the matrix that it fills."""
        start = 0
        for feature in self.features:
            yield feature, slice(start, start + feature.width)
            start += feature.width

    def read(self, table: Table) -> Columns:
        table = table.read_with(missing=self.missing, not_missing=self.not_missing)
        role = "an input of the model"
        for feature in self.features:
            if isinstance(feature, Vector) and feature.parts and not table.find(feature.column):
                table = with_embedding(table, [table.require(part, role) for part in feature.parts])
        return for_all(lambda feature: feature.read(table, table.require(feature.column, role)), self.features)

    def encode(self, columns: Columns, rows: slice = slice(None)) -> Matrix:
        """Return these rows of the `columns` as a matrix [rows, width]."""
        matrix = np.zeros((len(columns[0][rows]), self.width), np.float32)
        for (feature, span), values in zip(self.spans(), columns, strict=True):
            feature.encode(values[rows], matrix[:, span])
        return matrix


def read_seconds(table: Table, column: str) -> Floats:
    cells = table[column]
    if cell_type(cells) is not CellType.DURATION and cells.notna().any():
        raise UserError(
            f"Column {column!r} of {table.origin} held durations in training. Use pandas.to_timedelta.",
            code="not-durations",
        )
    return pd.to_timedelta(cells).dt.total_seconds().to_numpy(float, na_value=np.nan)


def bin_edges(values: NDArray[Any], bins: int, least: int = 1) -> Floats:
    """Return the edges of `bins` quantile bins.

    No value counts for more than one bin, or a column of mostly zeros would get none.
    An edge that fewer than `least` rows share would be somebody's value, so its neighbours' mean stands for it.
    """
    if not bins:
        return values[:0]
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) < 3:
        return distinct[:0]
    weights = counts.astype(float)
    for _ in range(20):  # capping a weight lowers the cap, so this is repeated until it settles
        weights = np.minimum(weights, max(weights.sum() / bins, weights.min()))
    inner = np.searchsorted(weights.cumsum() / weights.sum(), np.arange(1, bins) / bins)
    chosen = np.unique([0, *inner, len(distinct) - 1])
    ordered = np.sort(values).astype(float)
    starts = (counts.cumsum() - counts)[chosen]
    around = [ordered[max(0, start - least) : start + least + 1].mean() for start in starts]
    return np.unique(np.where(counts[chosen] >= least, distinct[chosen], around))
