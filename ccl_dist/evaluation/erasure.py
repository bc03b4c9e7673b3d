"""LEACE (Belrose et al., 2023): the least change to an embedding after which all groups have the same mean.

No linear probe can then beat a constant. A non-linear one still may.
"""

from dataclasses import dataclass

import numpy as np

from ccl_dist.evaluation.intervals import Ints
from ccl_dist.models.layers import Matrix


@dataclass(frozen=True)
class Eraser:
    """x - (x - mean) @ read @ write."""

    mean: Matrix
    """[dim]."""
    read: Matrix
    """[dim, rank]."""
    write: Matrix
    """[rank, dim]."""

    def __call__(self, x: Matrix) -> Matrix:
        return np.subtract(x, (x - self.mean) @ self.read @ self.write, dtype=np.float32)


def fit_eraser(x: Matrix, groups: Ints) -> Eraser:
    """x [n, dim] and groups [n] are training rows."""
    mean = x.mean(axis=0, dtype=np.float64)
    centred = x - mean
    variances, axes = np.linalg.eigh(centred.T @ centred / len(x))
    real = variances > variances.max() * 1e-10  # the rest is float32's rounding
    scales, axes = np.sqrt(variances[real]), axes[:, real]
    offsets = np.stack([centred[groups == group].mean(axis=0) for group in np.unique(groups)], axis=1)
    directions, strengths, _ = np.linalg.svd((axes / scales).T @ offsets, full_matrices=False)
    directions = directions[:, strengths > 1e-6]
    parts = mean, (axes / scales) @ directions, ((axes * scales) @ directions).T
    return Eraser(*(np.ascontiguousarray(part, np.float32) for part in parts))
