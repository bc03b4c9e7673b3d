"""The head that assigns embeddings to clusters, as plain arrays, and the k-means that starts it."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits
from torch import nn

from ccl_dist.models.layers import Layers, Matrix, in_parts, softmax

K_MEANS_ROWS = 20_000
RESTARTS = 20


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
        cls, projector: nn.Sequential, centres: Matrix | None, x: Matrix, k: int, temperature: float, seed: int
    ) -> "ClusterHead":
        """With no learnt `centres`, k-means finds them among the embeddings x [n, dim]."""
        layers = _fold(projector)
        origin = np.zeros(1, np.float32) if layers.weights else x.mean(axis=0)  # ReLU features all point one way
        if centres is None:
            centres = k_means(layers(sample(x, seed)) - origin, k, seed)
        return cls(layers, origin, unit(centres) / np.float32(temperature))

    def directions(self, x: Matrix) -> Matrix:
        """[n, dim] -> [n, d] unit vectors."""
        return unit(self.layers(x) - self.origin)

    def probabilities(self, x: Matrix) -> NDArray[np.float64]:
        """[n, dim] -> [n, k]."""
        return softmax(np.concatenate([self.directions(part) @ self.centres.T for part in in_parts(x)], dtype=float))

    def to_arrays(self) -> dict[str, Matrix]:
        return self.layers.to_arrays(origin=self.origin, centres=self.centres)

    @classmethod
    def from_arrays(cls, arrays: dict[str, Matrix]) -> "ClusterHead":
        return cls(Layers.from_arrays(arrays), arrays["origin"], arrays["centres"])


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


def _fold(projector: nn.Sequential) -> Layers:
    """A projector at rest, with each BatchNorm merged into the layer before."""
    layers: list[nn.Linear] = []
    for module in projector.eval():
        if isinstance(module, nn.Linear):
            layers.append(module)
        elif isinstance(module, nn.BatchNorm1d | nn.SyncBatchNorm):
            layers[-1] = nn.utils.fuse_linear_bn_eval(layers[-1], module)
    weights = tuple(layer.weight.detach().cpu().numpy().T for layer in layers)
    return Layers(weights, tuple(layer.bias.detach().cpu().numpy() for layer in layers))
