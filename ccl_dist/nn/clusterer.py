"""The clusters' centres while they are learnt, and the phases in which that happens.

Pre-training needs no centres. Each round of self-labelling then gives every row a target cluster, which the networks
learn to predict. In the last phase, clustering, the centres train with the networks. They lie among the projections,
which are the projector's outputs. "Features" are the encoder's outputs.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ccl_dist.core.arrays import Ints, Matrix, in_parts, unit
from ccl_dist.core.config import ClusterConfig
from ccl_dist.core.layers import K_MEANS_ROWS, k_means, k_means_sample
from ccl_dist.core.methods import PhaseKind
from ccl_dist.nn import distributed
from ccl_dist.nn.tiles import unit_length
from ccl_dist.nn.weights import frozen

Embed = Callable[[nn.Module, Ints], Matrix]
"""A function that returns a network's output for some rows of the dataset, on rank 0."""
NEIGHBOURS = 10
GRAPH_DIM = 64  # the principal components in which neighbours are sought
ROWS_PER_DIFFUSION_STEP = 40  # of a cluster's rows, so that small clusters do not run into each other
PAIRING_RESTARTS = 200
MIN_ROWS_PER_CLUSTER = 5  # for a group to be clustered on its own


class Clusterer(nn.Module):
    """The learnt centres [k, dim] of the clusters, and the targets of self-labelling."""

    targets: Tensor
    """Each row's cluster in the current round of self-labelling, [rows]."""

    def __init__(self, settings: ClusterConfig, dim: int, groups: Ints, seed: int) -> None:
        """`dim` is the width of a projection, and `groups` [rows] covers the whole dataset."""
        super().__init__()
        self.settings = settings
        self.groups = groups
        self.seed = seed
        self.centres = nn.Parameter(torch.zeros(settings.k or 0, dim))
        self.register_buffer("targets", torch.zeros(len(groups) if settings.self_labelling else 0, dtype=torch.int32))

    def schedule(self) -> list[tuple[float, PhaseKind]]:
        """Return the phases in order, each with the share of the steps at which it begins."""
        start = self.settings.start
        rounds = np.linspace(start / 2, start, self.settings.self_labelling, endpoint=False)
        return [
            (0, PhaseKind.PRETRAINING),
            *((share, PhaseKind.SELF_LABELLING) for share in rounds),
            (start, PhaseKind.CLUSTERING),
        ]

    def placed_centres(self) -> Matrix | None:
        """Return the centres [k, dim], or None while no phase has placed them."""
        return self.centres.detach().cpu().numpy() if self.centres.any() else None

    def begin(self, phase: int, encoder: nn.Module, projector: nn.Module, embed: Embed) -> None:
        """Prepare for the `phase`th entry of the schedule. Every rank calls it.

        A round of self-labelling gets new targets. The first phase that needs the centres places them by k-means.
        """
        _, kind = self.schedule()[phase]
        rows = np.arange(len(self.groups))
        placed = self.placed_centres()
        if kind is PhaseKind.SELF_LABELLING:
            features = embed(encoder, rows)
            targets, centres = distributed.on_main(lambda: self._label(features, projector, self.seed + phase))
            self.targets.copy_(torch.from_numpy(targets))
            self.centres.data.copy_(torch.from_numpy(centres))
        elif kind is PhaseKind.CLUSTERING and placed is None:
            projections = embed(nn.Sequential(encoder, projector), k_means_sample(rows, self.seed))
            centres = distributed.on_main(lambda: k_means(projections, len(self.centres), self.seed))
            self.centres.data.copy_(torch.from_numpy(centres))

    def _label(self, features: Matrix, projector: nn.Module, seed: int) -> tuple[Ints, Matrix]:
        """Return every row's target cluster [rows], and the centres [k, dim], which the first round places."""
        k = len(self.centres)
        centres = self.placed_centres()
        with frozen(projector):
            parts = map(torch.from_numpy, in_parts(features))
            projections = np.concatenate([projector(part.to(self.centres)).cpu().float().numpy() for part in parts])
        if centres is None and self.settings.pair_groups:
            clusters, centres = paired_clusters(features, projections, self.groups, k, seed)
        else:
            if centres is None:
                centres = k_means(k_means_sample(projections, seed), k, seed)
            clusters = (projections @ unit(centres).T).argmax(axis=1)
        return diffused(clusters, features, self.groups, k, seed), centres


def diffused(clusters: Ints, features: Matrix, groups: Ints, k: int, seed: int) -> Ints:
    """Return the clusters [n] after they have spread along the graph of nearest neighbours in features [n, dim].

    k-means cuts straight through dense regions. Diffusion moves the boundaries to where rows are sparse. A large
    group is dealt into random parts with a graph each, so the cost is linear in the rows. No graph links two `groups`
    [n]. A cluster of -1 stays -1.
    """
    result = clusters.copy()
    for group in np.unique(groups[clusters >= 0]):
        members = np.random.default_rng(seed).permutation(np.flatnonzero((groups == group) & (clusters >= 0)))
        n_parts = math.ceil(len(members) / K_MEANS_ROWS)
        for rows in np.array_split(members, n_parts):
            steps = len(rows) // (k * ROWS_PER_DIFFUSION_STEP)
            if not steps:
                continue
            graph = _neighbour_graph(features[rows])
            mass = np.eye(k)[clusters[rows]]  # [rows, k]: how much of each row lies in each cluster
            for _ in range(steps):
                mass = graph @ mass
                mass /= mass.sum(axis=1, keepdims=True)
            result[rows] = mass.argmax(axis=1)
    return result


def paired_clusters(features: Matrix, projections: Matrix, groups: Ints, k: int, seed: int) -> tuple[Ints, Matrix]:
    """Return each row's cluster [n] and the largest group's centres [k, d], for groups that look nothing alike.

    CCL never compares rows of two groups, and equal distributions leave open which cluster of one group goes with
    which of another. Their arrangement settles it: in any group, fours lie near nines and far from zeros. So each
    group is clustered alone by its projections [n, d], and its clusters are numbered to make their similarities in
    features [n, dim] agree with the largest group's. A row whose group is unknown (negative) or tiny gets -1.
    """
    targets = np.full(len(projections), -1)
    group_numbers, sizes = np.unique(groups[groups >= 0], return_counts=True)
    n_large_groups = (sizes >= MIN_ROWS_PER_CLUSTER * k).sum()
    if not n_large_groups:
        return targets, k_means(k_means_sample(projections, seed), k, seed)

    def cluster_alone(rows: Ints) -> tuple[Ints, Matrix, Matrix]:
        """Return these rows' clusters, the centres [k, d], and the cosines [k, k] of the clusters' mean features."""
        centres = k_means(projections[k_means_sample(rows, seed)], k, seed)
        clusters = (projections[rows] @ centres.T).argmax(axis=1)
        members = np.eye(k, dtype=np.float32)[clusters].T
        directions = unit(members @ (features[rows] - features[rows].mean(axis=0)))
        return clusters, centres, directions @ directions.T

    largest, *others = group_numbers[np.argsort(-sizes, kind="stable")][:n_large_groups]
    rows = np.flatnonzero(groups == largest)
    clusters, centres, reference = cluster_alone(rows)
    targets[rows] = clusters
    for group in others:
        rows = np.flatnonzero(groups == group)
        clusters, _, similarities = cluster_alone(rows)
        targets[rows] = best_pairing(similarities, reference, seed)[clusters]
    return targets, centres


def best_pairing(a: Matrix, b: Matrix, seed: int) -> Ints:
    """Return the permutation p [k] under which a[i, j] best agrees with b[p[i], p[j]].

    This is Gromov-Wasserstein matching, for two matrices of similarities [k, k].
    """
    from scipy.optimize import quadratic_assignment

    options = {"maximize": True, "rng": np.random.default_rng(seed)}
    # scipy's default method, FAQ, is faster, but on ten digits it missed the optimum from each of 50 starts.
    tries = (quadratic_assignment(a, b, "2opt", options) for _ in range(PAIRING_RESTARTS))
    return max(tries, key=lambda solution: solution.fun).col_ind


def _neighbour_graph(features: Matrix) -> Any:
    """Return the sparse, symmetric matrix [n, n] that links each row of features [n, dim] to its nearest neighbours."""
    from scipy.sparse import csr_array

    n = len(features)
    sources = np.arange(n).repeat(NEIGHBOURS)
    neighbours = _nearest(features).ravel()
    links = csr_array((np.ones(len(sources)), (sources, neighbours)), shape=(n, n))
    return links + links.T


def _nearest(features: Matrix) -> Ints:
    """Return each row's nearest other rows [n, NEIGHBOURS], by the cosine in the leading principal components."""
    centred = np.nan_to_num(features - features.mean(axis=0))
    leading_axes = np.linalg.eigh(centred.T @ centred).eigenvectors[:, -GRAPH_DIM:]
    x = torch.from_numpy(unit(centred @ leading_axes))
    with_themselves = torch.cat([(part @ x.T).topk(NEIGHBOURS + 1).indices for part in x.split(256)])
    return with_themselves[:, 1:].numpy()


def log_assignments(u: Tensor, centres: Tensor, temperature: float) -> Tensor:
    """Return log p [..., n, k], where p is the softmax over clusters of cos(u, centre) / temperature.

    u is [..., n, d], and the centres are [k, d]. Only directions count, so nothing can raise its confidence by growing.
    """
    return (unit_length(u.to(centres.dtype)) @ unit_length(centres).T / temperature).log_softmax(dim=-1)
