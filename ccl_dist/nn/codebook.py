"""Learn a few codes for embeddings, which keep much of them and which the groups share evenly.

k-means gives the start. Its borders then move, by the gradient of a soft assignment, until the groups' shares of the
codes differ no more than is allowed.
"""

import warnings
from typing import NamedTuple

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor
from torch.nn import functional as F

from ccl_dist.core.arrays import Floats, Ints, Matrix
from ccl_dist.core.layers import Codebook
from ccl_dist.tables.categories import FEW_PEOPLE, Categories, count_people

MAX_ROWS = 20_000
STEPS = 100
LEARNING_RATE = 0.3
SOFTNESS = (0.1, 1.0, 10.0)  # temperatures, in mean squared distances to the nearest centre
TOLERATED = 0.02  # of total variation, over what is allowed
PENALTY = 6.0
LABEL_WEIGHT = 10.0  # against the whole embedding


class Borders(NamedTuple):
    """A point gets the code for which its product with the normal, plus the offset, is greatest."""

    excess: float
    """The total variation that is left over what was allowed."""
    normals: Matrix
    """[k, d]."""
    offsets: Matrix
    """[k]."""


def fit_codebook(
    z: Matrix,
    k: int,
    seed: int,
    groups: Ints,
    allowed: float | None = None,
    labels: Matrix | None = None,
    ids: Ints | None = None,
) -> Codebook:
    """Fit at most k codes to the embeddings of some training rows, which are in a random order.

    Args:
        z: The embeddings [n, dim].
        k: The most codes. Few rows get fewer.
        seed: For k-means.
        groups: Each row's group [n].
        allowed: The total variation that two groups' shares of the codes may have. Without it, this is k-means.
        labels: One-hot labels [n, classes], which are 0 where unknown. The codes then keep these above all.
        ids: The people [n] whom the rows belong to.
    """
    z = z[:MAX_ROWS]
    origin = z.mean(axis=0)
    basis, targets = _space(z, origin, None if labels is None else labels[:MAX_ROWS])
    points = ((z - origin) @ basis).astype(np.float32)

    centres = _k_means(points, max(1, min(k, len(points) // (2 * FEW_PEOPLE))), seed)
    offsets = -np.square(centres).sum(axis=1) / 2
    if allowed is not None:
        tried = []
        softnesses = SOFTNESS[:1] if labels is None else SOFTNESS  # labels part clusters too far for sharp borders
        for softness in softnesses:
            tried.append(_balanced(points, targets, centres, groups[:MAX_ROWS], allowed, softness))
            if tried[-1].excess <= TOLERATED:
                break
        _, centres, offsets = min(tried, key=lambda borders: borders.excess)

    read = basis @ centres.T
    people = np.arange(len(z)) if ids is None else ids[:MAX_ROWS]
    return _with_shared_codes(z, read, offsets - origin @ read, people)


def _space(z: Matrix, origin: Matrix, labels: Matrix | None) -> tuple[Floats, Matrix]:
    """Return the basis [dim, d] in which distances are measured, and what the codes should keep of each row.

    With labels, the directions that predict them are stretched.
    """
    basis = np.eye(z.shape[1]) / _spread(z)
    targets = ((z - origin) @ basis).astype(np.float32)
    if labels is None:
        return basis, targets
    is_known = labels.sum(axis=1) > 0
    labels = labels - is_known[:, None] * labels[is_known].mean(axis=0)
    towards = np.linalg.lstsq(z - origin, labels, rcond=1e-4)[0]
    basis = np.hstack([basis, towards * LABEL_WEIGHT / _spread(z @ towards)])
    return basis, np.hstack([targets, labels * LABEL_WEIGHT / _spread(labels)]).astype(np.float32)


def _k_means(points: Matrix, k: int, seed: int) -> Matrix:
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    with threadpool_limits(1), warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return KMeans(k, n_init=1, max_iter=30, random_state=seed).fit(points).cluster_centers_


def _with_shared_codes(z: Matrix, read: Floats, offsets: Floats, ids: Ints) -> Codebook:
    """Keep the codes that several people share, since a code's value is the mean of its rows' embeddings."""
    codes = (z @ read + offsets).argmax(axis=1)
    people = count_people(Categories(codes, ("",) * len(offsets)), ids)
    used = np.flatnonzero(people >= min(FEW_PEOPLE, people.max()))
    codes = (z @ read[:, used] + offsets[used]).argmax(axis=1)
    values = [z[codes == code].mean(axis=0) for code in range(len(used))]
    return Codebook(*(np.ascontiguousarray(part, np.float32) for part in (read[:, used], offsets[used], values)))


def _spread(x: Matrix) -> float:
    return max(float(np.sqrt(x.var(axis=0).sum())), 1e-12)


def _balanced(points: Matrix, targets: Matrix, start: Matrix, groups: Ints, allowed: float, softness: float) -> Borders:
    """Move the borders between the centres `start` [k, d] until the groups share the codes evenly enough."""
    u, t, centres = map(torch.from_numpy, (points, targets, start))
    members = F.normalize(torch.from_numpy(np.unique(groups[groups >= 0])[:, None] == groups).float(), p=1, dim=1)
    temperature = softness * torch.cdist(u, centres).amin(dim=1).square().mean().clamp(min=1e-6)
    # On whitened points, so that a border can turn towards a quiet direction that tells the groups apart.
    variances, axes = torch.linalg.eigh(u.T @ u / len(u))
    whitening = axes * (variances + 1e-4 * variances.max()).clamp(min=1e-12).rsqrt()
    white = u @ whitening
    first = (u @ centres.T - centres.square().sum(dim=1) / 2) / temperature
    turns = torch.zeros_like(centres, requires_grad=True)
    shifts = torch.zeros(len(start), requires_grad=True)
    optimizer = torch.optim.Adam([turns, shifts], LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    for _ in range(STEPS):
        logits = first + torch.addmm(shifts, white, turns.T)
        soft = (logits - logits.detach().amax(dim=1, keepdim=True)).clamp(min=-30).softmax(dim=1)  # no denormals
        # The shares of the hard assignment, with the gradient of the soft one.
        hard = torch.zeros(len(members), len(start)).index_add_(1, soft.argmax(dim=1), members)
        smooth = members @ soft
        excess = (_total_variation(hard + smooth - smooth.detach()) - allowed).relu()
        kept = ((soft.T @ t).square().sum(dim=1) / soft.sum(dim=0)).sum() / t.square().sum()  # of the targets' variance
        optimizer.zero_grad()
        (PENALTY * excess - kept).backward()
        optimizer.step()
        schedule.step()
    normals = centres + temperature * turns @ whitening.T
    offsets = temperature * shifts - centres.square().sum(dim=1) / 2
    return Borders(excess.item(), normals.detach().numpy(), offsets.detach().numpy())


def _total_variation(shares: Tensor) -> Tensor:
    """Return the greatest total variation between two groups, for shares [groups, k]."""
    return (shares[:, None] - shares).abs().sum(dim=2).max() / 2
