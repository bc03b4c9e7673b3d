"""scikit-learn's classifiers as the solver's scorers: the user's own estimator, or boosted trees.

A scorer is a fitted model of the label or of the group, whose `probabilities(x)` are [n, classes]. Classes and groups
are given by their positions.
"""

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
"""Maps an upper limit on the training rows to the leaves of a tree and the rounds of boosting."""


@dataclass(frozen=True)
class Shares:
    """A scorer with one answer for all rows. It stands in where a classifier has under two classes to learn from."""

    shares: Floats
    """[classes]: the probabilities that every row gets."""

    def probabilities(self, x: Any) -> Floats:
        n_rows = x.shape[0] if hasattr(x, "shape") else len(x)
        return np.tile(self.shares, (n_rows, 1))


@dataclass(frozen=True)
class Classifier:
    """A fitted scikit-learn classifier as a scorer. A class that it never saw gets the probability 0."""

    estimator: Any
    n_classes: int
    positions: Ints | None = None
    """Where the estimator's classes lie among all classes. None means that it was fitted on those positions."""

    def probabilities(self, x: Any) -> Floats:
        if hasattr(self.estimator, "predict_proba"):
            of_seen_classes = self.estimator.predict_proba(x)
        else:  # margins, which are calibrated later
            margins = self.estimator.decision_function(x)
            if margins.ndim == 1:  # two classes have one margin, which is the second's
                margins = np.stack([0 * margins, margins], axis=1)
            of_seen_classes = softmax(margins)
        positions = self.estimator.classes_ if self.positions is None else self.positions
        chances = np.zeros((len(of_seen_classes), self.n_classes))
        chances[:, positions] = of_seen_classes
        return chances


def learn(
    estimator: Any, inputs: Any, weights: Floats | None, rows: Ints, targets: Ints, n_classes: int
) -> Shares | Classifier:
    """Fit a copy of `estimator` on some `rows` of the inputs, with their `targets`. `weights` covers all rows.

    An estimator that takes no weights gets each row about as often as its weight says.
    """
    if not len(rows):
        return Shares(np.full(n_classes, 1 / n_classes))
    arguments = {}
    if weights is not None and has_fit_parameter(estimator, "sample_weight"):
        arguments["sample_weight"] = weights[rows] / weights[rows].mean()
    elif weights is not None:
        # Systematic resampling: lay the weights end to end, and take the row that lies under each of n even steps.
        even_steps = (np.arange(len(rows)) + 0.5) * weights[rows].mean()
        drawn = np.searchsorted(weights[rows].cumsum(), even_steps)
        rows = rows[drawn]
        targets = targets[drawn]
    if len(np.unique(targets)) < 2:
        return Shares(np.eye(n_classes)[targets[0]])
    fitted = clone(estimator).fit(_safe_indexing(inputs, rows), targets, **arguments)
    return Classifier(fitted, n_classes)


def with_seed(estimator: Any, seed: int) -> Any:
    """Return a copy in which every random_state that was left open is fixed."""
    open_keys = [key for key, value in estimator.get_params().items() if key.endswith("random_state") and value is None]
    return clone(estimator).set_params(**dict.fromkeys(open_keys, seed))


def with_class_weights_for(estimator: Any, classes: Sequence[Any] | None) -> Any:
    """Return a copy whose class weights are keyed by position in `classes`, since it is fitted on those positions.

    Without `classes` the copy will learn the groups, so its class weights are dropped.
    """
    changes = {}
    for key, weights in estimator.get_params().items():
        if key.endswith("class_weight") and isinstance(weights, dict):
            by_position = {position: weights.get(name, 1) for position, name in enumerate(classes or ())}
            changes[key] = by_position or None
    return clone(estimator).set_params(**changes)


def is_frozen(estimator: Any) -> bool:
    """Return whether `fit` would leave the estimator, or the last step of a pipeline, as it is."""
    if isinstance(estimator, Pipeline):
        return is_frozen(estimator[-1])
    return isinstance(estimator, FrozenEstimator)


def thawed(estimator: Any) -> Any:
    """Return the same kind of estimator, with a last step that is not frozen."""
    if isinstance(estimator, Pipeline):
        *first_steps, (name, last_step) = estimator.steps
        return Pipeline([*first_steps, (name, thawed(last_step))])
    if isinstance(estimator, FrozenEstimator):
        return thawed(clone(estimator.estimator, safe=False))
    return estimator


def as_scorer(frozen: Any, classes: np.ndarray) -> Classifier:
    """Wrap a frozen estimator as a scorer of the sorted `classes`, which must include its own."""
    strange = [name for name in frozen.classes_ if name not in classes.tolist()]
    if strange:
        raise UserError(
            f"The frozen estimator knows the classes {some(strange)}, and y does not. Code y as it learnt.",
            code="other-classes",
        )
    return Classifier(frozen, len(classes), np.searchsorted(classes, frozen.classes_))


def refuse_seen_rows(
    frozen: Classifier, twin: Any, inputs: Any, labels: Ints, *, training: Ints, certification: Ints
) -> None:
    """Raise if the frozen estimator seems to have been fitted on the certification rows.

    The `twin` is of the same kind, and was fitted on the training rows. It shows how much surer such an estimator is of
    rows that it has seen. `labels` [n] covers all rows of the `inputs`, and `training` and `certification` are
    positions among those.
    """

    def chance_of_label(scorer: Any, rows: Ints) -> Floats:
        rows = rows[labels[rows] != MISSING]
        return scorer.probabilities(_safe_indexing(inputs, rows))[np.arange(len(rows)), labels[rows]]

    twin_on_unseen = chance_of_label(twin, certification)
    lead = chance_of_label(frozen, certification) - twin_on_unseen  # [rows]: how much surer the frozen one is
    lead_from_seeing = chance_of_label(twin, training).mean() - twin_on_unseen.mean()
    # Seeing must matter. The lead must then be over half of what seeing gives, and over three standard errors.
    if lead_from_seeing > 0.03 and lead.mean() > max(lead_from_seeing / 2, 3 * lead.std() / np.sqrt(len(lead))):
        raise UserError(
            "The frozen estimator is as sure of these rows as if it had been fitted on them, so they say nothing about "
            "new ones. Pass rows that it has not seen, or the estimator without FrozenEstimator.",
            code="seen-rows",
        )


def boosted_trees(preprocessing: Preprocessing, n_rows: int, seed: int) -> HistGradientBoostingClassifier:
    """Build the default estimator, which takes `tree_inputs`.

    Its trees are smaller for fewer rows, which trees of scikit-learn's default size would learn by heart.
    """
    are_categories = []
    for feature in preprocessing.features:
        is_category = isinstance(feature, Category) and feature.width <= MAX_TREE_CATEGORIES
        n_columns = feature.width if isinstance(feature, Vector) else 1
        are_categories += [is_category] * n_columns
    leaves, rounds = next(size for row_limit, size in TREE_SIZES.items() if n_rows < row_limit)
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
    """Stack parsed columns into a matrix [n, features] for `boosted_trees`.

    Trees need no one-hot features and no filled gaps. They take a negative category as unknown.
    """
    return np.column_stack(columns).astype(np.float32, copy=False)
