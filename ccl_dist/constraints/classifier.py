"""`FairClassifier`: a scikit-learn classifier that keeps to fairness limits. It imports no torch."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from pydantic import ValidationError
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags, _safe_indexing, get_tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, check_is_fitted, column_or_1d, validate_data

from ccl_dist.constraints import inputs as own
from ccl_dist.constraints import scorers
from ccl_dist.constraints.arguments import attributes_of, checked_table, ids_of, in_fitted_order, seed_of, weights_of
from ccl_dist.constraints.bounds import Annotations, Constraints
from ccl_dist.constraints.favourable import favourable_class
from ccl_dist.constraints.holdout import hold_out, refuse_hopeless
from ccl_dist.constraints.solver import fit_within
from ccl_dist.core import migrations
from ccl_dist.core.arrays import Floats, Ints
from ccl_dist.core.config import DataConfig, EvalConfig
from ccl_dist.core.errors import UserError, did_you_mean, some, warning
from ccl_dist.core.fields import explain
from ccl_dist.metrics.drift import warn_of_drift
from ccl_dist.tables.categories import MISSING, Categories
from ccl_dist.tables.checks import DataChecks, refuse_made_up_rows, remedy_for_copies
from ccl_dist.tables.columns import COPY_OF_ATTRIBUTE, ColumnUse, Role, identifying_columns, read_columns
from ccl_dist.tables.features import Preprocessing
from ccl_dist.tables.frames import refuse_other_orders, table_of
from ccl_dist.tables.screening import Screened, screen
from ccl_dist.tables.splits import Split
from ccl_dist.tables.table import Table
from ccl_dist.tables.targets import MAX_CLASSES, Target, read_attributes, read_groups

REMEDY = "Add rows, merge small groups, loosen the limit or lower the confidence."
FROZEN = "It also assumes that the frozen estimator was fitted on other rows."
LABEL = "the label y"
Attributes = dict[str, Categories]


class FairClassifier(ClassifierMixin, BaseEstimator):
    """The most accurate classifier whose gaps are within every limit that is set, in the population, at a confidence.

    It is deterministic, and takes no attribute when it predicts. It does act on its own guess of the group.

    Args:
        estimator: Any classifier with `predict_proba` or `decision_function`. Copies of it learn the label and the
            group. A `FrozenEstimator` keeps what it knows of the label, and must have learnt that from other rows. By
            default boosted trees, which take frames with text, dates and gaps.
        max_dp: The largest difference between groups in the share of positive decisions.
        max_eo: That in the true-positive rate **plus** that in the false-positive rate.
        max_eopp: That in the true-positive rate alone.
        min_impact_ratio: The lowest group's share of positive decisions over the highest's.
        confidence: With which all limits hold together. None only meets them on the given rows.
        budget_groups: For several attributes: limit their `intersections`, or `each` on its own.
        random_state: Draws the rows that are held out to judge the limits, and seeds the estimator.
        pos_label: The favourable class. By default 1, true or yes; of more than two classes, each against the rest.
        min_recall: The least true-positive rate that any group may have.
        keep: Columns to leave alone, though they look like a person's id, a copy of the attribute or an outcome.

    Attributes:
        classes_: Sorted.
        certificate_: Each limit, its bound and the rows behind it. It prints as a table, and has `to_dict()`.
    """

    __metadata_request__fit = {"sensitive_features": True, "groups": True}  # noqa: RUF012 - asked for by default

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
        pos_label: Any = None,
        min_recall: float | None = None,
        keep: Sequence[str | int] | None = None,
    ) -> None:
        self.estimator = estimator
        self.max_dp = max_dp
        self.max_eo = max_eo
        self.max_eopp = max_eopp
        self.min_impact_ratio = min_impact_ratio
        self.confidence = confidence
        self.budget_groups = budget_groups
        self.random_state = random_state
        self.pos_label = pos_label
        self.min_recall = min_recall
        self.keep = keep

    def fit(
        self, X: Any, y: Any, *, sensitive_features: Any = None, sample_weight: Any = None, groups: Any = None
    ) -> Self:
        """Raises `UserError` if the rows cannot show the limits, or only a constant keeps to them.

        A row whose label is None or pandas.NA still counts towards dp and the impact ratio. One of unknown group counts
        towards no gap. `sample_weight` says how many of the population a row stands for. `groups` is a person's id:
        their rows stay together, and are one piece of evidence. A column of X that repeats an attribute, or that
        identifies people, is no input. What else `ccl check` would question is a warning.
        """
        constraints, seed = self._constraints(), seed_of(self.random_state)
        labels, name = self._labels(X, y), each if isinstance(each := getattr(y, "name", None), str) else "y"
        positive, n_rows = self._positive(name, labels, constraints), len(labels.codes)
        given = attributes_of(sensitive_features, X, n_rows)
        attributes, limited = self._groups(given, constraints)
        weights, ids = weights_of(sample_weight, X, n_rows), ids_of(groups, X, n_rows)
        inputs, screened = self._screened(X, {name: labels}, attributes, ids, constraints)
        remedy = f"{remedy_for_copies(has_settings=False)} {REMEDY}" if screened.is_copy.any() else REMEDY

        annotations = Annotations(labels, limited, screened.ids, weights, screened.is_copy, positive)
        learnt, judged = rows = hold_out(constraints, annotations, seed)
        refuse_hopeless(constraints, annotations.take(judged), remedy)
        learn_groups, learn_label = (
            partial(scorers.learn, self._learner(len(learnt), seed, classes), inputs, weights)
            for classes in (None, self.classes_.tolist())
        )
        frozen = scorers.as_scorer(self.estimator, self.classes_) if scorers.is_frozen(self.estimator) else None
        if frozen and constraints.limits:
            known = learnt[labels.codes[learnt] != MISSING]
            twin = learn_label(known, labels.codes[known], len(labels.names))
            scorers.refuse_seen_rows(frozen, twin, inputs, labels.codes, learnt, judged)
        of_label = (lambda *_: frozen) if frozen else learn_label
        inputs_of = partial(_safe_indexing, inputs)
        self.head_ = fit_within(
            constraints, annotations, rows, learn_groups, inputs_of, remedy, learn_label=of_label
        ).head
        self.certificate_ = self.head_.certificate
        if frozen:
            self.certificate_ = replace(self.certificate_, proviso=f"{self.certificate_.proviso} {FROZEN}".strip())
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

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(migrations.classifier_state(state))

    def _answer(self, X: Any) -> tuple[Floats, Floats]:
        check_is_fitted(self)
        is_certified = bool(self.certificate_.claims)
        if self.preprocessing_ is not None:
            columns = self.preprocessing_.read(table_of(checked_table(self, X, reset=False)))
            warn_of_drift(self.preprocessing_, columns, is_certified)
            return self.head_.answer(scorers.tree_inputs(columns))
        X = in_fitted_order(self, own.indexable(X), reset=False)
        if self._constants:  # they go by position
            validate_data(self, X, skip_check_array=True, reset=False)
        answer = self.head_.answer(own.blanked(X, self._constants))
        if is_certified and self._checked:
            with suppress(UserError):  # the estimator took them, and may read more than we can
                table = own.readable_table(X, [feature.column for feature in self._checked.features])
                warn_of_drift(self._checked, self._checked.read(table), is_certified)
        return answer

    def _constraints(self) -> Constraints:
        keys = ("max_dp", "max_eo", "max_eopp", "min_impact_ratio", "min_recall", "confidence", "budget_groups")
        try:
            settings = EvalConfig(**{key: getattr(self, key) for key in keys})
        except ValidationError as error:
            raise UserError(explain(error), code="bad-argument") from None
        return Constraints.of(settings)

    def _labels(self, X: Any, y: Any) -> Categories:
        if y is None:
            raise UserError("FairClassifier requires y to be passed, but the target y is None.", code="no-label")
        refuse_other_orders({"X": X, "y": y})
        y = y.to_pandas() if hasattr(y, "to_pandas") else y
        values = column_or_1d(y.astype(object) if isinstance(y, pd.Series) and y.hasnans else y, warn=True)
        known = ~pd.isna(values) if values.dtype == object else np.ones(len(values), bool)
        given = np.array(values[known].tolist()) if values.dtype == object and not known.all() else values[known]
        check_classification_targets(given)
        self.classes_, codes = np.unique(given, return_inverse=True)
        if len(self.classes_) < 2:
            raise UserError(
                f"y has one class or none in its {len(values)} sample(s). Give rows of two at least.", code="one-class"
            )
        if len(self.classes_) > MAX_CLASSES:
            raise UserError(
                f"y has {len(self.classes_):,} classes, and the limit is {MAX_CLASSES:,}. Merge some.",
                code="too-many-classes",
            )
        every = np.full(len(values), MISSING)
        every[known] = codes
        return Categories(every, tuple(map(str, self.classes_)))

    def _positive(self, name: str, labels: Categories, constraints: Constraints) -> int | None:
        classes = self.classes_.tolist()
        if self.pos_label is None:
            return favourable_class(name, labels.names, constraints.limits, "pos_label") if len(classes) == 2 else None
        if self.pos_label not in classes:
            raise UserError(
                f"pos_label={self.pos_label!r} is not among the classes, {some([*map(repr, classes)])}.",
                code="unknown-class",
            )
        return classes.index(self.pos_label)

    def _screened(
        self, X: Any, tasks: dict[str, Categories], attributes: Attributes, ids: Ints | None, constraints: Constraints
    ) -> tuple[Any, Screened]:
        """The inputs as the estimator takes them, and who the rows are. It refuses rows that could show no limit."""
        is_default, ((name, labels),) = self.estimator is None, tasks.items()
        if not is_default:
            validate_data(self, X := in_fitted_order(self, own.indexable(X), reset=True), skip_check_array=True)
        table = table_of(checked_table(self, X, reset=True)) if is_default else own.readable_table(X)
        check_consistent_length(table.rows, labels.codes)
        kept = self._kept(table)
        named = [column for column in map(table.find, attributes) if column and column not in kept]
        groups = _combinations(attributes, len(table))
        is_table = is_default or (table.columns and not hasattr(X, "tocsr"))
        with_label = table.with_column(LABEL, pd.Series(labels.codes))
        screened = screen(
            with_label, {*named, *kept, LABEL}, groups, [labels], ids, None if is_table else own.row_keys(X)
        )

        hidden = {column: ColumnUse(column, Role.SENSITIVE, "an attribute") for column in named}
        reserved = identifying_columns(screened.people) | hidden
        if is_default:
            everyone = np.ones(len(table), bool)
            columns = read_columns(table, DataConfig(keep=kept), reserved, [], everyone, ids=screened.ids)
        else:
            candidates = replace(table, columns=tuple(column for column in table.columns if column not in reserved))
            columns = replace(own.readable_columns(candidates, screened.ids), uses=list(reserved.values()))
        checks = DataChecks(
            columns, np.full(len(table), Split.TRAIN, np.int8), groups, attributes, tasks, screened, kept
        )
        (findings := checks.run()).warn(stacklevel=4)
        if constraints.limits and findings.outcomes:
            raise UserError(findings.outcomes[name], code="label-leak")
        if constraints.limits and constraints.confidence:
            refuse_made_up_rows(columns.preprocessing, columns.values, labels.codes)
        if findings.left_out:
            columns = columns.without(findings.left_out, COPY_OF_ATTRIBUTE)

        self.preprocessing_: Preprocessing | None = columns.preprocessing if is_default else None
        self._checked = None if is_default else columns.preprocessing
        self._constants = {} if is_default else own.constants_for(X, table, [*reserved, *findings.left_out])
        return scorers.tree_inputs(columns.values) if is_default else own.blanked(X, self._constants), screened

    def _kept(self, table: Table) -> list[str]:
        names = [self.keep] if isinstance(self.keep, str | int) else self.keep or ()
        labels = self.column_labels_ or []
        places = {name: labels.index(name) if name in labels else name for name in names if not isinstance(name, str)}
        found = {name: table.find(name if isinstance(name, str) else f"x{places[name]}") for name in names}
        for name in (name for name, column in found.items() if column is None):
            raise UserError(
                f"X has no column {name!r} to keep. {did_you_mean(str(name), table.columns)}", code="no-column"
            )
        return [column for column in found.values() if column]

    def _learner(self, n_rows: int, seed: int, classes: list[Any] | None) -> Any:
        """Of the label with these `classes`, or else of the groups."""
        if self.preprocessing_ is not None:
            return scorers.boosted_trees(self.preprocessing_, n_rows, seed)
        return scorers.with_class_weights_for(scorers.with_seed(scorers.thawed(self.estimator), seed), classes)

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
                "scikit-learn's metadata routing.",
                code="no-attribute",
            )
        table = Table.of_frame(given, "sensitive_features")
        targets = [Target(column, column) for column in table.columns]
        limited = attributes = read_attributes(table, targets)
        if self.budget_groups != "each":
            limited = {" & ".join(table.columns): read_groups(table, targets)}
        for name in (name for name, each in limited.items() if len(each.names) < 2):
            raise UserError(
                f"All rows are in one group of {name!r}, so there is no gap. Check sensitive_features.",
                code="one-group",
            )
        return attributes, limited


def _combinations(attributes: Attributes, n_rows: int) -> Categories:
    """For the data checks. The limits may hold for more of them than could be named."""
    if len(attributes) < 2:
        return next(iter(attributes.values()), Categories(np.zeros(n_rows, np.int64), ("all",)))
    parts = np.stack([each.codes for each in attributes.values()], axis=1)
    distinct, codes = np.unique(parts, axis=0, return_inverse=True)
    names = (
        " & ".join(each.names[code] for each, code in zip(attributes.values(), row, strict=True)) for row in distinct
    )
    is_known = (parts != MISSING).all(axis=1)
    return Categories(np.where(is_known, codes.ravel(), MISSING), tuple(names)).keep(np.ones(n_rows, bool))
