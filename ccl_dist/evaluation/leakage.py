"""How much of the sensitive attribute an embedding still holds, and whether it holds anything at all."""

from collections.abc import Callable

import numpy as np

from ccl_dist.data.tables.categories import MISSING, Categories
from ccl_dist.evaluation.attackers import ATTACKERS, Guess
from ccl_dist.evaluation.intervals import Bootstrap, Estimate, Floats, Ints
from ccl_dist.evaluation.metrics import auc
from ccl_dist.evaluation.probes import Labelled
from ccl_dist.models.collapse import effective_rank, spread
from ccl_dist.models.layers import Matrix

MAX_ROWS = 20_000
MAX_VALIDATION_ROWS = 4000
MIN_SPREAD = 1e-3
MIN_RANK = 1.5
WORST = "worst_auc"
OWN_ROWS = {kind: f"{kind}_auc" for kind in ATTACKERS}
UNSEEN_ROWS = {kind: f"{kind}_unseen_auc" for kind in ATTACKERS}
FIGURES = (WORST, *OWN_ROWS.values(), *UNSEEN_ROWS.values())


def leakage(
    train: Labelled, val: Labelled, test: Labelled, names: tuple[str, ...], units: Ints, also_unseen: bool = True
) -> dict[str, Estimate]:
    """The test AUC with which each attacker recovers the group, the worst first: 0.5 is chance, 1 is certainty.

    An encoder may hide the attribute on its own rows alone, or give it away there alone. So each attacker learns once
    from `train`, and once from rows that the encoder never saw: `val`, and the half of `test` that it is not scored on.
    """
    known = test.y != MISSING
    test, units = Labelled(test.x[known], test.y[known]), units[known]
    train, val = _sample(train, MAX_ROWS), _sample(val, MAX_VALIDATION_ROWS)
    present, codes = np.unique(test.y, return_inverse=True)
    if len(np.unique(train.y)) < 2 or not len(val.y) or len(present) < 2:
        return {WORST: Estimate(None, reason="too few rows of known groups")}

    guesses = {OWN_ROWS[kind]: attack(train, val, len(names))(test.x) for kind, attack in ATTACKERS.items()}
    for kind, attack in ATTACKERS.items() if also_unseen else ():
        guesses[UNSEEN_ROWS[kind]] = _cross_fitted(attack, val, test, units, len(names))
    groups, bootstrap = Categories(codes, tuple(names[code] for code in present)), Bootstrap(units)
    areas = {name: auc(groups, guess[:, present], bootstrap) for name, guess in guesses.items()}
    return {WORST: worst(list(areas.values()))} | areas


def worst(areas: list[Estimate]) -> Estimate:
    """The AUC furthest from chance. One under 0.5 counts as its mirror image, since an attacker can turn it round."""
    values = np.array([area.value for area in areas], dtype=float)
    draws = np.array([area.draws for area in areas])
    draws = np.where(values[:, None] < 0.5, 1 - draws, draws)
    value = float(np.maximum(values, 1 - values).max())
    # The greatest of several noisy figures lies too high, so the lower end must hold for all of them at once.
    low = np.quantile(draws, 0.025 / (2 * len(areas)), axis=1).max()
    high = np.quantile(draws, 0.975, axis=1).max()
    return Estimate(value, float(np.clip(low, 0.5, value)), float(np.clip(high, value, 1)), draws=draws.max(axis=0))


def collapse_flags(x: Matrix) -> list[str]:
    x = x[:: max(1, len(x) // 1000)]
    if spread(x) > MIN_SPREAD and (x.shape[1] < 3 or effective_rank(x) > MIN_RANK):
        return []
    return [
        f"The embedding has collapsed (spread {spread(x):.2g}, effective rank {effective_rank(x):.1f}), so small "
        "gaps and low leakage say nothing about fairness."
    ]


def _cross_fitted(
    attack: Callable[[Labelled, Labelled, int], Guess], val: Labelled, test: Labelled, units: Ints, n_groups: int
) -> Floats:
    """[test rows, groups]: each half of the test rows is guessed by an attacker that learnt from the other."""
    from scipy.stats import rankdata

    distinct, unit_of_row = np.unique(units, return_inverse=True)
    is_first = (np.random.default_rng(0).permutation(len(distinct)) % 2 == 0)[unit_of_row]
    guesses = np.full((len(test.y), n_groups), 0.5)
    for half in (is_first, ~is_first):
        others = Labelled(np.concatenate([val.x, test.x[~half]]), np.concatenate([val.y, test.y[~half]]))
        x, y = _sample(others, MAX_ROWS)
        cut = max(1, len(y) // 6)
        if half.any() and len(np.unique(y[cut:])) > 1:
            guess = attack(Labelled(x[cut:], y[cut:]), Labelled(x[:cut], y[:cut]), n_groups)(test.x[half])
            guesses[half] = (rankdata(guess, axis=0) - 0.5) / half.sum()  # so that the halves' scales agree
    return guesses


def _sample(data: Labelled, limit: int) -> Labelled:
    rows = np.random.default_rng(0).permutation(np.flatnonzero(data.y != MISSING))[:limit]
    return Labelled(data.x[rows], data.y[rows])
