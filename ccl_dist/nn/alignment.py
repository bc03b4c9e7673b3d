"""Distances between the groups' distributions of features, as a mean over all pairs of groups.

CCL stops rewarding knowledge of the group, but never penalises it. These distances do. A negative group number means
"not known", and such rows take no part.

Each distance takes this rank's rows x [..., local rows, d], the whole batch's `groups` [n], and the `counts` of rows on
the ranks, if there are several. It returns this rank's share [...] of the distance, with the whole distance's gradient
at these rows. A rank compares only its local rows with the batch, a tile at a time, so memory is linear in n.
A tile is a slice of a few rows. A "code" here is a group's number among the groups that take part: see `Groups`.

The gradients are worked out by hand. Adding (x - x.detach()) * gradient, which is zero, hands them to autograd.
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
    """Centre the rows on the batch's mean, and scale each to unit length.

    An encoder then cannot lower a distance by shrinking or shifting its output. With `counts`, the mean is over all
    ranks' rows, and `fixed_centre` lets no gradient flow through it, which saves a second collective.
    """
    x = full_precision(x)
    total = x.sum(dim=-2, keepdim=True)
    if counts:
        add_up = distributed.all_sum if fixed_centre else distributed.shared_sum
        centre = add_up(total) / sum(counts)
    else:
        centre = total / x.shape[-2]
    return unit_length(x - centre)


def mmd(x: Tensor, groups: NDArray[np.int64], *, counts: list[int] | None = None) -> Tensor:
    """Return the squared maximum mean discrepancy under the kernel sum_b exp(-|x - y|^2 / b), for b in `BANDWIDTHS`.

    A row is never paired with itself. That makes the estimate unbiased, so a small group is not pulled together
    just for being small, and lets it fall below zero.
    """
    return _distance(_mmd, x, Groups.of(groups, counts or [len(groups)]))


def draw_frequencies(dim: int, rng: np.random.Generator, count: int = FREQUENCIES) -> NDArray[np.float32]:
    """Draw the frequencies [dim, len(BANDWIDTHS) * count] that `fourier_mmd` takes."""
    scales = np.sqrt(2 / np.repeat(BANDWIDTHS, count), dtype=np.float32)
    return rng.standard_normal((dim, len(scales)), np.float32) * scales


def fourier_mmd(
    x: Tensor, groups: NDArray[np.int64], frequencies: Tensor, *, counts: list[int] | None = None
) -> Tensor:
    """Estimate `mmd` without bias, from each group's sum of random Fourier features (Rahimi and Recht, 2007).

    The kernel between two rows is about the product of their features, so its sum over all pairs of rows from two
    groups is the product of those groups' sums. Only those sums cross the ranks, so the traffic does not grow with the
    batch. The `frequencies` [d, frequencies] come from `draw_frequencies`.
    """
    taking_part = Groups.of(groups, counts or [len(groups)])
    sizes = taking_part.sizes
    k = len(sizes)
    if k < 2:
        return 0 * x.sum(dim=(-2, -1))
    members = send(taking_part.local_codes == np.arange(k)[:, None], x.device, x.dtype)  # one-hot, [k, local rows]
    rows = x.detach()
    frequencies = frequencies.to(x)
    angles_per_row = x.shape[:-2].numel() * frequencies.shape[1]
    tiles = row_tiles(x.shape[-2], angles_per_row, x.device)

    def waves(tile: slice) -> tuple[Tensor, Tensor]:
        """Return the cosines and the sines [..., tile, frequencies] that are these rows' features."""
        angles = rows[..., tile, :] @ frequencies
        return angles.cos(), angles.sin_()

    sums = rows.new_zeros(2, *x.shape[:-2], k, frequencies.shape[1])  # each group's, of the cosines and of the sines
    for tile in tiles:
        for total, wave in zip(sums, waves(tile), strict=True):
            total += members[:, tile] @ wave
    if counts:
        sums = distributed.all_sum(sums)

    between = _pair_weights(sizes)
    weighted = send(between * len(BANDWIDTHS) / frequencies.shape[1], x.device, x.dtype) @ sums
    # The products of the sums also pair each row with itself, where every kernel is 1.
    with_themselves = len(BANDWIDTHS) * float(between.diagonal() @ sizes)
    value = (weighted * sums).sum(dim=(0, -2, -1)) - with_themselves

    gradient = torch.empty_like(rows)
    for tile in tiles:
        cosines, sines = waves(tile)
        # Half the derivatives of the value by each row's cosines and sines. By an angle, that makes
        # 2 * (by_sine * cosine - by_cosine * sine).
        by_cosine, by_sine = members[:, tile].T @ weighted
        gradient[..., tile, :] = 2 * by_sine.mul_(cosines).addcmul_(by_cosine, sines, value=-1) @ frequencies.T
    ranks = len(taking_part.counts)  # each has computed the whole value
    return value / ranks + ((x - rows) * gradient).sum(dim=(-2, -1))


def sinkhorn(
    x: Tensor,
    groups: NDArray[np.int64],
    epsilon: float = SINKHORN_EPSILON,
    iterations: int = SINKHORN_ITERATIONS,
    *,
    counts: list[int] | None = None,
) -> Tensor:
    """Return the debiased Sinkhorn divergence with cost |x - y|^2 / 2 (Feydy et al., 2019)."""
    measure = partial(_sinkhorn, epsilon=epsilon, iterations=iterations)
    return _distance(measure, x, Groups.of(groups, counts or [len(groups)]))


@dataclass(frozen=True)
class Groups:
    """The k groups that take part in a distance, which are the known ones with two rows at least.

    They are numbered from 0. All other rows get the code k, and no weight.
    """

    sizes: NDArray[np.int64]
    """How many rows each group has in the whole batch, [k]."""
    codes: NDArray[np.int64]
    """The code of each row that `gather` returns. Padding has the code k."""
    local_codes: NDArray[np.int64]
    """The code of each row on this rank."""
    counts: list[int]
    """How many rows each rank holds."""

    @classmethod
    def of(cls, groups: NDArray[np.int64], counts: list[int]) -> "Groups":
        """Number the `groups` [n] of a whole batch, of which the ranks hold `counts` rows."""
        numbers, sizes = np.unique(groups, return_counts=True)
        take_part = (numbers >= 0) & (sizes > 1)
        k = take_part.sum()
        code_of_number = np.where(take_part, take_part.cumsum() - 1, k)
        codes = code_of_number[numbers.searchsorted(groups)]
        padded = np.full(len(counts) * max(counts), k)
        padded[distributed.places(counts)] = codes
        local_codes = codes[distributed.local_rows(counts)]
        return cls(sizes=sizes[take_part], codes=padded, local_codes=local_codes, counts=counts)

    def gather(self, x: Tensor) -> Tensor:
        """Gather x [local rows, ...] from all ranks, with each rank's rows padded to the same number."""
        return distributed.gather_padded(x, self.counts)

    def local_weights(self, between: NDArray[np.float64], like: Tensor) -> Tensor:
        """Turn weights [k, k] for pairs of groups into weights [local rows, k + 1] for a row and a group."""
        return send(np.pad(between, (0, 1))[self.local_codes], like.device, like.dtype)


Measure = Callable[[Tensor, Tensor, Groups], tuple[Tensor, Tensor]]
"""A function from the local rows and the gathered rows to this rank's share of a distance, and the local gradient."""


def _distance(measure: Measure, x: Tensor, groups: Groups) -> Tensor:
    """Return this rank's share [...] of the distance, by `measure` on each batch in x [..., local rows, d]."""
    if len(groups.sizes) < 2:
        return 0 * x.sum(dim=(-2, -1))
    shares = []
    everyone = None
    batches = x[None].flatten(0, -3)  # [batches, local rows, d], even if x has no leading axes
    for local in batches:  # one batch is gathered at a time, into the same memory
        everyone = distributed.gather_padded(local.detach(), groups.counts, overwriting=everyone)
        value, gradient = measure(local.detach(), everyone, groups)
        shares.append(value + ((local - local.detach()) * gradient).sum())
    return torch.stack(shares).view(x.shape[:-2])


def _pair_weights(sizes: NDArray[np.int64]) -> NDArray[np.float64]:
    """Return the weight [k, k] that an ordered pair of rows has in the MMD, by the groups of the two rows.

    Two groups' squared MMD is the mean kernel within each, less twice the mean kernel across them. In the mean over all
    k (k - 1) / 2 pairs of groups, the kernels within a group count k - 1 times.
    """
    k = len(sizes)
    times_counted = k * np.eye(k) - 1  # k - 1 within a group, and -1 across two
    pairs_of_rows = np.outer(sizes, sizes) - np.diag(sizes)  # no row is paired with itself
    return 2 * times_counted / (k * (k - 1) * pairs_of_rows)


def _mmd(x: Tensor, everyone: Tensor, groups: Groups) -> tuple[Tensor, Tensor]:
    """Measure the sum over pairs of rows of their kernel, times a weight from `_pair_weights`. It is a `Measure`."""
    between = _pair_weights(groups.sizes)
    weights = groups.local_weights(between, x)
    codes = send(groups.codes, x.device)
    others = Cloud(everyone)

    # The loop also pairs each row with itself, where every kernel is 1, so the value starts that much below zero.
    with_themselves = len(BANDWIDTHS) * float(np.append(between.diagonal(), 0)[groups.local_codes].sum())
    value = x.new_full((), -with_themselves)
    gradient = torch.empty_like(x)
    for tile in row_tiles(len(x), len(codes), x.device):
        costs = others.costs(x[tile])
        pair_weights = weights[tile].index_select(1, codes)  # [tile, gathered rows]
        slopes = torch.zeros_like(costs)  # the derivative of the distance by each pair's cost
        for bandwidth in BANDWIDTHS:
            kernel = (costs * (-2 / bandwidth)).exp_().mul_(pair_weights)
            value += kernel.sum()
            slopes.sub_(kernel, alpha=4 / bandwidth)  # twice the derivative, for the pair (j, i) as well
        gradient[tile] = others.gradient(x[tile], slopes)
    return value, gradient


def _sinkhorn(x: Tensor, everyone: Tensor, groups: Groups, epsilon: float, iterations: int) -> tuple[Tensor, Tensor]:
    """Measure the Sinkhorn divergence, OT(a, b) - OT(a, a) / 2 - OT(b, b) / 2 for two groups. It is a `Measure`.

    OT is the cost of optimal transport, blurred by `epsilon`. It is found through its dual variables, the potentials.
    All pairs of groups are solved together, in the log domain: a row has a potential towards each group.
    """
    k = len(groups.sizes)
    local_codes = send(groups.local_codes.clip(max=k - 1), x.device)  # any code will do for a row without weight
    members = [send(np.flatnonzero(groups.codes == code), x.device) for code in range(k)]
    clouds = [Cloud(everyone[rows]) for rows in members]
    tiles = row_tiles(len(x), int(groups.sizes.max()), x.device)

    def slack(potentials: Tensor, tile: slice, code: int) -> Tensor:
        """Return [tile, members]: each member's potential towards a row's group, less the cost of the pair."""
        return potentials[members[code]].T[local_codes[tile]].sub_(clouds[code].costs(x[tile]))

    def best_response(potentials: Tensor, epsilon: float) -> Tensor:
        """Make one Sinkhorn update: return the best potentials [local rows, k], given those of all rows [n, k]."""
        best = x.new_empty(len(x), k)
        for tile, code in product(tiles, range(k)):
            best[tile, code] = slack(potentials, tile, code).div_(epsilon).logsumexp(1) - math.log(groups.sizes[code])
        return -epsilon * best

    estimate = x.new_zeros(len(x), k)
    for step in range(iterations):  # a falling epsilon and averaged updates converge in a few steps
        estimate = (estimate + best_response(groups.gather(estimate), max(epsilon, 0.5**step))) / 2
    target_potentials = best_response(groups.gather(estimate), epsilon)
    all_targets = groups.gather(target_potentials)
    source_potentials = best_response(all_targets, epsilon)
    all_sources = groups.gather(source_potentials)

    # For groups a <= b, OT(a, b) is a's mean source potential towards b, plus b's mean target potential towards a.
    # `pairs` [k, k] holds the weight of each OT(a, b) in the mean divergence over all pairs of groups.
    pairs = np.triu(np.full((k, k), 2 / (k * (k - 1))), 1) - np.eye(k) / k
    as_source = groups.local_weights(pairs / groups.sizes[:, None], x)[:, :k]
    as_target = groups.local_weights(pairs.T / groups.sizes[:, None], x)[:, :k]
    # At the optimum the potentials' own dependence on the points cancels. Each cost's gradient then counts by the plan,
    # which is the mass that moves between the two rows.
    roles = (source_potentials, all_targets, as_source), (target_potentials, all_sources, as_target)
    gradient = torch.zeros_like(x)
    for tile, code in product(tiles, range(k)):
        for mine, theirs, weights in roles:
            log_plan = (slack(theirs, tile, code) + mine[tile, code, None]) / epsilon
            plan = log_plan.exp_() * (weights[tile, code, None] / groups.sizes[code])
            gradient[tile] += clouds[code].gradient(x[tile], plan)
    return (as_source * source_potentials + as_target * target_potentials).sum(), gradient


class Cloud:
    """A set of points [m, d], and the costs of moving rows to them."""

    def __init__(self, points: Tensor) -> None:
        self.points = points
        self.half_squares = torch.linalg.vector_norm(points, dim=1).square() / 2

    def costs(self, x: Tensor) -> Tensor:
        """Return the cost |x - y|^2 / 2 between each row x and each point y, [rows, m]."""
        return torch.addmm(self.half_squares, x, self.points.T, alpha=-1).add_(x.square().sum(1, keepdim=True) / 2)

    def gradient(self, x: Tensor, weights: Tensor) -> Tensor:
        """Return the gradient [rows, d] at x of the sum of the costs, each times its entry of `weights` [rows, m]."""
        return weights.sum(dim=1, keepdim=True) * x - weights @ self.points
