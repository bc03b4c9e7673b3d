"""How much of the sensitive attribute an embedding still holds, and whether it holds anything at all."""

import numpy as np

from ccl_dist.data.tables.categories import MISSING, Categories
from ccl_dist.evaluation.intervals import Bootstrap, Estimate, Ints
from ccl_dist.evaluation.metrics import auc
from ccl_dist.evaluation.probes import Labelled, fit_probe
from ccl_dist.models.collapse import effective_rank, spread
from ccl_dist.models.layers import Matrix

MAX_ROWS = 10_000
MIN_SPREAD = 1e-3
MIN_RANK = 1.5
PROBES = {"linear_auc": "linear", "nonlinear_auc": "mlp"}


def leakage(train: Labelled, val: Labelled, test: Labelled, names: tuple[str, ...], units: Ints) -> dict[str, Estimate]:
    """The test AUC with which a linear and a two-layer probe recover the group: 0.5 is chance, 1 is certainty."""
    known = test.y != MISSING
    train, val = _sample(train), _sample(val)
    if len(np.unique(train.y)) < 2 or not len(val.y) or not known.any():
        return dict.fromkeys(PROBES, Estimate(None, reason="too few rows of a known group"))
    groups, bootstrap = Categories(test.y[known], names), Bootstrap(units[known])
    return {
        name: auc(groups, fit_probe(kind, train, val, len(names)).probabilities(test.x)[known], bootstrap)
        for name, kind in PROBES.items()
    }


def collapse_flags(x: Matrix) -> list[str]:
    x = x[:: max(1, len(x) // 1000)]
    if spread(x) > MIN_SPREAD and (x.shape[1] < 3 or effective_rank(x) > MIN_RANK):
        return []
    return [
        f"The embedding has collapsed (spread {spread(x):.2g}, effective rank {effective_rank(x):.1f}), so small "
        "gaps and low leakage say nothing about fairness."
    ]


def _sample(data: Labelled) -> Labelled:
    rows = np.random.default_rng(0).permutation(np.flatnonzero(data.y != MISSING))[:MAX_ROWS]
    return Labelled(data.x[rows], data.y[rows])
