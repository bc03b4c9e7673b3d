"""Distances between the groups' distributions of features, as a mean over all pairs of groups.

CCL stops rewarding knowledge of the group, but never penalises it. These terms do. A negative group number
means "not known", and such rows take no part.
"""

import itertools
import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ccl_dist.losses.blocks import unit_length

BANDWIDTHS = (0.25, 1.0, 4.0)
SINKHORN_EPSILON = 0.1
SINKHORN_ITERATIONS = 20


def on_sphere(x: Tensor) -> Tensor:
    """[..., n, d], centred and of unit length, so that an encoder cannot shrink or shift its way out."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    return unit_length(x - x.mean(dim=-2, keepdim=True))


def mmd(x: Tensor, groups: NDArray[np.int64]) -> Tensor:
    """The squared maximum mean discrepancy under k = sum over b of exp(-|x - y|^2 / b). x [..., n, d] -> [...].

    A row is never paired with itself. That makes the estimate unbiased, so a small group is not pulled together
    just for being small, and lets it fall below zero.
    """
    members = _members(groups)
    if len(members) < 2:
        return 0 * x.sum(dim=(-2, -1))
    indicator = np.zeros((len(groups), len(members)))
    for column, rows in enumerate(members):
        indicator[rows, column] = 1
    belongs = torch.from_numpy(indicator).to(x.device, x.dtype, non_blocking=True)
    distances = _squared_distances(x, x)
    sums = sum(belongs.T @ (distances / -bandwidth).exp() @ belongs for bandwidth in BANDWIDTHS)
    sizes, k = belongs.sum(dim=0), len(members)
    means = (sums - len(BANDWIDTHS) * sizes.diag()) / (sizes.outer(sizes) - sizes.diag())
    within = means.diagonal(dim1=-2, dim2=-1).sum(dim=-1)
    return 2 * (k * within - means.sum(dim=(-2, -1))) / (k * (k - 1))


def sinkhorn(
    x: Tensor, groups: NDArray[np.int64], epsilon: float = SINKHORN_EPSILON, iterations: int = SINKHORN_ITERATIONS
) -> Tensor:
    """The debiased Sinkhorn divergence with cost |x - y|^2 / 2 (Feydy et al., 2019). x [..., n, d] -> [...]."""
    clouds = [x.index_select(-2, torch.from_numpy(rows).to(x.device, non_blocking=True)) for rows in _members(groups)]
    if len(clouds) < 2:
        return 0 * x.sum(dim=(-2, -1))
    across = torch.stack([_transport(a, b, epsilon, iterations) for a, b in itertools.combinations(clouds, 2)])
    within = torch.stack([_transport(a, a, epsilon, iterations) for a in clouds])
    return across.mean(dim=0) - within.mean(dim=0)


def _transport(a: Tensor, b: Tensor, epsilon: float, iterations: int) -> Tensor:
    """The entropic cost of transport between a [..., n, d] and b [..., m, d], in the log domain."""

    def soft_min(cost: Tensor, potential: Tensor, epsilon: float) -> Tensor:
        return -epsilon * (((potential.unsqueeze(-2) - cost) / epsilon).logsumexp(-1) - math.log(cost.shape[-1]))

    cost = _squared_distances(a, b) / 2
    with torch.no_grad():
        f, g = torch.zeros_like(a[..., 0]), torch.zeros_like(b[..., 0])
        for step in range(iterations):
            eased = max(epsilon, 0.5**step)  # a falling epsilon and averaged updates converge in a few steps
            new_f = (f + soft_min(cost, g, eased)) / 2
            f, g = new_f, new_f if a is b else (g + soft_min(cost.mT, f, eased)) / 2
        g = soft_min(cost.mT, f, epsilon)
    # At the optimum the potentials' own dependence on the points cancels, so one last step carries the gradient.
    return soft_min(cost, g, epsilon).mean(dim=-1) + g.mean(dim=-1)


def _squared_distances(a: Tensor, b: Tensor) -> Tensor:
    lengths = torch.linalg.vecdot(a, a).unsqueeze(-1) + torch.linalg.vecdot(b, b).unsqueeze(-2)
    return lengths - 2 * a @ b.mT


def _members(groups: NDArray[np.int64]) -> list[NDArray[np.int64]]:
    """The rows of each known group that has two at least."""
    members = (np.flatnonzero(groups == group) for group in np.unique(groups[groups >= 0]))
    return [rows for rows in members if len(rows) > 1]
