"""How much of a continuous attribute an embedding holds: the share of its variance that attackers explain."""

import warnings
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from ccl_dist.core.arrays import Floats, Ints, Matrix
from ccl_dist.metrics.intervals import Bootstrap, Estimate, Resampled
from ccl_dist.metrics.leakage import ATTACKED_ROWS, ATTACKERS, FOREST_TREES, LANDMARKS
from ccl_dist.metrics.probes import standardisation
from ccl_dist.tables.categories import TINY_ROWS

WORST_R2 = "worst_r2"
PENALTY_GRID = np.logspace(-3, 4, 8)


class Measured(NamedTuple):
    x: Matrix
    """[n, dim]."""
    values: Matrix
    """[n, columns], with NaN where the attribute is unknown."""

    def known(self, limit: int) -> "Measured":
        rows = np.random.default_rng(0).permutation(np.flatnonzero(~np.isnan(self.values).any(axis=1)))[:limit]
        return Measured(self.x[rows], self.values[rows])


def leakage_r2(train: Measured, val: Measured, test: Measured, ids: Ints) -> dict[str, Estimate]:
    """Each attacker's test R2 on the column that it recovers best, the worst first: 0 is none of it, and 1 is all.

    Each learns once from `train`, and once from `val`, which the encoder never saw.
    """
    is_known, found = ~np.isnan(test.values).any(axis=1), {}
    x, values, bootstrap = test.x[is_known], test.values[is_known], Bootstrap(ids[is_known])
    for suffix, rows in (("r2", train.known(ATTACKED_ROWS)), ("unseen_r2", val.known(ATTACKED_ROWS))):
        for kind in ATTACKERS if min(len(rows.x), len(x)) >= 2 * TINY_ROWS else ():
            found[f"{kind}_{suffix}"] = _highest(r_squared(values, regress(kind, rows, x), bootstrap))
    if not found:
        return {WORST_R2: Estimate(None, reason="too few rows with a known attribute")}
    most = max(len(part.known(ATTACKED_ROWS).x) for part in (train, val))
    return {WORST_R2: replace(_highest(list(found.values())), rows=most)} | found


def regress(kind: str, rows: Measured, x: Matrix) -> Floats:
    """[len(x), columns]: the guesses of an attacker that has learnt from `rows`."""
    from sklearn.ensemble import ExtraTreesRegressor, HistGradientBoostingRegressor
    from sklearn.kernel_approximation import Nystroem
    from sklearn.linear_model import RidgeCV
    from sklearn.multioutput import MultiOutputRegressor
    from sklearn.neural_network import MLPRegressor
    from sklearn.pipeline import make_pipeline

    model = {
        "linear": RidgeCV(PENALTY_GRID),
        "nonlinear": MLPRegressor(hidden_layer_sizes=(256,), early_stopping=True, n_iter_no_change=3, random_state=0),
        "kernel": make_pipeline(
            Nystroem(gamma=0.5 / x.shape[1], n_components=min(LANDMARKS, len(rows.x)), random_state=0),
            RidgeCV(PENALTY_GRID),
        ),
        "trees": MultiOutputRegressor(
            HistGradientBoostingRegressor(early_stopping=True, max_features=0.2, random_state=0)
        ),
        "forest": ExtraTreesRegressor(FOREST_TREES, min_samples_leaf=2, max_features="sqrt", random_state=0),
    }[kind]
    mean, scale = standardisation(rows.x)
    with threadpool_limits(1, "openmp"), warnings.catch_warnings(action="ignore"):  # one that stops early still counts
        return model.fit((rows.x - mean) / scale, rows.values).predict((x - mean) / scale).reshape(len(x), -1)


def r_squared(values: Matrix, guesses: Floats, bootstrap: Bootstrap) -> list[Estimate]:
    """For each column of values [n, columns]. A guess that is worse than the mean has 0."""
    found, everyone = [], np.zeros(len(values), np.int64)
    for truth, guess in zip(values.T, guesses.T, strict=True):
        errors, total = (bootstrap.totals(everyone, (1,), np.square(truth - each)) for each in (guess, truth.mean()))
        unexplained = Resampled(errors.value / total.value.clip(1e-12), errors.draws / total.draws.clip(1e-12))
        found.append(unexplained[0].map(lambda share: (1 - share).clip(0)).estimate())
    return found


def _highest(estimates: list[Estimate]) -> Estimate:
    """The greatest of several noisy estimates lies too high, so its lower end must hold for all of them at once."""
    draws, value = np.array([each.draws for each in estimates]), max(each.value or 0 for each in estimates)
    low, high = (np.quantile(draws, level, axis=1).max() for level in (0.025 / len(draws), 0.975))
    return Estimate(value, min(float(low), value), max(float(high), value), draws=draws.max(axis=0))
