"""Heads on a frozen embedding. They are fitted on training rows and chosen on validation rows."""

import copy
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from ccl_dist.core.arrays import Array, Floats, Ints, Matrix, by_parts, kth_largest, namespace, softmax, unit
from ccl_dist.core.layers import Layers

PENALTIES = (0.001, 0.01, 0.1, 1.0, 10.0)  # scikit-learn's C, strongest first
NEWTON_FEATURES = 512
HIDDEN = 512
MAX_CHECKS = 500
PATIENCE = 6
NEIGHBOURS_VOTING = 20
VOTE_TEMPERATURE = 0.07
SOLVED = 1e-3  # on separable classes the log-loss would keep falling for ever
STEPS_BETWEEN_CHECKS = 20


class Labelled(NamedTuple):
    x: Matrix
    """[n, dim]."""
    y: Ints
    """[n]."""


@dataclass(frozen=True)
class Probe:
    """Standardisation, layers, and a softmax."""

    mean: Matrix
    scale: Matrix
    layers: Layers
    certificate = None

    def probabilities(self, x: Array) -> Array:
        """[n, dim] -> [n, classes]."""
        return softmax(by_parts(lambda part: self.layers((part - self.mean) / self.scale), x))

    def answer(self, x: Array) -> tuple[Array, None]:
        """As a head: the scores. They are the chances too."""
        return self.probabilities(x), None

    def balanced(self, y: Ints) -> "Probe":
        """The same probe for a world in which the classes of `y` are equally common."""
        *hidden, last = self.layers.biases
        log_shares = np.log(np.bincount(y, minlength=len(last)).clip(1) / len(y)).astype(np.float32)
        return replace(self, layers=replace(self.layers, biases=(*hidden, last - log_shares)))

    def log_loss(self, data: Labelled, weights: Floats | None = None) -> float:
        chances = self.probabilities(data.x)[np.arange(len(data.y)), data.y]
        return float(np.average(-np.log(chances.clip(1e-12)), weights=weights))

    def to_arrays(self) -> dict[str, Matrix]:
        return self.layers.to_arrays(mean=self.mean, scale=self.scale)

    @classmethod
    def from_arrays(cls, arrays: dict[str, Matrix]) -> "Probe":
        return cls(arrays["mean"], arrays["scale"], Layers.from_arrays(arrays))


@dataclass(frozen=True)
class Neighbours:
    """The usual k-NN of self-supervised learning (Wu et al., 2018): the nearest rows vote, each by its cosine."""

    rows: Matrix
    """[n, dim]: unit vectors. They are training rows, so this head is never exported."""
    votes: Matrix
    """[n, classes]."""

    certificate = None

    @classmethod
    def of(cls, train: Labelled, n_classes: int, weights: Floats | None = None) -> "Neighbours":
        votes = np.eye(n_classes)[train.y] * (1 if weights is None else weights[:, None])
        return cls(unit(train.x).astype(np.float32), votes.astype(np.float32))

    def probabilities(self, x: Array) -> Array:
        def vote(part: Array) -> Array:
            cosines = unit(part) @ self.rows.T
            is_near = cosines >= kth_largest(cosines, min(NEIGHBOURS_VOTING, len(self.rows)))
            votes = (namespace(x).exp(cosines / VOTE_TEMPERATURE) * is_near) @ self.votes
            return votes / votes.sum(axis=1, keepdims=True)

        return by_parts(vote, x, size=256)

    def answer(self, x: Array) -> tuple[Array, None]:
        return self.probabilities(x), None

    def to_arrays(self) -> dict[str, Matrix]:
        return vars(self)


def equal_weights(cells: Ints) -> Floats:
    """[n]: weights of mean 1, under which every cell counts the same."""
    _, cell, sizes = np.unique(cells, return_inverse=True, return_counts=True)
    return len(cells) / len(sizes) / sizes[cell]


def probe_of_shares(dim: int, y: Ints, n_classes: int) -> Probe:
    """For rows too few to learn from: each class's share, whatever the input."""
    logits = np.log(np.bincount(y, minlength=n_classes) + 1e-3).astype(np.float32)
    layers = Layers((np.zeros((dim, n_classes), np.float32),), (logits,))
    return Probe(np.zeros(dim, np.float32), np.ones(dim, np.float32), layers)


def standardisation(x: Matrix) -> tuple[Matrix, Matrix]:
    """The mean and scale [dim] of x [n, dim]. A unit that is all but dead is not blown up into noise."""
    deviation = x.std(axis=0)
    least = max(0.01 * float(deviation.mean()), 1e-12)
    return x.mean(axis=0, dtype=float).astype(np.float32), np.maximum(deviation, least)


def fit_probe(
    kind: str,
    train: Labelled,
    val: Labelled,
    n_classes: int,
    seed: int = 0,
    row_weights: Sequence[Floats | None] = (None, None),
) -> Probe:
    """The probe of this `kind` with the least validation log-loss, which is less noisy than accuracy.

    `row_weights` are those of `train` and of `val`.
    """
    mean, scale = standardisation(train.x)
    standard = train.x - mean
    standard /= scale
    seen = np.unique(train.y)
    best: list[tuple[float, Probe]] = []
    for family in ["linear", "mlp"] if kind == "auto" else [kind]:
        candidates, patience = FAMILIES[family]
        tried: list[float] = []
        for weights, biases in candidates(standard, train.y, row_weights[0], seed):
            weights[-1], biases[-1] = _for_all_classes(weights[-1], biases[-1], seen, n_classes)
            probe = Probe(mean, scale, Layers(tuple(weights), tuple(biases)))
            tried.append(probe.log_loss(val, row_weights[1]))
            best = [min([*best, (tried[-1], probe)], key=lambda pair: pair[0])]
            if len(tried) - 1 - np.argmin(tried) >= patience or tried[-1] < SOLVED:
                break
    return best[0][1]


Candidate = tuple[list[Matrix], list[Matrix]]


def _linear(x: Matrix, y: Ints, weights: Floats | None, seed: int) -> Iterator[Candidate]:
    """Logistic regression at weaker and weaker penalties."""
    from scipy.linalg import LinAlgWarning
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    # An encoder's units are strongly correlated, which Newton's method does not mind. Its cost is their square.
    solver = "newton-cholesky" if x.shape[1] <= NEWTON_FEATURES and len(np.unique(y)) == 2 else "lbfgs"
    model = LogisticRegression(solver=solver, warm_start=True, max_iter=200)
    for penalty in PENALTIES:
        # numpy's and scipy's thread pools take turns here, and on a small problem only get in each other's way.
        with (
            threadpool_limits(1 if x.size < 50_000_000 else None),
            warnings.catch_warnings(action="ignore", category=ConvergenceWarning),
            warnings.catch_warnings(action="ignore", category=LinAlgWarning),  # it then goes on with L-BFGS
        ):
            with_penalty(model, penalty).fit(x, y, sample_weight=weights)
        yield [model.coef_.T.copy()], [model.intercept_.copy()]


def with_penalty(model: Any, c: float) -> Any:
    """scikit-learn 1.10 replaces a logistic regression's C with its inverse."""
    return model.set_params(**({"alpha": 1 / c} if "alpha" in model.get_params() else {"C": c}))


def _mlp(x: Matrix, y: Ints, weights: Floats | None, seed: int) -> Iterator[Candidate]:
    """The paper's two-layer head (appendix B.5), after more and more steps."""
    from sklearn.neural_network import MLPClassifier

    batch = min(256, len(x))
    model = MLPClassifier((HIDDEN,), alpha=1e-6 * batch, batch_size=batch, learning_rate_init=1e-3, random_state=seed)
    rng, classes = np.random.default_rng(seed), np.unique(y)
    for _ in range(MAX_CHECKS):
        rows = rng.permutation(len(x))[: STEPS_BETWEEN_CHECKS * batch]
        model.partial_fit(x[rows], y[rows], sample_weight=None if weights is None else weights[rows], classes=classes)
        yield copy.deepcopy(model.coefs_), copy.deepcopy(model.intercepts_)


FAMILIES = {"linear": (_linear, 1), "mlp": (_mlp, PATIENCE)}
"""Each kind's candidates, and how many may fail to improve before the search ends."""


def _for_all_classes(weight: Matrix, bias: Matrix, seen: Ints, n_classes: int) -> tuple[Matrix, Matrix]:
    """A logit for every class. scikit-learn has one logit for two classes, and none for an unseen class."""
    full_weight, full_bias = (np.zeros((len(weight), n_classes), np.float32), np.full(n_classes, -1e4, np.float32))
    full_bias[seen] = 0
    fitted = seen[-len(bias) :]
    full_weight[:, fitted], full_bias[fitted] = weight, bias
    return full_weight, full_bias
