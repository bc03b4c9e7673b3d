"""The head that assigns embeddings to clusters, as plain arrays, and the k-means that starts it."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits
from torch import nn

Matrix = NDArray[np.float32]

K_MEANS_ROWS = 20_000
RESTARTS = 20


@dataclass(frozen=True)
class ClusterHead:
    """Linear layers with ReLU between them, then a softmax over the cosines to the centres."""

    weights: tuple[Matrix, ...]
    biases: tuple[Matrix, ...]
    origin: Matrix
    """[d]: the point from which the angles are seen."""
    centres: Matrix
    """[k, d], each of length 1 / temperature."""

    @classmethod
    def of(
        cls, projector: nn.Sequential, centres: Matrix | None, x: Matrix, k: int, temperature: float, seed: int
    ) -> "ClusterHead":
        """With no learnt `centres`, k-means finds them among the embeddings x [n, dim]."""
        weights, biases = _fold(projector)
        origin = np.zeros(1, np.float32) if weights else x.mean(axis=0)  # ReLU features all point one way
        if centres is None:
            centres = k_means(cls(weights, biases, origin, origin).directions(sample(x, seed)), k, seed)
        return cls(weights, biases, origin, unit(centres) / np.float32(temperature))

    def directions(self, x: Matrix) -> Matrix:
        """[n, dim] -> [n, d] unit vectors."""
        for i, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            x = (np.maximum(x, 0) if i else x) @ weight + bias
        return unit(x - self.origin)

    def probabilities(self, x: Matrix) -> NDArray[np.float64]:
        """[n, dim] -> [n, k]."""
        from scipy.special import softmax

        parts = (self.directions(x[start : start + 8192]) @ self.centres.T for start in range(0, len(x), 8192))
        return softmax(np.concatenate(list(parts), dtype=float), axis=1)

    def to_arrays(self) -> dict[str, Matrix]:
        arrays = {"origin": self.origin, "centres": self.centres}
        for i, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            arrays |= {f"weight{i}": weight, f"bias{i}": bias}
        return {name: np.ascontiguousarray(array, np.float32) for name, array in arrays.items()}

    @classmethod
    def from_arrays(cls, arrays: dict[str, Matrix]) -> "ClusterHead":
        layers = range(len(arrays) // 2 - 1)
        weights, biases = (tuple(arrays[f"{kind}{i}"] for i in layers) for kind in ("weight", "bias"))
        return cls(weights, biases, arrays["origin"], arrays["centres"])


def sample(rows: Any, seed: int) -> Any:
    """As many of `rows` as k-means needs, in their order."""
    return rows[np.sort(np.random.default_rng(seed).permutation(len(rows))[:K_MEANS_ROWS])]


def k_means(x: Matrix, k: int, seed: int) -> Matrix:
    """[k, d]: centres for the directions of x [n, d]. The restart with the least inertia wins; no label is seen."""
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    # With more threads the order of the sums varies, and a resumed run would differ. Empty clusters are reported.
    with threadpool_limits(1), warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return unit(KMeans(k, n_init=RESTARTS, random_state=seed).fit(unit(np.nan_to_num(x))).cluster_centers_)


def unit(x: Matrix) -> Matrix:
    return x / np.linalg.norm(x, axis=1, keepdims=True).clip(1e-12)


def _fold(projector: nn.Sequential) -> tuple[tuple[Matrix, ...], tuple[Matrix, ...]]:
    """The weights [in, out] and biases of a projector at rest, with each BatchNorm merged into the layer before."""
    layers: list[nn.Linear] = []
    for module in projector.eval():
        if isinstance(module, nn.Linear):
            layers.append(module)
        elif isinstance(module, nn.BatchNorm1d):
            layers[-1] = nn.utils.fuse_linear_bn_eval(layers[-1], module)
    weights = tuple(layer.weight.detach().cpu().numpy().T for layer in layers)
    return weights, tuple(layer.bias.detach().cpu().numpy() for layer in layers)
