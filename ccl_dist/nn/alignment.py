"""Distances between the groups' distributions of features, as a mean over all pairs of groups.

CCL stops rewarding knowledge of the group, but never penalises it. These terms do. A negative group number
means "not known", and such rows take no part.

Each function takes this rank's rows x [..., local rows, d], the whole batch's `groups` [n], and the `counts` of rows on
the ranks, if there are several. It returns this rank's share [...] of the distance, with the whole distance's gradient
at these rows. A rank sets only its local rows against the batch, a tile at a time, so memory is linear in n.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ccl_dist.nn import distributed
from ccl_dist.nn.distributed import send
from ccl_dist.nn.precision import full_precision
from ccl_dist.nn.tiles import row_tiles, unit_length

BANDWIDTHS = (0.25, 1.0, 4.0)
FREQUENCIES = 1024
SINKHORN_EPSILON = 0.1
SINKHORN_ITERATIONS = 20


def on_sphere(x: Tensor, counts: list[int] | None = None, fixed_centre: bool = False) -> Tensor:
    """Centred on the batch's mean and of unit length, so that an encoder cannot shrink or shift its way out.

    A `fixed_centre` takes no gradient, and so no second collective.
    """
    x = full_precision(x)
    total, add_up = x.sum(dim=-2, keepdim=True), distributed.all_sum if fixed_centre else distributed.shared_sum
    return unit_length(x - (add_up(total) / sum(counts) if counts else total / x.shape[-2]))


def mmd(x: Tensor, groups: NDArray[np.int64], *, counts: list[int] | None = None) -> Tensor:
    """The squared maximum mean discrepancy under k = sum over b of exp(-|x - y|^2 / b).

    A row is never paired with itself. That makes the estimate unbiased, so a small group is not pulled together
    just for being small, and lets it fall below zero.
    """
    return _distance(_mmd, x, Groups.of(groups, counts or [len(groups)]))


def draw_frequencies(dim: int, rng: np.random.Generator, count: int = FREQUENCIES) -> NDArray[np.float32]:
    """[dim, count for each bandwidth]: for `fourier_mmd`."""
    scales = np.sqrt(2 / np.repeat(BANDWIDTHS, count), dtype=np.float32)
    return rng.standard_normal((dim, len(scales)), np.float32) * scales


def fourier_mmd(
    x: Tensor, groups: NDArray[np.int64], frequencies: Tensor, *, counts: list[int] | None = None
) -> Tensor:
    """An unbiased estimate of `mmd` from each group's sum of random Fourier features (Rahimi and Recht, 2007).

    Only those sums cross the ranks, so the traffic does not grow with the batch.
    """
    taking_part = Groups.of(groups, counts or [len(groups)])
    if (k := len(sizes := taking_part.sizes)) < 2:
        return 0 * x.sum(dim=(-2, -1))
    members = send(taking_part.local_codes == np.arange(k)[:, None], x.device, x.dtype)
    rows, frequencies = x.detach(), frequencies.to(x)
    tiles = row_tiles(x.shape[-2], x.shape[:-2].numel() * frequencies.shape[1], x.device)

    def waves(tile: slice) -> tuple[Tensor, Tensor]:
        angles = rows[..., tile, :] @ frequencies
        return angles.cos(), angles.sin_()

    sums = rows.new_zeros(2, *x.shape[:-2], k, frequencies.shape[1])  # each group's, of the cosines and of the sines
    for tile in tiles:
        for total, wave in zip(sums, waves(tile), strict=True):
            total += members[:, tile] @ wave
    sums = distributed.all_sum(sums) if counts else sums

    between = _pair_weights(sizes)
    weighted = send(between * len(BANDWIDTHS) / frequencies.shape[1], x.device, x.dtype) @ sums
    with_themselves = len(BANDWIDTHS) * float(between.diagonal() @ sizes)
    value = (weighted * sums).sum(dim=(0, -2, -1)) - with_themselves

    gradient = torch.empty_like(rows)
    for tile in tiles:
        cosines, sines = waves(tile)
        by_cosine, by_sine = members[:, tile].T @ weighted
        gradient[..., tile, :] = 2 * by_sine.mul_(cosines).addcmul_(by_cosine, sines, value=-1) @ frequencies.T
    return value / len(taking_part.counts) + ((x - rows) * gradient).sum(dim=(-2, -1))


def sinkhorn(
    x: Tensor,
    groups: NDArray[np.int64],
    epsilon: float = SINKHORN_EPSILON,
    iterations: int = SINKHORN_ITERATIONS,
    *,
    counts: list[int] | None = None,
) -> Tensor:
    """The debiased Sinkhorn divergence with cost |x - y|^2 / 2 (Feydy et al., 2019)."""
    measure = partial(_sinkhorn, epsilon=epsilon, iterations=iterations)
    return _distance(measure, x, Groups.of(groups, counts or [len(groups)]))


@dataclass(frozen=True)
class Groups:
    """The k known groups that have two rows at least. All other rows get the code k, and no weight."""

    sizes: NDArray[np.int64]
    """[k]."""
    codes: NDArray[np.int64]
    """Of each row that `gather_padded` gives."""
    local_codes: NDArray[np.int64]
    counts: list[int]

    @classmethod
    def of(cls, groups: NDArray[np.int64], counts: list[int]) -> "Groups":
        numbers, sizes = np.unique(groups, return_counts=True)
        take_part = (numbers >= 0) & (sizes > 1)
        codes = np.where(take_part, take_part.cumsum() - 1, take_part.sum())[numbers.searchsorted(groups)]
        padded = np.full(len(counts) * max(counts), take_part.sum())
        padded[distributed.places(counts)] = codes
        return cls(sizes[take_part], padded, codes[distributed.local_rows(counts)], counts)

    def gather(self, x: Tensor) -> Tensor:
        return distributed.gather_padded(x, self.counts)

    def local_weights(self, between: NDArray[np.float64], like: Tensor) -> Tensor:
        """[k, k] for pairs of groups -> [local rows, k + 1] for pairs of a row and a group."""
        return send(np.pad(between, (0, 1))[self.local_codes], like.device, like.dtype)


Measure = Callable[[Tensor, Tensor, Groups], tuple[Tensor, Tensor]]
"""Local rows [n, d] and the gathered ones -> this rank's share of the distance, and the gradient [n, d]."""


def _distance(measure: Measure, x: Tensor, groups: Groups) -> Tensor:
    if len(groups.sizes) < 2:
        return 0 * x.sum(dim=(-2, -1))
    shares, everyone = [], None
    for local in x[None].flatten(0, -3):  # one batch is gathered at a time, into the same memory
        everyone = distributed.gather_padded(local.detach(), groups.counts, overwriting=everyone)
        value, gradient = measure(local.detach(), everyone, groups)
        shares.append(value + ((local - local.detach()) * gradient).sum())
    return torch.stack(shares).view(x.shape[:-2])


def _pair_weights(sizes: NDArray[np.int64]) -> NDArray[np.float64]:
    """[k, k]: the weight of a pair of rows, by their groups."""
    k = len(sizes)
    return 2 * (k * np.eye(k) - 1) / (k * (k - 1) * (np.outer(sizes, sizes) - np.diag(sizes)))


def _mmd(x: Tensor, everyone: Tensor, groups: Groups) -> tuple[Tensor, Tensor]:
    """The sum over pairs of w_ij k(x_i, x_j), where w is positive within a group and negative across two."""
    between = _pair_weights(groups.sizes)
    weights, codes, others = groups.local_weights(between, x), send(groups.codes, x.device), Cloud(everyone)

    with_themselves = len(BANDWIDTHS) * float(np.append(between.diagonal(), 0)[groups.local_codes].sum())
    value, gradient = x.new_full((), -with_themselves), torch.empty_like(x)
    for tile in row_tiles(len(x), len(codes), x.device):
        costs, w = others.costs(x[tile]), weights[tile].index_select(1, codes)
        slopes = torch.zeros_like(costs)
        for bandwidth in BANDWIDTHS:
            kernel = (costs * (-2 / bandwidth)).exp_().mul_(w)
            value += kernel.sum()
            slopes.sub_(kernel, alpha=4 / bandwidth)  # twice the derivative, for the pair (j, i) as well
        gradient[tile] = others.gradient(x[tile], slopes)
    return value, gradient


def _sinkhorn(x: Tensor, everyone: Tensor, groups: Groups, epsilon: float, iterations: int) -> tuple[Tensor, Tensor]:
    """All pairs of groups are solved together, in the log domain: a row has a potential towards each group."""
    k = len(groups.sizes)
    local_codes = send(groups.local_codes.clip(max=k - 1), x.device)  # any will do for a row without weight
    members = [send(np.flatnonzero(groups.codes == code), x.device) for code in range(k)]
    clouds = [Cloud(everyone[rows]) for rows in members]
    tiles = row_tiles(len(x), int(groups.sizes.max()), x.device)

    def slack(potentials: Tensor, tile: slice, code: int) -> Tensor:
        """[tile, members]: the potential of each member of a group towards a row's group, less their cost."""
        return potentials[members[code]].T[local_codes[tile]].sub_(clouds[code].costs(x[tile]))

    def answer(potentials: Tensor, epsilon: float) -> Tensor:
        """[local rows, k]: the best potentials, given everyone's [n, k]."""
        best = x.new_empty(len(x), k)
        for tile, code in product(tiles, range(k)):
            best[tile, code] = slack(potentials, tile, code).div_(epsilon).logsumexp(1) - math.log(groups.sizes[code])
        return -epsilon * best

    local = x.new_zeros(len(x), k)
    for step in range(iterations):  # a falling epsilon and averaged updates converge in a few steps
        local = (local + answer(groups.gather(local), max(epsilon, 0.5**step))) / 2
    all_g = groups.gather(g := answer(groups.gather(local), epsilon))
    all_f = groups.gather(f := answer(all_g, epsilon))

    # Transport from a group a to a group b >= a costs a's mean of f plus b's mean of g.
    pairs = np.triu(np.full((k, k), 2 / (k * (k - 1))), 1) - np.eye(k) / k
    as_source, as_target = (groups.local_weights(each / groups.sizes[:, None], x)[:, :k] for each in (pairs, pairs.T))
    # At the optimum the potentials' own dependence on the points cancels, and the plan weighs each cost's gradient.
    gradient = torch.zeros_like(x)
    for tile, code in product(tiles, range(k)):
        for mine, theirs, weights in ((f, all_g, as_source), (g, all_f, as_target)):
            log_plan = (slack(theirs, tile, code) + mine[tile, code, None]) / epsilon
            plan = log_plan.exp_() * (weights[tile, code, None] / groups.sizes[code])
            gradient[tile] += clouds[code].gradient(x[tile], plan)
    return (as_source * f + as_target * g).sum(), gradient


class Cloud:
    """Points [m, d] that rows are set against."""

    def __init__(self, points: Tensor) -> None:
        self.points, self.half_squares = points, torch.linalg.vector_norm(points, dim=1).square() / 2

    def costs(self, x: Tensor) -> Tensor:
        """[rows, m]: |x - y|^2 / 2."""
        return torch.addmm(self.half_squares, x, self.points.T, alpha=-1).add_(x.square().sum(1, keepdim=True) / 2)

    def gradient(self, x: Tensor, weights: Tensor) -> Tensor:
        """[rows, d]: that of the sum of the costs, each times its weight [rows, m]."""
        return weights.sum(dim=1, keepdim=True) * x - weights @ self.points
