"""One label's head: fitting it, as a plain probe or within fairness limits, and scoring it.

A "plain" probe is under no limit. `Annotations` hold what limits need to know of some rows: their labels, their groups,
and `ids` that are equal for one person's rows. A head's `answer` begins with its scores [n, classes], of which the
highest is the prediction.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from ccl_dist.constraints.bounds import Annotations, Constraints, is_within
from ccl_dist.constraints.favourable import favourable_class
from ccl_dist.constraints.holdout import hold_out, refuse_hopeless
from ccl_dist.constraints.proxies import proxy_effects
from ccl_dist.constraints.solver import Solution, fit_within
from ccl_dist.core.arrays import Floats, Ints, Matrix
from ccl_dist.core.config import EvalConfig
from ccl_dist.core.errors import UserError, warning
from ccl_dist.data.dataset import Dataset, TableInputs
from ccl_dist.metrics.classification import Scores, score_probabilities
from ccl_dist.metrics.comparison import difference
from ccl_dist.metrics.intervals import as_dicts
from ccl_dist.metrics.probes import Labelled, Neighbours, Probe, equal_weights, fit_probe, probe_of_shares
from ccl_dist.metrics.registry import HEADLINE
from ccl_dist.metrics.scored import Embedded
from ccl_dist.model.heads import Head
from ccl_dist.model.model import Model
from ccl_dist.tables.categories import MISSING, Categories
from ccl_dist.tables.checks import remedy_for_copies
from ccl_dist.tables.splits import Split
from ccl_dist.tables.table import readings_of
from ccl_dist.training.quantising import refuse_unfit_to_certify

MIN_PROBE_ROWS = 12
PROXY_ROWS = 4000


@dataclass
class Task:
    """One label, and after `fit` its head. Building it refuses limits that its rows could never show."""

    name: str
    data: Dataset
    settings: EvalConfig
    seed: int
    groups_were_seen: bool
    """Whether the embedding was fitted to the training rows. They then say nothing about new rows' gaps."""
    solution: Solution | None = None
    """The head that keeps within the limits, once it is fitted. Without limits there is none."""

    def __post_init__(self) -> None:
        if not self.settings.limits:
            return
        reason = self.data.findings.outcomes.get(self.name)  # screening has one if an input gives this label away
        if reason:
            raise UserError(reason, code="label-leak")
        if self.settings.confidence:
            refuse_unfit_to_certify(self.data, self.groups_were_seen)
        self._refuse_unclear_positive()
        train = self.data.rows(Split.TRAIN)
        val = self.data.rows(Split.VAL)
        annotations = self._annotations.take(np.append(train, val))
        _, certification_rows = self._held_out(annotations, len(train))
        refuse_hopeless(Constraints.of(self.settings), annotations.take(certification_rows), self._remedy)

    def _refuse_unclear_positive(self) -> None:
        """Refuse a limit that is about the favourable class, if nothing tells which of two classes that is."""
        positive = self.data.settings.positive
        classes = self.labels.names
        is_named = positive is not None and (not isinstance(positive, dict) or self.name in positive)
        # A label such as `age>30` says which class is positive. `readings_of` is empty for a text that is no such rule.
        is_rule = readings_of(self.name) and readings_of(classes[-1])
        if len(classes) == 2 and not is_named and not is_rule:
            favourable_class(self.name, classes, self.settings.limits, "data.positive")  # only for its refusal

    @cached_property
    def labels(self) -> Categories:
        """The labels that fitting may use: all validation rows', and `eval.label_fraction` of the training rows'."""
        labels = self.data.tasks[self.name]
        usable = self.data.split == Split.VAL
        usable[self.data.labelled(self.name, self.settings.label_fraction, self.seed)] = True
        return Categories(np.where(usable, labels.codes, MISSING), labels.names)

    def can_learn(self, train: Embedded, val: Embedded) -> bool:
        """Tell whether these training rows have two classes, and these validation rows any label."""
        return len(self.labels.keep(train.rows).names) > 1 and bool(self.labels.keep(val.rows).names)

    def fit_plain(self, train: Embedded, val: Embedded) -> Probe | Neighbours:
        """Fit the probe that the settings ask for, under no limit.

        Under `eval.balanced`, every class counts the same, or with "cells" every combination of class and group.
        """
        settings = self.settings
        n_classes = len(self.labels.names)
        parts = train.known(self.labels), val.known(self.labels)
        fitted_on, chosen_on = (part.with_labels(self.labels) for part in parts)
        strata = self.labels.codes  # a number for each row, which is equal for the rows that are weighted together
        if settings.balanced == "cells":
            strata = strata + n_classes * self.data.groups.codes  # another number for each class in each group
        weights = [equal_weights(strata[part.rows]) if settings.balanced else None for part in parts]
        if settings.probe == "knn":
            return Neighbours.of(fitted_on, n_classes, weights[0])
        if settings.balanced == "cells":
            return fit_probe(settings.probe, fitted_on, chosen_on, n_classes, self.seed, row_weights=weights)
        probe = fit_probe(settings.probe, fitted_on, chosen_on, n_classes, self.seed)
        return probe.balanced(fitted_on.y) if settings.balanced else probe

    def fit(self, train: Embedded, val: Embedded) -> Head:
        """Fit and return the head. This also sets `plain`, `validation_scores` and, under limits, `solution`."""
        self.plain = self.fit_plain(train, val)
        if not self.settings.limits:
            self.validation_scores = self.plain.probabilities(val.x)
            return self.head
        x = np.concatenate([train.x, val.x])
        annotations = self._annotations.take(np.append(train.rows, val.rows))
        constraints = Constraints.of(self.settings)
        self.solution = fit_within(
            constraints,
            annotations,
            self._held_out(annotations, len(train.rows)),
            learn=partial(self._learn, x),
            inputs_of=lambda rows: x[rows],
            remedy=self._remedy,
            # Without a confidence nothing is promised, and a constant gets its warning when it is scored.
            or_constant=constraints.confidence is None,
        )
        self.validation_scores = self.head.answer(val.x)[0]
        return self.head

    @property
    def head(self) -> Head:
        return self.solution.head if self.solution else self.plain

    def score(self, rows: Ints, scores: Floats, groups: Categories | None = None) -> Scores:
        """Return the metrics of the `scores` [n, classes] of these rows [n], by the dataset's groups or by `groups`."""
        labels = self.data.tasks[self.name]
        groups = groups or self.data.groups
        return score_probabilities(labels.take(rows), scores, groups.take(rows), self.data.ids[rows])

    def assess(self, model: Model, test: Embedded) -> dict[str, Any]:
        """Score the head on the test rows, and return the task's object of metrics.json.

        Under limits, it warns if the accuracy falls below the majority class's, or if a gap that has no limit widens.
        The key "budget" then holds the limits, their values here, the certificate and the plain probe's metrics.
        """
        scores = self.head.answer(test.x)[0]
        scored = self.score(test.rows, scores)
        report = scored.to_dict()
        if not self.solution:
            return report
        accuracy = report["accuracy"]["value"]
        majority = report["majority_accuracy"]["value"]
        if not self.settings.balanced and accuracy is not None and accuracy < majority:
            text = "The limits leave it less accurate than the majority class."
            report["flags"].append(warning("under-majority", text))

        limits = self.settings.limits
        with_limits = scored.metrics
        without_limits = self.score(test.rows, self.plain.probabilities(test.x)).metrics
        for gap in HEADLINE[1:]:  # all but the accuracy
            if gap not in limits and difference(gap, [with_limits[gap]], [without_limits[gap]]).verdict == "worse":
                text = f"The limits widened {gap} from {without_limits[gap].value:.3f} to {with_limits[gap].value:.3f}."
                report["flags"].append(warning("widened", text))

        limit_entries = self._limited_metrics(test.rows, scores)
        annotations = replace(self._annotations, labels=self.data.tasks[self.name]).take(test.rows)
        report["budget"] = {
            "limits": limits,
            "without": as_dicts(without_limits),
            "leans_on": self._proxy_effects(model),
            "test": limit_entries,
            "met_on_test": all(is_within(entry["metric"], entry["value"], limits) for entry in limit_entries),
            "certificate": self.solution.head.certificate.to_dict(),
            **self.solution.frontier(test.x, annotations),
        }
        return report

    def _limited_metrics(self, rows: Ints, scores: Floats) -> list[dict[str, Any]]:
        """Return an entry for each attribute and each metric that has a limit, with its estimate on these rows."""
        entries = []
        for attribute, groups in self._annotations.attributes.items():
            metrics = self.score(rows, scores, groups).metrics
            for metric in self.settings.limits:
                entries.append({"metric": metric, "attribute": attribute, **metrics[metric].to_dict()})
        return entries

    def _proxy_effects(self, model: Model) -> list[dict[str, Any]]:
        """Return the columns of a table whose values most alter what the limits do. Images have no columns."""
        inputs = self.data.inputs
        if not isinstance(inputs, TableInputs):
            return []

        def decide(x: Matrix) -> Ints:
            """Return the predictions [2, n] for encoded rows x [n, features]: within the limits, and without them."""
            x = model.encode(x)
            return np.stack([head.answer(x)[0].argmax(axis=1) for head in (self.head, self.plain)])

        rows = np.random.default_rng(0).permutation(self.data.rows(Split.TRAIN))[:PROXY_ROWS]
        return proxy_effects(inputs.matrix[rows], inputs.preprocessing, decide, self.labels.names)

    @property
    def _annotations(self) -> Annotations:
        """Every row's usable label, its person, and its group in each attribute that the limits apply to."""
        data = self.data
        is_separate = self.settings.budget_groups == "each"
        attributes = data.attributes if is_separate else {" & ".join(data.attributes): data.groups}
        return Annotations(self.labels, attributes, data.ids, is_copy=data.is_copy)

    @property
    def _remedy(self) -> str:
        """The advice that ends the message if the rows are too few to show the limits."""
        remedies = ["Add rows, loosen the limit or lower eval.confidence."]
        if self.data.is_copy.any():
            remedies.insert(0, remedy_for_copies(has_settings=True))
        if self.groups_were_seen:
            remedies.append("Only validation rows can certify a trained encoder, so raise data.val_fraction.")
            remedies.append("With method=raw and no eval.erase, training rows are held out too.")
        if len(self.data.attributes) > 1 and self.settings.budget_groups != "each":
            remedies.append("eval.budget_groups=each holds each attribute on its own, in larger groups.")
        return " ".join(remedies)

    def _held_out(self, annotations: Annotations, n_train: int) -> tuple[Ints, Ints]:
        """Return the rows that the head is trained on, and the certification rows.

        Both are positions in `annotations`, which holds `n_train` training rows and then the validation rows. If the
        embedding was fitted to the training rows, only validation rows of other people can certify. Otherwise some
        training rows may be held out to join the validation rows.
        """
        is_val = np.arange(len(annotations.ids)) >= n_train
        rng = np.random.default_rng(self.seed)
        if self.groups_were_seen:
            is_unseen = ~np.isin(annotations.ids, self.data.ids[self.data.rows(Split.TRAIN)])
            return rng.permutation(n_train), rng.permutation(np.flatnonzero(is_val & is_unseen))
        must_certify = np.isin(annotations.ids, annotations.ids[is_val])
        return hold_out(Constraints.of(self.settings), annotations, self.seed, must_certify)

    def _learn(self, x: Matrix, rows: Ints, targets: Ints, n_classes: int) -> Probe:
        """Fit a probe that predicts the classes `targets` [n] of these `rows` [n] of x, which come in random order.

        The first tenth selects the probe. With too few rows or one class, the probe just gives the classes' shares.
        """
        cut = max(1, len(targets) // 10)
        if len(targets) < MIN_PROBE_ROWS or len(np.unique(targets[cut:])) < 2:
            return probe_of_shares(x.shape[1], targets, n_classes)
        fitted_on = Labelled(x[rows[cut:]], targets[cut:])
        chosen_on = Labelled(x[rows[:cut]], targets[:cut])
        return fit_probe(self.settings.probe, fitted_on, chosen_on, n_classes, self.seed)
