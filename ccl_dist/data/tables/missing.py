"""Which cells mean "no value"."""

import re

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ccl_dist.data.tables.table import Conventions

_EXCEL_ERRORS = {"#n/a", "#null!", "#value!", "#div/0!", "#ref!", "#num!", "#name?", "#nv"}
ALWAYS = {"", "?", "n/a", "n.a.", "nan", "nat", "null", "<na>", "\\n", "na", *_EXCEL_ERRORS}
DOUBTFUL = {"none", "-", "--", "\u2013", "\u2014", ".", "missing"}
"""Missing among numbers and dates, but possibly a category among words."""


def is_missing(cells: pd.Series, conventions: Conventions, *, in_numbers: bool = False) -> NDArray[np.bool_]:
    tokens = ALWAYS | DOUBTFUL if in_numbers else ALWAYS - {token.lower() for token in conventions.not_missing}
    lower = cells.str.lower()
    missing = lower.isin(tokens).to_numpy(bool)
    for token in conventions.missing:  # -999 also as -999.00
        missing = missing | lower.str.fullmatch(re.escape(token.strip().lower()) + r"([.,]0{1,2}|[.,]0{4,})?").to_numpy(
            bool
        )
    return missing
