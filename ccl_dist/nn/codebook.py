"""Learn a few codes for embeddings, which keep much of them and which the groups share evenly.

k-means gives the start. Its borders then move, by the gradient of a soft assignment, until the groups' shares of the
codes differ no more than is allowed.
"""

import warnings

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor
from torch.nn import functional as F

from ccl_dist.core.arrays import Ints, Matrix
from ccl_dist.core.layers import Codebook
from ccl_dist.tables.categories import FEW_PEOPLE, Categories, count_people

MAX_ROWS = 20_000
STEPS = 100
LEARNING_RATE = 0.3
SOFTNESS = (0.1, 1.0, 10.0)  # temperatures, in mean squared distances to the nearest centre
TOLERATED = 0.02  # of total variation, over what is allowed
PENALTY = 6.0
LABEL_WEIGHT = 10.0  # against the whole embedding


def fit_codebook(
    z: Matrix,
    k: int,
    seed: int,
    groups: Ints,
    allowed: float | None = None,
    labels: Matrix | None = None,
    ids: Ints | None = None,
) -> Codebook:
    """z [n, dim], groups [n] and any people's ids [n] are training rows in random order.

    Without an `allowed` total variation it is k-means.

    `labels` [n, classes] are one-hot, and 0 where unknown. The codes then keep those above all.
    """
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    z, groups, origin = z[:MAX_ROWS], groups[:MAX_ROWS], z[:MAX_ROWS].mean(axis=0)
    basis = np.eye(z.shape[1]) / _spread(z)
    targets = u = ((z - origin) @ basis).astype(np.float32)
    if labels is not None:
        labels = labels[:MAX_ROWS] - labels[:MAX_ROWS].any(axis=1, keepdims=True) * labels[labels.any(axis=1)].mean(
            axis=0
        )
        towards = np.linalg.lstsq(z - origin, labels, rcond=1e-4)[0]
        basis = np.hstack([basis, towards * LABEL_WEIGHT / _spread(z @ towards)])
        u, targets = ((z - origin) @ basis).astype(np.float32), np.hstack([u, labels * LABEL_WEIGHT / _spread(labels)])
    with threadpool_limits(1), warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        centres = (
            KMeans(max(1, min(k, len(u) // (2 * FEW_PEOPLE))), n_init=1, max_iter=30, random_state=seed)
            .fit(u)
            .cluster_centers_
        )
    offsets = -np.square(centres).sum(axis=1) / 2
    if allowed is not None:
        tried = []
        for softness in SOFTNESS[: 1 if labels is None else None]:  # labels part clusters too far for sharp borders
            tried.append(_balanced(u, targets.astype(np.float32), centres, groups, allowed, softness))
            if tried[-1][0] <= TOLERATED:
                break
        _, centres, offsets = min(tried, key=lambda each: each[0])

    read = basis @ centres.T
    codes = (z @ read + (offsets := offsets - origin @ read)).argmax(axis=1)
    people = count_people(Categories(codes, ("",) * len(offsets)), np.arange(len(z)) if ids is None else ids[:MAX_ROWS])
    used = np.flatnonzero(people >= min(FEW_PEOPLE, people.max()))  # or a code's mean would be somebody's row
    codes = (z @ read[:, used] + offsets[used]).argmax(axis=1)
    values = [z[codes == code].mean(axis=0) for code in range(len(used))]
    return Codebook(*(np.ascontiguousarray(each, np.float32) for each in (read[:, used], offsets[used], values)))


def _spread(x: Matrix) -> float:
    return max(float(np.sqrt(x.var(axis=0).sum())), 1e-12)


def _balanced(
    points: Matrix, targets: Matrix, start: Matrix, groups: Ints, allowed: float, softness: float
) -> tuple[float, Matrix, Matrix]:
    """The variation left over `allowed`, borders [k, d] and offsets [k].

    A point goes where its product with the border, plus the offset, is greatest.
    """
    u, t, centres = map(torch.from_numpy, (points, targets, start))
    members = F.normalize(torch.from_numpy(np.unique(groups[groups >= 0])[:, None] == groups).float(), p=1, dim=1)
    temperature = softness * torch.cdist(u, centres).amin(dim=1).square().mean().clamp(min=1e-6)
    # On whitened points, so that a border can turn towards a quiet direction that tells the groups apart.
    variances, axes = torch.linalg.eigh(u.T @ u / len(u))
    whitening = axes * (variances + 1e-4 * variances.max()).clamp(min=1e-12).rsqrt()
    white, first = u @ whitening, (u @ centres.T - centres.square().sum(dim=1) / 2) / temperature
    turns, shifts = torch.zeros_like(centres, requires_grad=True), torch.zeros(len(start), requires_grad=True)
    optimizer = torch.optim.Adam([turns, shifts], LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    for _ in range(STEPS):
        logits = first + torch.addmm(shifts, white, turns.T)
        soft = (logits - logits.detach().amax(dim=1, keepdim=True)).clamp(min=-30).softmax(dim=1)  # no denormals
        # The shares of the hard assignment, with the gradient of the soft one.
        hard = torch.zeros(len(members), len(start)).index_add_(1, soft.argmax(dim=1), members)
        excess = (_total_variation(hard + (smooth := members @ soft) - smooth.detach()) - allowed).relu()
        kept = ((soft.T @ t).square().sum(dim=1) / soft.sum(dim=0)).sum() / t.square().sum()  # of the targets' variance
        optimizer.zero_grad()
        (PENALTY * excess - kept).backward()
        optimizer.step()
        schedule.step()
    borders, offsets = (
        centres + temperature * turns @ whitening.T,
        temperature * shifts - centres.square().sum(dim=1) / 2,
    )
    return excess.item(), borders.detach().numpy(), offsets.detach().numpy()


def _total_variation(shares: Tensor) -> Tensor:
    """The greatest between two of the groups, for shares [groups, k]."""
    return (shares[:, None] - shares).abs().sum(dim=2).max() / 2
