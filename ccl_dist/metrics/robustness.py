"""Measure whether an embedding is arranged by class rather than by group.

Each measure starts as a tally [n, 2], which has two counts for each row: one in favour of the embedding, such as right
answers, and one against it. `share_in_favour` turns a tally into the metric. Labels and groups [n] are given as their
positions, or MISSING. `ids` [n] are equal for one person's rows.
"""

import numpy as np

from ccl_dist.core.arrays import Ints, Mask, Matrix, unit
from ccl_dist.metrics.intervals import Bootstrap, Estimate
from ccl_dist.metrics.probes import Labelled, fit_probe
from ccl_dist.tables.categories import MISSING

NEIGHBOURS = 15
MAX_ROWS = 5000
ROWS_AT_A_TIME = 500
MAX_ROTATIONS = 4


def neighbour_tally(x: Matrix, labels: Ints, groups: Ints, ids: Ints) -> Ints:
    """Return the tally of the robustness index (de Jong et al., 2025), for embeddings x [n, dim].

    Among each row's nearest rows by cosine, those with its class and another group count in favour. Those with another
    class and its group count against. One person's rows are no neighbours. Beyond `MAX_ROWS`, a fixed sample is taken.
    """
    known = np.flatnonzero((labels != MISSING) & (groups != MISSING))
    rows = np.sort(np.random.default_rng(0).permutation(known)[:MAX_ROWS])
    tally = np.zeros((len(x), 2), np.int64)
    if len(rows) <= NEIGHBOURS:
        return tally
    directions = unit(x[rows])
    for start in range(0, len(rows), ROWS_AT_A_TIME):
        scored = rows[start : start + ROWS_AT_A_TIME]
        cosines = directions[start : start + ROWS_AT_A_TIME] @ directions.T  # [scored, rows]
        cosines[ids[scored, None] == ids[rows]] = -np.inf
        nearest = rows[np.argpartition(-cosines, NEIGHBOURS)[:, :NEIGHBOURS]]  # [scored, NEIGHBOURS]: positions in x
        is_stranger = ids[nearest] != ids[scored, None]  # false only if other people have too few rows to fill them
        same_class = labels[nearest] == labels[scored, None]
        same_group = groups[nearest] == groups[scored, None]
        tally[scored, 0] = (is_stranger & same_class & ~same_group).sum(axis=1)
        tally[scored, 1] = (is_stranger & ~same_class & same_group).sum(axis=1)
    return tally


def tied_tally(parts: list[tuple[Labelled, Ints]], n_classes: int, n_groups: int) -> Ints:
    """Tally the right and wrong answers, on the test rows, of linear heads that saw each class in some groups only.

    `parts` are the training, validation and test rows, each with its groups. Class 0 is tied to group 0, class 1 to
    group 1, and so on. A head learns from the tied rows, and is asked about all others. Each rotation then moves every
    class on to the next group, for a new head.
    """
    (all_train, train_groups), (all_val, val_groups), (test, test_groups) = parts
    tally = np.zeros((len(test.y), 2), np.int64)
    cycle = min(n_classes, n_groups)
    for rotation in range(min(cycle, MAX_ROTATIONS)):
        train = _tied_rows(all_train, train_groups, rotation, cycle)
        val = _tied_rows(all_val, val_groups, rotation, cycle)
        is_tied = goes_with(test.y + rotation, test_groups, cycle)
        asked = np.flatnonzero(_is_known(test, test_groups) & ~is_tied)
        if len(np.unique(train.y)) < 2 or not len(val.y) or not len(asked):
            continue
        answers = fit_probe("linear", train, val, n_classes).probabilities(test.x[asked]).argmax(axis=1)
        is_wrong = answers != test.y[asked]
        tally[asked, is_wrong.astype(int)] += 1  # column 0 if right, and column 1 if wrong
    return tally


def share_in_favour(tally: Ints, ids: Ints) -> Estimate:
    """Return the share of a tally's counts that are in favour. The interval resamples rows, not their neighbours."""
    if not tally.any():
        return Estimate(None, reason="too few rows in some cells of class and group")
    bootstrap = Bootstrap(ids)
    one_cell = np.zeros(len(ids), np.int64)  # sends every row into a single total, of shape (1,)
    in_favour = bootstrap.totals(one_cell, (1,), amounts=tally[:, 0])
    total = bootstrap.totals(one_cell, (1,), amounts=tally.sum(axis=1))
    return bootstrap.rate(in_favour, total)[0].estimate()


def _is_known(rows: Labelled, groups: Ints) -> Mask:
    return (rows.y != MISSING) & (groups != MISSING)


def _tied_rows(rows: Labelled, groups: Ints, rotation: int, cycle: int) -> Labelled:
    """Return the rows whose class goes with their group, once the classes are rotated."""
    is_tied = _is_known(rows, groups) & goes_with(rows.y + rotation, groups, cycle)
    return Labelled(rows.x[is_tied], rows.y[is_tied])


def goes_with(labels: Ints, groups: Ints, cycle: int) -> Mask:
    """Return whether each row's class is paired with its group: the nth with the nth, starting again after `cycle`."""
    return labels % cycle == groups % cycle
