"""An encoder for embeddings, which starts by moving every group onto one Gaussian.

Between two Gaussians the map that moves rows least is linear and known (Olkin and Pukelsheim, 1982). A row's group is
not given, so it goes through all groups' maps, mixed by a linear guess of its group. The better that guess, the better
this hides. What is left, because groups are not Gaussian, is for the layers after it to learn.

"Reduced" rows are the inputs' leading principal components, and "moved" rows have been through the maps. A negative
group number means "not known".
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
TRANSPORT_ROWS = 30_000  # the most training rows that maps are fitted on
MIN_ROWS = 20  # of known groups, for a guess of the group


class Transport(nn.Module):
    """An encoder from rows [n, fan_in] to moved rows [n, components], whose components fall in variance."""

    basis: Tensor
    """The leading principal axes of the inputs, [fan_in, components]."""
    guess: Tensor
    """The linear guess of the group [fan_in + 1, groups]: the weights of its logits, and below them the biases."""
    maps: Tensor
    """Each group's affine map [groups, components + 1, components], again with the biases as the last row."""

    def __init__(self, fan_in: int, components: int, groups: int, width: int) -> None:
        super().__init__()
        self.register_buffer("basis", torch.zeros(fan_in, components))
        self.register_buffer("guess", torch.zeros(fan_in + 1, groups))
        self.register_buffer("maps", torch.zeros(groups, components + 1, components))
        hidden = [nn.Linear(components + groups, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
        last = nn.Linear(width, components, bias=False)
        last.weight.data *= 0.01  # so that training starts from the maps alone
        self.correction = nn.Sequential(*hidden, last)

    def forward(self, x: Tensor) -> Tensor:
        chances = (x @ self.guess[:-1] + self.guess[-1]).softmax(dim=1)  # [n, groups]
        by_group = x @ self.basis @ self.maps[:, :-1] + self.maps[:, -1:]  # [groups, n, components]
        moved = (chances.T[:, :, None] * by_group).sum(dim=0)
        centred_chances = 4 * chances - 4 / chances.shape[1]
        return moved + self.correction(torch.cat([moved, centred_chances], dim=1))

    def fill(self, basis: Matrix, guess: Matrix, maps: NDArray[np.floating]) -> None:
        """Copy fitted values into the buffers of the same names."""
        for buffer, values in ((self.basis, basis), (self.guess, guess), (self.maps, maps)):
            buffer.copy_(torch.from_numpy(np.ascontiguousarray(values)))


def fit_transport(transport: Transport, x: Matrix, groups: Ints) -> None:
    """Fit the transport's basis, guess and maps. Without two known groups, no group is moved towards another.

    x [n, fan_in] and groups [n] are training rows in random order. The maps end by turning the moved rows onto their
    own principal axes, and by scaling them to a mean variance of 1.
    """
    n_groups = len(transport.maps)
    components = transport.basis.shape[1]
    basis = principal_axes(x)[:, :components].astype(np.float32)
    reduced = (x @ basis).astype(float)
    known = groups >= 0
    guess = np.zeros((x.shape[1] + 1, n_groups), np.float32)
    centring = np.vstack([np.eye(components), -reduced.mean(axis=0)])  # the affine map that only subtracts the mean
    maps = np.tile(centring, (n_groups, 1, 1))
    if _can_guess(groups[known]):
        guess = _linear_guess(x[known], groups[known], n_groups)
        maps = onto_one_gaussian(reduced[known], groups[known], n_groups)
        moved = moved_by(reduced, _chances(x, guess), maps)
        maps = _without_linear_trace(maps, moved[known], groups[known])
    moved = moved_by(reduced, _chances(x, guess), maps)
    scale = np.sqrt(moved.var(axis=0).mean()).clip(1e-12)
    transport.fill(basis, guess, maps @ principal_axes(moved) / scale)


@dataclass(frozen=True)
class Membership:
    """Each row's true group, or a linear guess where that is not known."""

    n_groups: int
    guess: Matrix | None
    """The weights of the guess, laid out as `Transport.guess`. It is None if every row's group is known."""

    @classmethod
    def fit(cls, x: Matrix | Floats, groups: Ints, train: Ints) -> "Membership | None":
        """Fit a guess if any row needs one. Return None if the training rows lack two known groups.

        x [len(train), dim] holds the features of the rows `train`, and `groups` [rows] covers all rows.
        """
        is_known = groups[train] >= 0
        n_groups = int(groups.max()) + 1
        known = groups[train][is_known]
        if not _can_guess(known):
            return None
        if groups.min() >= 0:
            return cls(n_groups, None)
        return cls(n_groups, _linear_guess(x[is_known].astype(np.float32), known, n_groups))

    def chances(self, x: Matrix | Floats, groups: Ints) -> Floats:
        """Return the chance [n, n_groups] that each row of x [n, dim] is in each group, given its `groups` [n]."""
        chances = np.eye(self.n_groups)[groups]
        is_unknown = groups < 0
        if self.guess is not None and is_unknown.any():
            chances[is_unknown] = _chances(x[is_unknown], self.guess)
        return chances


def principal_axes(x: Matrix | Floats) -> Floats:
    """Return the principal axes of x [n, dim] as the columns of [dim, dim], in falling order of variance."""
    centred = x - x.mean(axis=0)
    return np.linalg.eigh((centred.T @ centred).astype(float)).eigenvectors[:, ::-1]


def _can_guess(groups: Ints) -> bool:
    """Tell whether rows of these known groups [n] are enough for `_linear_guess`, which holds a tenth of them out."""
    return len(groups) >= MIN_ROWS and len(np.unique(groups[len(groups) // 10 :])) > 1


def _linear_guess(x: Matrix, groups: Ints, n_groups: int) -> Matrix:
    """Fit a linear probe for the group, and return its weights [dim + 1, n_groups], with the biases last."""
    cut = len(x) // 10  # the rows before it validate the probe
    probe = fit_probe("linear", Labelled(x[cut:], groups[cut:]), Labelled(x[:cut], groups[:cut]), n_groups)
    # The probe standardises its inputs. That is folded into the weights and the biases.
    weights = probe.layers.weights[0] / probe.scale[:, None]
    return np.vstack([weights, probe.layers.biases[0] - probe.mean @ weights])


def onto_one_gaussian(x: Floats, groups: Ints, n_groups: int) -> Floats:
    """Return each group's optimal map onto the Gaussian with mean 0 and the pooled covariance.

    The rows x [n, dim] all have known `groups` [n]. The maps are [n_groups, dim + 1, dim], with the biases as the last
    row. For a group's covariance C and the pooled one P, the linear part is C^-1/2 (C^1/2 P C^1/2)^1/2 C^-1/2.
    """
    dim = x.shape[1]
    means = np.stack([x[groups == g].mean(axis=0) if g in groups else x.mean(axis=0) for g in range(n_groups)])
    centred = x - means[groups]
    pooled = centred.T @ centred / len(x)
    pooled += (1e-6 * pooled.trace() / dim + 1e-12) * np.eye(dim)
    maps = []
    for group, mean in enumerate(means):
        members = centred[groups == group]
        covariance = (members.T @ members + dim * pooled) / (len(members) + dim)  # a small group leans on the others
        root = _power(covariance, 0.5)
        inverse_root = _power(covariance, -0.5)
        linear = inverse_root @ _power(root @ pooled @ root, 0.5) @ inverse_root
        maps.append(np.vstack([linear, -mean @ linear]))
    return np.stack(maps)


def _without_linear_trace(maps: Floats, moved: Floats, groups: Ints) -> Floats:
    """Return the maps with LEACE folded into them, so that the groups' means agree after the move.

    A wrong guess moves a row the wrong way, which would otherwise leave those means apart.
    """
    eraser = fit_eraser(moved.astype(np.float32), groups)
    removed = eraser.read @ eraser.write  # [dim, dim]: LEACE turns x into x - (x - eraser.mean) @ removed
    erased = maps - maps @ removed
    erased[:, -1] += eraser.mean @ removed
    return erased


def _chances(x: Matrix | Floats, guess: Matrix) -> Floats:
    """Return the guessed chance [n, groups] of each group, for rows x [n, dim]."""
    return softmax((x @ guess[:-1] + guess[-1]).astype(float))


def moved_by(x: Floats, chances: Floats, maps: Floats) -> Floats:
    """Return the rows x [n, dim] after each has gone through all groups' maps, mixed by its `chances` [n, groups]."""
    moved = np.zeros_like(x)
    for chance, affine in zip(chances.T, maps, strict=True):
        rows = np.flatnonzero(chance)
        moved[rows] += chance[rows, None] * (x[rows] @ affine[:-1] + affine[-1])
    return moved


def _power(matrix: Floats, exponent: float) -> Floats:
    """Raise a symmetric, positive definite matrix to a power."""
    values, axes = np.linalg.eigh(matrix)
    return axes * values.clip(1e-30) ** exponent @ axes.T
