"""The parts of a model before it is fitted. Every mistake in the settings surfaces when they are assembled."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from torch import nn

from ccl_dist.config import Recipe
from ccl_dist.config.methods import METHODS
from ccl_dist.data.inputs import ImageInputs, TableInputs
from ccl_dist.data.manifest import Manifest
from ccl_dist.data.plan import BatchPlan
from ccl_dist.data.splits import Split
from ccl_dist.errors import RunError
from ccl_dist.fitting.embedded import Embedded, Embeddings
from ccl_dist.fitting.goals import Goal, goal_of
from ccl_dist.models.backbone import Backbone, pretrained_backbone
from ccl_dist.models.encoders import Encoder, encoder_spec
from ccl_dist.models.modes import seeded
from ccl_dist.models.weights import fetch_weights, load_weights
from ccl_dist.stages.images import CentreSquares
from ccl_dist.stages.model import Model
from ccl_dist.stages.networks import BackboneStage, EncoderStage
from ccl_dist.stages.stage import Stage
from ccl_dist.stages.tables import TableColumns
from ccl_dist.storage import sha256
from ccl_dist.terms.objective import Objective
from ccl_dist.training import recalibration
from ccl_dist.training.embedding import embed, rows_at_a_time
from ccl_dist.training.feed import Feed
from ccl_dist.training.hooks import Hook
from ccl_dist.training.loop import Trainer, total_steps
from ccl_dist.training.optimizers import scheduled_steps
from ccl_dist.training.runtime import Runtime, choose_precision


@dataclass(frozen=True)
class Parts:
    data: Manifest
    recipe: Recipe
    goal: Goal
    backbone: Backbone | None
    encoder: Encoder
    objective: Objective | None
    """None if nothing is to be trained."""
    weights_checksum: str | None = None
    """Of any pretrained weights."""

    @property
    def plan(self) -> BatchPlan:
        return _plan(self.data, self.recipe, self.recipe.train.batches)

    @property
    def steps(self) -> int:
        return total_steps(self.recipe.train, self.plan) if self.objective else 0

    @property
    def frozen_backbone(self) -> Backbone | None:
        """The backbone, if its features stand in for the images."""
        return None if self.recipe.model.fine_tune else self.backbone

    @property
    def network(self) -> nn.Module:
        """From what the feed serves to the encoder's output."""
        return (
            nn.Sequential(self.backbone, self.encoder) if self.backbone and not self.frozen_backbone else self.encoder
        )

    def precision(self, device: torch.device) -> str:
        shape = self.encoder.spec.input_shape if self.frozen_backbone else self.data.inputs.shape
        return choose_precision(self.recipe.train.precision, device, shape)

    def trainer(self, feed: Feed, runtime: Runtime) -> Trainer:
        assert self.objective is not None
        return Trainer(self.objective, feed, self.plan, self.recipe.train, runtime, self.precision(runtime.device))

    def train(self, feed: Feed, runtime: Runtime, hooks: Sequence[Hook] = ()) -> None:
        if self.objective is None:
            return
        self.trainer(feed, runtime).train(hooks)
        if self.recipe.train.batches == "one-group":
            mixed = feed.batches(_plan(self.data, self.recipe, "mixed"), 0, recalibration.BATCHES)
            recalibration.recalibrate(self.encoder, mixed)

    def embed(self, feed: Feed) -> Embeddings:
        """The encoder's output for the rows that the goal needs. All ranks take part, and rank 0 gets it."""
        encoder, size = self.network.to(feed.device), rows_at_a_time(self.recipe.train)
        return {split: Embedded(rows, embed(encoder, feed, rows, size)) for split, rows in self.goal.rows().items()}

    def model(self, embedded: Embeddings) -> Model:
        """Fit the stages that follow the encoder, and put all of them together."""
        if not all(np.isfinite(part.x.sum(dtype=float)) for part in embedded.values()):
            raise RunError("The encoder's output is not finite: training diverged. Lower train.lr, with a new `out`.")
        stages = [self._first_stage()]
        if self.backbone:
            stages.append(BackboneStage(self.backbone.cpu().eval()))
        stages.append(EncoderStage(self.encoder.cpu().eval()))
        return Model([*stages, *self.goal.fit(embedded, self.objective)])

    def _first_stage(self) -> Stage:
        match self.data.inputs:
            case TableInputs(preprocessing=preprocessing):
                return TableColumns(preprocessing)
            case ImageInputs(images=images, size=size, stored_size=stored_size):
                return CentreSquares(size, size if self.frozen_backbone else stored_size, images.bits)


def _plan(data: Manifest, recipe: Recipe, batches: Literal["mixed", "one-group"]) -> BatchPlan:
    rows = data.rows(Split.TRAIN)
    return BatchPlan(rows, data.groups.codes[rows], recipe.train.batch_size, recipe.seed, batches)


def assemble(data: Manifest, recipe: Recipe) -> Parts:
    goal, method = goal_of(data, recipe), METHODS[recipe.method]
    settings = recipe.model.model_copy(update={"encoder": method.encoder or recipe.model.encoder})
    backbone, checksum, input_shape = None, None, data.inputs.shape
    if settings.backbone:
        with seeded():
            backbone, checksum = pretrained_backbone(recipe.model, input_shape)
        input_shape = (backbone.encoder.dim,)
    if tuned := backbone if settings.fine_tune and method.weights else None:
        tuned.unfreeze()
    with seeded(recipe.seed):
        bottleneck = recipe.hide.dim if method.hides else None
        encoder = Encoder(
            replace(encoder_spec(settings, input_shape), bottleneck=bottleneck, groups=len(data.groups.names))
        )
        steps = scheduled_steps(recipe.train, _plan(data, recipe, recipe.train.batches).steps_per_epoch)
        objective = Objective(encoder, data, recipe, steps, tuned) if method.weights else None
    if settings.weights and not (method.encoder or backbone):
        load_weights(encoder, path := fetch_weights(settings.weights))
        checksum = sha256(path)
    return Parts(data, recipe, goal, backbone, encoder, objective, checksum)
