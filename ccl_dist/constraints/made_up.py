"""Rows that were made up between two others, as those of SMOTE are. No certificate may rest on them."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ccl_dist.core.arrays import Ints, Matrix
from ccl_dist.core.errors import UserError
from ccl_dist.tables.categories import MISSING
from ccl_dist.tables.copies import combined
from ccl_dist.tables.features import Category, Columns, Preprocessing

NEIGHBOURS = 20  # a row is tested for lying between any two of so many nearest rows
TRIED_ROWS = 200  # so many rows are tested
SEARCHED_ROWS = 20_000  # their neighbours are sought among so many
MAX_AMOUNTS = 128  # the most columns in which rows are compared
MAX_SEARCHED_CLASSES = 20
STRAIGHT = 1e-4  # how far, in radians, three rows may bend and still lie on a line
MADE_UP = 0.08  # a limit is refused if a greater share of some class's rows looks made up
LONG_RUN = 50  # so many rows in a row do not have the same class by chance
_REMEDY = (
    "A limit that was shown on made-up rows would not hold for people. Give the measured rows alone; to favour a rare "
    "class, set a floor on its recall."
)


def refuse_made_up_rows(preprocessing: Preprocessing, values: Columns, classes: Ints) -> None:
    """Refuse to certify on rows like SMOTE's. They are not the population's, and repeat the rows they came from."""
    count = count_appended(values, classes)
    if count:
        raise UserError(
            f"The last {count:,} rows all have one class, and make it exactly as common as another, as SMOTE's do. "
            f"{_REMEDY} If they are measured, shuffle the rows.",
            code="made-up-rows",
        )
    columns = zip(preprocessing.features, values, strict=True)
    amounts = fine_amounts(column for feature, column in columns if not isinstance(feature, Category))
    if amounts is None:
        return
    largest = np.argsort(-np.bincount(classes - MISSING))[:MAX_SEARCHED_CLASSES] + MISSING  # MISSING is a class too
    share = max(share_made_up(amounts[classes == code]) for code in largest)
    if share > MADE_UP:
        raise UserError(
            f"About {share:.0%} of some class's rows lie exactly between two others, as SMOTE's do. {_REMEDY}",
            code="made-up-rows",
        )


def count_appended(values: Columns, classes: Ints) -> int:
    """Count the new rows that end the table, if they fill one class up to exactly the size of the largest.

    imbalanced-learn rounds made-up rows to a frame's types, which takes them off their lines. Their place still shows.
    Plain copies do not count, since a certificate allows for those.
    """
    run_starts = np.flatnonzero(np.diff(classes)) + 1
    if len(run_starts) < LONG_RUN or not values:  # the table is sorted by class, or cannot be read
        return 0
    start = run_starts[-1]
    count = len(classes) - start
    size = np.sum(classes == classes[-1])
    is_filled_up = size == np.unique_counts(classes[classes != classes[-1]]).counts.max()
    if not is_filled_up or count < max(LONG_RUN, MADE_UP * size):
        return 0
    keys = combined(entries for column in values for entries in np.atleast_2d(column.T)[:MAX_AMOUNTS])
    are_copies = np.isin(keys[start:], keys[:start]).mean() > 0.9  # the run may begin with a measured row or two
    return 0 if are_copies else int(count)


def share_made_up(amounts: Matrix) -> float:
    """Return the share of the rows [n, columns] that lie on a straight line between two others, as those of SMOTE do.

    Rows that lie on a grid, follow a curve or differ in one column alone are in line too, and do not count.
    """
    rng = np.random.default_rng(0)
    x = np.unique(rng.permutation(amounts[~np.isnan(amounts).any(axis=1)])[:SEARCHED_ROWS], axis=0).astype(float)
    if len(x) <= NEIGHBOURS or x.shape[1] < 2:
        return 0.0
    tried = rng.permutation(x)[:TRIED_ROWS]
    # The squared distances lack each tried row's own length, which does not change their order.
    nearest = (np.square(x).sum(axis=1) - 2 * tried @ x.T).argpartition(range(NEIGHBOURS + 1), axis=1)
    steps = x[nearest[:, 1 : NEIGHBOURS + 1]] - tried[:, None]  # [tried, neighbours, columns]
    lengths = np.linalg.norm(steps, axis=2).clip(1e-300)
    cosines = steps @ steps.transpose(0, 2, 1) / lengths[:, :, None] / lengths[:, None]  # for each two neighbours

    # On a grid, a row divides the line between two others at a simple fraction, such as 1/2 or 2/3.
    fraction = lengths[:, :, None] / (lengths[:, :, None] + lengths[:, None])
    multiples = fraction[..., None] * np.arange(2, 25)
    is_on_a_grid = (np.abs(multiples - multiples.round()) < 1e-3).any(axis=-1)
    is_oblique = np.count_nonzero(steps, axis=2) > 1
    are_oblique = is_oblique[:, :, None] & is_oblique[:, None]
    is_between = ((cosines < -np.cos(STRAIGHT)) & are_oblique & ~is_on_a_grid).any(axis=(1, 2))
    is_on_a_curve = (np.abs(cosines) > 0.99).all(axis=(1, 2))
    return float((is_between & ~is_on_a_curve).mean())


def fine_amounts(columns: Iterable[Any]) -> Matrix | None:
    """Stack the numeric columns and embedding entries that have many different values, or return None if none has."""
    parts = []
    for column in columns:
        for values in np.atleast_2d(column.T)[:MAX_AMOUNTS]:
            sample = values[:: 1 + len(values) // 2000]
            if len(np.unique(sample)) > len(sample) / 5:
                parts.append(values)
    return np.stack(parts[:MAX_AMOUNTS], axis=1) if parts else None
