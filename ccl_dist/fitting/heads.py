"""Fit a task's head on embeddings: a plain probe, or one that keeps to a budget."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ccl_dist.budgets import frontier
from ccl_dist.budgets.certified import Fold, crossed_folds, fit_within, refuse_hopeless
from ccl_dist.budgets.limits import Budget, People
from ccl_dist.config import EvalConfig
from ccl_dist.data.manifest import Manifest
from ccl_dist.data.plan import Rows
from ccl_dist.data.splits import Split
from ccl_dist.data.tables.categories import MISSING, Categories
from ccl_dist.errors import UserError
from ccl_dist.evaluation.probes import Labelled, Probe, fit_probe, probe_of_shares
from ccl_dist.fitting.embedded import Embedded
from ccl_dist.models.layers import Matrix
from ccl_dist.stages.heads import Choice, Head

MIN_PROBE_ROWS = 12


@dataclass(frozen=True)
class Task:
    """Building one refuses a budget that could not be met."""

    name: str
    data: Manifest
    settings: EvalConfig
    seed: int
    groups_were_seen: bool
    """Whether the embedding was fitted to the training rows. They then say nothing about new rows' gaps."""

    def __post_init__(self) -> None:
        if not self.settings.budget:
            return
        if self._takes_the_frontier:
            self._refuse_missing_cells()
            return
        judging = (
            self.data.rows(Split.VAL) if self._judges_on_validation else np.flatnonzero(self.data.split != Split.TEST)
        )
        refuse_hopeless(self._budget, self._people.take(judging), self._remedy)

    @cached_property
    def labels(self) -> Categories:
        """Those that may be used: no test row's, and `eval.label_fraction` of the training rows'."""
        labels = self.data.tasks[self.name]
        usable = self.data.split == Split.VAL
        usable[self.data.labelled(self.name, self.settings.label_fraction, self.seed)] = True
        return Categories(np.where(usable, labels.codes, MISSING), labels.names)

    def probe(self, kind: str, train: Embedded, val: Embedded) -> Probe:
        fitted_on, chosen_on = (part.known(self.labels).with_labels(self.labels) for part in (train, val))
        return fit_probe(kind, fitted_on, chosen_on, len(self.labels.names), self.seed)

    def fit(self, train: Embedded, val: Embedded) -> tuple[Head, Choice | None]:
        probe = self.probe(self.settings.probe, train, val)
        plain = probe.balanced(train.known(self.labels).with_labels(self.labels).y) if self.settings.balanced else probe
        if not self.settings.budget:
            return plain, None
        if self._takes_the_frontier:
            groups = self.data.groups
            fitted_on, chosen_on = (part.for_budget(self.labels, groups) for part in (train.known(self.labels), val))
            search = frontier.search(probe, fitted_on, chosen_on, len(groups.names), self.settings, self.seed)
            return search.head, Choice(plain, search.head.probabilities(val.x), search)

        rows, x = np.concatenate([train.rows, val.rows]), np.concatenate([train.x, val.x])
        people = self._people.take(rows)
        fitted = fit_within(
            self._budget,
            people,
            self._folds(people, len(train.rows)),
            lambda positions, targets, n_classes: self._learn(x[positions], targets, n_classes),
            x.__getitem__,
            self._remedy,
        )
        scores = fitted.head.probabilities(x)
        scores[fitted.rows] = fitted.scores  # so that no validation figure comes from a model that saw the row
        return fitted.head, Choice(plain, scores[len(train.rows) :])

    @property
    def _takes_the_frontier(self) -> bool:
        """For dp or eo with two classes and no confidence."""
        settings = self.settings
        is_plain = settings.confidence is None and settings.budget_groups == "intersections"
        return is_plain and settings.budget.keys() <= {"dp", "eo"} and len(self.labels.names) == 2

    @property
    def _judges_on_validation(self) -> bool:
        return self.groups_were_seen or (self.settings.confidence is None and self.settings.budget_rows == "val")

    @property
    def _budget(self) -> Budget:
        return Budget(self.settings.budget, self.settings.confidence, self.settings.balanced)

    @property
    def _people(self) -> People:
        data, each = self.data, self.settings.budget_groups == "each"
        return People(self.labels, data.attributes if each else {" & ".join(data.attributes): data.groups}, data.units)

    @property
    def _remedy(self) -> str:
        remedies = ["Add rows, loosen the limit or lower eval.confidence."]
        if self.groups_were_seen:
            remedies.append("Only validation rows can judge an encoder that was fitted, so raise data.val_fraction.")
            remedies.append("With method=raw and no eval.erase, the training rows count too.")
        if len(self.data.attributes) > 1 and self.settings.budget_groups != "each":
            remedies.append("eval.budget_groups=each holds each attribute on its own, in larger groups.")
        return " ".join(remedies)

    def _folds(self, people: People, n_train: int) -> list[Fold]:
        """Over the training rows, and after them the validation rows."""
        if not self._judges_on_validation:
            return crossed_folds(people.units, self.seed)
        rng = np.random.default_rng(self.seed)
        return [(rng.permutation(n_train), n_train + rng.permutation(len(people.units) - n_train))]

    def _learn(self, x: Matrix, targets: Rows, n_classes: int) -> Probe:
        """The rows come in random order. A tenth of them choose the probe."""
        cut = max(1, len(targets) // 10)
        if len(targets) < MIN_PROBE_ROWS or len(np.unique(targets[cut:])) < 2:
            return probe_of_shares(x.shape[1], targets, n_classes)
        fitted_on, chosen_on = Labelled(x[cut:], targets[cut:]), Labelled(x[:cut], targets[:cut])
        return fit_probe(self.settings.probe, fitted_on, chosen_on, n_classes, self.seed)

    def _refuse_missing_cells(self) -> None:
        labels, groups = self.labels, self.data.groups
        for label, name in enumerate(labels.names):
            with_label = labels.codes == label
            if len((found := groups.keep(self.data.tasks[self.name].codes == label)).names) < 2:
                raise UserError(
                    f"In all the data, the label {name!r} of {self.name!r} occurs only in {list(found.names)}. Without "
                    "a confidence a budget needs it in two groups: set eval.confidence, or add rows."
                )
            if any(
                len(groups.keep(with_label & (self.data.split == part)).names) < 2 for part in (Split.TRAIN, Split.VAL)
            ):
                raise UserError(
                    f"A fairness budget needs each class of {self.name!r} in two groups, among both training and "
                    "validation rows. Raise data.val_fraction or eval.label_fraction."
                )
