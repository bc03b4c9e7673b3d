"""The closed form from which a `Transport` encoder starts."""

import numpy as np

from ccl_dist.data.plan import Rows
from ccl_dist.evaluation.erasure import fit_eraser
from ccl_dist.evaluation.intervals import Floats
from ccl_dist.evaluation.probes import Labelled, fit_probe
from ccl_dist.models.layers import Matrix, softmax
from ccl_dist.models.transport import Transport

MAX_ROWS = 30_000
MIN_ROWS = 20


def fit_transport(transport: Transport, x: Matrix, groups: Rows) -> None:
    """x [n, fan_in] and groups [n] are training rows in random order. Without two known groups nothing is moved."""
    n_groups, components = len(transport.maps), transport.basis.shape[1]
    basis = _principal_axes(x)[:, :components].astype(np.float32)
    reduced, known = (x @ basis).astype(float), groups >= 0
    guess = np.zeros((x.shape[1] + 1, n_groups), np.float32)
    maps = np.tile(np.vstack([np.eye(components), -reduced.mean(axis=0)]), (n_groups, 1, 1))
    if known.sum() >= MIN_ROWS and len(np.unique(groups[known][known.sum() // 10 :])) > 1:
        guess = _linear_guess(x[known], groups[known], n_groups)
        maps = _onto_one_gaussian(reduced[known], groups[known], n_groups)
        maps = _without_linear_trace(maps, _moved(x, reduced, guess, maps)[known], groups[known])
    moved = _moved(x, reduced, guess, maps)
    scale = np.sqrt(moved.var(axis=0).mean()).clip(1e-12)
    transport.fill(basis, guess, maps @ _principal_axes(moved) / scale)


def _principal_axes(x: Matrix | Floats) -> Floats:
    """[dim, dim]: as columns, in falling order of variance."""
    centred = x - x.mean(axis=0)
    return np.linalg.eigh((centred.T @ centred).astype(float)).eigenvectors[:, ::-1]


def _linear_guess(x: Matrix, groups: Rows, n_groups: int) -> Matrix:
    cut = len(x) // 10
    probe = fit_probe("linear", Labelled(x[cut:], groups[cut:]), Labelled(x[:cut], groups[:cut]), n_groups)
    weights = probe.layers.weights[0] / probe.scale[:, None]
    return np.vstack([weights, probe.layers.biases[0] - probe.mean @ weights])


def _onto_one_gaussian(x: Floats, groups: Rows, n_groups: int) -> Floats:
    """[groups, dim + 1, dim]: each group's optimal map onto the Gaussian with mean 0 and the pooled covariance."""
    dim = x.shape[1]
    means = np.stack([x[groups == g].mean(axis=0) if g in groups else x.mean(axis=0) for g in range(n_groups)])
    centred = x - means[groups]
    pooled = centred.T @ centred / len(x)
    pooled += (1e-6 * pooled.trace() / dim + 1e-12) * np.eye(dim)
    maps = []
    for group, mean in enumerate(means):
        own = centred[groups == group]
        covariance = (own.T @ own + dim * pooled) / (len(own) + dim)  # a small group leans on the others
        root, inverse_root = _power(covariance, 0.5), _power(covariance, -0.5)
        linear = inverse_root @ _power(root @ pooled @ root, 0.5) @ inverse_root
        maps.append(np.vstack([linear, -mean @ linear]))
    return np.stack(maps)


def _without_linear_trace(maps: Floats, moved: Floats, groups: Rows) -> Floats:
    """A wrong guess moves a row the wrong way, which leaves the groups' means apart. LEACE folds into the maps."""
    eraser = fit_eraser(moved.astype(np.float32), groups)
    removed = eraser.read @ eraser.write
    erased = maps - maps @ removed
    erased[:, -1] += eraser.mean @ removed
    return erased


def _moved(x: Matrix, reduced: Floats, guess: Matrix, maps: Floats) -> Floats:
    chances = softmax((x @ guess[:-1] + guess[-1]).astype(float))
    moved = np.zeros_like(reduced)
    for chance, own in zip(chances.T, maps, strict=True):
        moved += chance[:, None] * (reduced @ own[:-1] + own[-1])
    return moved


def _power(matrix: Floats, exponent: float) -> Floats:
    values, axes = np.linalg.eigh(matrix)
    return axes * values.clip(1e-30) ** exponent @ axes.T
