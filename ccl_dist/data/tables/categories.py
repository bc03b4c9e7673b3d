"""Cells as categories: `Male`, `male `, `MALE` and `Male.` are one, and so are `1` and `1.0`."""

import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from ccl_dist.data.tables.missing import DOUBTFUL, is_missing
from ccl_dist.data.tables.table import Table, fold, tidy
from ccl_dist.errors import UserError

MISSING = -1
_REGIONS = frozenset("EU EUR EMEA APAC LATAM LAC MEA MENA ANZ SA OC US UK GB DE FR ZA".split())
_NUMBER = re.compile(r"[+-]?\d+(\.\d*|,0{1,2})?(e[+-]\d\d)?")  # 1E+00 is a spreadsheet's number; 1E5 may be a code


@dataclass(frozen=True)
class Categories:
    codes: NDArray[np.int64]
    """[rows]: positions in `names`, or MISSING."""
    names: tuple[str, ...]

    def sizes(self) -> NDArray[np.int64]:
        """[names]: how many rows each category has."""
        return np.bincount(self.codes[self.codes != MISSING], minlength=len(self.names))

    def take(self, rows: NDArray[Any]) -> "Categories":
        return Categories(self.codes[rows], self.names)

    def keep(self, mask: NDArray[Any]) -> "Categories":
        """The rows of `mask`, without the categories that they lack."""
        kept = self.take(mask)
        used = np.flatnonzero(kept.sizes())
        renumbered = np.full(len(self.names) + 1, MISSING)
        renumbered[used] = np.arange(len(used))
        return Categories(renumbered[kept.codes], tuple(self.names[i] for i in used))


def category_key(text: str) -> str:
    """Equal for spellings of one category."""
    text = fold(text)
    if _NUMBER.fullmatch(text) and len(text) < 25:  # Decimal would round longer ones together
        return f"{Decimal(text.replace(',', '.')).normalize() + 0:f}"
    return text.removesuffix(".") or text


def truth_key(text: str) -> str:
    """`category_key`, under which true is also 1, and false 0."""
    key = category_key(text)
    return {"true": "1", "false": "0"}.get(key, key)


class Spellings(NamedTuple):
    """A column's distinct cells."""

    codes: NDArray[np.int64]
    """[rows]: positions in `cells`."""
    cells: list[str]
    missing: NDArray[np.bool_]
    """[cells]."""


def read_spellings(table: Table, column: str) -> Spellings:
    encoded = table.text(column).dictionary_encode()
    missing = is_missing(encoded.dictionary, table.conventions)
    return Spellings(encoded.indices.to_numpy(), encoded.dictionary.to_pylist(), missing)


def count_spellings(table: Table, column: str) -> int:
    return len(table.text(column).unique())


def read_categories(table: Table, column: str, *, strict: bool = False) -> Categories:
    """The column's categories, in an order that depends on their names alone.

    Groups and classes are read with `strict`, which refuses a word that may just stand for "no value".
    """
    codes, cells, missing = read_spellings(table, column)
    if na_is_a_code(cells) and "NA" not in table.conventions.missing:
        missing[cells.index("NA")] = False
    present = np.flatnonzero(~missing)
    if strict:
        _refuse_doubtful(table, column, [cells[i] for i in present])

    keys, counts = [category_key(cell) for cell in cells], np.bincount(codes)
    names: dict[str, str] = {}
    for i in sorted(present, key=lambda i: (-counts[i], cells[i])):  # the commonest spelling gives the name
        is_number = _NUMBER.fullmatch(keys[i]) and not re.match(r"0\d", cells[i])
        names.setdefault(keys[i], keys[i] if is_number else tidy(cells[i]))
    ordered = sorted(names, key=_numbers_first)
    position = {key: i for i, key in enumerate(ordered)}
    renumbered = np.full(len(cells), MISSING)
    renumbered[present] = [position[keys[i]] for i in present]
    return Categories(renumbered[codes], tuple(names[key] for key in ordered))


def _numbers_first(key: str) -> tuple[float, str]:
    return (float(key), "") if _NUMBER.fullmatch(key) else (np.inf, key)


def na_is_a_code(spellings: list[str]) -> bool:
    """Whether `NA` stands among codes such as EU and APAC, where it is North America or Namibia."""
    return "NA" in spellings and not _REGIONS.isdisjoint(spellings)


def _refuse_doubtful(table: Table, column: str, spellings: list[str]) -> None:
    for spelling in spellings:
        if spelling.lower() in DOUBTFUL - {word.lower() for word in table.conventions.not_missing}:
            first = pc.index(table.text(column), spelling).as_py()
            raise UserError(
                f"{table.where(first)}: {spelling!r} in {column!r} could be a real value or a missing one. "
                f"Set data.not_missing={spelling} or data.missing={spelling}."
            )
