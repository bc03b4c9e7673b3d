"""Whether an embedding is arranged by class rather than by group.

Each measure is a tally [n, 2]: for each scored row, how often it spoke for the embedding and how often against.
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
    """For the robustness index (de Jong et al., 2025), from the embeddings x [n, dim] of rows with these [n] codes.

    Of each row's nearest rows by cosine, it counts those with its class and another group, and those with another class
    and its group. The rows of its own person are no neighbours. Beyond `MAX_ROWS`, a fixed sample takes part.
    """
    known = np.flatnonzero((labels != MISSING) & (groups != MISSING))
    rows = np.sort(np.random.default_rng(0).permutation(known)[:MAX_ROWS])
    tally = np.zeros((len(x), 2), np.int64)
    if len(rows) <= NEIGHBOURS:
        return tally
    directions = unit(x[rows])
    for start in range(0, len(rows), ROWS_AT_A_TIME):
        own = rows[start : start + ROWS_AT_A_TIME]
        cosines = directions[start : start + ROWS_AT_A_TIME] @ directions.T
        cosines[ids[own, None] == ids[rows]] = -np.inf
        nearest = rows[np.argpartition(-cosines, NEIGHBOURS)[:, :NEIGHBOURS]]
        is_stranger = ids[nearest] != ids[own, None]
        same_class = labels[nearest] == labels[own, None]
        same_group = groups[nearest] == groups[own, None]
        tally[own, 0] = (is_stranger & same_class & ~same_group).sum(axis=1)
        tally[own, 1] = (is_stranger & ~same_class & same_group).sum(axis=1)
    return tally


def tied_tally(parts: list[tuple[Labelled, Ints]], n_classes: int, n_groups: int) -> Ints:
    """The right and wrong answers on the test rows of linear heads that saw each class in some groups only.

    `parts` are the training, validation and test rows, each with its groups. A head learns from the cells in which
    class and group go together, and is asked about the rows of all other cells. The pairing is then rotated.
    """
    test = parts[-1][0]
    tally = np.zeros((len(test.y), 2), np.int64)
    cycle = min(n_classes, n_groups)
    known = [(part.y != MISSING) & (groups != MISSING) for part, groups in parts]
    for rotation in range(min(cycle, MAX_ROTATIONS)):
        tied = [goes_with(part.y + rotation, groups, cycle) for part, groups in parts]
        train, val = (_where(parts[i][0], known[i] & tied[i]) for i in (0, 1))
        asked = np.flatnonzero(known[-1] & ~tied[-1])
        if len(np.unique(train.y)) < 2 or not len(val.y) or not len(asked):
            continue
        answers = fit_probe("linear", train, val, n_classes).probabilities(test.x[asked]).argmax(axis=1)
        tally[asked, (answers != test.y[asked]).astype(int)] += 1
    return tally


def share_in_favour(tally: Ints, ids: Ints) -> Estimate:
    """The first column's share of the tally. The interval resamples the scored rows, and not their neighbours."""
    if not tally.any():
        return Estimate(None, reason="too few rows in some cells of class and group")
    bootstrap, one_cell = Bootstrap(ids), np.zeros(len(ids), np.int64)
    in_favour = bootstrap.totals(one_cell, (1,), tally[:, 0])
    return bootstrap.rate(in_favour, bootstrap.totals(one_cell, (1,), tally.sum(axis=1)))[0].estimate()


def _where(rows: Labelled, mask: np.ndarray) -> Labelled:
    return Labelled(rows.x[mask], rows.y[mask])


def goes_with(labels: Ints, groups: Ints, cycle: int) -> Mask:
    """Whether each class is paired with its group: the nth with the nth, starting again after `cycle` of them."""
    return labels % cycle == groups % cycle
