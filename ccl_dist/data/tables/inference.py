"""Decide what each column is, and fit its encoding."""

import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ccl_dist.data.tables.categories import MISSING, read_categories
from ccl_dist.data.tables.dates import looks_like_dates, read_dates
from ccl_dist.data.tables.features import Category, Feature, Number
from ccl_dist.data.tables.grid import UNNAMED
from ccl_dist.data.tables.numbers import read_numbers
from ccl_dist.data.tables.table import Table
from ccl_dist.errors import UserError

MAX_CATEGORIES = 1000
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|key|uuid|index|no|nr))$|[a-z]I[dD]$")


class Verdict(NamedTuple):
    """What a column was taken as, and why. `feature` is None for a column that is no input."""

    feature: Feature | None
    why: str
    warning: str | None = None


def infer(
    table: Table, column: str, train: NDArray[np.bool_], categorical: Sequence[str] = (), bins: int = 0
) -> Verdict:
    """The column's type comes from all rows, so that none is misread; its statistics from `train` alone."""
    if column in categorical:
        return _category(table, column, train, "named in data.categorical")
    if looks_like_dates(table, column):
        days, day_first = read_dates(table, column)
        return _number("date", column, days[train], "dates, counted in days", bins, day_first=day_first)
    if table[column].str.fullmatch(r"0\d{3,}").mean() > 0.01:
        return _category(table, column, train, "codes with leading zeros")
    numbers = read_numbers(table, column)
    known = numbers.values[~np.isnan(numbers.values)]
    if numbers.other.any():
        first = int(numbers.other.argmax())
        cell, distinct = table[column][first], len(np.unique(known))
        few_words = len(known) > 4 * numbers.other.sum() or table[column][numbers.other].nunique() <= 3
        if few_words and distinct > 10:
            raise UserError(
                f"{table.where(first)}: {cell!r} is not a number, though {column!r} holds many. Correct it, add it "
                "to data.missing, or name the column in data.categorical."
            )
        return _category(table, column, train, f"text, such as {cell[:30]!r}")

    verdict = _number("number", column, numbers.values[train], "numbers", bins, decimal=numbers.decimal)
    if len(known) > 20 and (known % 1 == 0).all() and len(np.unique(known)) == len(known):
        if column.startswith(UNNAMED) or _ID_NAME.search(column):
            return _identifier(column)
        if (np.diff(known) > 0).all() or np.ptp(known) == len(known) - 1:
            return verdict._replace(warning=f"{column!r} may be an identifier. If so, add it to data.drop.")
    return verdict


def _number(
    kind: Literal["number", "date"], column: str, values: NDArray[np.float64], why: str, bins: int, **form: Any
) -> Verdict:
    known = values[~np.isnan(values)]
    absent = len(values) - len(known)
    if not len(known) or (not absent and np.ptp(known) == 0):
        return Verdict(None, "the same in all training rows")
    scale = float(known.std()) if np.ptp(known) else 1.0
    edges = (_bin_edges(known, bins) - known.mean()) / scale
    feature = Number(
        edges=tuple(edges), kind=kind, column=column, mean=known.mean(), scale=scale, flags_missing=absent > 0, **form
    )
    why += ", with decimal commas" if form.get("decimal") == "comma" else ""
    return Verdict(feature, why + (f"; {absent:,} missing in training rows" if absent else ""))


def _bin_edges(values: NDArray[np.float64], bins: int) -> NDArray[np.float64]:
    """Quantiles in which no value counts for more than one bin, or a column of mostly zeros would get none."""
    distinct, counts = np.unique(values, return_counts=True)
    if not bins or len(distinct) < 3:
        return distinct[:0]
    weights = counts.astype(float)
    for _ in range(20):
        weights = np.minimum(weights, max(weights.sum() / bins, weights.min()))
    inner = np.searchsorted(weights.cumsum() / weights.sum(), np.arange(1, bins) / bins)
    return distinct[np.unique([0, *inner, len(distinct) - 1])]


def _category(table: Table, column: str, train: NDArray[np.bool_], why: str) -> Verdict:
    cells = table[column]
    distinct = cells.nunique()
    if distinct > 20 and distinct > 0.9 * (cells != "").sum():
        return _identifier(column)
    found = read_categories(table, column).keep(train) if distinct <= 10 * MAX_CATEGORIES else None
    if found is None or len(found.names) > MAX_CATEGORIES:
        raise UserError(
            f"Column {column!r} of {table.origin} has {distinct:,} categories, and the limit is {MAX_CATEGORIES:,}. "
            "Merge some, add it to data.drop, or make it the data.id_column."
        )
    feature = Category(column=column, values=found.names, flags_missing=bool((found.codes == MISSING).any()))
    if feature.width < 2:
        return Verdict(None, "the same in all training rows")
    why += f"; {len(found.names)} categories" + (" and missing" if feature.flags_missing else "")
    return Verdict(feature, why + ("; 'NA' is one of them" if "NA" in found.names else ""))


def _identifier(column: str) -> Verdict:
    return Verdict(None, "an identifier", f"{column!r} is an identifier (its rows all differ), so it is no input.")
