"""An encoder for embeddings, which starts by moving every group onto one Gaussian.

Between two Gaussians the map that moves rows least is linear and known (Olkin and Pukelsheim, 1982). A row's group is
not given, so it goes through all groups' maps, mixed by a linear guess of its group. The better that guess, the better
this hides. What is left, because groups are not Gaussian, is for the layers after it to learn.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ccl_dist.core.arrays import Floats, Ints, Matrix, softmax
from ccl_dist.core.layers import fit_eraser
from ccl_dist.metrics.probes import Labelled, fit_probe

COMPONENTS = 64
TRANSPORT_ROWS = 30_000
MIN_ROWS = 20


class Transport(nn.Module):
    """[n, fan_in] -> [n, components], in falling order of variance."""

    basis: Tensor
    """[fan_in, components]."""
    guess: Tensor
    """[fan_in + 1, groups]: the weights of the logits, and below them the biases."""
    maps: Tensor
    """[groups, components + 1, components]: likewise."""

    def __init__(self, fan_in: int, components: int, groups: int, width: int) -> None:
        super().__init__()
        self.register_buffer("basis", torch.zeros(fan_in, components))
        self.register_buffer("guess", torch.zeros(fan_in + 1, groups))
        self.register_buffer("maps", torch.zeros(groups, components + 1, components))
        hidden = [nn.Linear(components + groups, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
        self.correction = nn.Sequential(*hidden, last := nn.Linear(width, components, bias=False))
        last.weight.data *= 0.01

    def forward(self, x: Tensor) -> Tensor:
        chances = (x @ self.guess[:-1] + self.guess[-1]).softmax(dim=1)
        by_group = x @ self.basis @ self.maps[:, :-1] + self.maps[:, -1:]  # [groups, n, components]
        moved = (chances.T[:, :, None] * by_group).sum(dim=0)
        return moved + self.correction(torch.cat([moved, 4 * chances - 4 / chances.shape[1]], dim=1))

    def fill(self, basis: Matrix, guess: Matrix, maps: NDArray[np.floating]) -> None:
        for buffer, values in ((self.basis, basis), (self.guess, guess), (self.maps, maps)):
            buffer.copy_(torch.from_numpy(np.ascontiguousarray(values)))


def fit_transport(transport: Transport, x: Matrix, groups: Ints) -> None:
    """x [n, fan_in] and groups [n] are training rows in random order. Without two known groups nothing is moved."""
    n_groups, components = len(transport.maps), transport.basis.shape[1]
    basis = principal_axes(x)[:, :components].astype(np.float32)
    reduced, known = (x @ basis).astype(float), groups >= 0
    guess = np.zeros((x.shape[1] + 1, n_groups), np.float32)
    maps = np.tile(np.vstack([np.eye(components), -reduced.mean(axis=0)]), (n_groups, 1, 1))
    if known.sum() >= MIN_ROWS and len(np.unique(groups[known][known.sum() // 10 :])) > 1:
        guess = _linear_guess(x[known], groups[known], n_groups)
        maps = onto_one_gaussian(reduced[known], groups[known], n_groups)
        maps = _without_linear_trace(maps, moved_by(reduced, _chances(x, guess), maps)[known], groups[known])
    moved = moved_by(reduced, _chances(x, guess), maps)
    scale = np.sqrt(moved.var(axis=0).mean()).clip(1e-12)
    transport.fill(basis, guess, maps @ principal_axes(moved) / scale)


@dataclass(frozen=True)
class Membership:
    """Each row's true group, or a linear guess where that is not known."""

    n_groups: int
    guess: Matrix | None

    @classmethod
    def fit(cls, x: Matrix | Floats, groups: Ints, train: Ints) -> "Membership | None":
        """x [train, dim] are those of the rows `train`, and `groups` are all rows'. None without two known groups."""
        is_known, n_groups = groups[train] >= 0, int(groups.max()) + 1
        known = groups[train][is_known]
        if len(known) < MIN_ROWS or len(np.unique(known[len(known) // 10 :])) < 2:
            return None
        if groups.min() >= 0:
            return cls(n_groups, None)
        return cls(n_groups, _linear_guess(x[is_known].astype(np.float32), known, n_groups))

    def chances(self, x: Matrix | Floats, groups: Ints) -> Floats:
        """[n, groups], for rows x [n, dim] with these groups [n]."""
        chances, is_unknown = np.eye(self.n_groups)[groups], groups < 0
        if self.guess is not None and is_unknown.any():
            chances[is_unknown] = _chances(x[is_unknown], self.guess)
        return chances


def principal_axes(x: Matrix | Floats) -> Floats:
    """[dim, dim]: as columns, in falling order of variance."""
    centred = x - x.mean(axis=0)
    return np.linalg.eigh((centred.T @ centred).astype(float)).eigenvectors[:, ::-1]


def _linear_guess(x: Matrix, groups: Ints, n_groups: int) -> Matrix:
    cut = len(x) // 10
    probe = fit_probe("linear", Labelled(x[cut:], groups[cut:]), Labelled(x[:cut], groups[:cut]), n_groups)
    weights = probe.layers.weights[0] / probe.scale[:, None]
    return np.vstack([weights, probe.layers.biases[0] - probe.mean @ weights])


def onto_one_gaussian(x: Floats, groups: Ints, n_groups: int) -> Floats:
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


def _without_linear_trace(maps: Floats, moved: Floats, groups: Ints) -> Floats:
    """A wrong guess moves a row the wrong way, which leaves the groups' means apart. LEACE folds into the maps."""
    eraser = fit_eraser(moved.astype(np.float32), groups)
    removed = eraser.read @ eraser.write
    erased = maps - maps @ removed
    erased[:, -1] += eraser.mean @ removed
    return erased


def _chances(x: Matrix | Floats, guess: Matrix) -> Floats:
    return softmax((x @ guess[:-1] + guess[-1]).astype(float))


def moved_by(x: Floats, chances: Floats, maps: Floats) -> Floats:
    """Each row goes through all groups' maps, mixed by its `chances` [n, groups]."""
    moved = np.zeros_like(x)
    for chance, own in zip(chances.T, maps, strict=True):
        rows = np.flatnonzero(chance)
        moved[rows] += chance[rows, None] * (x[rows] @ own[:-1] + own[-1])
    return moved


def _power(matrix: Floats, exponent: float) -> Floats:
    values, axes = np.linalg.eigh(matrix)
    return axes * values.clip(1e-30) ** exponent @ axes.T
