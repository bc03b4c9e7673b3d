"""Dates as people write them, read as days since 1970."""

import re

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ccl_dist.data.tables.missing import is_missing
from ccl_dist.data.tables.table import Table
from ccl_dist.errors import UserError

_TIME = r"(,?[ T]\d{1,2}:\d\d.*)?"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_YEAR_FIRST = rf"\d{{4}}[-/.]\d\d?[-/.]\d\d?{_TIME}"
_YEAR_LAST = rf"\d\d?[-/.]\d\d?[-/.](\d{{4}}|\d\d){_TIME}"
_NAMED = rf"([a-z]+, )?(\d\d?(st|nd|rd|th|\.)?[- ]{_MONTH}|{_MONTH} \d\d?(st|nd|rd|th)?),?[- ](\d{{4}}|\d\d){_TIME}"
_SHORT_YEAR = re.compile(rf"^(?!\d{{4}})(\S+?[-/., ]+\S+?[-/., ]+)(\d\d)(?={_TIME}$)")
FIRST_SHORT_YEAR = 1940


def looks_like_dates(table: Table, column: str) -> bool:
    cells = table[column].head(10_000)
    cells = cells[~is_missing(cells, table.conventions, in_numbers=True)].str.lower()
    return len(cells) > 0 and cells.str.fullmatch(f"({_YEAR_FIRST}|{_YEAR_LAST}|{_NAMED})").mean() > 0.8


def read_dates(table: Table, column: str) -> tuple[NDArray[np.float64], bool | None]:
    """The days, NaN where missing, and whether the day came first, if that was a question."""
    cells = table[column]
    codes, spellings = pd.factorize(cells.mask(is_missing(cells, table.conventions, in_numbers=True)))
    text = pd.Series(spellings, dtype=object)
    full = text.str.replace(_SHORT_YEAR, _with_century, regex=True)
    dates = pd.to_datetime(full, format="ISO8601", errors="coerce", utc=True).dt.as_unit("us")
    year_last = text.str.fullmatch(_YEAR_LAST).to_numpy(bool)
    day_first = _day_first(table, column, text[year_last]) if year_last.any() else None
    for part, first in ((year_last, bool(day_first)), (dates.isna().to_numpy() & ~year_last, False)):
        if part.any():
            dates[part] = pd.to_datetime(full[part], format="mixed", dayfirst=first, errors="coerce", utc=True)
    if (bad := dates.isna().to_numpy()).any():
        raise UserError(
            f"{table.where(int(np.argmax(codes == bad.argmax())))}: {text[bad.argmax()]!r} in {column!r} is not "
            "a date. Correct it, or add it to data.missing."
        )
    days = (dates - pd.Timestamp(0, tz="UTC", unit="s")) / pd.Timedelta(days=1)
    return np.append(days.to_numpy(float), np.nan)[codes], day_first


def _with_century(date: re.Match[str]) -> str:
    """A fixed window. The parser's own moves with today's date, and puts births of the 1960s in the future."""
    return f"{date[1]}{FIRST_SHORT_YEAR + (int(date[2]) - FIRST_SHORT_YEAR) % 100}"


def _day_first(table: Table, column: str, text: pd.Series) -> bool:
    parts = np.array([re.split(r"\D", cell)[:2] for cell in text], dtype=int)
    day_first, month_first = parts.max(axis=0) > 12
    if day_first and month_first:
        examples = " and ".join(repr(text.iloc[i]) for i in (parts > 12).argmax(axis=0))
        raise UserError(f"Column {column!r} of {table.origin} mixes {examples}. Write its dates as YYYY-MM-DD.")
    if day_first or month_first:
        return bool(day_first)
    if table.conventions.day_first is not None:
        return table.conventions.day_first
    if "." in text.iloc[0][:3]:  # no country writes month.day.year
        return True
    raise UserError(
        f"{table.where(int(np.argmax(table[column] == text.iloc[0])))}: {text.iloc[0]!r} in {column!r} could "
        "start with the day or the month. Set data.day_first=true or data.day_first=false."
    )
