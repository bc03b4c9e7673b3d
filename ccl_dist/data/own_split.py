"""A split that the user has written into a column of the table."""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ccl_dist.core.arrays import Ints
from ccl_dist.core.errors import UserError
from ccl_dist.tables.ids import first_of_equals, plain_words
from ccl_dist.tables.splits import SPLIT_WORDS, Split
from ccl_dist.tables.table import Table, fold

SPLIT_CODES = {"0": Split.TRAIN, "1": Split.VAL, "2": Split.TEST}


def read_split(table: Table, column: str) -> NDArray[np.int8]:
    """Return the split [rows] that the column names.

    The codes 0, 1 and 2 count only if all three occur. In a column with two, 1 may well mean "is training".
    """
    words = plain_words(table, column)
    split = words.map(SPLIT_CODES if set(words.unique()) >= SPLIT_CODES.keys() else SPLIT_WORDS)
    if split.isna().any():
        first = int(split.isna().argmax())
        raise UserError(
            f"{table.where(first)}: {table.cell(column, first)!r} in {column!r} must be train, val or test. The codes "
            "0, 1 and 2 stand for those, in a column that has all three and nothing else.",
            code="bad-split",
        )
    return split.to_numpy(np.int8)


def find_split_column(table: Table, columns: Sequence[str]) -> str | None:
    """Return the first of `columns` that holds only the names of splits, or their codes under a header like `split`.

    It must give training rows and some others. If no column does, the result is None. A column that is plainly meant
    as the split, and cannot be read as one, is refused.
    """
    for column in columns:
        is_named = re.search("split|partition", column, re.IGNORECASE)
        try:
            # Three rows are enough to rule out most columns without reading them whole.
            if is_named or set(plain_words(table.head(3), column)) <= SPLIT_WORDS.keys():
                parts = set(read_split(table, column))
                if Split.TRAIN in parts and len(parts) > 1:
                    return column
        except UserError as error:
            if is_named and error.code == "bad-split" and _is_meant_as_the_split(table, column):
                advice = "If the column is not the split, name it in data.keep or data.drop."
                raise UserError(f"{error.message} {advice}", error.code) from error
    return None


def _is_meant_as_the_split(table: Table, column: str) -> bool:
    """Tell whether a column with `split` in its header says `train`, or has that word alone above a few values."""
    words = set(plain_words(table, column).unique()) - {""}
    return len(words) > 1 and ("train" in words or (fold(column) == "split" and len(words) <= len(Split)))


def refuse_straddling(table: Table, column: str, ids: Ints, split: NDArray[np.int8]) -> None:
    """Refuse a split [rows] that puts one person's rows into two parts.

    `ids` [rows] number the people, and `column` is the one that names them, for the message.
    """
    first_row_of_person = first_of_equals(ids)
    strays = np.flatnonzero(split != split[first_row_of_person])
    if len(strays):
        raise UserError(
            f"{table.where(strays[0])}: {column} {table.cell(column, strays[0])!r} is in two splits. Move its rows "
            "into one, or unset data.split_column or data.id_column.",
            code="divided-person",
        )
