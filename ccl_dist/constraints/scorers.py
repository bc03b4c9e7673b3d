"""scikit-learn's classifiers as the solver's scorers: the user's own estimator, or boosted trees."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing
from sklearn.utils.validation import has_fit_parameter

from ccl_dist.core.arrays import Floats, Ints, Matrix, softmax
from ccl_dist.core.errors import UserError, some
from ccl_dist.tables.categories import MISSING
from ccl_dist.tables.features import Category, Columns, Preprocessing, Vector

MAX_TREE_CATEGORIES = 254
TREE_SIZES = {6400: (6, 50), 16_000: (16, 100), np.inf: (31, 80)}
"""For fewer than so many rows to learn from: the leaves of a tree, and the rounds."""


@dataclass(frozen=True)
class Shares:
    """For rows that are all of one class, from which a classifier cannot learn."""

    shares: Floats

    def probabilities(self, x: Any) -> Floats:
        return np.tile(self.shares, (x.shape[0] if hasattr(x, "shape") else len(x), 1))


@dataclass(frozen=True)
class Classifier:
    estimator: Any
    n_classes: int
    positions: Ints | None = None
    """Of the estimator's classes, unless it learnt those positions themselves."""

    def probabilities(self, x: Any) -> Floats:
        if hasattr(self.estimator, "predict_proba"):
            seen = self.estimator.predict_proba(x)
        else:  # margins, which are calibrated later
            margins = self.estimator.decision_function(x)
            seen = softmax(np.stack([0 * margins, margins], axis=1) if margins.ndim == 1 else margins)
        chances = np.zeros((len(seen), self.n_classes))
        chances[:, self.estimator.classes_ if self.positions is None else self.positions] = seen
        return chances


def learn(
    estimator: Any, inputs: Any, weights: Floats | None, rows: Ints, targets: Ints, n_classes: int
) -> Shares | Classifier:
    """An estimator that takes no weights gets each row about as often as its weight says."""
    arguments = {}
    if weights is not None and has_fit_parameter(estimator, "sample_weight"):
        arguments["sample_weight"] = weights[rows] / weights[rows].mean() if len(rows) else None
    elif weights is not None and len(rows):
        drawn = np.searchsorted(weights[rows].cumsum(), (np.arange(len(rows)) + 0.5) * weights[rows].mean())
        rows, targets = rows[drawn], targets[drawn]
    if len(np.unique(targets)) < 2:
        return Shares(np.eye(n_classes)[targets[0]] if len(targets) else np.full(n_classes, 1 / n_classes))
    return Classifier(clone(estimator).fit(_safe_indexing(inputs, rows), targets, **arguments), n_classes)


def with_seed(estimator: Any, seed: int) -> Any:
    """A copy in which every random_state that was left open is fixed."""
    open_keys = [key for key, value in estimator.get_params().items() if key.endswith("random_state") and value is None]
    return clone(estimator).set_params(**dict.fromkeys(open_keys, seed))


def with_class_weights_for(estimator: Any, classes: Sequence[Any] | None) -> Any:
    """A copy that learns the positions of these `classes`. Without any it learns groups, which have no weights."""
    changes = {}
    for key, weights in estimator.get_params().items():
        if key.endswith("class_weight") and isinstance(weights, dict):
            changes[key] = classes and {position: weights.get(each, 1) for position, each in enumerate(classes)}
    return clone(estimator).set_params(**changes)


def is_frozen(estimator: Any) -> bool:
    """Whether `fit` would leave its last step as it is."""
    return is_frozen(estimator[-1]) if isinstance(estimator, Pipeline) else isinstance(estimator, FrozenEstimator)


def thawed(estimator: Any) -> Any:
    """The same kind of estimator, whose last step can learn."""
    if isinstance(estimator, Pipeline):
        return Pipeline([*estimator.steps[:-1], (estimator.steps[-1][0], thawed(estimator[-1]))])
    return thawed(clone(estimator.estimator, safe=False)) if isinstance(estimator, FrozenEstimator) else estimator


def as_scorer(frozen: Any, classes: np.ndarray) -> Classifier:
    if strange := [each for each in frozen.classes_ if each not in classes.tolist()]:
        raise UserError(
            f"The frozen estimator knows the classes {some(strange)}, and y does not. Code y as it learnt.",
            code="other-classes",
        )
    return Classifier(frozen, len(classes), np.searchsorted(classes, frozen.classes_))


def refuse_seen_rows(frozen: Classifier, twin: Any, inputs: Any, labels: Ints, learnt: Ints, judged: Ints) -> None:
    """The `twin` is of the same kind, and was fitted to `learnt`. It shows what having seen a row is worth."""

    def hits(scorer: Any, rows: Ints) -> Floats:
        rows = rows[labels[rows] != MISSING]
        return scorer.probabilities(_safe_indexing(inputs, rows))[np.arange(len(rows)), labels[rows]]

    unseen = hits(twin, judged)
    lead, worth = hits(frozen, judged) - unseen, hits(twin, learnt).mean() - unseen.mean()
    if worth > 0.03 and lead.mean() > max(worth / 2, 3 * lead.std() / np.sqrt(len(lead))):
        raise UserError(
            "The frozen estimator is as sure of these rows as if it had been fitted on them, so they say nothing about "
            "new ones. Pass rows that it has not seen, or the estimator without FrozenEstimator.",
            code="seen-rows",
        )


def boosted_trees(preprocessing: Preprocessing, n_rows: int, seed: int) -> HistGradientBoostingClassifier:
    """For `tree_inputs`. On few rows, scikit-learn's own size of tree learns them by heart."""
    are_categories = []
    for feature in preprocessing.features:
        is_category = isinstance(feature, Category) and feature.width <= MAX_TREE_CATEGORIES
        are_categories += [is_category] * (feature.width if isinstance(feature, Vector) else 1)
    leaves, rounds = next(size for rows, size in TREE_SIZES.items() if n_rows < rows)
    return HistGradientBoostingClassifier(
        learning_rate=0.15,
        max_iter=rounds,
        max_leaf_nodes=leaves,
        min_samples_leaf=5,
        l2_regularization=1.0,
        max_features=0.4,
        categorical_features=are_categories,
        early_stopping=False,
        random_state=seed,
    )


def tree_inputs(columns: Columns) -> Matrix:
    """Trees need no one-hot features and no filled gaps. They take a negative category as unknown."""
    return np.column_stack(columns).astype(np.float32, copy=False)
