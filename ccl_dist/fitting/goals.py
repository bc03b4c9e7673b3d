"""What a model is for, which decides its last stages: predicting labels, or clustering."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from torch import nn

from ccl_dist.config import ClusterConfig, EvalConfig, Recipe
from ccl_dist.config.methods import METHODS
from ccl_dist.data.manifest import Manifest
from ccl_dist.data.plan import Rows, Stream, generator
from ccl_dist.data.splits import Split
from ccl_dist.data.tables.categories import MISSING
from ccl_dist.errors import UserError
from ccl_dist.evaluation.erasure import fit_eraser
from ccl_dist.evaluation.metrics import MAX_CELLS, refuse_too_many_cells
from ccl_dist.fitting.embedded import Embedded, Embeddings
from ccl_dist.fitting.heads import Task
from ccl_dist.models.clusters import ClusterHead
from ccl_dist.stages.clusters import Clusters
from ccl_dist.stages.eraser import EraserStage
from ccl_dist.stages.heads import Heads
from ccl_dist.stages.model import Model
from ccl_dist.stages.stage import Stage
from ccl_dist.terms.objective import Objective


class Goal(Protocol):
    """Building one refuses whatever would otherwise fail only after training."""

    def rows(self) -> dict[Split, Rows]:
        """Those to embed: for fitting the last stages, and for scoring them."""

    def fit(self, embedded: Embeddings, objective: Objective | None) -> list[Stage]:
        """The stages that follow the encoder. No test row plays a part."""

    def refit(self, model: Model, embedded: Embeddings) -> Model:
        """A finished model, for this goal's labels and groups."""


def goal_of(data: Manifest, recipe: Recipe) -> Goal:
    if recipe.clusters:
        return Clustering(data, recipe.cluster, recipe.seed)
    return Probing(data, recipe.eval, recipe.seed, is_trained=METHODS[recipe.method].weights is not None)


class Probing:
    def __init__(self, data: Manifest, settings: EvalConfig, seed: int, is_trained: bool) -> None:
        if (settings.every or settings.budget) and not data.tasks:
            raise UserError("eval.every and a fairness budget need a label to probe. Set data.label, or unset them.")
        if settings.erase and len(data.groups.keep(data.rows(Split.TRAIN)).names) < 2:
            raise UserError("eval.erase needs training rows of two known groups. Fill the attribute in, or unset it.")
        for labels in data.tasks.values():
            refuse_too_many_cells(data.groups, labels)
        self.data, self.settings, self.seed = data, settings, seed
        self.tasks = [Task(name, data, settings, seed, is_trained or settings.erase) for name in data.tasks]

    def rows(self, limit: int | None = None) -> dict[Split, Rows]:
        """Every test row, and up to `limit` training and validation rows, those with a usable label first.

        A budget gets a random sample instead, since the rows with a label may not be like the others.
        """
        data = self.data
        usable = np.zeros(len(data.split), bool)
        for task in () if self.settings.confidence and self.settings.budget else self.tasks:
            usable |= task.labels.codes != MISSING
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

    def _heads(self, train: Embedded, val: Embedded) -> Heads:
        fitted = {task.name: task.fit(train, val) for task in self.tasks}
        heads = {name: head for name, (head, _) in fitted.items()}
        choices = {name: choice for name, (_, choice) in fitted.items() if choice}
        return Heads({task.name: task.labels.names for task in self.tasks}, heads, choices)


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
