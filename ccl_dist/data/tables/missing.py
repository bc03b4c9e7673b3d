"""Which cells mean "no value"."""

import re
from contextlib import suppress
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ccl_dist.data.tables.table import Conventions, matches

_EXCEL_ERRORS = {"#n/a", "#null!", "#value!", "#div/0!", "#ref!", "#num!", "#name?", "#nv"}
ALWAYS = frozenset({"", "?", "n/a", "n.a.", "nan", "nat", "null", "<na>", "\\n", "na", *_EXCEL_ERRORS})
DOUBTFUL = frozenset({"none", "-", "--", "\u2013", "\u2014", ".", "missing"})
"""Missing among numbers and dates, but possibly a category among words."""
_ZERO_DECIMALS = r"([.,]0{1,2}|[.,]0{4,})?"  # three zeros may be thousands


def is_missing(text: pa.Array, conventions: Conventions, *, in_numbers: bool = False) -> NDArray[np.bool_]:
    words = ALWAYS | DOUBTFUL if in_numbers else ALWAYS - {word.lower() for word in conventions.not_missing}
    lower = pc.utf8_lower(text)
    missing = pc.is_in(lower, _as_array(words)).to_numpy(zero_copy_only=False)
    for word in conventions.missing:
        missing = missing | matches(lower, re.escape(word.strip().lower()) + _ZERO_DECIMALS)
    return missing


def missing_numbers(conventions: Conventions) -> list[float]:
    """The numbers, such as -999, that the user has declared to mean "no value"."""
    numbers = []
    for word in conventions.missing:
        with suppress(ValueError):
            numbers.append(float(word))
    return numbers


@cache
def _as_array(words: frozenset[str]) -> pa.Array:
    return pa.array(words, pa.large_string())
