"""What a model is for, which decides its last stages: predicting labels, or clustering."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import nn

from ccl_dist.config import ClusterConfig, EvalConfig, Recipe
from ccl_dist.data.manifest import Manifest
from ccl_dist.data.plan import Rows, Stream, generator
from ccl_dist.data.splits import Split
from ccl_dist.data.tables.categories import MISSING, Categories
from ccl_dist.errors import UserError
from ccl_dist.evaluation import budget
from ccl_dist.evaluation.erasure import fit_eraser
from ccl_dist.evaluation.metrics import MAX_CELLS, refuse_too_many_cells
from ccl_dist.evaluation.probes import Labelled, Probe, fit_probe
from ccl_dist.models.clusters import ClusterHead
from ccl_dist.models.layers import Matrix
from ccl_dist.stages.clusters import Clusters
from ccl_dist.stages.eraser import EraserStage
from ccl_dist.stages.heads import Heads
from ccl_dist.stages.model import Model
from ccl_dist.stages.stage import Stage
from ccl_dist.terms.objective import Objective


class Embedded(NamedTuple):
    rows: Rows
    """[n]: positions in the manifest."""
    x: Matrix
    """[n, dim]."""

    def where(self, mask: Any) -> "Embedded":
        return self if mask.all() else Embedded(self.rows[mask], self.x[mask])

    def known(self, values: Categories) -> "Embedded":
        return self.where(values.codes[self.rows] != MISSING)

    def with_labels(self, labels: Categories) -> Labelled:
        return Labelled(self.x, labels.codes[self.rows])

    def for_budget(self, labels: Categories, groups: Categories) -> budget.Rows:
        return budget.Rows(self.x, labels.codes[self.rows], groups.codes[self.rows])


Embeddings = dict[Split, Embedded]


class Goal(Protocol):
    """Building one refuses whatever would otherwise fail only after training."""

    def rows(self) -> dict[Split, Rows]:
        """Those to embed: for fitting the last stages, and for scoring them."""

    def fit(self, embedded: Embeddings, objective: Objective | None) -> list[Stage]:
        """The stages that follow the encoder. No test row plays a part."""

    def refit(self, model: Model, embedded: Embeddings) -> Model:
        """A finished model, for this goal's labels and groups."""


def goal_of(data: Manifest, recipe: Recipe) -> Goal:
    return Clustering(data, recipe.cluster, recipe.seed) if recipe.clusters else Probing(data, recipe.eval, recipe.seed)


@dataclass(frozen=True)
class Probing:
    data: Manifest
    settings: EvalConfig
    seed: int

    def __post_init__(self) -> None:
        data, settings = self.data, self.settings
        if (settings.every or settings.budget) and not data.tasks:
            raise UserError(
                "eval.every, eval.max_dp and eval.max_eo need a label to probe. Set data.label, or unset them."
            )
        if settings.erase and len(data.groups.keep(data.rows(Split.TRAIN)).names) < 2:
            raise UserError("eval.erase needs training rows of two known groups. Fill the attribute in, or unset it.")
        for task, labels in data.tasks.items():
            refuse_too_many_cells(data.groups, labels)
            if settings.budget:
                self._refuse_impossible_budget(task)

    def rows(self, limit: int | None = None) -> dict[Split, Rows]:
        """Every test row, and up to `limit` training and validation rows, those with a usable label first."""
        data = self.data
        usable = np.zeros(len(data.split), bool)
        for task, labels in data.tasks.items():
            usable[self._labelled(task)] = True
            usable |= (data.split == Split.VAL) & (labels.codes != MISSING)
        chosen = {Split.TEST: data.rows(Split.TEST)}
        for split in (Split.TRAIN, Split.VAL):
            rows = generator(self.seed, Stream.SAMPLE).permutation(data.rows(split))
            chosen[split] = np.sort(rows[np.argsort(~usable[rows], kind="stable")[: limit or self.settings.max_rows]])
        return chosen

    def fit(self, embedded: Embeddings, objective: Objective | None) -> list[Stage]:
        train, val, groups = embedded[Split.TRAIN], embedded[Split.VAL], self.data.groups
        if not self.settings.erase:
            return [self._heads(train, val)]
        eraser = EraserStage(fit_eraser(*train.known(groups).with_labels(groups)))
        return [eraser, self._heads(*(Embedded(part.rows, eraser(part.x)) for part in (train, val)))]

    def refit(self, model: Model, embedded: Embeddings) -> Model:
        trained = [stage for stage in model.stages if not isinstance(stage, EraserStage | Heads)]
        return Model([*trained, *self.fit(embedded, None)])

    def usable(self, task: str, train: Embedded, val: Embedded) -> tuple[Embedded, Embedded]:
        """Of each part, the rows whose label may be used."""
        return train.where(np.isin(train.rows, self._labelled(task))), val.known(self.data.tasks[task])

    def _heads(self, train: Embedded, val: Embedded) -> Heads:
        settings, groups = self.settings, self.data.groups
        heads: dict[str, Probe | budget.BudgetHead] = {}
        searches = {}
        for task, labels in self.data.tasks.items():
            fitted_on, chosen_on = self.usable(task, train, val)
            labelled = fitted_on.with_labels(labels)
            probe = fit_probe(settings.probe, labelled, chosen_on.with_labels(labels), len(labels.names), self.seed)
            heads[task] = plain = probe.balanced(labelled.y) if settings.balanced else probe
            if settings.budget:
                rows = fitted_on.for_budget(labels, groups), chosen_on.for_budget(labels, groups)
                searches[task] = budget.search(probe, plain, *rows, len(groups.names), settings, self.seed)
                heads[task] = searches[task].head
        return Heads({task: labels.names for task, labels in self.data.tasks.items()}, heads, searches)

    def _labelled(self, task: str) -> Rows:
        return self.data.labelled(task, self.settings.label_fraction, self.seed)

    def _refuse_impossible_budget(self, task: str) -> None:
        labels, groups = self.data.tasks[task], self.data.groups
        if len(labels.names) != 2:
            raise UserError(f"A fairness budget needs two classes, and {task!r} has more. Name one in data.positive.")
        for rows in (self._labelled(task), self.data.rows(Split.VAL)):
            if any(len(groups.keep(rows[labels.codes[rows] == label]).names) < 2 for label in (0, 1)):
                raise UserError(
                    f"A fairness budget needs each class of {task!r} in two groups, among both training and validation "
                    "rows. Raise data.val_fraction or eval.label_fraction."
                )


@dataclass(frozen=True)
class Clustering:
    data: Manifest
    settings: ClusterConfig
    seed: int

    def __post_init__(self) -> None:
        data, k = self.data, self.settings.k or 0
        if len(data.tasks) > 1:
            raise UserError("Clusters are scored against one label. Name just one in data.label.")
        widest = max(len(each.names) for each in (data.groups, *data.tasks.values()))
        if k > len(data.split) // 2 or k * widest > MAX_CELLS:
            raise UserError(
                f"cluster.k={k} needs twice as many rows, and at most {MAX_CELLS // k:,} groups or classes. There are "
                f"{len(data.split):,} and {widest}. Lower it."
            )

    def rows(self) -> dict[Split, Rows]:
        return {Split.TRAIN: self.data.rows(Split.TRAIN)}

    def fit(self, embedded: Embeddings, objective: Objective | None) -> list[Stage]:
        """The clusters lie in the projector's space if it can do without the group, and else in the encoder's."""
        space, centres = nn.Sequential(), None
        if objective and objective.projector and not objective.group_inputs:
            space = objective.projector
            centres = objective.clusterer.placed_centres() if objective.clusterer else None
        x, k, temperature = embedded[Split.TRAIN].x, self.settings.k or 0, self.settings.temperature
        return [Clusters(ClusterHead.of(space, centres, x, k, temperature, self.seed))]

    def refit(self, model: Model, embedded: Embeddings) -> Model:
        return model  # clusters depend on no label
