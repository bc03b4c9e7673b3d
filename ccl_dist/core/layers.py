"""The layers that follow an encoder, held as plain arrays. Each takes numpy arrays and torch tensors alike."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from ccl_dist.core.arrays import Array, Ints, Matrix, by_parts, softmax, unit
from ccl_dist.core.machine import thread_limit

K_MEANS_ROWS = 20_000
RESTARTS = 20


@dataclass(frozen=True)
class Layers:
    """A stack of linear layers with ReLU between them. With no layers, the input passes through."""

    weights: tuple[Matrix, ...]
    """The weights of each layer, [in, out]."""
    biases: tuple[Matrix, ...]
    """The biases of each layer, [out]."""

    def __call__(self, x: Array) -> Array:
        for i, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            if i > 0:
                x = x.clip(min=0)
            x = x @ weight + bias
        return x

    def to_arrays(self, **others: Matrix) -> dict[str, Matrix]:
        """Return the arrays "weight0", "bias0" and so on, as the contiguous float32 that safetensors stores.

        `others` are further arrays, by name, that are to be stored beside them.
        """
        for i, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            others |= {f"weight{i}": weight, f"bias{i}": bias}
        return {name: np.ascontiguousarray(array, np.float32) for name, array in others.items()}

    @classmethod
    def from_arrays(cls, arrays: dict[str, Matrix]) -> "Layers":
        depth = sum(name.startswith("bias") for name in arrays)
        weights = tuple(arrays[f"weight{i}"] for i in range(depth))
        biases = tuple(arrays[f"bias{i}"] for i in range(depth))
        return cls(weights, biases)


@dataclass(frozen=True)
class Eraser:
    """Least-squares concept erasure, or LEACE (Belrose et al., 2023).

    It is the least change to an embedding after which all groups have the same mean. No linear probe can then beat a
    constant. A non-linear one still may.
    """

    mean: Matrix
    """The mean of the training embeddings, [dim]."""
    read: Matrix
    """[dim, rank]. It measures a centred embedding along the directions in which the groups' means differ."""
    write: Matrix
    """[rank, dim]. It maps those measurements back to the part of the embedding that is subtracted."""

    def __call__(self, x: Array) -> Array:
        """Return the embeddings x [n, dim] with the groups' means made equal."""
        if len(self.write) == 0:  # they were equal already
            return x
        return x - (x - self.mean) @ self.read @ self.write


def fit_eraser(x: Matrix, groups: Ints) -> Eraser:
    """Fit an `Eraser` to the training rows' embeddings x [n, dim] and groups [n]."""
    mean = x.mean(axis=0, dtype=np.float64)
    centred = x - mean
    covariance = centred.T @ centred / len(x)
    variances, axes = np.linalg.eigh(covariance)
    is_kept = variances > variances.max() * 1e-10  # the rest is float32's rounding
    scales = np.sqrt(variances[is_kept])
    axes = axes[:, is_kept]  # [dim, kept]
    whiten = axes / scales  # `centred @ whiten` has the identity as its covariance
    unwhiten = axes * scales  # its transpose maps back

    # What is erased is the span of the groups' means [dim, groups], in the whitened space.
    group_means = np.stack([centred[groups == group].mean(axis=0) for group in np.unique(groups)], axis=1)
    directions, singular_values, _ = np.linalg.svd(whiten.T @ group_means, full_matrices=False)
    directions = directions[:, singular_values > 1e-6]  # [kept, rank]: an orthonormal basis of that span
    return Eraser(
        mean=np.ascontiguousarray(mean, np.float32),
        read=np.ascontiguousarray(whiten @ directions, np.float32),
        write=np.ascontiguousarray((unwhiten @ directions).T, np.float32),
    )


@dataclass(frozen=True)
class Codebook:
    """Replaces each embedding by one of a few fixed values: that of the code with the highest linear score."""

    read: Matrix
    """The weights of the codes' scores, [dim, codes]."""
    offsets: Matrix
    """The biases of the codes' scores, [codes]."""
    values: Matrix
    """The embedding that stands for each code, [codes, dim]."""

    def codes(self, x: Array) -> Array:
        """Return the code [n] of each embedding in x [n, dim]."""
        return by_parts(lambda part: (part @ self.read + self.offsets).argmax(axis=1), x)

    def __call__(self, x: Array) -> Array:
        return self.values[self.codes(x)]


@dataclass(frozen=True)
class ClusterHead:
    """Assigns embeddings to clusters: it applies its layers, and takes a softmax over the cosines to the centres.

    The layers map an embedding's `dim` dimensions to `d`, and there are `k` clusters.
    """

    layers: Layers
    origin: Matrix
    """The point that is subtracted before the cosines are taken: [d], or a single 0."""
    centres: Matrix
    """The clusters' centres [k, d], each of length 1 / temperature."""

    @classmethod
    def of(
        cls, layers: Layers, centres: Matrix | None, x: Matrix, k: int, temperature: float, seed: int
    ) -> "ClusterHead":
        """Build the head from learnt `centres`, or else from those that k-means finds for the embeddings x [n, dim]."""
        # Without layers, the features may come from a ReLU and all point one way, so they are centred.
        origin = np.zeros(1, np.float32) if layers.weights else x.mean(axis=0)
        if centres is None:
            centres = k_means(layers(k_means_sample(x, seed)) - origin, k, seed)
        return cls(layers, origin, unit(centres) / np.float32(temperature))

    def directions(self, x: Array) -> Array:
        """Map embeddings x [n, dim] to unit vectors [n, d] in the space of the centres."""
        return unit(self.layers(x) - self.origin)

    def probabilities(self, x: Array) -> Array:
        """Return the soft assignments [n, k] of the embeddings x [n, dim]."""
        return softmax(by_parts(self.directions, x) @ self.centres.T)

    def to_arrays(self) -> dict[str, Matrix]:
        return self.layers.to_arrays(origin=self.origin, centres=self.centres)

    @classmethod
    def from_arrays(cls, arrays: dict[str, Matrix]) -> "ClusterHead":
        return cls(Layers.from_arrays(arrays), arrays["origin"], arrays["centres"])


def k_means_sample(rows: Any, seed: int) -> Any:
    """Draw at most `K_MEANS_ROWS` of `rows`, and keep them in their order. They may be vectors, or rows' positions."""
    drawn = np.random.default_rng(seed).permutation(len(rows))[:K_MEANS_ROWS]
    return rows[np.sort(drawn)]


def k_means(x: Matrix, k: int, seed: int) -> Matrix:
    """Return unit centres [k, d] for the directions of x [n, d].

    The restart with the least inertia wins, so no label plays a part.
    """
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    # With more threads the order of the sums varies, and a resumed run would differ. Empty clusters are reported.
    with thread_limit(1), warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        directions = unit(np.nan_to_num(x))
        fitted = KMeans(k, n_init=RESTARTS, random_state=seed).fit(directions)
        return unit(fitted.cluster_centers_)
