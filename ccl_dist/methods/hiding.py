"""How well a kernel regression could tell the groups from an embedding, as a loss.

With phi a row's random Fourier features (Rahimi and Recht, 2007), C their covariance, and c its group, one-hot, centred
and over the root of the group's share,

    D = mean over pairs of different rows i, j of  (c_i . c_j) phi_i (C + ridge)^-1 phi_j

D estimates the chi-squared dependence of embedding and group (Fukumizu et al., 2008), and is 0 if there is none.
Without C it would be the MMD, which overlooks whatever lies in directions of little variance; an attacker does not.
Unlike a trained adversary it is solved afresh at every step, so an encoder cannot get ahead of it.

It takes only sums over rows, so its cost on a rank does not grow with the number of ranks.
"""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from ccl_dist.core.seeds import Stream, generator
from ccl_dist.methods.term import Setup, Step, Term
from ccl_dist.nn import distributed
from ccl_dist.nn.precision import full_precision
from ccl_dist.tables.categories import MISSING

FEATURES = 256
BANDWIDTHS = (0.25, 1.0, 1.0, 4.0)  # each has a quarter of the features
RIDGE = 1e-3  # times the features' total variance
HIDDEN = 128
RAMP = 0.3  # of the schedule. An encoder that must hide from its first step never learns what to keep.


def draw_waves(dim: int, rng: np.random.Generator) -> NDArray[np.float32]:
    """Draw random Fourier features [dim + 1, FEATURES] for Gaussian kernels on standardised rows.

    The first `dim` rows are the frequencies, and the last row holds the phases.
    """
    bandwidths = np.resize(BANDWIDTHS, FEATURES)
    frequencies = rng.standard_normal((dim, FEATURES)) * np.sqrt(2 / (dim * bandwidths))
    return np.vstack([frequencies, rng.uniform(0, 2 * math.pi, FEATURES)]).astype(np.float32)


def contrasts(groups: NDArray[np.int64], local: slice) -> NDArray[np.float32]:
    """Return the module's c [local rows, groups] for the `local` rows of the global batch's groups [n].

    That is each row's group: one-hot, centred, and over the root of the group's share. It is 0 for an unknown group.
    """
    sizes = np.bincount(groups[groups >= 0], minlength=1)
    shares = sizes / max(1, sizes.sum())
    centred = (groups[local, None] == np.arange(len(sizes))) - shares
    return (centred / np.sqrt(shares.clip(1e-12)) * (groups[local, None] >= 0)).astype(np.float32)


def dependence(z: Tensor, c: Tensor, waves: Tensor, n: int, n_known: int) -> Tensor:
    """Return D for a global batch of `n` rows, of which `n_known` have a known group.

    z [local rows, dim] holds the embeddings, c comes from `contrasts`, and `waves` from `draw_waves`. Every rank calls
    it, and gets the whole of D.
    """
    phi = torch.cos(z @ waves[:-1] + waves[-1])  # [local rows, FEATURES]
    with torch.no_grad():
        # The mean of phi, and below it the mean of its outer products, in one collective.
        sums = distributed.all_sum(torch.cat([phi.sum(dim=0, keepdim=True), phi.T @ phi])) / n
        mean = sums[0]
        covariance = sums[1:] - mean.outer(mean)
        covariance.diagonal().add_(RIDGE * covariance.trace() + 1e-4)
        root, _ = torch.linalg.cholesky_ex(covariance)  # the plain function waits for a GPU, to check the result
    whitened = torch.linalg.solve_triangular(root.T, phi - mean, upper=True, left=False)

    # The product of two whitened rows is phi_i (C + ridge)^-1 phi_j, so the sum over all pairs is |c.T @ whitened|^2.
    # The pairs of a row with itself are then taken off it. Their sum travels as the last of the `totals`.
    with_itself = c.square().sum(dim=1) @ whitened.square().sum(dim=1)
    totals = distributed.shared_sum(torch.cat([(c.T @ whitened).flatten(), with_itself[None]]))
    return (totals[:-1].square().sum() - totals[-1]) / max(1, n_known) ** 2


class Dependence(Term):
    """How much a kernel regression could learn of the group, which is D in this module's docstring."""

    uses_projector = False
    uses_second_view = False

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        setup.require_mixed_batches("Hiding")
        self.seed = setup.config.seed
        self.steps = setup.steps

    def forward(self, step: Step) -> Tensor:
        """Return D for the first views, times a factor that rises to 1 early in training."""
        z = full_precision(step.own_features[0])  # a row's two views are not independent samples
        groups = step.host_groups
        rng = generator(self.seed, Stream.KERNEL, step.batch.step)
        waves = step.send(draw_waves(z.shape[1], rng)).to(z)
        c = step.send(contrasts(groups, step.batch.local)).to(z)
        n_known = int((groups != MISSING).sum())
        return _ramp(step, self.steps) * dependence(z, c, waves, len(groups), n_known)


class Adversary(Term):
    """The usual baseline: an MLP learns the group, and the encoder gets its gradient reversed (Ganin et al., 2016)."""

    uses_projector = False

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        setup.require_mixed_batches("An adversary")
        self.steps = setup.steps
        hidden = [nn.Linear(setup.dim, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, HIDDEN), nn.ReLU()]
        self.network = nn.Sequential(*hidden, nn.Linear(HIDDEN, len(setup.groups.names)))

    def forward(self, step: Step) -> Tensor:
        """Return this rank's share of the MLP's cross-entropy, times the number of ranks."""
        z = full_precision(step.own_features).flatten(0, 1)
        # This has the value of z, and passes the gradient back with its sign reversed, scaled by the ramp.
        reversing = z.detach() - _ramp(step, self.steps) * (z - z.detach())
        logits = self.network(reversing)
        groups = step.send(step.host_groups[step.batch.local]).repeat(2)
        cross_entropy = F.cross_entropy(logits, groups, ignore_index=MISSING, reduction="sum")
        n_known = int((step.host_groups != MISSING).sum())
        return cross_entropy * step.ranks / max(1, 2 * n_known)


def _ramp(step: Step, steps: int) -> float:
    """Return a factor that rises evenly to 1 over the first `RAMP` of the schedule's `steps`."""
    return min(1.0, (step.batch.step + 1) / (RAMP * steps))
