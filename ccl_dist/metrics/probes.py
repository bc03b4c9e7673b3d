"""Heads on a frozen embedding. They are fitted on training rows and chosen on validation rows."""

import copy
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ccl_dist.core.arrays import Array, Floats, Ints, Matrix, by_parts, kth_largest, namespace, softmax, unit
from ccl_dist.core.layers import Layers
from ccl_dist.core.machine import thread_limit

PENALTIES = (0.001, 0.01, 0.1, 1.0, 10.0)  # scikit-learn's C, strongest first
NEWTON_FEATURES = 512  # the most features on which a linear probe uses Newton's method
HIDDEN = 512  # the units in the MLP's hidden layer
STEPS_BETWEEN_CHECKS = 20  # a check measures the MLP's log-loss on the validation rows
MAX_CHECKS = 500
PATIENCE = 6  # how many checks may bring no improvement
SOLVED = 1e-3  # a log-loss that ends the search: on separable classes it would keep falling for ever
NEIGHBOURS_VOTING = 20
VOTE_TEMPERATURE = 0.07


class Labelled(NamedTuple):
    """Embeddings with the classes, or the groups, that are to be predicted from them."""

    x: Matrix
    """[n, dim]: the embeddings."""
    y: Ints
    """[n]: the codes of the classes."""


@dataclass(frozen=True)
class Probe:
    """A small classifier: it standardises its input, and applies linear layers and a softmax."""

    mean: Matrix
    scale: Matrix
    layers: Layers
    certificate = None  # every head has this attribute, and only one that keeps to fairness limits fills it

    def probabilities(self, x: Array) -> Array:
        """Return the probabilities [n, classes] of embeddings x [n, dim]."""
        return softmax(by_parts(lambda part: self.layers((part - self.mean) / self.scale), x))

    def answer(self, x: Array) -> tuple[Array, None]:
        """Return the probabilities [n, classes], and None.

        Every head answers with a pair: scores whose highest is the decision, and probabilities if those differ.
        """
        return self.probabilities(x), None

    def balanced(self, y: Ints) -> "Probe":
        """Return the same probe for a world in which the classes of the training labels `y` are equally common."""
        *hidden_biases, class_biases = self.layers.biases
        log_shares = np.log(np.bincount(y, minlength=len(class_biases)).clip(1) / len(y)).astype(np.float32)
        return replace(self, layers=replace(self.layers, biases=(*hidden_biases, class_biases - log_shares)))

    def log_loss(self, data: Labelled, weights: Floats | None = None) -> float:
        chance_of_label = self.probabilities(data.x)[np.arange(len(data.y)), data.y]
        return float(np.average(-np.log(chance_of_label.clip(1e-12)), weights=weights))

    def to_arrays(self) -> dict[str, Matrix]:
        return self.layers.to_arrays(mean=self.mean, scale=self.scale)

    @classmethod
    def from_arrays(cls, arrays: dict[str, Matrix]) -> "Probe":
        return cls(arrays["mean"], arrays["scale"], Layers.from_arrays(arrays))


@dataclass(frozen=True)
class Neighbours:
    """The usual k-NN of self-supervised learning (Wu et al., 2018): the nearest rows vote, each by its cosine."""

    rows: Matrix
    """[n, dim]: the training rows' embeddings at unit length. Because it holds them, this head is never exported."""
    votes: Matrix
    """[n, classes]: each row's one-hot class, times its weight."""

    certificate = None

    @classmethod
    def of(cls, train: Labelled, n_classes: int, weights: Floats | None = None) -> "Neighbours":
        votes = np.eye(n_classes)[train.y]
        if weights is not None:
            votes = votes * weights[:, None]
        return cls(unit(train.x).astype(np.float32), votes.astype(np.float32))

    def probabilities(self, x: Array) -> Array:
        """Return each class's share [n, classes] of the votes for embeddings x [n, dim]."""

        def vote(part: Array) -> Array:
            cosines = unit(part) @ self.rows.T  # [part, training rows]
            is_near = cosines >= kth_largest(cosines, min(NEIGHBOURS_VOTING, len(self.rows)))
            votes = (namespace(x).exp(cosines / VOTE_TEMPERATURE) * is_near) @ self.votes
            return votes / votes.sum(axis=1, keepdims=True)

        return by_parts(vote, x, size=256)

    def answer(self, x: Array) -> tuple[Array, None]:
        """Return the probabilities [n, classes] and None, as `Probe.answer` does."""
        return self.probabilities(x), None

    def to_arrays(self) -> dict[str, Matrix]:
        return vars(self)


def equal_weights(cells: Ints) -> Floats:
    """Return weights [n] of mean 1 under which every cell counts the same, given each row's cell [n]."""
    _, cell_of_row, sizes = np.unique(cells, return_inverse=True, return_counts=True)
    return len(cells) / len(sizes) / sizes[cell_of_row]


def probe_of_shares(dim: int, y: Ints, n_classes: int) -> Probe:
    """Return a probe that gives each class's share of `y`, whatever the input. It is for too few rows to learn from."""
    logits = np.log(np.bincount(y, minlength=n_classes) + 1e-3).astype(np.float32)
    no_weights = np.zeros((dim, n_classes), np.float32)
    layers = Layers((no_weights,), (logits,))
    return Probe(mean=np.zeros(dim, np.float32), scale=np.ones(dim, np.float32), layers=layers)


def standardisation(x: Matrix) -> tuple[Matrix, Matrix]:
    """Return the mean and scale [dim] of x [n, dim].

    The scale is the standard deviation, with a floor, so that a nearly constant feature is not blown up into noise.
    """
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
    """Fit probes on `train`, and return the one with the least log-loss on `val`, which is less noisy than accuracy.

    `kind` is "linear", "mlp", or "auto" for both. Each kind yields ever closer fits, until they stop improving on
    `val`. `row_weights` holds the weights of the rows of `train`, and those of `val`.
    """
    train_weights, val_weights = row_weights
    mean, scale = standardisation(train.x)
    standard = train.x - mean
    standard /= scale
    seen = np.unique(train.y)
    families = ["linear", "mlp"] if kind == "auto" else [kind]
    best = None
    least_loss = np.inf
    for family in families:
        candidates, patience = FAMILIES[family]
        losses: list[float] = []
        for layer_weights, biases in candidates(standard, train.y, train_weights, seed):
            layer_weights[-1], biases[-1] = _for_all_classes(layer_weights[-1], biases[-1], seen, n_classes)
            probe = Probe(mean, scale, Layers(tuple(layer_weights), tuple(biases)))
            loss = probe.log_loss(val, val_weights)
            if best is None or loss < least_loss:
                best = probe
                least_loss = loss
            losses.append(loss)
            tries_since_least = len(losses) - 1 - np.argmin(losses)
            if tries_since_least >= patience or loss < SOLVED:
                break
    assert best is not None
    return best


Candidate = tuple[list[Matrix], list[Matrix]]
"""The weights and the biases of a probe's layers."""


def _linear(x: Matrix, y: Ints, row_weights: Floats | None, seed: int) -> Iterator[Candidate]:
    """Yield logistic regressions at weaker and weaker penalties."""
    from scipy.linalg import LinAlgWarning
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    # An encoder's units are strongly correlated, which Newton's method does not mind. Its cost is their number squared.
    solver = "newton-cholesky" if x.shape[1] <= NEWTON_FEATURES and len(np.unique(y)) == 2 else "lbfgs"
    model = LogisticRegression(solver=solver, warm_start=True, max_iter=200)
    for inverse_penalty in PENALTIES:
        # numpy's and scipy's thread pools take turns here, and on a small problem only get in each other's way.
        with (
            thread_limit(1 if x.size < 50_000_000 else None),
            warnings.catch_warnings(action="ignore", category=ConvergenceWarning),
            warnings.catch_warnings(action="ignore", category=LinAlgWarning),  # it then goes on with L-BFGS
        ):
            with_penalty(model, inverse_penalty).fit(x, y, sample_weight=row_weights)
        yield [model.coef_.T.copy()], [model.intercept_.copy()]


def with_penalty(model: Any, c: float) -> Any:
    """Set a logistic regression's C, and return the model. scikit-learn 1.10 replaces C with its inverse, alpha."""
    if "alpha" in model.get_params():
        return model.set_params(alpha=1 / c)
    return model.set_params(C=c)


def _mlp(x: Matrix, y: Ints, row_weights: Floats | None, seed: int) -> Iterator[Candidate]:
    """Yield the CCL paper's two-layer head (appendix B.5), after more and more steps."""
    from sklearn.neural_network import MLPClassifier

    batch = min(256, len(x))
    model = MLPClassifier((HIDDEN,), alpha=1e-6 * batch, batch_size=batch, learning_rate_init=1e-3, random_state=seed)
    rng = np.random.default_rng(seed)
    classes = np.unique(y)
    for _ in range(MAX_CHECKS):
        rows = rng.permutation(len(x))[: STEPS_BETWEEN_CHECKS * batch]
        sample_weight = None if row_weights is None else row_weights[rows]
        model.partial_fit(x[rows], y[rows], sample_weight=sample_weight, classes=classes)
        yield copy.deepcopy(model.coefs_), copy.deepcopy(model.intercepts_)


FAMILIES = {"linear": (_linear, 1), "mlp": (_mlp, PATIENCE)}
"""For each kind of probe, the function that yields its candidates, and how many may fail to improve in a row."""


def _for_all_classes(weight: Matrix, bias: Matrix, seen: Ints, n_classes: int) -> tuple[Matrix, Matrix]:
    """Widen a last layer, which was fitted on the `seen` classes, so that it has a logit for every class.

    `weight` is [inputs, logits], and `bias` is [logits]. scikit-learn has one logit for two classes, and none for a
    class that it never saw.
    """
    full_weight = np.zeros((len(weight), n_classes), np.float32)
    full_bias = np.full(n_classes, -1e4, np.float32)  # an unseen class gets the probability 0
    full_bias[seen] = 0
    fitted = seen[-len(bias) :]  # all seen classes, or of two the second, while the first keeps the logit 0
    full_weight[:, fitted] = weight
    full_bias[fitted] = bias
    return full_weight, full_bias
