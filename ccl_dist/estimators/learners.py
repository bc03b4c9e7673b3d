"""scikit-learn classifiers as the scorers of a budget."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.utils import _safe_indexing

from ccl_dist.data.tables.features import Category, Columns, Preprocessing, Vector
from ccl_dist.evaluation.intervals import Floats, Ints
from ccl_dist.models.layers import Matrix, softmax

MAX_TREE_CATEGORIES = 254
TREE_SIZES = {8000: (6, 50), 25_000: (12, 60), np.inf: (31, 80)}
"""For fewer than so many rows: the leaves of a tree, and the rounds."""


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

    def probabilities(self, x: Any) -> Floats:
        if hasattr(self.estimator, "predict_proba"):
            seen = self.estimator.predict_proba(x)
        else:  # margins, which are calibrated later
            margins = self.estimator.decision_function(x)
            seen = softmax(np.stack([0 * margins, margins], axis=1) if margins.ndim == 1 else margins)
        chances = np.zeros((len(seen), self.n_classes))
        chances[:, self.estimator.classes_] = seen
        return chances


def learn(estimator: Any, inputs: Any, rows: Ints, targets: Ints, n_classes: int) -> Shares | Classifier:
    if len(np.unique(targets)) < 2:
        return Shares(np.eye(n_classes)[targets[0]] if len(targets) else np.full(n_classes, 1 / n_classes))
    return Classifier(clone(estimator).fit(_safe_indexing(inputs, rows), targets), n_classes)


def with_seed(estimator: Any, seed: int) -> Any:
    """A copy in which every random_state that was left open is fixed."""
    open_keys = [key for key, value in estimator.get_params().items() if key.endswith("random_state") and value is None]
    return clone(estimator).set_params(**dict.fromkeys(open_keys, seed))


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
