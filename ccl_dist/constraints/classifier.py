"""`FairClassifier`: a scikit-learn classifier that keeps to fairness limits. It imports no torch.

It fits models of the label and of the group, and solver.py puts a decision rule on top of them. Together they are the
head. The argument `groups` of `fit` is scikit-learn's name for people's ids. Elsewhere, groups are the sensitive ones.
"""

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
from sklearn.utils.validation import check_consistent_length, check_is_fitted, validate_data

from ccl_dist.constraints import inputs as user_inputs
from ccl_dist.constraints import scorers
from ccl_dist.constraints.arguments import (
    attributes_of,
    checked_table,
    combined_groups,
    ids_of,
    in_fitted_order,
    known_labels,
    seed_of,
    weights_of,
)
from ccl_dist.constraints.bounds import Annotations, Constraints
from ccl_dist.constraints.favourable import favourable_class
from ccl_dist.constraints.head import Learner
from ccl_dist.constraints.holdout import hold_out, refuse_hopeless
from ccl_dist.constraints.made_up import refuse_made_up_rows
from ccl_dist.constraints.solver import fit_within
from ccl_dist.core import migrations
from ccl_dist.core.arrays import Floats, Ints
from ccl_dist.core.config import DataConfig, EvalConfig
from ccl_dist.core.errors import UserError, did_you_mean, some, warning
from ccl_dist.core.fields import explain
from ccl_dist.metrics.drift import warn_of_drift
from ccl_dist.tables.categories import MISSING, Categories
from ccl_dist.tables.checks import DataChecks, remedy_for_copies
from ccl_dist.tables.columns import COPY_OF_ATTRIBUTE, ColumnUse, InputColumns, Role, identifying_columns, read_columns
from ccl_dist.tables.features import Preprocessing
from ccl_dist.tables.frames import refuse_other_orders, table_of
from ccl_dist.tables.screening import Screened, screen
from ccl_dist.tables.splits import Split
from ccl_dist.tables.table import Table
from ccl_dist.tables.targets import MAX_CLASSES, Target, read_attributes, read_groups

REMEDY = "Add rows, merge small groups, loosen the limit or lower the confidence."
FROZEN = "It also assumes that the frozen estimator was fitted on other rows."
LABEL = "the label y"  # the name of the label's column while the rows are screened
Attributes = dict[str, Categories]


class FairClassifier(ClassifierMixin, BaseEstimator):
    """The most accurate classifier whose gaps are within every limit that is set, in the population, at a confidence.

    It is deterministic, and takes no attribute when it predicts. It does act on its own guess of the group.

    Args:
        estimator: Any classifier with `predict_proba` or `decision_function`. Copies of it learn the label and the
            group. A `FrozenEstimator` keeps what it knows of the label, and must have learnt that from other rows. The
            default is boosted trees, which take frames with text, dates and missing values.
        max_dp: The limit on the gap between groups in the share of positive decisions (demographic parity).
        max_eo: The limit on the gap in the true-positive rate **plus** the gap in the false-positive rate (equalised
            odds).
        max_eopp: The limit on the gap in the true-positive rate alone (equal opportunity).
        min_impact_ratio: The floor under the lowest group's share of positive decisions over the highest group's.
        confidence: The confidence with which all limits hold together. With None they are only met on the
            certification rows, and may be missed on new ones.
        budget_groups: With several attributes, whether the limits hold for their `intersections`, or for `each`
            attribute on its own.
        random_state: Draws the certification rows, which are held out of training, and seeds the estimator.
        pos_label: The favourable class. The default is 1, true or yes. Of more than two classes, the default takes
            each against the rest.
        min_recall: The floor under every group's true-positive rate.
        keep: Columns that stay inputs, though they look like a person's id, a copy of the attribute or an outcome.

    Attributes:
        classes_: The classes of `y`, sorted.
        certificate_: Each limit, its bound and the rows behind it. It prints as a table, and has `to_dict()`.

    Example:
        >>> import numpy as np
        >>> from ccl_dist import FairClassifier
        >>> rng = np.random.default_rng(0)
        >>> sex = rng.integers(2, size=4000)
        >>> X = rng.normal(size=(4000, 3)) + sex[:, None]
        >>> y = rng.logistic(2 * X[:, 0]) > 1
        >>> model = FairClassifier(max_dp=0.1).fit(X, y, sensitive_features=sex)
        >>> model.certificate_.claims[0].bound <= 0.1
        True
        >>> model.predict(X[:5]).shape, model.predict_proba(X[:5]).shape
        ((5,), (5, 2))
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
        """Train on some of the rows, and certify the limits on the others.

        A column of X that repeats an attribute, or that identifies people, is left out of the inputs. Anything else
        that `ccl check` would question gives a warning.

        Args:
            X: The inputs [n, columns], as a frame or an array, or in any form that `estimator` takes.
            y: The labels [n]. A row whose label is None or pandas.NA still counts towards dp and the impact ratio.
            sensitive_features: The attribute [n], or several as a frame, a dict or an array [n, attributes]. A row of
                unknown group counts towards no gap.
            sample_weight: How many of the population each row stands for, [n].
            groups: Each row's person, as ids [n]. One person's rows stay together, and are one piece of evidence.

        Returns:
            This classifier, fitted.

        Raises:
            UserError: If the rows are too few to show the limits, or only a constant prediction keeps to them.
        """
        constraints = self._constraints()
        seed = seed_of(self.random_state)
        labels = self._labels(X, y)
        n_rows = len(labels.codes)
        task = y.name if isinstance(getattr(y, "name", None), str) else "y"
        positive = self._positive(task, labels, constraints)
        attributes, limited_attributes = self._groups(attributes_of(sensitive_features, X, n_rows), constraints)
        weights = weights_of(sample_weight, X, n_rows)
        ids = ids_of(groups, X, n_rows)
        inputs, screened = self._screened(
            X, task=task, labels=labels, attributes=attributes, ids=ids, constraints=constraints
        )
        annotations = Annotations(
            labels, limited_attributes, ids=screened.ids, weights=weights, is_copy=screened.is_copy, positive=positive
        )

        remedy = f"{remedy_for_copies(has_settings=False)} {REMEDY}" if annotations.has_copies else REMEDY
        training, certification = hold_out(constraints, annotations, seed)
        refuse_hopeless(constraints, annotations.take(certification), remedy)

        learn_groups = self._learner(inputs, weights, n_rows=len(training), seed=seed, classes=None)
        learn_label = self._learner(inputs, weights, n_rows=len(training), seed=seed, classes=self.classes_.tolist())
        frozen = scorers.as_scorer(self.estimator, self.classes_) if scorers.is_frozen(self.estimator) else None
        if frozen and constraints.limits:  # a twin of it, fitted here, shows whether it has seen these rows
            labelled = training[labels.codes[training] != MISSING]
            twin = learn_label(labelled, labels.codes[labelled], len(labels.names))
            scorers.refuse_seen_rows(frozen, twin, inputs, labels.codes, training=training, certification=certification)
        solution = fit_within(
            constraints,
            annotations,
            rows=(training, certification),
            learn=learn_groups,
            inputs_of=partial(_safe_indexing, inputs),
            remedy=remedy,
            learn_label=(lambda *_: frozen) if frozen else learn_label,
        )

        self.head_ = solution.head
        self.certificate_ = self.head_.certificate
        if frozen:
            self.certificate_ = replace(self.certificate_, proviso=f"{self.certificate_.proviso} {FROZEN}".strip())
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return the decisions, for which the limits hold.

        Args:
            X: The inputs [n, columns], with the columns that `fit` was given.

        Returns:
            One of `classes_` for each row, [n].
        """
        scores, _ = self._answer(X)
        return self.classes_[scores.argmax(axis=1)]

    def predict_proba(self, X: Any) -> Floats:
        """Return the calibrated probability of each class.

        No limit holds for these probabilities, and a row's decision may differ from its likeliest class.

        Args:
            X: The inputs [n, columns], with the columns that `fit` was given.

        Returns:
            The probabilities [n, classes], in the order of `classes_`.
        """
        _, probabilities = self._answer(X)
        return probabilities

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
        """Return the head's scores and probabilities, each [n, classes], and warn if X is unlike the training rows."""
        check_is_fitted(self)
        is_certified = bool(self.certificate_.claims)
        if self.preprocessing_ is not None:
            columns = self.preprocessing_.read(table_of(checked_table(self, X, reset=False)))
            warn_of_drift(self.preprocessing_, columns, is_certified)
            return self.head_.answer(scorers.tree_inputs(columns))

        # A user's own estimator takes X itself. `_inputs` explains `_constants` and `_checked`.
        X = in_fitted_order(self, user_inputs.indexable(X), reset=False)
        if self._constants:  # columns are blanked by position, so they must lie as in `fit`
            validate_data(self, X, skip_check_array=True, reset=False)
        answer = self.head_.answer(user_inputs.blanked(X, self._constants))
        if is_certified and self._checked:
            with suppress(UserError):  # the estimator took these rows, and may read more than we can
                table = user_inputs.readable_table(X, [feature.column for feature in self._checked.features])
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
        """Check y, set `classes_`, and return each row's position among those."""
        if y is None:
            raise UserError("FairClassifier requires y to be passed, but the target y is None.", code="no-label")
        refuse_other_orders({"X": X, "y": y})
        known, given = known_labels(y)
        check_classification_targets(given)
        self.classes_, codes = np.unique(given, return_inverse=True)
        if len(self.classes_) < 2:
            raise UserError(
                f"y has one class or none in its {len(known)} sample(s). Give rows of two at least.", code="one-class"
            )
        if len(self.classes_) > MAX_CLASSES:
            raise UserError(
                f"y has {len(self.classes_):,} classes, and the limit is {MAX_CLASSES:,}. Merge some.",
                code="too-many-classes",
            )
        all_codes = np.full(len(known), MISSING)
        all_codes[known] = codes
        return Categories(all_codes, tuple(map(str, self.classes_)))

    def _positive(self, task: str, labels: Categories, constraints: Constraints) -> int | None:
        """Return the position of the favourable class, or None if each class is taken against the rest.

        `task` is the name of y.
        """
        classes = self.classes_.tolist()
        if self.pos_label is None:
            is_binary = len(classes) == 2
            return favourable_class(task, labels.names, constraints.limits, setting="pos_label") if is_binary else None
        if self.pos_label not in classes:
            raise UserError(
                f"pos_label={self.pos_label!r} is not among the classes, {some([*map(repr, classes)])}.",
                code="unknown-class",
            )
        return classes.index(self.pos_label)

    def _screened(
        self, X: Any, task: str, labels: Categories, attributes: Attributes, ids: Ints | None, constraints: Constraints
    ) -> tuple[Any, Screened]:
        """Return the inputs as the estimator takes them, and which rows are one person's or may be copies.

        This runs the data checks, issues their warnings, and refuses rows on which a certificate would mean nothing.
        Columns that hold people's ids or an attribute are left out of the inputs. `task` is the name of y, and `ids`
        [n] are the people that the user gave.
        """
        X, table = self._table(X)
        check_consistent_length(table.rows, labels.codes)
        kept = self._kept(table)
        named_as_attributes = [column for column in map(table.find, attributes) if column and column not in kept]
        groups = combined_groups(attributes, len(table))
        # The table does not hold all of a sparse X, or of texts or images. Their copies are found by whole rows.
        is_table = self.estimator is None or (table.columns and not hasattr(X, "tocsr"))
        screened = screen(
            table.with_column(LABEL, pd.Series(labels.codes)),
            declared={*named_as_attributes, *kept, LABEL},
            groups=groups,
            labels=[labels],
            ids=ids,
            whole_rows=None if is_table else user_inputs.row_keys(X),
        )

        sensitive = {column: ColumnUse(column, Role.SENSITIVE, "an attribute") for column in named_as_attributes}
        reserved = identifying_columns(screened.people) | sensitive
        columns = self._columns(table, reserved, kept, screened.ids)
        findings = DataChecks(
            columns,
            split=np.full(len(table), Split.TRAIN, np.int8),
            groups=groups,
            attributes=attributes,
            tasks={task: labels},
            screened=screened,
            kept=kept,
        ).run()
        findings.warn(stacklevel=4)
        if constraints.limits and findings.outcomes:  # an input gives the label away
            raise UserError(findings.outcomes[task], code="label-leak")
        if constraints.limits and constraints.confidence:
            refuse_made_up_rows(columns.preprocessing, columns.values, labels.codes)
        if findings.left_out:
            columns = columns.without(findings.left_out, COPY_OF_ATTRIBUTE)
        return self._inputs(X, table, columns, left_out=[*reserved, *findings.left_out]), screened

    def _table(self, X: Any) -> tuple[Any, Table]:
        """Record X's columns as scikit-learn does. Return X, and as much of it as we can read as a table."""
        if self.estimator is None:
            return X, table_of(checked_table(self, X, reset=True))
        X = in_fitted_order(self, user_inputs.indexable(X), reset=True)
        validate_data(self, X, skip_check_array=True)
        return X, user_inputs.readable_table(X)

    def _kept(self, table: Table) -> list[str]:
        """Return the table's names for the columns in `keep`, which may be given by name or by position."""
        names = [self.keep] if isinstance(self.keep, str | int) else self.keep or ()
        non_text_names = self.column_labels_ or []  # a frame's own names, such as 0 and 1. The table has x0, x1...
        kept = []
        for name in dict.fromkeys(names):
            if isinstance(name, str):
                column = table.find(name)
            else:
                position = non_text_names.index(name) if name in non_text_names else name
                column = table.find(f"x{position}")
            if column is None:
                raise UserError(
                    f"X has no column {name!r} to keep. {did_you_mean(str(name), table.columns)}", code="no-column"
                )
            if column:
                kept.append(column)
        return kept

    def _columns(self, table: Table, reserved: dict[str, ColumnUse], kept: list[str], ids: Ints) -> InputColumns:
        """Parse the input columns. A user's own estimator may have some that we cannot parse, which are skipped.

        The `reserved` columns are no inputs, the `kept` ones are those of `keep`, and `ids` [n] are the rows' people.
        """
        if self.estimator is None:
            everyone = np.ones(len(table), bool)
            return read_columns(table, DataConfig(keep=kept), reserved, sensitive=[], train=everyone, ids=ids)
        candidates = replace(table, columns=tuple(column for column in table.columns if column not in reserved))
        return replace(user_inputs.readable_columns(candidates, ids), uses=list(reserved.values()))

    def _inputs(self, X: Any, table: Table, columns: InputColumns, left_out: list[str]) -> Any:
        """Return the inputs as the estimator takes them, and store what `_answer` needs to treat new rows alike.

        The default trees take the parsed columns, and `preprocessing_` parses new rows. A user's own estimator takes X
        itself, with `_constants` in the columns that are `left_out`, and `_checked` serves only to notice drift.
        """
        if self.estimator is None:
            self.preprocessing_: Preprocessing | None = columns.preprocessing
            self._checked: Preprocessing | None = None
            self._constants: dict[int, Any] = {}
            return scorers.tree_inputs(columns.values)
        self.preprocessing_ = None
        self._checked = columns.preprocessing
        self._constants = user_inputs.constants_for(X, table, left_out)
        return user_inputs.blanked(X, self._constants)

    def _learner(
        self, inputs: Any, weights: Floats | None, n_rows: int, seed: int, classes: list[Any] | None
    ) -> Learner:
        """Return a function that fits a copy of the estimator on some rows of the `inputs`.

        It is for the label if the label's `classes` are given, and otherwise for the groups. `n_rows`, the number of
        training rows, sets the size of the default trees.
        """
        if self.preprocessing_ is not None:
            estimator = scorers.boosted_trees(self.preprocessing_, n_rows, seed)
        else:
            seeded = scorers.with_seed(scorers.thawed(self.estimator), seed)
            estimator = scorers.with_class_weights_for(seeded, classes)
        return partial(scorers.learn, estimator, inputs, weights)

    def _groups(self, given: pd.DataFrame | None, constraints: Constraints) -> tuple[Attributes, Attributes]:
        """Return the attributes as given, and those that the limits hold for: the same, or else their intersection.

        Without any limit, both are empty.
        """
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
        attributes = read_attributes(table, targets)
        if self.budget_groups == "each":
            limited = attributes
        else:
            limited = {" & ".join(table.columns): read_groups(table, targets)}
        for name, groups in limited.items():
            if len(groups.names) < 2:
                raise UserError(
                    f"All rows are in one group of {name!r}, so there is no gap. Check sensitive_features.",
                    code="one-group",
                )
        return attributes, limited
