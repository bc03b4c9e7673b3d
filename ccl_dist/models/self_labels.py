"""Clusters as targets for the network that found them. No true label is seen, and each group is treated alone."""

import numpy as np
import torch
from numpy.typing import NDArray

from ccl_dist.models.clusters import K_MEANS_ROWS, k_means, sample, unit
from ccl_dist.models.layers import Matrix

Ints = NDArray[np.int64]

NEIGHBOURS = 10
GRAPH_DIM = 64
ROWS_PER_DIFFUSION_STEP = 40  # of a cluster's rows, so that small clusters do not run into each other
PAIRING_RESTARTS = 200
ROWS_PER_CLUSTER = 5


def diffused(clusters: Ints, features: Matrix, groups: Ints, k: int, seed: int) -> Ints:
    """clusters [n], after they have spread along the graph of nearest neighbours in features [n, dim].

    k-means cuts straight through dense regions. Diffusion moves the boundaries to where rows are sparse. A large
    group is dealt into shards with a graph each, so the cost is linear in the rows. A cluster of -1 stays -1.
    """
    from scipy.sparse import csr_array

    result = clusters.copy()
    for group in np.unique(groups[clusters >= 0]):
        members = np.random.default_rng(seed).permutation(np.flatnonzero((groups == group) & (clusters >= 0)))
        for rows in np.array_split(members, -(-len(members) // K_MEANS_ROWS)):
            if not (steps := len(rows) // (k * ROWS_PER_DIFFUSION_STEP)):
                continue
            links = np.arange(len(rows)).repeat(NEIGHBOURS), _nearest(features[rows]).ravel()
            graph = csr_array((np.ones(len(links[0])), links), (len(rows), len(rows)))
            graph, mass = graph + graph.T, np.eye(k)[clusters[rows]]
            for _ in range(steps):
                mass = graph @ mass
                mass /= mass.sum(axis=1, keepdims=True)
            result[rows] = mass.argmax(axis=1)
    return result


def paired_clusters(features: Matrix, u: Matrix, groups: Ints, k: int, seed: int) -> tuple[Ints, Matrix]:
    """Each row's cluster [n], and the largest group's centres [k, d], for groups that look nothing alike.

    CCL never compares rows of two groups, and equal distributions leave open which cluster of one group goes with
    which of another. Their arrangement settles it: in any group, fours lie near nines and far from zeros. So each
    group is clustered alone in u [n, d], and its clusters are numbered to make their similarities in features
    [n, dim] agree with the largest group's. A row whose group is unknown (negative) or tiny gets -1.
    """
    targets, first = np.full(len(u), -1), None
    codes, sizes = np.unique(groups[groups >= 0], return_counts=True)
    for code in codes[np.argsort(-sizes, kind="stable")][: (sizes >= ROWS_PER_CLUSTER * k).sum()]:
        rows = np.flatnonzero(groups == code)
        centres = k_means(u[sample(rows, seed)], k, seed)
        clusters = (u[rows] @ centres.T).argmax(axis=1)
        directions = unit(np.eye(k, dtype=np.float32)[clusters].T @ (features[rows] - features[rows].mean(axis=0)))
        similarities = directions @ directions.T
        targets[rows] = clusters if first is None else best_pairing(similarities, first[1], seed)[clusters]
        first = first or (centres, similarities)
    return targets, first[0] if first else k_means(sample(u, seed), k, seed)


def best_pairing(a: Matrix, b: Matrix, seed: int) -> Ints:
    """[k]: the permutation p under which a[i, j] best agrees with b[p[i], p[j]], as in Gromov-Wasserstein matching."""
    from scipy.optimize import quadratic_assignment

    options = {"maximize": True, "rng": np.random.default_rng(seed)}
    # scipy's default method, FAQ, is faster, but on ten digits it missed the optimum from each of 50 starts.
    tries = (quadratic_assignment(a, b, "2opt", options) for _ in range(PAIRING_RESTARTS))
    return max(tries, key=lambda found: found.fun).col_ind


def _nearest(features: Matrix) -> Ints:
    """[n, NEIGHBOURS], by the cosine in the leading principal components."""
    centred = np.nan_to_num(features - features.mean(axis=0))
    x = torch.from_numpy(unit(centred @ np.linalg.eigh(centred.T @ centred).eigenvectors[:, -GRAPH_DIM:]))
    return torch.cat([(part @ x.T).topk(NEIGHBOURS + 1).indices[:, 1:] for part in x.split(256)]).numpy()
