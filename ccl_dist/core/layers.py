"""What follows an encoder, as plain arrays. Each formula takes numpy arrays and torch tensors alike."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from ccl_dist.core.arrays import Array, Ints, Matrix, by_parts, softmax, unit

K_MEANS_ROWS = 20_000
RESTARTS = 20


@dataclass(frozen=True)
class Layers:
    """Linear layers with ReLU between them."""

    weights: tuple[Matrix, ...]
    """Each [in, out]. With none, the input passes through."""
    biases: tuple[Matrix, ...]

    def __call__(self, x: Array) -> Array:
        for i, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            x = (x.clip(min=0) if i else x) @ weight + bias
        return x

    def to_arrays(self, **others: Matrix) -> dict[str, Matrix]:
        """Ready for safetensors, with the `others` of the head that owns these layers."""
        for i, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            others |= {f"weight{i}": weight, f"bias{i}": bias}
        return {name: np.ascontiguousarray(array, np.float32) for name, array in others.items()}

    @classmethod
    def from_arrays(cls, arrays: dict[str, Matrix]) -> "Layers":
        layers = range(sum(name.startswith("bias") for name in arrays))
        return cls(*(tuple(arrays[f"{kind}{i}"] for i in layers) for kind in ("weight", "bias")))


@dataclass(frozen=True)
class Eraser:
    """LEACE (Belrose et al., 2023): the least change to an embedding after which all groups have the same mean.

    No linear probe can then beat a constant. A non-linear one still may.
    """

    mean: Matrix
    """[dim]."""
    read: Matrix
    """[dim, rank]."""
    write: Matrix
    """[rank, dim]."""

    def __call__(self, x: Array) -> Array:
        return x - (x - self.mean) @ self.read @ self.write if len(self.write) else x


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


@dataclass(frozen=True)
class Codebook:
    """Replaces an embedding by one of a few."""

    read: Matrix
    """[dim, codes]."""
    offsets: Matrix
    """[codes]."""
    values: Matrix
    """[codes, dim]."""

    def codes(self, x: Array) -> Array:
        """[n, dim] -> [n]."""
        return by_parts(lambda part: (part @ self.read + self.offsets).argmax(axis=1), x)

    def __call__(self, x: Array) -> Array:
        return self.values[self.codes(x)]


@dataclass(frozen=True)
class ClusterHead:
    """Layers, then a softmax over the cosines to the centres."""

    layers: Layers
    origin: Matrix
    """[d]: the point from which the angles are seen."""
    centres: Matrix
    """[k, d], each of length 1 / temperature."""

    @classmethod
    def of(
        cls, layers: Layers, centres: Matrix | None, x: Matrix, k: int, temperature: float, seed: int
    ) -> "ClusterHead":
        """With no learnt `centres`, k-means finds them among the embeddings x [n, dim]."""
        origin = np.zeros(1, np.float32) if layers.weights else x.mean(axis=0)  # ReLU features all point one way
        if centres is None:
            centres = k_means(layers(k_means_sample(x, seed)) - origin, k, seed)
        return cls(layers, origin, unit(centres) / np.float32(temperature))

    def directions(self, x: Array) -> Array:
        """[n, dim] -> [n, d] unit vectors."""
        return unit(self.layers(x) - self.origin)

    def probabilities(self, x: Array) -> Array:
        """[n, dim] -> [n, k]."""
        return softmax(by_parts(self.directions, x) @ self.centres.T)

    def to_arrays(self) -> dict[str, Matrix]:
        return self.layers.to_arrays(origin=self.origin, centres=self.centres)

    @classmethod
    def from_arrays(cls, arrays: dict[str, Matrix]) -> "ClusterHead":
        return cls(Layers.from_arrays(arrays), arrays["origin"], arrays["centres"])


def k_means_sample(rows: Any, seed: int) -> Any:
    """As many of `rows` as k-means needs, in their order."""
    return rows[np.sort(np.random.default_rng(seed).permutation(len(rows))[:K_MEANS_ROWS])]


def k_means(x: Matrix, k: int, seed: int) -> Matrix:
    """[k, d]: centres for the directions of x [n, d]. The restart with the least inertia wins; no label is seen."""
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    # With more threads the order of the sums varies, and a resumed run would differ. Empty clusters are reported.
    with threadpool_limits(1), warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return unit(KMeans(k, n_init=RESTARTS, random_state=seed).fit(unit(np.nan_to_num(x))).cluster_centers_)
