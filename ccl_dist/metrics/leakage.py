"""How much of the sensitive attribute an embedding still holds, and whether it holds anything at all.

Attackers try to recover the group from it. Each kind finds what the others miss.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit
from threadpoolctl import threadpool_limits

from ccl_dist.core.arrays import Floats, Ints, Matrix, in_parts
from ccl_dist.core.errors import some, warning
from ccl_dist.metrics.intervals import Bootstrap, Estimate, Resampled
from ccl_dist.metrics.probes import Labelled, fit_probe, standardisation
from ccl_dist.metrics.rates import areas_by_class
from ccl_dist.metrics.registry import METRICS
from ccl_dist.tables.categories import MISSING, TINY_ROWS, Categories

ATTACKED_ROWS = 20_000
MAX_VALIDATION_ROWS = 4000
MIN_SPREAD = 1e-3
MIN_RANK = 1.5
WORST = "worst_auc"
ABOUT_LEAKAGE = (
    "Leakage is the AUC with which attackers recover the attribute, where 0.5 is chance, or for a continuous one their "
    "R2. A low one is evidence, not proof: "
    "more rows or another attacker may find more. Hiding costs accuracy, and can widen eo, where the label is tied to "
    "the attribute."
)
Guess = Callable[[Matrix], Floats]
"""[n, dim] -> [n, groups]: the higher, the likelier."""
LANDMARKS = 600
BANDWIDTHS = (2.0, 0.5, 0.125)  # times the mean squared distance between rows
RIDGES = (1e-2, 1e-3, 1e-4, 1e-5)  # times the total variance
TREE_FEATURES = 128
FOREST_TREES = 100


def leakage(
    train: Labelled, val: Labelled, test: Labelled, names: tuple[str, ...], ids: Ints, also_unseen: bool = True
) -> dict[str, Estimate]:
    """The test AUC with which each attacker recovers the group, the worst first: 0.5 is chance, 1 is certainty.

    Of more than two groups, it is that of the group which the attacker tells best from the rest.

    An encoder may hide the attribute on its own rows alone, or give it away there alone. So each attacker learns once
    from `train`, and once from rows that the encoder never saw: `val`, and the half of `test` that it is not scored on.
    """
    known = test.y != MISSING
    test, ids = Labelled(test.x[known], test.y[known]), ids[known]
    train, val = _sample(train, ATTACKED_ROWS), _sample(val, MAX_VALIDATION_ROWS)
    present, codes = np.unique(test.y, return_inverse=True)
    if len(np.unique(train.y)) < 2 or not len(val.y) or len(present) < 2:
        return {WORST: Estimate(None, reason="too few rows of known groups")}

    guesses = {OWN_ROWS[kind]: attack(train, val, len(names))(test.x) for kind, attack in ATTACKERS.items()}
    for kind, attack in ATTACKERS.items() if also_unseen else ():
        guesses[UNSEEN_ROWS[kind]] = _cross_fitted(attack, val, test, ids, len(names))
    groups, bootstrap = Categories(codes, tuple(names[code] for code in present)), Bootstrap(ids)
    by_group = {name: areas_by_class(groups, guess[:, present], bootstrap) for name, guess in guesses.items()}
    sizes = groups.sizes() if len(present) > 2 else [groups.sizes().min()]
    areas = {name: worst(each, sizes)[0] if each[1:] else each[0].estimate() for name, each in by_group.items()}
    found, position = worst([area for each in by_group.values() for area in each], np.tile(sizes, len(by_group)))
    group = groups.names[position % len(present)] if len(present) > 2 else None
    rows = max(len(train.y), also_unseen * min(ATTACKED_ROWS, len(val.y) + len(test.y) // 2))
    return {WORST: replace(found, group=group, rows=rows)} | areas


def worst(areas: list[Resampled], sizes: Any) -> tuple[Estimate, int]:
    """The AUC furthest from chance, and its position. `sizes` are those of the groups that they single out.

    One under 0.5 counts as its mirror image, since an attacker can turn it round. That of a tiny group is mostly noise,
    so it wins only by its lower end.
    """
    values, draws = np.array([area.value for area in areas]), np.array([area.draws for area in areas])
    values, draws = np.maximum(values, 1 - values), np.where(values[:, None] < 0.5, 1 - draws, draws)
    # The greatest of several noisy estimates lies too high, so the lower end must hold for all of them at once.
    lows = values - stdtrit(np.maximum(sizes, 2) - 1, 1 - 0.025 / (2 * len(areas))) * draws.std(axis=1)
    counted = np.where(np.less(sizes, min(TINY_ROWS, max(sizes))), lows, values)
    value, high = float(values[counted.argmax()]), np.quantile(draws, 0.975, axis=1).max()
    ends = float(np.clip(lows.max(), 0.5, value)), float(np.clip(high, value, 1))
    return Estimate(value, *ends, draws=draws.max(axis=0)), int(counted.argmax())


def quick_auc(train: Labelled, val: Labelled, n_groups: int) -> float:
    """A quick measure for choosing between embeddings: the highest AUC of the trees, forest and MLP on `val`.

    Each group's AUC counts one standard error lower, or noise alone would make every embedding of few rows look leaky.
    """
    from sklearn.metrics import roc_auc_score

    train, val = _sample(train, ATTACKED_ROWS), _sample(val, ATTACKED_ROWS)
    cut = len(train.y) // 8
    fitted_on, stopped_on = Labelled(train.x[cut:], train.y[cut:]), Labelled(train.x[:cut], train.y[:cut])
    highest = 0.5
    for name in ("trees", "forest", "nonlinear"):
        guesses = ATTACKERS[name](fitted_on, stopped_on, n_groups)(val.x)
        for group in np.unique(val.y):
            is_member = val.y == group
            error = np.sqrt((1 / is_member.sum() + 1 / (~is_member).sum()) / 12)  # of an AUC near chance
            highest = max(highest, roc_auc_score(is_member, guesses[:, group]) - error)
    return float(highest)


def collapse_warnings(x: Matrix) -> list[str]:
    """An embedding that has collapsed looks perfectly fair."""
    x = x[:: max(1, len(x) // 1000)]
    if spread(x) > MIN_SPREAD and (x.shape[1] < 3 or effective_rank(x) > MIN_RANK):
        return []
    return [
        warning("collapsed", "The embedding has collapsed, so small gaps and low leakage say nothing about fairness.")
    ]


def _cross_fitted(
    attack: Callable[[Labelled, Labelled, int], Guess], val: Labelled, test: Labelled, ids: Ints, n_groups: int
) -> Floats:
    """[test rows, groups]: each half of the test rows is guessed by an attacker that learnt from the other."""
    from scipy.stats import rankdata

    distinct, unit_of_row = np.unique(ids, return_inverse=True)
    is_first = (np.random.default_rng(0).permutation(len(distinct)) % 2 == 0)[unit_of_row]
    guesses = np.full((len(test.y), n_groups), 0.5)
    for half in (is_first, ~is_first):
        others = Labelled(np.concatenate([val.x, test.x[~half]]), np.concatenate([val.y, test.y[~half]]))
        x, y = _sample(others, ATTACKED_ROWS)
        cut = max(1, len(y) // 6)
        if half.any() and len(np.unique(y[cut:])) > 1:
            guess = attack(Labelled(x[cut:], y[cut:]), Labelled(x[:cut], y[:cut]), n_groups)(test.x[half])
            guesses[half] = (rankdata(guess, axis=0) - 0.5) / half.sum()  # so that the halves' scales agree
    return guesses


def _sample(data: Labelled, limit: int) -> Labelled:
    rows = np.random.default_rng(0).permutation(np.flatnonzero(data.y != MISSING))[:limit]
    return Labelled(data.x[rows], data.y[rows])


def spread(x: NDArray[np.floating]) -> float:
    """How far the rows of x [n, d] lie from their mean, relative to their length: 0 if all are equal, 1 at most."""
    x = x.astype(np.float64)
    return float(np.sqrt(x.var(axis=0).sum() / max((x**2).sum(axis=1).mean(), 1e-300)))


def effective_rank(x: NDArray[np.floating]) -> float:
    """How many directions x [n, d] really uses: the perplexity of its centred singular values."""
    if not spread(x) > 1e-7:
        return 0.0
    values = np.linalg.svd(x - x.mean(axis=0), compute_uv=False)
    share = (values / values.sum()).clip(1e-30)
    return float(np.exp(-(share * np.log(share)).sum()))


def describe_leakage(worst: Any, of_inputs: Any = None, columns: Sequence[str] = (), metric: str = WORST) -> str:
    """From the worst attacker's estimates."""
    interval, unit = METRICS[metric].interval, "AUC" if metric == WORST else "R2"
    line = f"The worst attacker recovers the attribute at {unit} {interval(worst)}"
    remarks = worst if isinstance(worst, dict) else worst.to_dict()
    line += f" for the group {remarks['group']!r}" if "group" in remarks else ""
    line += f", from {remarks['rows']:,} rows" if "rows" in remarks else ""
    if of_inputs:
        line += f", against {interval(of_inputs)} in the inputs" + f" ({some(columns)})" * bool(columns)
    return line + "."


class Leakage(dict[str, Any]):
    """Each attacker's estimate, as in metrics.json. It prints as a sentence."""

    def to_dict(self) -> dict[str, Any]:
        return dict(self)

    def __repr__(self) -> str:
        metric, worst = next(iter(self.items()))
        if worst["value"] is None:
            return f"Leakage was not measured: {worst['reason']}."
        return describe_leakage(worst, metric=metric)


def _probe(kind: str, train: Labelled, val: Labelled, n_groups: int) -> Guess:
    return fit_probe(kind, train, val, n_groups).probabilities


def _kernel(train: Labelled, val: Labelled, n_groups: int) -> Guess:
    """Ridge regression with a Gaussian kernel, in Nystroem's approximation. `val` chooses its width and penalty."""
    from sklearn.kernel_approximation import Nystroem

    mean, scale = standardisation(train.x)
    x, x_val = ((part.x - mean) / scale for part in (train, val))
    shares = np.bincount(train.y, minlength=n_groups) / len(train.y)
    targets, val_targets = (np.eye(n_groups)[part.y] - shares for part in (train, val))
    candidates = []
    for bandwidth in BANDWIDTHS:
        gamma = 1 / (bandwidth * 2 * x.shape[1])
        kernel = Nystroem(gamma=gamma, n_components=min(LANDMARKS, len(x)), random_state=0).fit(x)
        features, val_features = kernel.transform(x), kernel.transform(x_val)
        centre = features.mean(axis=0)
        features -= centre
        variances, axes = np.linalg.eigh((features.T @ features).astype(float) / len(x))
        along_axes = axes.T @ (features.T @ targets.astype(np.float32)) / len(x)
        for ridge in RIDGES:
            weights = axes @ (along_axes / (variances.clip(0) + ridge * variances.sum() + 1e-12)[:, None])
            error = np.square((val_features - centre) @ weights - val_targets).mean()
            candidates.append((error, kernel, weights))
    _, kernel, weights = min(candidates, key=lambda candidate: candidate[0])
    return lambda x: np.concatenate([kernel.transform((part - mean) / scale) @ weights for part in in_parts(x)])


def _trees(train: Labelled, val: Labelled, n_groups: int) -> Guess:
    """Boosted trees, which find fine and discrete structure. `val` says when to stop."""
    from sklearn.ensemble import HistGradientBoostingClassifier

    narrowed = _narrowing(train)
    seen = np.unique(train.y)
    known = np.isin(val.y, seen)
    check = {"X_val": narrowed(val.x[known]), "y_val": val.y[known]} if known.any() else {}
    trees = HistGradientBoostingClassifier(
        max_iter=300, early_stopping=bool(check), l2_regularization=1, random_state=0
    )
    with threadpool_limits(1, "openmp"):  # its threads spin when another process shares the cores
        trees.fit(narrowed(train.x), train.y, **check)

    def guess(x: Matrix) -> Floats:
        chances = np.zeros((len(x), n_groups))
        with threadpool_limits(1, "openmp"):
            chances[:, seen] = trees.predict_proba(narrowed(x))
        return chances

    return guess


def _forest(train: Labelled, val: Labelled, n_groups: int) -> Guess:
    """Extremely randomised trees, grown deep. They find rows that are all but repeated."""
    from sklearn.ensemble import ExtraTreesClassifier

    narrowed = _narrowing(train)
    forest = ExtraTreesClassifier(FOREST_TREES, min_samples_leaf=2, random_state=0).fit(narrowed(train.x), train.y)
    return lambda x: forest.predict_proba(narrowed(x)) @ np.eye(n_groups)[forest.classes_]


def _narrowing(train: Labelled) -> Callable[[Matrix], Matrix]:
    """Trees are slow on wide rows, so they get the leading components and the features in which groups differ most."""
    if train.x.shape[1] <= TREE_FEATURES:
        return lambda x: x
    from sklearn.utils.extmath import randomized_svd

    mean, scale = standardisation(train.x)
    x = (train.x - mean) / scale
    axes = randomized_svd(x, min(TREE_FEATURES // 2, len(x)), random_state=0)[2].T
    members = [x[train.y == group] for group in np.unique(train.y)]
    difference = sum(len(rows) * (rows.mean(axis=0) ** 2 + (rows.std(axis=0) - x.std(axis=0)) ** 2) for rows in members)
    telling = np.argsort(difference)[-TREE_FEATURES // 2 :]
    return lambda x: np.hstack([(x - mean) / scale @ axes, x[:, telling]])


ATTACKERS: dict[str, Callable[[Labelled, Labelled, int], Guess]] = {
    "linear": partial(_probe, "linear"),
    "nonlinear": partial(_probe, "mlp"),
    "kernel": _kernel,
    "trees": _trees,
    "forest": _forest,
}


OWN_ROWS = {kind: f"{kind}_auc" for kind in ATTACKERS}
UNSEEN_ROWS = {kind: f"{kind}_unseen_auc" for kind in ATTACKERS}
