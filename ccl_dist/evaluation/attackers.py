"""Attackers: models that try to recover the group from an embedding. Each kind finds what the others miss."""

from collections.abc import Callable
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from ccl_dist.evaluation.intervals import Floats
from ccl_dist.evaluation.probes import Labelled, fit_probe, standardisation
from ccl_dist.models.layers import Matrix, in_parts

Guess = Callable[[Matrix], Floats]
"""[n, dim] -> [n, groups]: the higher, the likelier."""

LANDMARKS = 600
BANDWIDTHS = (2.0, 0.5, 0.125)  # times the mean squared distance between rows
RIDGES = (1e-2, 1e-3, 1e-4, 1e-5)  # times the total variance
TREE_FEATURES = 128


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
}
