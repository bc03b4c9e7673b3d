"""Learn a few codes for embeddings, which keep much of them and which the groups share evenly.

k-means gives the start. The borders between its clusters then move, by the gradient of a soft assignment, to even out
the groups' shares of the codes. How far two groups' shares differ is measured by their total variation, which is half
the sum of the absolute differences. Nothing here guarantees that it ends within what is allowed.

A "point" is an embedding [dim] that has been centred and mapped into the space [d] in which distances are measured.
"""

import warnings
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ccl_dist.core.arrays import Floats, Ints, Matrix
from ccl_dist.core.layers import Codebook
from ccl_dist.core.machine import thread_limit
from ccl_dist.tables.categories import FEW_PEOPLE, Categories, count_people

MAX_ROWS = 20_000
STEPS = 100
LEARNING_RATE = 0.3
SOFTNESS = (0.1, 1.0, 10.0)  # temperatures, in mean squared distances to the nearest centre
TOLERATED = 0.02  # of total variation, over what is allowed
PENALTY = 6.0  # the weight of the excess variation, against the share of the variance that the codes keep
LABEL_WEIGHT = 10.0  # against the whole embedding


class Borders(NamedTuple):
    """The linear borders between k codes. A point gets the code with the highest score, point . normal + offset."""

    excess: float
    """How far the total variation lay above what was allowed, when the last step of fitting began."""
    normals: Matrix
    """The weights of each code's score, [k, d]."""
    offsets: Matrix
    """The bias of each code's score, [k]."""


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
        groups: Each row's group [n], which is negative if it is not known.
        allowed: The total variation that two groups' shares of the codes may have. Without it, this is k-means.
        labels: One-hot labels [n, classes], which are 0 where unknown. The codes then keep these above all.
        ids: A number [n] for the person whom each row is about. Without them, each row is another person.
    """
    z = z[:MAX_ROWS]
    origin = z.mean(axis=0)
    basis, targets = _basis_and_targets(z, origin, None if labels is None else labels[:MAX_ROWS])
    points = ((z - origin) @ basis).astype(np.float32)

    n_codes = max(1, min(k, len(points) // (2 * FEW_PEOPLE)))
    centres = _k_means(points, n_codes, seed)
    # With these normals and offsets, the code with the highest score is that of the nearest centre.
    normals = centres
    offsets = -np.square(centres).sum(axis=1) / 2
    if allowed is not None:
        tried = []
        softnesses = SOFTNESS[:1] if labels is None else SOFTNESS  # labels part clusters too far for sharp borders
        for softness in softnesses:
            tried.append(_balanced(points, targets, centres, groups[:MAX_ROWS], allowed, softness))
            if tried[-1].excess <= TOLERATED:
                break
        _, normals, offsets = min(tried, key=lambda borders: borders.excess)

    weights = basis @ normals.T  # [dim, codes]: they score embeddings, whereas the normals score points
    biases = offsets - origin @ weights
    people = np.arange(len(z)) if ids is None else ids[:MAX_ROWS]
    return _with_shared_codes(z, weights, biases, people)


def _basis_and_targets(z: Matrix, origin: Matrix, labels: Matrix | None) -> tuple[Floats, Matrix]:
    """Return the basis [dim, d] that maps centred embeddings to points, and the targets [n, d] that codes should keep.

    Without labels, both points and targets are the embeddings, centred and scaled. With labels [n, classes], a point
    gains its linear prediction of the labels as further coordinates, and a target gains the labels themselves.
    """
    basis = np.eye(z.shape[1]) / _spread(z)
    targets = ((z - origin) @ basis).astype(np.float32)
    if labels is None:
        return basis, targets
    is_known = labels.sum(axis=1) > 0
    labels = labels - is_known[:, None] * labels[is_known].mean(axis=0)  # centred, and still 0 where unknown
    regression = np.linalg.lstsq(z - origin, labels, rcond=1e-4)[0]
    basis = np.hstack([basis, regression * LABEL_WEIGHT / _spread(z @ regression)])
    return basis, np.hstack([targets, labels * LABEL_WEIGHT / _spread(labels)]).astype(np.float32)


def _k_means(points: Matrix, k: int, seed: int) -> Matrix:
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    with thread_limit(1), warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return KMeans(k, n_init=1, max_iter=30, random_state=seed).fit(points).cluster_centers_


def _with_shared_codes(z: Matrix, weights: Floats, biases: Floats, ids: Ints) -> Codebook:
    """Return the codebook of those codes that several people share. Rows of the other codes take their next best.

    A code's value is the mean of its rows' embeddings, so a rare code would give a person's embedding away.
    `weights` [dim, codes] and `biases` [codes] score the embeddings z [n, dim], and `ids` [n] number the people.
    """
    codes = (z @ weights + biases).argmax(axis=1)
    blank_names = ("",) * len(biases)
    people_per_code = count_people(Categories(codes, blank_names), ids)
    used = np.flatnonzero(people_per_code >= min(FEW_PEOPLE, people_per_code.max()))
    codes = (z @ weights[:, used] + biases[used]).argmax(axis=1)
    values = [z[codes == code].mean(axis=0) for code in range(len(used))]
    return Codebook(*(np.ascontiguousarray(part, np.float32) for part in (weights[:, used], biases[used], values)))


def _spread(x: Matrix) -> float:
    """Return the root mean squared distance of the rows of x from their mean."""
    return max(float(np.sqrt(x.var(axis=0).sum())), 1e-12)


def _balanced(points: Matrix, targets: Matrix, start: Matrix, groups: Ints, allowed: float, softness: float) -> Borders:
    """Move the borders between the centres `start` [k, d], so that the groups share the codes more evenly.

    It always takes `STEPS` steps of Adam. They raise the share of the variance of the `targets` [n, d] that the codes
    keep, and penalise any total variation above `allowed`. The result's `excess` tells how much of that is left.
    `points` [n, d] and the targets are centred. `softness` sets the soft assignment's temperature: see `SOFTNESS`.
    """
    x = torch.from_numpy(points)
    to_keep = torch.from_numpy(targets)
    centres = torch.from_numpy(start)
    is_member = np.unique(groups[groups >= 0])[:, None] == groups  # [groups, n]
    member_weights = F.normalize(torch.from_numpy(is_member).float(), p=1, dim=1)  # 1 / the group's size, or 0
    temperature = softness * torch.cdist(x, centres).amin(dim=1).square().mean().clamp(min=1e-6)

    # What is learnt is a change to each code's logit: a turn of its normal, and a shift of its offset. The turn acts on
    # whitened points, so that a border can turn towards a direction of little variance that tells the groups apart.
    variances, axes = torch.linalg.eigh(x.T @ x / len(x))
    whitening = axes * (variances + 1e-4 * variances.max()).clamp(min=1e-12).rsqrt()
    whitened = x @ whitening
    k_means_logits = (x @ centres.T - centres.square().sum(dim=1) / 2) / temperature  # [n, k], highest where nearest
    turns = torch.zeros_like(centres, requires_grad=True)
    shifts = torch.zeros(len(start), requires_grad=True)
    optimizer = torch.optim.Adam([turns, shifts], LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    for _ in range(STEPS):
        logits = k_means_logits + torch.addmm(shifts, whitened, turns.T)
        below_best = logits - logits.detach().amax(dim=1, keepdim=True)
        assignments = below_best.clamp(min=-30).softmax(dim=1)  # [n, k]. The clamp avoids slow, denormal numbers.

        # Each group's shares of the codes [groups, k]: the value counts each row's best code, and the gradient is soft.
        best_codes = assignments.argmax(dim=1)
        counted_shares = torch.zeros(len(member_weights), len(start)).index_add_(1, best_codes, member_weights)
        soft_shares = member_weights @ assignments
        shares = counted_shares + soft_shares - soft_shares.detach()
        excess = (_total_variation(shares) - allowed).relu()

        # A code's mean target explains |the sum of its rows' targets|^2 / the number of its rows.
        explained_by_code = (assignments.T @ to_keep).square().sum(dim=1) / assignments.sum(dim=0)
        share_kept = explained_by_code.sum() / to_keep.square().sum()
        optimizer.zero_grad()
        (PENALTY * excess - share_kept).backward()
        optimizer.step()
        schedule.step()

    # The logits times the temperature, written as scores of the points themselves.
    normals = centres + temperature * turns @ whitening.T
    offsets = temperature * shifts - centres.square().sum(dim=1) / 2
    return Borders(excess.item(), normals.detach().numpy(), offsets.detach().numpy())


def _total_variation(shares: Tensor) -> Tensor:
    """Return the greatest total variation between two groups, for shares [groups, k]."""
    return (shares[:, None] - shares).abs().sum(dim=2).max() / 2
