"""Numbers as people write them: 1,234.5 and 1.234,5, $12, 7 %, (3.50)."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ccl_dist.data.tables.missing import is_missing
from ccl_dist.data.tables.table import Table
from ccl_dist.errors import UserError

_NUMBER = r"[+-]?((\d+|[1-9]\d{{0,2}}({group}\d{{2,3}})*{group}\d{{3}})({mark}\d*)?|{mark}\d+)([eE][+-]?\d+)?"
_FORMS = {"point": _NUMBER.format(mark=r"\.", group=","), "comma": _NUMBER.format(mark=",", group=r"\.")}
_PLAIN = r"-?\d+(\.\d+)?([eE][+-]?\d+)?"
_CLEAN_UP = [
    ("[\u2212\u2013]", "-"),
    ("[\xa0\u202f\u2009]", " "),
    (r" ?([$€£¥₹%]|\b(USD|EUR|GBP|CHF)\b) ?|^'", ""),
    (r"^\((.*)\)$", r"-\1"),
    (r"^([\d.,]+)-$", r"-\1"),
    *[("(\\d)[ '\u2019](\\d{3})\\b", r"\1\2")] * 2,  # twice, since matches cannot overlap
]


@dataclass(frozen=True)
class Numbers:
    values: NDArray[np.float64]
    """NaN where the cell is missing or is no number."""
    other: NDArray[np.bool_]
    """The cells that are neither."""
    decimal: str | None
    """The decimal mark, if any cell has a mark."""


def read_numbers(table: Table, column: str) -> Numbers:
    cells = table[column]
    missing = is_missing(cells, table.conventions, in_numbers=True)
    text = _cleaned(cells.mask(missing, "0"))
    fits = _fitting(text)
    other = ~(fits["point"] | fits["comma"])
    decimal = None
    if (marked := text.str.contains("[.,]").to_numpy(bool) & ~other).any() and other.mean() < 0.5:
        decimal = _decimal_mark(table, column, text, fits, marked)
    other = ~fits[decimal or "point"]
    group, mark = ".," if decimal == "comma" else ",."
    text = text.mask(other, "0").str.replace(group, "", regex=False).str.replace(mark, ".", regex=False)
    values = pa.array(text.str.lstrip("+")).cast(pa.float64()).to_numpy()
    values = values / np.where(cells.str.endswith("%").to_numpy(bool), 100, 1)
    other |= ~np.isfinite(values)
    values[missing | other] = np.nan
    return Numbers(values, other, decimal)


def require_numbers(table: Table, column: str, remedy: str) -> NDArray[np.float64]:
    numbers = read_numbers(table, column)
    if numbers.other.any():
        first = int(numbers.other.argmax())
        raise UserError(f"{table.where(first)}: {table[column][first]!r} in {column!r} is not a number. {remedy}")
    return numbers.values


def _cleaned(text: pd.Series) -> pd.Series:
    if not text.str.fullmatch(_PLAIN).all():
        if text.str.contains("[\uff10-\uff19]").any():  # full-width digits
            text = text.str.normalize("NFKC")
        for pattern, replacement in _CLEAN_UP:
            text = pd.Series(
                pd.arrays.ArrowStringArray(pc.replace_substring_regex(pa.array(text), pattern, replacement))
            )
    return text


def _fitting(text: pd.Series) -> dict[str, NDArray[np.bool_]]:
    return {decimal: text.str.fullmatch(form).to_numpy(bool) for decimal, form in _FORMS.items()}


def _evidence(fits: dict[str, NDArray[np.bool_]]) -> dict[str, int]:
    """For each decimal mark, the first cell that no other mark explains."""
    only = {"point": fits["point"] & ~fits["comma"], "comma": fits["comma"] & ~fits["point"]}
    return {decimal: int(mask.argmax()) for decimal, mask in only.items() if mask.any()}


def _decimal_mark(
    table: Table, column: str, text: pd.Series, fits: dict[str, NDArray[np.bool_]], marked: NDArray[np.bool_]
) -> str:
    """What the column's own cells prove; else what the user said, the other columns, training or the separator."""
    proven = _evidence(fits)
    if len(proven) == 2:
        point, comma = proven["point"], proven["comma"]
        raise UserError(
            f"Column {column!r} mixes decimal marks: {text[point]!r} ({table.where(point)}) and {text[comma]!r} "
            f"({table.where(comma)}). Use one mark, or name the column in data.categorical."
        )
    if decimal := next(iter(proven), table.conventions.decimal):
        return decimal
    elsewhere: set[str] = set()
    for other in table.columns[:200]:
        sample = _fitting(_cleaned(table[other].head(2000)))
        if (sample["point"] | sample["comma"]).mean() > 0.5:
            elsewhere |= _evidence(sample).keys()
    if len(elsewhere) == 1:
        return elsewhere.pop()
    first, separator = int(marked.argmax()), table.conventions.separator
    if not elsewhere and separator != "," and table.conventions.trained_decimal:
        return table.conventions.trained_decimal
    # Commas separate cells, and tabs stand beside points, only where the decimal mark is a point.
    if not elsewhere and (separator == "," or (separator != ";" and "," not in text[first])):
        return "point"
    raise UserError(
        f"{table.where(first)}: the mark in {text[first]!r} (column {column!r}) could set off decimals or "
        "thousands. Set data.decimal=point or data.decimal=comma."
    )
