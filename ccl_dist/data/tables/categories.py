"""Cells as categories: `Male`, `male `, `MALE` and `Male.` are one, and so are `1` and `1.0`."""

import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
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


def read_categories(table: Table, column: str, *, strict: bool = False) -> Categories:
    """The column's categories, in an order that depends on their names alone.

    Groups and classes are read with `strict`, which refuses a word that may just stand for "no value".
    """
    codes, found = pd.factorize(table[column])
    spellings, counts = found.tolist(), np.bincount(codes)
    keys = [category_key(spelling) for spelling in spellings]
    missing = is_missing(pd.Series(found), table.conventions).copy()
    if na_is_a_code(spellings) and "NA" not in table.conventions.missing:
        missing[spellings.index("NA")] = False
    if strict:
        _refuse_doubtful(table, column, [s for s, absent in zip(spellings, missing, strict=True) if not absent])

    names: dict[str, str] = {}
    for i in sorted(np.flatnonzero(~missing), key=lambda i: (-counts[i], spellings[i])):
        is_number = _NUMBER.fullmatch(keys[i]) and not re.match(r"0\d", spellings[i])
        names.setdefault(keys[i], keys[i] if is_number else tidy(spellings[i]))  # the commonest spelling
    ordered = sorted(names, key=lambda key: (0, float(key), "") if _NUMBER.fullmatch(key) else (1, 0, key))
    position = {key: i for i, key in enumerate(ordered)}
    renumbered = np.array([MISSING if absent else position[key] for key, absent in zip(keys, missing, strict=True)])
    return Categories(renumbered.astype(np.int64)[codes], tuple(names[key] for key in ordered))


def na_is_a_code(spellings: list[str]) -> bool:
    """Whether `NA` stands among codes such as EU and APAC, where it is North America or Namibia."""
    return "NA" in spellings and not _REGIONS.isdisjoint(spellings)


def _refuse_doubtful(table: Table, column: str, spellings: list[str]) -> None:
    for spelling in spellings:
        if spelling.lower() in DOUBTFUL - {word.lower() for word in table.conventions.not_missing}:
            raise UserError(
                f"{table.where(int(np.argmax(table[column] == spelling)))}: {spelling!r} in {column!r} could be a "
                f"real value or a missing one. Set data.not_missing={spelling} or data.missing={spelling}."
            )
