"""Which cells mean "no value"."""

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
    tokens |= {token.strip().lower() + end for token in conventions.missing for end in ("", ".0")}
    return cells.str.lower().isin(tokens).to_numpy(bool)
