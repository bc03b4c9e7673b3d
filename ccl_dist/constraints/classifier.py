"""`FairClassifier`: a scikit-learn classifier that keeps to fairness limits. It imports no torch."""

import warnings
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from pydantic import ValidationError
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.utils import Tags, _safe_indexing, get_tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, check_is_fitted, column_or_1d, validate_data

from ccl_dist.constraints.bounds import Annotations, Constraints
from ccl_dist.constraints.solver import crossed_folds, fit_within, refuse_hopeless
from ccl_dist.core.arrays import Floats, Ints, Matrix, softmax
from ccl_dist.core.config import DataConfig, EvalConfig
from ccl_dist.core.errors import UserError, warning
from ccl_dist.core.fields import explain
from ccl_dist.tables.categories import MISSING, Categories
from ccl_dist.tables.checks import DataChecks
from ccl_dist.tables.columns import ColumnUse, InputColumns, Role, read_columns
from ccl_dist.tables.estimators import attributes_of, checked_table, seed_of
from ccl_dist.tables.features import Category, Columns, Preprocessing, Vector, warn_of_drift
from ccl_dist.tables.frames import frame_of, refuse_other_orders, table_of
from ccl_dist.tables.inference import Inference
from ccl_dist.tables.splits import Split, read_ids
from ccl_dist.tables.table import Table
from ccl_dist.tables.targets import Target, read_attributes, read_groups

REMEDY = "Add rows, merge small groups, loosen the limit or lower the confidence."
Attributes = dict[str, Categories]
MAX_TREE_CATEGORIES = 254
TREE_SIZES = {8000: (6, 50), 25_000: (12, 60), np.inf: (31, 80)}
"""For fewer than so many rows: the leaves of a tree, and the rounds."""


class FairClassifier(ClassifierMixin, BaseEstimator):
    """The most accurate classifier whose gaps are within every limit that is set, in the population, at a confidence.

    It is deterministic, and takes no attribute when it predicts. It does act on its own guess of the group.

    Args:
        estimator: Any classifier with `predict_proba` or `decision_function`. Copies of it learn the label and the
            group. By default boosted trees, which take frames with text, dates and gaps.
        max_dp: The largest difference between groups in the share of positive decisions.
        max_eo: That in the true-positive rate **plus** that in the false-positive rate.
        max_eopp: That in the true-positive rate alone.
        min_impact_ratio: The lowest group's share of positive decisions over the highest's.
        confidence: With which all limits hold together. None only meets them on the given rows.
        budget_groups: For several attributes: limit their `intersections`, or `each` on its own.
        random_state: Draws the folds, and seeds the estimator.

    Attributes:
        classes_: Sorted. Of two, the second is the positive one. Of more, each is taken against the rest.
        certificate_: Each limit, its bound and the rows behind it. It prints as a table, and has `to_dict()`.
    """

    __metadata_request__fit = {"sensitive_features": True}  # noqa: RUF012 - scikit-learn's name for a default request

    def __init__(
        self,
        estimator: Any = None,
        max_dp: float | None = None,
        max_eo: float | None = None,
        max_eopp: float | None = None,
        min_impact_ratio: float | None = None,
        confidence: float | None = 0.95,
        budget_groups: Literal["intersections", "each"] = "intersections",
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.estimator = estimator
        self.max_dp = max_dp
        self.max_eo = max_eo
        self.max_eopp = max_eopp
        self.min_impact_ratio = min_impact_ratio
        self.confidence = confidence
        self.budget_groups = budget_groups
        self.random_state = random_state

    def fit(self, X: Any, y: Any, *, sensitive_features: Any = None, ids: Any = None) -> Self:
        """Raises `UserError` if the rows are too few to show the limits, or only a constant keeps to them.

        A row whose label is None or pandas.NA still counts towards dp and the impact ratio. One of unknown group counts
        towards no gap. Rows that share one of `ids` are one piece of evidence. With the default estimator, a
        column of X that has an attribute's name is no input. What `ccl check` would question is a warning.
        """
        constraints, seed = self._constraints(), seed_of(self.random_state)
        labels = self._labels(X, y)
        given = attributes_of(sensitive_features, X, n_rows := len(labels.codes))
        estimator, inputs, columns = self._prepare(X, [] if given is None else list(given), seed)
        check_consistent_length(inputs, labels.codes)
        attributes, limited = self._groups(given, constraints)
        annotations = Annotations(labels, limited, _cluster_ids(ids, X, n_rows))
        groups = next(iter(limited.values()), Categories(np.zeros(n_rows, np.int64), ("all",)))
        DataChecks(columns, np.full(n_rows, Split.TRAIN, np.int8), groups, attributes, {"y": labels}).run().warn()

        refuse_hopeless(constraints, annotations, REMEDY)
        learner, folds = partial(learn, estimator, inputs), crossed_folds(annotations.ids, seed)
        self.head_ = fit_within(constraints, annotations, folds, learner, partial(_safe_indexing, inputs), REMEDY).head
        self.certificate_ = self.head_.certificate
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The decisions, for which the limits hold."""
        decisions = self._answer(X)[0].argmax(axis=1)
        return self.classes_[decisions]

    def predict_proba(self, X: Any) -> Floats:
        """The calibrated chance of each outcome. No limit holds for it: a decision may differ from its likeliest."""
        return self._answer(X)[1]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        if self.estimator is None:
            tags.input_tags.allow_nan = tags.input_tags.string = True
        else:
            tags.input_tags = get_tags(self.estimator).input_tags
        return tags

    def _answer(self, X: Any) -> tuple[Floats, Floats]:
        check_is_fitted(self)
        if self.preprocessing_ is not None:
            columns = self.preprocessing_.read(table_of(checked_table(self, X, reset=False)))
            warn_of_drift(self.preprocessing_, columns)
            X = tree_inputs(columns)
        return self.head_.answer(X)

    def _constraints(self) -> Constraints:
        keys = ("max_dp", "max_eo", "max_eopp", "min_impact_ratio", "confidence", "budget_groups")
        try:
            settings = EvalConfig(**{key: getattr(self, key) for key in keys})
        except ValidationError as error:
            raise UserError(explain(error)) from None
        return Constraints.of(settings)

    def _labels(self, X: Any, y: Any) -> Categories:
        if y is None:
            raise UserError("FairClassifier requires y to be passed, but the target y is None.")
        refuse_other_orders({"X": X, "y": y})
        values = column_or_1d(y.astype(object) if isinstance(y, pd.Series) and y.hasnans else y, warn=True)
        known = ~pd.isna(values) if values.dtype == object else np.ones(len(values), bool)
        given = np.array(values[known].tolist()) if values.dtype == object and not known.all() else values[known]
        check_classification_targets(given)
        self.classes_, codes = np.unique(given, return_inverse=True)
        if len(self.classes_) < 2:
            raise UserError(f"y has one class or none in its {len(values)} sample(s). Give rows of two at least.")
        every = np.full(len(values), MISSING)
        every[known] = codes
        return Categories(every, tuple(map(str, self.classes_)))

    def _prepare(self, X: Any, attributes: list[str], seed: int) -> tuple[Any, Any, InputColumns]:
        """The estimator to copy, the inputs as it takes them, and their columns as the data checks take them."""
        if self.estimator is not None:
            self.preprocessing_ = None
            validate_data(self, X, skip_check_array=True)
            is_indexable = hasattr(X, "shape") or isinstance(X, list)
            X = X.tocsr() if hasattr(X, "tocsr") else X if is_indexable else np.asarray(X)
            return with_seed(self.estimator, seed), X, _readable_columns(X)
        table = table_of(checked_table(self, X, reset=True))
        hidden = {name: ColumnUse(name, Role.SENSITIVE, "an attribute") for name in map(table.find, attributes) if name}
        columns = read_columns(table, DataConfig(), hidden, [], np.ones(len(table), bool))
        self.preprocessing_ = columns.preprocessing
        return boosted_trees(columns.preprocessing, len(table), seed), tree_inputs(columns.values), columns

    def _groups(self, given: pd.DataFrame | None, constraints: Constraints) -> tuple[Attributes, Attributes]:
        """Each attribute on its own, and those that the limits hold for."""
        if not constraints.limits:
            if given is not None:
                text = "FairClassifier has no limit to keep to. Set one, such as max_dp=0.05."
                warnings.warn(warning("no-limit", text), stacklevel=3)
            return {}, {}
        if given is None:
            raise UserError(
                "A limit needs the groups. Pass sensitive_features to fit; in a Pipeline or a search, enable "
                "scikit-learn's metadata routing."
            )
        table = Table.of_frame(given, "sensitive_features")
        targets = [Target(column, column) for column in table.columns]
        limited = attributes = read_attributes(table, targets)
        if self.budget_groups != "each":
            limited = {" & ".join(table.columns): read_groups(table, targets)}
        for name in (name for name, each in limited.items() if len(each.names) < 2):
            raise UserError(f"All rows are in one group of {name!r}, so there is no gap. Check sensitive_features.")
        return attributes, limited


def _readable_columns(X: Any) -> InputColumns:
    """The user's own estimator may take what we cannot read, and leaves nothing out. We check what we can."""
    verdicts = []
    with suppress(UserError):
        frame = X.to_pandas() if hasattr(X, "to_pandas") else X
        table = table_of(frame if isinstance(frame, pd.DataFrame | np.ndarray) else pd.DataFrame())
        inference = Inference(table, np.ones(len(table), bool))
        for column in table.columns:
            with suppress(UserError):
                verdicts.append(inference.verdict(column))
    preprocessing = Preprocessing(features=tuple(each.feature for each in verdicts if each.feature))
    return InputColumns([], preprocessing, [each.values for each in verdicts if each.feature])


def _cluster_ids(ids: Any, X: Any, n_rows: int) -> np.ndarray:
    if ids is None:
        return np.arange(n_rows)
    refuse_other_orders({"X": X, "ids": ids})
    ids = read_ids(Table.of_frame(frame_of({"ids": ids}), "ids"), "ids")
    if len(ids) != n_rows or len(np.unique(ids)) < 2:
        raise UserError(f"ids must have one value for each of the {n_rows:,} rows, and not all the same.")
    return ids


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
