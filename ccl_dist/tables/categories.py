"""Cells as categories: `Male`, `male `, `MALE` and `Male.` are one, and so are `1` and `1.0`."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ccl_dist.core.arrays import Ints, Mask
from ccl_dist.core.errors import UserError
from ccl_dist.tables.table import DOUBTFUL, Table, fold, is_missing, tidy

MISSING = -1  # the code of a row without a value
FEW_PEOPLE = 5  # a model never stores a value that fewer people share
TINY_ROWS = 30  # a rate measured on fewer rows is uncertain by about 0.18 either way
_NUMBER = re.compile(r"[+-]?\d+(\.\d*|,0{1,2})?(e[+-]\d\d)?")  # 1E+00 is a spreadsheet's number; 1E5 may be a code
_FRACTION = re.compile(r"\d+\.\d*[1-9]\d*")
_YES = {"yes", "y", "true", "t", "1"}
_NO = {"no", "n", "false", "f", "0"}


@dataclass(frozen=True)
class Categories:
    """The category of each row, such as its group or its class."""

    codes: Ints
    """[rows]: positions in `names`, or MISSING."""
    names: tuple[str, ...]

    def sizes(self) -> Ints:
        """Count the rows of each category."""
        return np.bincount(self.codes[self.codes != MISSING], minlength=len(self.names))

    def take(self, rows: NDArray[Any]) -> "Categories":
        return Categories(self.codes[rows], self.names)

    def keep(self, mask: NDArray[Any]) -> "Categories":
        """Return the rows of `mask`. Unlike `take`, this drops the categories that none of those rows has."""
        kept = self.take(mask)
        used = np.flatnonzero(kept.sizes())
        renumbered = np.full(len(self.names) + 1, MISSING)
        renumbered[used] = np.arange(len(used))
        return Categories(renumbered[kept.codes], tuple(self.names[i] for i in used))


def count_people(categories: Categories, ids: Ints) -> Ints:
    """Count the different `ids` [rows] in each category."""
    known = categories.codes != MISSING
    count = len(categories.names)
    pairs = pd.unique(ids[known] * count + categories.codes[known])
    return np.bincount(pairs % max(1, count), minlength=count)


def without_rare_names(groups: Categories, ids: Ints) -> Categories:
    """Rename each category of very few people to `(rare N)`. Its name may be a person's, in the wrong column."""
    people = count_people(groups, ids)
    is_rare = (people < FEW_PEOPLE) & (people < 0.01 * people.sum())
    numbered = zip(groups.names, is_rare, is_rare.cumsum(), strict=True)
    return Categories(groups.codes, tuple(f"(rare {number})" if rare else name for name, rare, number in numbered))


def category_key(text: str) -> str:
    """Return a key that is equal for the spellings of one category."""
    text = fold(text)
    if _NUMBER.fullmatch(text) and len(text) < 25:  # Decimal would round longer ones together
        return f"{Decimal(text.replace(',', '.')).normalize() + 0:f}"
    return text.removesuffix(".") or text


def category_keys(texts: Sequence[str], known: Collection[str] = ()) -> list[str]:
    """Return each text's `category_key`. 1.1 and 1.10 stay two codes if both occur, here or among the `known` keys."""
    keys = [category_key(text) for text in texts]
    fractions = defaultdict(set)
    for key, text in zip(keys, texts, strict=True):
        if _FRACTION.fullmatch(text):
            fractions[key].add(text)
    return [
        text if text in fractions[key] and (len(fractions[key]) > 1 or text in known) else key
        for key, text in zip(keys, texts, strict=True)
    ]


def truth_key(text: str) -> str:
    """Return the `category_key`, but with 1 for true and 0 for false."""
    key = category_key(text)
    return {"true": "1", "false": "0"}.get(key, key)


def read_spellings(table: Table, column: str) -> tuple[Ints, list[str], Mask]:
    """Return each row's position among the distinct cells, those cells, and whether each of them is missing."""
    encoded = table.text(column).dictionary_encode()
    missing = is_missing(encoded.dictionary, table.conventions)
    return encoded.indices.to_numpy(), encoded.dictionary.to_pylist(), missing


def read_categories(table: Table, column: str, *, strict: bool = False) -> Categories:
    """Read the column's categories, in an order that depends on their names alone.

    Groups and classes are read with `strict`, which refuses a word that may mean "no value", and synonyms of yes or no.
    """
    codes, cells, missing = read_spellings(table, column)
    present = np.flatnonzero(~missing)
    keys = category_keys(cells)
    counts = np.bincount(codes)
    if strict:
        _refuse_doubtful(table, column, [cells[i] for i in present])
        _refuse_synonyms(table, column, {keys[i]: cells[i] for i in present})

    names: dict[str, str] = {}
    for i in sorted(present, key=lambda i: (-counts[i], cells[i])):  # the commonest spelling gives the name
        is_plain = _NUMBER.fullmatch(keys[i]) and not re.match(r"0\d", cells[i]) and not _FRACTION.fullmatch(cells[i])
        names.setdefault(keys[i], keys[i] if is_plain else tidy(cells[i]))  # 1.0 is named 1, but 01 stays 01
    ordered = sorted(names, key=_numbers_first)
    position = {key: i for i, key in enumerate(ordered)}
    renumbered = np.full(len(cells), MISSING)
    renumbered[present] = [position[keys[i]] for i in present]
    return Categories(renumbered[codes], tuple(names[key] for key in ordered))


def _numbers_first(key: str) -> tuple[float, str]:
    return (float(key), key) if _NUMBER.fullmatch(key) else (np.inf, key)


def _refuse_synonyms(table: Table, column: str, spellings: dict[str, str]) -> None:
    """Refuse a column with two words for yes or for no. `spellings` has one cell for each category's key."""
    if not spellings.keys() & {"yes", "no", "true", "false"}:  # letters and numbers alone may mean anything
        return
    for words in (_YES, _NO):
        alike = [cell for key, cell in spellings.items() if key in words]
        if len(alike) > 1:
            raise UserError(
                f"{table.quote(column, alike[1])} may mean the same as {alike[0]!r}. "
                "Spell them alike, or give one a name of its own.",
                code="synonyms",
            )


def _refuse_doubtful(table: Table, column: str, spellings: list[str]) -> None:
    for spelling in spellings:
        if spelling.lower() in DOUBTFUL - {word.lower() for word in table.conventions.not_missing}:
            raise UserError(
                f"{table.quote(column, spelling)} could be a real value or a missing one. "
                f"Set data.not_missing={spelling} or data.missing={spelling}.",
                code="doubtful-missing",
            )
