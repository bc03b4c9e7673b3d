"""How much of a continuous attribute an embedding holds: the share of its variance that attackers explain."""

import warnings
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ccl_dist.core.arrays import Floats, Ints, Matrix
from ccl_dist.core.machine import thread_limit
from ccl_dist.metrics.intervals import Bootstrap, Estimate, Resampled
from ccl_dist.metrics.leakage import ATTACKED_ROWS, ATTACKERS, FOREST_TREES, fit_nystroem
from ccl_dist.metrics.probes import standardisation
from ccl_dist.tables.categories import TINY_ROWS

WORST_R2 = "worst_r2"
PENALTY_GRID = np.logspace(-3, 4, 8)


class Measured(NamedTuple):
    """Embeddings with the values of a continuous attribute."""

    x: Matrix
    """[n, dim]: the embeddings."""
    values: Matrix
    """[n, columns]: the attribute, with NaN where it is unknown."""

    def known(self, limit: int) -> "Measured":
        """Return at most `limit` of the rows whose attribute is known, in a fixed random order."""
        rows = np.random.default_rng(0).permutation(np.flatnonzero(~np.isnan(self.values).any(axis=1)))[:limit]
        return Measured(self.x[rows], self.values[rows])


def leakage_r2(train: Measured, val: Measured, test: Measured, ids: Ints) -> dict[str, Estimate]:
    """Return each attacker's test R2 on the column that it recovers best, the worst first: 0 is none of it, 1 is all.

    Each attacker learns once from `train`, and once from `val`, which the encoder never saw. `ids` [test rows] are
    equal for one person's rows, which are resampled together.
    """
    is_known = ~np.isnan(test.values).any(axis=1)
    x = test.x[is_known]
    values = test.values[is_known]
    bootstrap = Bootstrap(ids[is_known])
    training_rows = {"r2": train.known(ATTACKED_ROWS), "unseen_r2": val.known(ATTACKED_ROWS)}
    estimates = {}
    for suffix, rows in training_rows.items():
        if min(len(rows.x), len(x)) < 2 * TINY_ROWS:
            continue
        for kind in ATTACKERS:
            by_column = r_squared(values, regress(kind, rows, x), bootstrap)
            estimates[f"{kind}_{suffix}"] = _highest(by_column)
    if not estimates:
        return {WORST_R2: Estimate(None, reason="too few rows with a known attribute")}
    most_rows = max(len(rows.x) for rows in training_rows.values())
    return {WORST_R2: replace(_highest(list(estimates.values())), rows=most_rows)} | estimates


def regress(kind: str, rows: Measured, x: Matrix) -> Floats:
    """Fit an attacker of this `kind` on `rows`, and return its guesses [n, columns] for embeddings x [n, dim]."""
    from sklearn.ensemble import ExtraTreesRegressor, HistGradientBoostingRegressor
    from sklearn.linear_model import RidgeCV
    from sklearn.multioutput import MultiOutputRegressor
    from sklearn.neural_network import MLPRegressor

    model = {
        "linear": RidgeCV(PENALTY_GRID),
        "nonlinear": MLPRegressor(hidden_layer_sizes=(256,), early_stopping=True, n_iter_no_change=3, random_state=0),
        "kernel": RidgeCV(PENALTY_GRID),
        "trees": MultiOutputRegressor(
            HistGradientBoostingRegressor(early_stopping=True, max_features=0.2, random_state=0)
        ),
        "forest": ExtraTreesRegressor(FOREST_TREES, min_samples_leaf=2, max_features="sqrt", random_state=0),
    }[kind]
    mean, scale = standardisation(rows.x)
    train_x = (rows.x - mean) / scale
    new_x = (x - mean) / scale
    with thread_limit(1, "openmp"), warnings.catch_warnings(action="ignore"):  # one that stops early still counts
        if kind == "kernel":
            kernel = fit_nystroem(train_x, gamma=0.5 / x.shape[1])  # 1 over the mean squared distance between rows
            train_x = kernel.transform(train_x)
            new_x = kernel.transform(new_x)
        return model.fit(train_x, rows.values).predict(new_x).reshape(len(x), -1)


def r_squared(values: Matrix, guesses: Floats, bootstrap: Bootstrap) -> list[Estimate]:
    """Return the R2 of the guesses for each column of values [n, columns]. A guess worse than the mean has 0."""
    one_cell = np.zeros(len(values), np.int64)  # sends every row into a single total, of shape (1,)
    estimates = []
    for truth, guess in zip(values.T, guesses.T, strict=True):
        errors = bootstrap.totals(one_cell, (1,), amounts=np.square(truth - guess))
        total = bootstrap.totals(one_cell, (1,), amounts=np.square(truth - truth.mean()))
        unexplained = Resampled(errors.value / total.value.clip(1e-12), errors.draws / total.draws.clip(1e-12))
        estimates.append(unexplained[0].map(lambda share: (1 - share).clip(0)).estimate())
    return estimates


def _highest(estimates: list[Estimate]) -> Estimate:
    """Return the greatest estimate. Noise puts that too high, so its lower end holds for all estimates at once."""
    value = max(estimate.value or 0 for estimate in estimates)
    draws = np.array([estimate.draws for estimate in estimates])  # [estimates, the bootstrap's draws]
    risk_of_each = 0.025 / len(estimates)
    low = np.quantile(draws, risk_of_each, axis=1).max()
    high = np.quantile(draws, 0.975, axis=1).max()
    return Estimate(value, min(float(low), value), max(float(high), value), draws=draws.max(axis=0))
