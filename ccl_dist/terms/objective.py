"""An encoder, and the weighted sum of terms that trains it."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ccl_dist import distributed, plugins
from ccl_dist.config import Recipe
from ccl_dist.config.methods import METHODS, TERMS, ByPhase
from ccl_dist.data.manifest import Manifest
from ccl_dist.data.tables.categories import MISSING
from ccl_dist.errors import UserError
from ccl_dist.models.backbone import Backbone
from ccl_dist.models.clusterer import Clusterer, Phase
from ccl_dist.models.collapse import effective_rank, spread
from ccl_dist.models.encoders import Encoder
from ccl_dist.models.projector import lipschitz_projector, projector
from ccl_dist.models.transport import Transport
from ccl_dist.sending import send
from ccl_dist.terms.step import Setup, Step
from ccl_dist.training.chunks import encode_in_chunks
from ccl_dist.training.embedding import embed, rows_at_a_time
from ccl_dist.training.feed import Batch, Feed
from ccl_dist.training.hooks import Readings
from ccl_dist.training.loop import Trainable

MONITORED_ROWS = 1024


@dataclass(frozen=True)
class Choice:
    """A term that is still to be built."""

    path: str
    weights: ByPhase
    options: dict[str, object]


def choose_terms(recipe: Recipe) -> dict[str, Choice]:
    """The method's terms, and then those of `loss.terms`, which replace any of the same name."""
    method_weights = METHODS[recipe.method].weights
    assert method_weights is not None
    choices = {name: Choice(TERMS[name], _by_phase(weight), {}) for name, weight in method_weights(recipe).items()}
    for name, term in recipe.loss.terms.items():
        use = term.use or name
        choices[name] = Choice(TERMS.get(use, use), _by_phase(term.weight), term.model_extra or {})
    if not (chosen := {name: choice for name, choice in choices.items() if any(choice.weights)}):
        raise UserError(f"method={recipe.method} has no term with a weight. Add one, as in loss.terms.ccl.weight=1.")
    return chosen


def _by_phase(weight: float | ByPhase) -> ByPhase:
    return weight if isinstance(weight, ByPhase) else ByPhase(weight, weight, weight)


class Objective(Trainable):
    def __init__(
        self, encoder: Encoder, data: Manifest, recipe: Recipe, steps: int, backbone: Backbone | None = None
    ) -> None:
        """A `backbone` is given only if it is to be fine-tuned."""
        super().__init__()
        method, choices = METHODS[recipe.method], choose_terms(recipe)
        builders = {name: plugins.resolve(choice.path, f"loss.terms.{name}.use") for name, choice in choices.items()}
        self.train_settings, self.groups = recipe.train, data.conditions
        self.labels = {} if recipe.clusters else _usable_labels(data, recipe.eval.label_fraction, recipe.seed)
        self.weights = {name: choice.weights for name, choice in choices.items()}

        self.backbone, self.encoder = backbone, encoder
        encode = nn.Sequential(backbone, encoder).forward if backbone else encoder.forward
        # An epoch has batches of two sizes at most. Two fixed graphs are faster than one for any size.
        self._encode = torch.compile(encode, dynamic=False) if recipe.train.compile else encode
        self.group_inputs = len(data.groups.names) if method.projector_takes_group else 0
        self.projector = None
        if method.clusters or any(getattr(builder, "uses_projector", True) for builder in builders.values()):
            build = lipschitz_projector if recipe.loss.objective == "wasserstein" else projector
            model = recipe.model
            self.projector = build(encoder.dim + self.group_inputs, model.projector_hidden, model.projector_dim)
        self.clusterer = None
        if method.clusters:
            self.clusterer = Clusterer(recipe.cluster, recipe.model.projector_dim, data.conditions, recipe.seed)

        classes = {task: len(data.tasks[task].names) for task in self.labels}
        setup = Setup(encoder.spec.input_shape, encoder.dim, data.groups, classes, steps, recipe)
        self.terms = nn.ModuleDict()
        for name, builder in builders.items():
            self.terms[name] = plugins.call(builder, choices[name].options, f"loss.terms.{name}", setup=setup)

        self.schedule = self.clusterer.schedule() if self.clusterer else [(0.0, Phase.PRETRAINING)]
        self.period_starts = [share for share, _ in self.schedule]

    def forward(self, batch: Batch, is_logged: bool = False) -> tuple[Tensor, Readings]:
        """This rank's loss, whose mean over ranks is the batch's, and the readings of a logged step."""
        features = self._features(batch)
        groups, labels = self.groups[batch.rows], {task: codes[batch.rows] for task, codes in self.labels.items()}
        projections = self._projections(features, groups[batch.own])
        step = Step(batch, features, projections, groups, labels, self.clusterer, is_logged)
        with torch.autocast(features.device.type, enabled=False):
            loss = self._idle_parts(step) if self.clusterer or step.ranks > 1 else 0
            for name, term in self.terms.items():
                if weight := self.weights[name][self.phase]:
                    loss = loss + weight * self._value(name, term(step), step)
            if is_logged:
                self._record(step)
        assert isinstance(loss, Tensor)
        return loss, step.readings

    @property
    def phase(self) -> Phase:
        return self.schedule[self.period][1]

    @property
    def _ddp_params_and_buffers_to_ignore(self) -> list[str]:
        """Buffers that are equal on all ranks already, and that DDP would send at every step."""
        alike = (_BatchNorm, Encoder, Backbone, Clusterer, Transport)
        owners = {name: module for name, module in self.named_modules() if isinstance(module, alike)}
        return [buffer for name, owner in owners.items() for buffer, _ in owner.named_buffers(name, recurse=False)]

    def begin_period(self, feed: Feed) -> None:
        if self.clusterer and self.projector:
            size = rows_at_a_time(self.train_settings)
            self.clusterer.begin(
                self.period, self.encoder, self.projector, lambda network, rows: embed(network, feed, rows, size)
            )

    def _features(self, batch: Batch) -> Tensor:
        """[2, own rows, dim]."""
        x, chunk_size = batch.views.flatten(0, 1), self.train_settings.chunk_size or len(batch.rows)
        chunks = -(-max(batch.counts) // chunk_size)  # equal on all ranks, for BatchNorm
        encoded = encode_in_chunks(self._encode, self.encoder, x, chunks) if chunks > 1 else self._encode(x)
        return encoded.unflatten(0, batch.views.shape[:2])

    def _projections(self, features: Tensor, groups: np.ndarray) -> Tensor | None:
        if self.projector is None:
            return None
        if self.group_inputs:
            one_hot = send(groups[:, None] == np.arange(self.group_inputs), features.device, features.dtype)
            features = torch.cat([features, one_hot.expand(2, -1, -1)], dim=2)
        return self.projector(features.flatten(0, 1)).unflatten(0, features.shape[:2])

    def _idle_parts(self, step: Step) -> Tensor | int:
        """Zero. DDP waits for a gradient of every weight, also of the shared parts that no term reads just now."""
        parts = (step.own_projections, self.clusterer.centres if self.clusterer else None)
        return sum(part[:0].sum().float() for part in parts if part is not None)

    def _value(self, name: str, value: object, step: Step) -> Tensor:
        if not isinstance(value, Tensor) or value.ndim:
            raise UserError(f"The term {name!r} must return a tensor with no axes. Take the mean of its values.")
        if step.is_logged:
            step.record_sum(f"terms/{name}", value / step.ranks)
        return value

    @torch.no_grad()
    def _record(self, step: Step) -> None:
        sample = distributed.first_rows(step.own_features[0].float(), step.batch.counts, MONITORED_ROWS)
        if distributed.is_main():
            step.record("embedding/spread", spread(rows := sample.cpu().numpy()))
            step.record("embedding/effective_rank", effective_rank(rows))
        if self.phase is Phase.CLUSTERING:
            log_p, views = step.own_log_assignments.flatten(0, 1), 2 * len(step.batch.rows)
            confidence, clusters = log_p.max(dim=1)
            shares = distributed.all_sum(clusters.bincount(minlength=log_p.shape[1])) / views
            step.record_sum("cluster/confidence", confidence.exp().sum() / views)
            step.record("cluster/largest_share", shares.max())
            step.record("cluster/smallest_share", shares.min())


def _usable_labels(data: Manifest, fraction: float, seed: int) -> dict[str, np.ndarray]:
    """For each task, [rows]: the labels that training may see, and MISSING elsewhere."""
    usable = {task: np.full(len(data.split), MISSING) for task in data.tasks}
    for task, labels in usable.items():
        rows = data.labelled(task, fraction, seed)
        labels[rows] = data.tasks[task].codes[rows]
    return usable
