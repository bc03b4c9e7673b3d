"""Columns as days since 1970. Text may be written as people do: 2024-03-01, 31/01/2024, 5 Mar 24."""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from ccl_dist.core.arrays import Floats
from ccl_dist.core.errors import UserError
from ccl_dist.tables.table import CellType, Table, cell_type, is_missing, matches

_TIME = r"(,?[ Tt]\d{1,2}:\d\d.*)?"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_YEAR_FIRST = rf"\d{{4}}[-/.]\d\d?[-/.]\d\d?{_TIME}"
_YEAR_LAST = rf"\d\d?[-/.]\d\d?[-/.](\d{{4}}|\d\d){_TIME}"
_YEAR_AND_MONTH = r"(19|20)\d\d-(0[1-9]|1[0-2])"
_NAMED = rf"([a-z]+, )?(\d\d?(st|nd|rd|th|\.)?[- ]{_MONTH}|{_MONTH} \d\d?(st|nd|rd|th)?),?[- ](\d{{4}}|\d\d){_TIME}"
_SHORT_YEAR = re.compile(rf"^(?!\d{{4}})(\S+?[-/., ]+\S+?[-/., ]+)(\d\d)(?={_TIME}$)")
FIRST_SHORT_YEAR = 1940  # a two-digit year falls in the century that starts here


@dataclass(frozen=True)
class Dates:
    days: Floats
    """NaN where the cell is missing."""
    day_first: bool | None = None
    """Whether the day came before the month, or None if no date has a form such as 03/04/2024."""


def looks_like_dates(table: Table, column: str) -> bool:
    text = table.head(10_000).text(column)
    if matches(text[:1000], r"-?\d+(\.\d+)?").all() and not table.conventions.missing:
        return False
    text = pc.utf8_lower(text.filter(~is_missing(text, table.conventions, in_numbers=True)))
    if not len(text):
        return False
    are_months = matches(text, _YEAR_AND_MONTH).all()  # all, since 2011-12 may be a school year
    return bool(are_months or matches(text, f"{_YEAR_FIRST}|{_YEAR_LAST}|{_NAMED}").mean() > 0.8)


def read_dates(
    table: Table, column: str, trained_order: bool | None = None, remedy: str = "Correct it, or add it to data.missing."
) -> Dates:
    """Read a column of dates. `trained_order` says whether the day came first when a model was trained.

    With it, no cell's value depends on another cell.
    """
    if cell_type(table[column]) is CellType.DATE and not table.conventions.missing:
        return Dates(_days(pd.to_datetime(table[column], utc=True)))
    text = table.text(column)
    known = ~is_missing(text, table.conventions, in_numbers=True)
    codes, distinct = pd.factorize(text.filter(known).to_numpy(zero_copy_only=False))
    spellings = pd.Series(distinct, dtype=object)

    full = spellings.str.replace(_SHORT_YEAR, _with_century, regex=True)
    dates = pd.to_datetime(full, format="ISO8601", errors="coerce", utc=True).dt.as_unit("us")
    year_last = spellings.str.fullmatch(_YEAR_LAST).to_numpy(bool)
    day_first = _day_first(table, column, list(spellings[year_last]), trained_order) if year_last.any() else None
    # Dates that end in a year are parsed in the order found above, and other non-ISO ones with the month first.
    for part, first in ((year_last, bool(day_first)), (dates.isna().to_numpy() & ~year_last, False)):
        if part.any():
            dates[part] = pd.to_datetime(full[part], format="mixed", dayfirst=first, errors="coerce", utc=True)
    if dates.isna().any():
        cell = spellings[dates.isna().argmax()]
        raise UserError(f"{table.quote(column, cell)} is not a date. {remedy}", code="bad-date")

    days = np.full(len(table), np.nan)
    days[known] = _days(dates)[codes]
    return Dates(days, day_first)


def _days(dates: pd.Series) -> Floats:
    since = dates.dt.as_unit("us") - pd.Timestamp(0, tz="UTC", unit="s")
    return (since / pd.Timedelta(days=1)).to_numpy(float, na_value=np.nan)


def _with_century(date: re.Match[str]) -> str:
    """Complete a two-digit year. The parser's own rule moves with today's date, and puts old births in the future."""
    return f"{date[1]}{FIRST_SHORT_YEAR + (int(date[2]) - FIRST_SHORT_YEAR) % 100}"


def _day_first(table: Table, column: str, spellings: list[str], trained_order: bool | None) -> bool:
    """Tell whether the day comes before the month in dates such as 03/04/2024, or refuse if that is open."""
    parts = np.array([re.split(r"\D", cell)[:2] for cell in spellings], dtype=int)
    proves_day_first = (parts[:, 0] > 12).any()
    proves_month_first = (parts[:, 1] > 12).any()
    if proves_day_first and proves_month_first:
        examples = " and ".join(repr(spellings[i]) for i in (parts > 12).argmax(axis=0))
        raise UserError(
            f"Column {column!r} of {table.origin} mixes {examples}. Write its dates as YYYY-MM-DD.", code="mixed-dates"
        )

    declared = table.conventions.day_first
    if proves_day_first or proves_month_first:
        ambiguous = (parts <= 12).all(axis=1) & (parts[:, 0] != parts[:, 1])
        if declared is None and trained_order == proves_month_first and ambiguous.any():
            raise UserError(
                f"{table.quote(column, spellings[ambiguous.argmax()])} would be read with the "
                f"{'day' if trained_order else 'month'} first, as in training, but "
                f"{spellings[(parts > 12).any(axis=1).argmax()]!r} has the other order. If the whole file has, set "
                f"data.day_first={str(proves_day_first).lower()}.",
                code="other-date-order",
            )
        return bool(proves_day_first)
    for order in (declared, trained_order):
        if order is not None:
            return order
    if "." in spellings[0][:3]:  # no country writes month.day.year
        return True
    raise UserError(
        f"{table.quote(column, spellings[0])} could start with the day or the month. Set data.day_first=true or "
        "data.day_first=false.",
        code="which-date-order",
    )
