"""`FairClassifier`: a scikit-learn classifier that keeps to fairness limits. It imports no torch."""

import warnings
from functools import partial
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from pydantic import ValidationError
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags, _safe_indexing, get_tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, check_is_fitted, column_or_1d, validate_data

from ccl_dist.budgets.certified import crossed_folds, fit_within, refuse_hopeless
from ccl_dist.budgets.limits import Budget, People
from ccl_dist.config import DataConfig, EvalConfig
from ccl_dist.config.loading import explain
from ccl_dist.data.arrays import frame_of, refuse_other_orders, table_of
from ccl_dist.data.columns import ColumnUse, Role, fit_columns
from ccl_dist.data.splits import read_ids
from ccl_dist.data.tables.categories import MISSING, Categories
from ccl_dist.data.tables.drift import warn_of_drift
from ccl_dist.data.tables.table import Table
from ccl_dist.data.tables.targets import Target, read_attributes, read_groups
from ccl_dist.errors import UserError, some
from ccl_dist.estimators import learners
from ccl_dist.estimators.arguments import attributes_of, checked_table, seed_of
from ccl_dist.evaluation.intervals import Floats

REMEDY = "Add rows, merge small groups, loosen the limit or lower the confidence."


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
        column of X that has an attribute's name is no input.
        """
        budget, seed = self._budget(), seed_of(self.random_state)
        labels = self._labels(X, y)
        attributes = attributes_of(sensitive_features, X, len(labels.codes))
        estimator, inputs = self._prepare(X, [] if attributes is None else list(attributes), seed)
        check_consistent_length(inputs, labels.codes)
        people = People(labels, self._groups(attributes, budget), _units(ids, X, len(labels.codes)))

        refuse_hopeless(budget, people, REMEDY)
        learn, folds = partial(learners.learn, estimator, inputs), crossed_folds(people.units, seed)
        self.head_ = fit_within(budget, people, folds, learn, partial(_safe_indexing, inputs), REMEDY).head
        self.certificate_ = self.head_.certificate
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The decisions, for which the limits hold."""
        decisions = self._outcome_and_scores(X)[1].argmax(axis=1)
        return self.classes_[decisions]

    def predict_proba(self, X: Any) -> Floats:
        """The calibrated chance of each outcome. No limit holds for it: a decision may differ from its likeliest."""
        return self._outcome_and_scores(X)[0]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        if self.estimator is None:
            tags.input_tags.allow_nan = tags.input_tags.string = True
        else:
            tags.input_tags = get_tags(self.estimator).input_tags
        return tags

    def _outcome_and_scores(self, X: Any) -> tuple[Floats, Floats]:
        check_is_fitted(self)
        if self.preprocessing_ is not None:
            columns = self.preprocessing_.read(table_of(checked_table(self, X, reset=False)))
            warn_of_drift(self.preprocessing_, columns)
            X = learners.tree_inputs(columns)
        return self.head_.outcome_and_scores(X)

    def _budget(self) -> Budget:
        keys = ("max_dp", "max_eo", "max_eopp", "min_impact_ratio", "confidence", "budget_groups")
        try:
            settings = EvalConfig(**{key: getattr(self, key) for key in keys})
        except ValidationError as error:
            raise UserError(explain(error)) from None
        return Budget(settings.budget, settings.confidence)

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

    def _prepare(self, X: Any, attributes: list[str], seed: int) -> tuple[Any, Any]:
        """The estimator to copy, and the inputs as it takes them."""
        if self.estimator is not None:
            self.preprocessing_ = None
            validate_data(self, X, skip_check_array=True)
            if among := [name for name in attributes if name in getattr(self, "feature_names_in_", [])]:
                warnings.warn(f"X has {some(among)}, so your estimator will need it to predict.", stacklevel=3)
            is_indexable = hasattr(X, "shape") or isinstance(X, list)
            X = X.tocsr() if hasattr(X, "tocsr") else X if is_indexable else np.asarray(X)
            return learners.with_seed(self.estimator, seed), X
        table = table_of(checked_table(self, X, reset=True))
        hidden = {name: ColumnUse(name, Role.SENSITIVE, "an attribute") for name in map(table.find, attributes) if name}
        self.preprocessing_, columns, uses = fit_columns(table, DataConfig(), hidden, [], np.ones(len(table), bool))
        for warning in filter(None, (use.warning for use in uses)):
            warnings.warn(warning, stacklevel=3)
        return learners.boosted_trees(self.preprocessing_, len(table), seed), learners.tree_inputs(columns)

    def _groups(self, attributes: pd.DataFrame | None, budget: Budget) -> dict[str, Categories]:
        if not budget.limits:
            if attributes is not None:
                warnings.warn("FairClassifier has no limit to keep to. Set one, such as max_dp=0.05.", stacklevel=3)
            return {}
        if attributes is None:
            raise UserError(
                "A limit needs the groups. Pass sensitive_features to fit; in a Pipeline or a search, enable "
                "scikit-learn's metadata routing."
            )
        table = Table.of_frame(attributes, "sensitive_features")
        targets = [Target(column, column) for column in table.columns]
        if self.budget_groups == "each":
            groups = read_attributes(table, targets)
        else:
            groups = {" & ".join(table.columns): read_groups(table, targets)}
        for name in (name for name, each in groups.items() if len(each.names) < 2):
            raise UserError(f"All rows are in one group of {name!r}, so there is no gap. Check sensitive_features.")
        return groups


def _units(ids: Any, X: Any, n_rows: int) -> np.ndarray:
    if ids is None:
        return np.arange(n_rows)
    refuse_other_orders({"X": X, "ids": ids})
    units = read_ids(Table.of_frame(frame_of({"ids": ids}), "ids"), "ids")
    if len(units) != n_rows or len(np.unique(units)) < 2:
        raise UserError(f"ids must have one value for each of the {n_rows:,} rows, and not all the same.")
    return units
