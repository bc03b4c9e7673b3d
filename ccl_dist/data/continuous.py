"""A continuous attribute, such as an age. Training uses its values, and the metrics use its bins as groups.

The values of such an attribute are called amounts.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import pandas as pd

from ccl_dist.core.arrays import Floats, Ints, Mask, Matrix
from ccl_dist.core.errors import UserError
from ccl_dist.tables.categories import FEW_PEOPLE
from ccl_dist.tables.table import Table
from ccl_dist.tables.targets import Target, amounts_in

MAX_AMOUNTS = 7  # two bins each must stay within the limit on groups


def read_amounts(table: Table, targets: Sequence[Target], train: Mask, ids: Ints | None = None) -> tuple[Matrix, Table]:
    """Return the attributes as [rows, targets], standardised by the `train` rows, and a table of their quantile bins.

    `targets` are the columns of `data.sensitive`. One column is cut at its quartiles, and each of several at its
    median. `ids` [rows] number each row's person. With them, no bin's name holds a value that only a few people have.
    """
    if not 0 < len(targets) <= MAX_AMOUNTS or any(target.relation for target in targets):
        raise UserError(
            f"data.continuous needs 1 to {MAX_AMOUNTS} plain columns of numbers in data.sensitive. Name them.",
            code="not-continuous",
        )
    amounts, bins = [], {}
    for target in targets:
        values = amounts_in(table, target.column, "Correct it, or unset data.continuous.")
        known = values[train & ~np.isnan(values)]
        if len(np.unique(known)) < 2:
            raise UserError(
                f"{target.column!r} is the same in all training rows of {table.origin}. Check the attribute.",
                code="constant-attribute",
            )
        amounts.append((values - known.mean()) / known.std())
        quantiles = np.quantile(known, [0.25, 0.5, 0.75] if len(targets) == 1 else [0.5], method="lower")
        second_greatest = known[known < known.max()].max()
        edges = np.unique(quantiles.clip(max=second_greatest))  # an edge at the greatest would leave the last bin empty
        bins[target.column] = _binned(values, edges, ids)
    rows = np.arange(len(table))
    lines = table.lines[table.rows]
    binned = Table(table.origin, columns=tuple(bins), fetch=bins.__getitem__, lines=lines, rows=rows, unit=table.unit)
    return np.stack(amounts, axis=1).astype(np.float32), binned


def _binned(values: Floats, edges: Floats, ids: Ints | None) -> pd.Series:
    """Return the name of each value's bin, such as `25 to 40`. `ids` [rows] number each value's person."""
    ends = [_name_of_edge(edge, edges, values, ids) for edge in edges]
    names = [f"up to {ends[0]}", *(f"{low} to {high}" for low, high in pairwise(ends)), f"over {ends[-1]}"]
    return pd.Series(pd.cut(values, [-np.inf, *edges, np.inf], labels=names, ordered=False))


def _name_of_edge(edge: float, edges: Floats, values: Floats, ids: Ints | None) -> str:
    """Return one of the bins' `edges` as text. It is rounded if so few people have that value that it could expose one.

    `values` [rows] are the attribute, and `ids` [rows] number each row's person. Without `ids`, no edge is hidden.
    """
    if ids is None or len(np.unique(ids[values == edge])) >= FEW_PEOPLE:
        return f"{edge:.6g}"
    # Rounding to a power of ten below the narrowest bin's width, and below the values' spread, keeps the names apart.
    narrowest = np.diff(edges).min(initial=np.nanstd(values))
    decimals = 1 - int(np.ceil(np.log10(narrowest)))
    return f"about {round(edge, decimals):.10g}"
