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

from ccl_dist.core.arrays import Floats, Ints, Matrix, in_parts
from ccl_dist.core.errors import some, warning
from ccl_dist.core.machine import thread_limit
from ccl_dist.metrics.intervals import Bootstrap, Estimate, Resampled
from ccl_dist.metrics.probes import Labelled, fit_probe, standardisation
from ccl_dist.metrics.rates import areas_by_class
from ccl_dist.metrics.registry import METRICS
from ccl_dist.tables.categories import MISSING, TINY_ROWS, Categories

ATTACKED_ROWS = 20_000  # the most rows that an attacker is trained on
MAX_VALIDATION_ROWS = 4000
MIN_SPREAD = 1e-3  # an embedding with less `spread`, or a lower `effective_rank`, has collapsed
MIN_RANK = 1.5
WORST = "worst_auc"
ABOUT_LEAKAGE = (
    "An attacker is a model that learns to recover the attribute from the embeddings, and the worst is the one that "
    "does so best. Leakage is its AUC, where 0.5 is chance. For a continuous attribute it is R2, where 0 is chance. "
    "Low leakage is evidence, not proof: more rows or another attacker may find more. `hide` aims for low leakage, and "
    "`adapt` and `ccl` do not. Where the label is tied to the attribute, hiding costs accuracy and can widen eo."
)
Guess = Callable[[Matrix], Floats]
"""A trained attacker. It maps embeddings [n, dim] to scores [n, groups], which are higher for likelier groups."""
Attack = Callable[[Labelled, Labelled, int], Guess]
"""Trains an attacker, given training rows, validation rows and the number of groups."""
LANDMARKS = 600  # the rows from which the kernel is approximated
BANDWIDTHS = (2.0, 0.5, 0.125)  # times the mean squared distance between rows
RIDGES = (1e-2, 1e-3, 1e-4, 1e-5)  # times the total variance
TREE_FEATURES = 128
FOREST_TREES = 100


def leakage(
    train: Labelled, val: Labelled, test: Labelled, names: tuple[str, ...], ids: Ints, also_unseen: bool = True
) -> dict[str, Estimate]:
    """Return the test AUC with which each attacker recovers the group, the worst first: 0.5 is chance, 1 is certainty.

    Each part's `y` holds positions in the groups' `names`. `ids` [test rows] are equal for one person's rows. With more
    than two groups, an attacker's AUC is that of the group which it tells best from the rest.

    An encoder may hide the attribute on its own rows alone, or give it away there alone. So each attacker learns once
    from `train`, and with `also_unseen` once more from rows that the encoder never saw: `val`, and the half of `test`
    that it is not scored on.
    """
    known = test.y != MISSING
    test = Labelled(test.x[known], test.y[known])
    ids = ids[known]
    train = _sample(train, ATTACKED_ROWS)
    val = _sample(val, MAX_VALIDATION_ROWS)
    present, codes = np.unique(test.y, return_inverse=True)
    if len(np.unique(train.y)) < 2 or not len(val.y) or len(present) < 2:
        return {WORST: Estimate(None, reason="too few rows of known groups")}

    guesses = {}
    for kind, attack in ATTACKERS.items():
        guess = attack(train, val, len(names))
        guesses[OWN_ROWS[kind]] = guess(test.x)
    most_rows = len(train.y)
    if also_unseen:
        for kind, attack in ATTACKERS.items():
            guesses[UNSEEN_ROWS[kind]] = _cross_fitted(attack, val, test, ids, len(names))
        most_rows = max(most_rows, min(ATTACKED_ROWS, len(val.y) + len(test.y) // 2))

    groups = Categories(codes, tuple(names[code] for code in present))
    bootstrap = Bootstrap(ids)
    areas = {name: areas_by_class(groups, scores[:, present], bootstrap) for name, scores in guesses.items()}
    return _worst_of_each(areas, groups, most_rows)


def _worst_of_each(areas: dict[str, list[Resampled]], groups: Categories, most_rows: int) -> dict[str, Estimate]:
    """Reduce each attacker's AUCs to its worst, and put the worst of all attackers in front.

    `areas` has, by attacker, the AUC of each group against the rest. Two groups have only one AUC between them.
    `most_rows` is the most rows that any attacker was trained on.
    """
    n_groups = len(groups.names)
    sizes = groups.sizes() if n_groups > 2 else [groups.sizes().min()]  # the rows behind each of an attacker's AUCs
    estimates = {}
    for name, by_group in areas.items():
        estimates[name] = worst(by_group, sizes)[0] if len(by_group) > 1 else by_group[0].estimate()
    all_areas = [area for by_group in areas.values() for area in by_group]  # [attackers * groups], groups fastest
    worst_of_all, position = worst(all_areas, np.tile(sizes, len(areas)))
    group = groups.names[position % n_groups] if n_groups > 2 else None
    return {WORST: replace(worst_of_all, group=group, rows=most_rows)} | estimates


def worst(areas: list[Resampled], sizes: Any) -> tuple[Estimate, int]:
    """Return the AUC furthest from chance, and its position. `sizes` are those of the groups that the areas single out.

    An AUC under 0.5 counts as its mirror image, since an attacker can turn its scores round. A tiny group's AUC is
    mostly noise, so it wins only by its lower end.
    """
    values = np.array([area.value for area in areas])
    draws = np.array([area.draws for area in areas])  # [areas, draws]
    draws = np.where(values[:, None] < 0.5, 1 - draws, draws)
    values = np.maximum(values, 1 - values)
    # The greatest of several noisy estimates lies too high, so the lower end must hold for all of them at once.
    risk_of_each = 0.025 / (2 * len(areas))  # each area counts twice: as it is, and mirrored
    t_quantiles = stdtrit(np.maximum(sizes, 2) - 1, 1 - risk_of_each)
    lows = values - t_quantiles * draws.std(axis=1)
    is_tiny = np.less(sizes, min(TINY_ROWS, max(sizes)))  # the largest group never counts as tiny
    position = int(np.where(is_tiny, lows, values).argmax())
    value = float(values[position])
    low = float(np.clip(lows.max(), 0.5, value))
    high = float(np.clip(np.quantile(draws, 0.975, axis=1).max(), value, 1))
    return Estimate(value, low, high, draws=draws.max(axis=0)), position


def quick_auc(train: Labelled, val: Labelled, n_groups: int) -> float:
    """Return the highest AUC of the trees, the forest and the MLP on `val`: a quick measure for choosing an embedding.

    Each group's AUC counts one standard error lower, or noise alone would make every embedding of few rows look leaky.
    """
    from sklearn.metrics import roc_auc_score

    train = _sample(train, ATTACKED_ROWS)
    val = _sample(val, ATTACKED_ROWS)
    fitted_on, stopped_on = _set_aside(train, len(train.y) // 8)
    highest = 0.5
    for attack in (_trees, _forest, partial(_probe, "mlp")):
        guesses = attack(fitted_on, stopped_on, n_groups)(val.x)
        for group in np.unique(val.y):
            is_member = val.y == group
            error = np.sqrt((1 / is_member.sum() + 1 / (~is_member).sum()) / 12)  # of an AUC near chance
            highest = max(highest, roc_auc_score(is_member, guesses[:, group]) - error)
    return float(highest)


def collapse_warnings(x: Matrix) -> list[str]:
    """Return a warning if the embeddings x [n, dim] have collapsed, which would make them look perfectly fair."""
    x = x[:: max(1, len(x) // 1000)]  # a thousand rows or so are enough
    if spread(x) > MIN_SPREAD and (x.shape[1] < 3 or effective_rank(x) > MIN_RANK):
        return []
    text = "The embedding has collapsed, so small gaps and low leakage say nothing about fairness."
    return [warning("collapsed", text)]


def _cross_fitted(attack: Attack, val: Labelled, test: Labelled, ids: Ints, n_groups: int) -> Floats:
    """Return scores [test rows, groups], for each half from an attacker that learnt from `val` and the other half.

    Test rows with equal `ids` are one person's, and stay in one half. A score is a rank within the half, from 0 to 1.
    """
    from scipy.stats import rankdata

    people, person_of_row = np.unique(ids, return_inverse=True)
    in_first_half = (np.random.default_rng(0).permutation(len(people)) % 2 == 0)[person_of_row]
    guesses = np.full((len(test.y), n_groups), 0.5)
    for half in (in_first_half, ~in_first_half):
        others = Labelled(np.concatenate([val.x, test.x[~half]]), np.concatenate([val.y, test.y[~half]]))
        others = _sample(others, ATTACKED_ROWS)
        fitted_on, chosen_on = _set_aside(others, max(1, len(others.y) // 6))
        if half.any() and len(np.unique(fitted_on.y)) > 1:
            scores = attack(fitted_on, chosen_on, n_groups)(test.x[half])
            guesses[half] = (rankdata(scores, axis=0) - 0.5) / half.sum()  # so that the halves' scales agree
    return guesses


def _set_aside(data: Labelled, count: int) -> tuple[Labelled, Labelled]:
    """Split shuffled rows into training rows and `count` validation rows."""
    return Labelled(data.x[count:], data.y[count:]), Labelled(data.x[:count], data.y[:count])


def _sample(data: Labelled, limit: int) -> Labelled:
    """Return at most `limit` of the rows whose group is known, in a fixed random order."""
    rows = np.random.default_rng(0).permutation(np.flatnonzero(data.y != MISSING))[:limit]
    return Labelled(data.x[rows], data.y[rows])


def spread(x: NDArray[np.floating]) -> float:
    """Return how far the rows of x [n, d] lie from their mean, relative to their length: from 0, if equal, to 1."""
    x = x.astype(np.float64)
    return float(np.sqrt(x.var(axis=0).sum() / max((x**2).sum(axis=1).mean(), 1e-300)))


def effective_rank(x: NDArray[np.floating]) -> float:
    """Return how many directions x [n, d] really uses: the perplexity of its singular values after centring."""
    if not spread(x) > 1e-7:
        return 0.0
    values = np.linalg.svd(x - x.mean(axis=0), compute_uv=False)
    share = (values / values.sum()).clip(1e-30)
    return float(np.exp(-(share * np.log(share)).sum()))


def describe_leakage(worst: Any, of_inputs: Any = None, columns: Sequence[str] = (), metric: str = WORST) -> str:
    """Put the `worst` attacker's estimate into a sentence.

    `of_inputs` is the same estimate for the inputs that the embeddings were made from, and `columns` names those. Each
    estimate is an `Estimate` or its dict. `metric` is "worst_auc", or "worst_r2" for a continuous attribute.
    """
    interval = METRICS[metric].interval
    unit = "AUC" if metric == WORST else "R2"
    remarks = worst if isinstance(worst, dict) else worst.to_dict()
    line = f"The worst attacker recovers the attribute at {unit} {interval(worst)}"
    if "group" in remarks:
        line += f" for the group {remarks['group']!r}"
    if "rows" in remarks:
        line += f", having learnt from {remarks['rows']:,} rows"
    if of_inputs:
        line += f", against {interval(of_inputs)} on the encoder's inputs"
        if columns:
            line += f" ({some(columns)})"
    return line + "."


class Leakage(dict[str, Any]):
    """Each attacker's estimate, as in metrics.json. It prints as a sentence."""

    def to_dict(self) -> dict[str, Any]:
        return dict(self)

    def __repr__(self) -> str:
        metric, estimate = next(iter(self.items()))  # the worst attacker's comes first
        if estimate["value"] is None:
            return f"Leakage was not measured: {estimate['reason']}."
        return describe_leakage(estimate, metric=metric)


def _probe(kind: str, train: Labelled, val: Labelled, n_groups: int) -> Guess:
    return fit_probe(kind, train, val, n_groups).probabilities


def _kernel(train: Labelled, val: Labelled, n_groups: int) -> Guess:
    """Fit ridge regression with a Gaussian kernel, in Nystroem's approximation. `val` chooses its width and penalty."""
    mean, scale = standardisation(train.x)
    x = (train.x - mean) / scale
    x_val = (val.x - mean) / scale
    shares = np.bincount(train.y, minlength=n_groups) / len(train.y)
    targets = np.eye(n_groups)[train.y] - shares  # [n, groups]: one-hot and centred
    val_targets = np.eye(n_groups)[val.y] - shares
    candidates = []
    for bandwidth in BANDWIDTHS:
        # Two standardised rows lie at a mean squared distance of 2 * dim.
        kernel = fit_nystroem(x, gamma=1 / (bandwidth * 2 * x.shape[1]))
        features = kernel.transform(x)  # [n, landmarks]
        val_features = kernel.transform(x_val)
        centre = features.mean(axis=0)
        features -= centre
        # Along each principal axis of the features, ridge regression's weight is the covariance with the targets, over
        # the variance plus the penalty. So one eigendecomposition gives the solution for every penalty.
        variances, axes = np.linalg.eigh((features.T @ features).astype(float) / len(x))
        covariances = axes.T @ (features.T @ targets.astype(np.float32)) / len(x)  # [axes, groups]
        for ridge in RIDGES:
            weights = axes @ (covariances / (variances.clip(0) + ridge * variances.sum() + 1e-12)[:, None])
            error = np.square((val_features - centre) @ weights - val_targets).mean()
            candidates.append((error, kernel, weights))
    _, kernel, weights = min(candidates, key=lambda candidate: candidate[0])
    return lambda x: np.concatenate([kernel.transform((part - mean) / scale) @ weights for part in in_parts(x)])


def fit_nystroem(x: Matrix, gamma: float) -> Any:
    """Fit a transformer whose features' dot products approximate the kernel exp(-gamma * squared distance).

    The features come from each row's likeness to some landmarks, which are drawn from the rows of x [n, dim].
    """
    from sklearn.kernel_approximation import Nystroem

    def fit(rows: Matrix) -> Any:
        return Nystroem(gamma=gamma, n_components=min(LANDMARKS, len(rows)), random_state=0).fit(rows)

    try:
        return fit(x)
    except np.linalg.LinAlgError:  # its SVD may not converge if many landmarks are equal, as codes are
        return fit(np.unique(x, axis=0))


def _trees(train: Labelled, val: Labelled, n_groups: int) -> Guess:
    """Fit boosted trees, which find fine and discrete structure. `val` says when to stop."""
    from sklearn.ensemble import HistGradientBoostingClassifier

    narrowed = _narrowing(train)
    seen_groups = np.unique(train.y)
    is_seen = np.isin(val.y, seen_groups)
    validation = {"X_val": narrowed(val.x[is_seen]), "y_val": val.y[is_seen]} if is_seen.any() else {}
    trees = HistGradientBoostingClassifier(
        max_iter=300, early_stopping=bool(validation), l2_regularization=1, random_state=0
    )
    with thread_limit(1, "openmp"):  # its threads spin when another process shares the cores
        trees.fit(narrowed(train.x), train.y, **validation)

    def guess(x: Matrix) -> Floats:
        chances = np.zeros((len(x), n_groups))
        with thread_limit(1, "openmp"):
            chances[:, seen_groups] = trees.predict_proba(narrowed(x))
        return chances

    return guess


def _forest(train: Labelled, val: Labelled, n_groups: int) -> Guess:
    """Fit extremely randomised trees, grown deep. They find rows that are all but repeated."""
    from sklearn.ensemble import ExtraTreesClassifier

    narrowed = _narrowing(train)
    forest = ExtraTreesClassifier(FOREST_TREES, min_samples_leaf=2, random_state=0).fit(narrowed(train.x), train.y)
    to_all_groups = np.eye(n_groups)[forest.classes_]  # [seen groups, groups]: a group that it never saw gets 0
    return lambda x: forest.predict_proba(narrowed(x)) @ to_all_groups


def _narrowing(train: Labelled) -> Callable[[Matrix], Matrix]:
    """Return a function that cuts wide rows down to `TREE_FEATURES` features, because trees are slow on many.

    Half are the leading principal components, and half are the features in which the groups differ most.
    """
    if train.x.shape[1] <= TREE_FEATURES:
        return lambda x: x
    from sklearn.utils.extmath import randomized_svd

    mean, scale = standardisation(train.x)
    x = (train.x - mean) / scale
    _, _, components = randomized_svd(x, min(TREE_FEATURES // 2, len(x)), random_state=0)
    difference = 0  # becomes [dim]: how far the groups' means and deviations lie from those of all rows
    for group in np.unique(train.y):
        rows = x[train.y == group]
        difference = difference + len(rows) * (rows.mean(axis=0) ** 2 + (rows.std(axis=0) - x.std(axis=0)) ** 2)
    most_different = np.argsort(difference)[-TREE_FEATURES // 2 :]
    return lambda x: np.hstack([(x - mean) / scale @ components.T, x[:, most_different]])


ATTACKERS: dict[str, Attack] = {
    "linear": partial(_probe, "linear"),
    "nonlinear": partial(_probe, "mlp"),
    "kernel": _kernel,
    "trees": _trees,
    "forest": _forest,
}
OWN_ROWS = {kind: f"{kind}_auc" for kind in ATTACKERS}
"""The name of each attacker's metric, where it learnt from the encoder's own training rows."""
UNSEEN_ROWS = {kind: f"{kind}_unseen_auc" for kind in ATTACKERS}
"""The name of each attacker's metric, where it learnt from rows that the encoder never saw."""
