"""An encoder, and the weighted sum of terms that trains it.

`config.recipe` is the method's entry in core/methods.py. A "target" is a vector that the loader serves with each row,
for a term to aim at. A "phase" is a stretch of training with its own weights of the terms. Only clustering has several.
"""

import math
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ccl_dist.core import plugins
from ccl_dist.core.config import Config
from ccl_dist.core.errors import UserError
from ccl_dist.core.methods import TERMS, PhaseKind, Target
from ccl_dist.data.dataset import Dataset
from ccl_dist.data.loader import Batch, DataLoader, embed, rows_at_a_time
from ccl_dist.methods.passes import Encoding, Passes
from ccl_dist.methods.phases import Phases
from ccl_dist.methods.term import Logs, Setup, Step, Term
from ccl_dist.metrics.leakage import effective_rank, spread
from ccl_dist.nn import distributed
from ccl_dist.nn.backbone import Backbone
from ccl_dist.nn.batch_norm import global_statistics, training_layers
from ccl_dist.nn.distributed import send
from ccl_dist.nn.encoders import Encoder, lipschitz_projector, projector
from ccl_dist.nn.norm_policy import NormPolicy
from ccl_dist.nn.recompute import add_activation_checkpoints
from ccl_dist.nn.transport import Transport
from ccl_dist.nn.tuning import blocks_of
from ccl_dist.tables.categories import MISSING

MONITORED_ROWS = 1024


@dataclass
class TermSpec:
    """A term that is still to be built."""

    path: str
    """The import path of the term's class."""
    arguments: dict[str, object]
    target: Target | None = None
    """The name of the target that the term reads from each batch, if any."""
    weights: dict[PhaseKind, float] = field(default_factory=dict)
    """The term's weight in each kind of phase. In any other kind it is left out."""

    @classmethod
    def of(cls, use: str, config: Config) -> "TermSpec":
        """Return the spec, without weights, of the built-in term or the import path `use`."""
        if use not in TERMS:
            return cls(use, {})
        term = TERMS[use]
        arguments = {name: config.value(key) for name, key in term.keys.items()}
        return cls(f"ccl_dist.methods.{term.path}", arguments, term.target)


def choose_terms(config: Config) -> dict[str, TermSpec]:
    """Return the terms that have a weight, by name.

    The method's come first. Those of `loss.terms` follow, and replace or amend any of the same name.
    """
    specs: dict[str, TermSpec] = {}
    for name, factors, during in config.recipe.terms:
        weight = math.prod(config.value(factor) if isinstance(factor, str) else factor for factor in factors)
        spec = specs.setdefault(name, TermSpec.of(name, config))
        spec.weights |= dict.fromkeys(during, weight)  # `during` is a flag, which yields each kind of phase in it
    for name, term in config.loss.terms.items():
        if term.weight is not None:
            weights = dict.fromkeys(PhaseKind.ANY, term.weight)
            specs[name] = replace(TermSpec.of(term.use or name, config), weights=weights)
        if name in specs:
            specs[name].arguments |= term.model_extra or {}  # its keys other than `use` and `weight`
    chosen = {name: spec for name, spec in specs.items() if any(spec.weights.values())}
    if not chosen:
        raise UserError(
            f"method={config.method} has no term with a weight. Add one, as in loss.terms.ccl.weight=1.", code="no-term"
        )
    return chosen


class Objective(nn.Module):
    """Everything that trains, as one module from a batch to its loss: the networks, the phases and the terms."""

    def __init__(
        self, encoder: Encoder, data: Dataset, config: Config, steps: int, backbone: Backbone | None = None
    ) -> None:
        """`steps` is the length of the whole schedule. A `backbone` is given only if it is to be fine-tuned."""
        super().__init__()
        method = config.recipe
        specs = choose_terms(config)
        builders = {name: plugins.resolve(spec.path, f"loss.terms.{name}.use") for name, spec in specs.items()}
        self.train_settings = config.train
        self.groups = data.conditions
        """Each row's group [rows] as training sees it, where a rare group counts as not known."""
        self.labels = {} if config.clusters else _usable_labels(data, config.eval.label_fraction, config.seed)
        self.weights = {name: spec.weights for name, spec in specs.items()}

        self.backbone = backbone
        self.encoder = encoder
        self._encoding = Encoding(*self.encoding_networks, is_compiled=config.train.compile)
        if config.train.activation_checkpoints:
            first_network = backbone.encoder if backbone else encoder
            add_activation_checkpoints(_checkpointed_blocks(first_network, config.train.compile))
        self.targets = sorted({spec.target for spec in specs.values() if spec.target})
        """The names of the targets that the loader must serve with each batch."""

        make_phases = plugins.resolve(f"ccl_dist.methods.{method.phases}", "method")
        readers = [make_phases, *builders.values()]
        reads_projections = any(getattr(reader, "uses_projector", True) for reader in readers)
        reads_second_view = any(getattr(builder, "uses_second_view", True) for builder in builders.values())
        self.n_views = 2 if reads_projections or reads_second_view else 1
        self.group_inputs = len(data.groups.names) if method.projector == "conditional" else 0
        """How many of the projector's inputs are the one-hot group. Only a conditional projector has any."""
        self.projector = _projector(config, encoder.dim + self.group_inputs) if reads_projections else None
        self.norm = NormPolicy.choose(config.train, self.encoding_networks, self.projector, self.n_views)
        self.phases: Phases = make_phases(config, data.conditions)
        self.phase = 0
        """The position in the schedule of phases that training is at, or ended at."""

        classes = {task: len(data.tasks[task].names) for task in self.labels}
        setup = Setup(
            encoder=encoder.spec,
            dim=encoder.dim,
            groups=data.groups,
            sensitive_values=data.sensitive_values,
            classes=classes,
            steps=steps,
            config=config,
            network=self.network,
        )
        self.has_plugins = bool(config.import_paths)
        self.terms = nn.ModuleDict()
        for name, builder in builders.items():
            self.terms[name] = plugins.call(builder, specs[name].arguments, f"loss.terms.{name}", setup=setup)

    def forward(self, batch: Batch, is_logged: bool = False) -> tuple[Tensor, Logs]:
        """Return this rank's loss, whose mean over ranks is the batch's, and the logs if the step `is_logged`."""
        device_type = batch.views.device.type
        norm = self.norm.for_batch(batch.counts)
        passes = Passes(norm, torch.is_autocast_enabled(device_type), self.train_settings.chunk_size)
        groups = self.groups[batch.rows]
        labels = {task: codes[batch.rows] for task, codes in self.labels.items()}

        features = passes.encode(self._encoding, batch.views[: self.n_views])
        projections = self._projections(features, groups[batch.local], passes)
        step = Step(
            batch,
            own_features=features,
            own_projections=projections,
            host_groups=groups,
            host_labels=labels,
            phases=self.phases,
            is_logged=is_logged,
            passes=passes,
        )
        with torch.autocast(device_type, enabled=False), self._statistics_of_terms():
            loss = self._zero_from_idle_parts(step) if len(self.phases.schedule) > 1 or step.ranks > 1 else 0
            for name, term in self.terms.items():
                weight = self.weights[name].get(self.phase_kind)
                if weight:
                    loss = loss + weight * self._checked_and_logged(name, term(step), step)
            if is_logged:
                self._record(step)
        norm.finish()
        assert isinstance(loss, Tensor)
        return loss, step.logs

    @property
    def encoding_networks(self) -> nn.Sequential:
        """The networks that turn views into features: any backbone that trains, and the encoder."""
        return nn.Sequential(*(network for network in (self.backbone, self.encoder) if network is not None))

    @property
    def phase_kind(self) -> PhaseKind:
        return self.phases.schedule[self.phase][1]

    @property
    def _ddp_params_and_buffers_to_ignore(self) -> list[str]:
        """The names of the buffers that are equal on all ranks already. DDP reads this, and then does not send them."""
        alike = (_BatchNorm, Encoder, Backbone, Transport)
        owners = {name: module for name, module in self.named_modules() if isinstance(module, alike)}
        owners |= dict(self.phases.named_modules(prefix="phases"))
        return [buffer for name, owner in owners.items() for buffer, _ in owner.named_buffers(name, recurse=False)]

    def see_targets(self, targets: Mapping[Target, Tensor]) -> None:
        """Show the terms the targets [rows, dim] of some training rows."""
        for term in self.terms.values():
            if isinstance(term, Term):
                term.see_targets(targets)

    def begin_phase(self, loader: DataLoader) -> None:
        """Prepare for the current phase. Every rank calls it before the phase's first step.

        A checkpoint holds whatever this changes.
        """
        size = rows_at_a_time(self.train_settings)
        self.phases.begin(
            self.phase, self.encoder, self.projector, lambda network, rows: embed(network, loader, rows, size)
        )

    def frozen_weights(self) -> set[str]:
        """Return the names of the pretrained weights that never train. Being loaded afresh, they need no checkpoint."""
        frozen = {weight for weight in self.encoding_networks.parameters() if not weight.requires_grad}
        return {name for name, weight in self.named_parameters(remove_duplicate=False) if weight in frozen}

    @torch.no_grad()
    def after_step(self, step: int) -> None:
        for term in self.terms.values():
            if isinstance(term, Term):
                term.after_step(step)

    def network(self) -> nn.Sequential:
        """Return the modules that turn views into projections, or into features if there is no projector."""
        if self.projector is None:
            return self.encoding_networks
        return self.encoding_networks + nn.Sequential(self.projector)

    def _statistics_of_terms(self) -> AbstractContextManager[object]:
        """Return the context that gives BatchNorm inside the terms its statistics.

        A user's term may have BatchNorm of its own, over any rows. Built-in terms run theirs through the step's passes.
        """
        return global_statistics() if self.has_plugins else nullcontext()

    def _projections(self, features: Tensor, groups: np.ndarray, passes: Passes) -> Tensor | None:
        """Return the projector's output [2, local rows, d], or None if there is no projector.

        A conditional projector is given the `groups` [local rows] beside the `features` [2, local rows, dim].
        """
        if self.projector is None:
            return None
        if self.group_inputs:
            one_hot = send(groups[:, None] == np.arange(self.group_inputs), features.device, features.dtype)
            features = torch.cat([features, one_hot.expand(2, -1, -1)], dim=2)
        return passes.project(self.projector, features)

    def _zero_from_idle_parts(self, step: Step) -> Tensor | int:
        """Return a zero that depends on the projector and on the phases' parameters.

        DDP waits for a gradient of every weight, also of the shared parts that no term reads in the current phase.
        """
        parts = (step.own_projections, *self.phases.parameters())
        return sum(part[:0].sum().float() for part in parts if part is not None)  # an empty sum keeps the dependence

    def _checked_and_logged(self, name: str, value: object, step: Step) -> Tensor:
        """Check that a term has returned a scalar, log it, and return it."""
        if not isinstance(value, Tensor) or value.ndim:
            raise UserError(
                f"The term {name!r} must return a tensor with no axes. Take the mean of its values.",
                code="plugin-result",
            )
        if step.is_logged:
            step.record_sum(f"terms/{name}", value / step.ranks)
        return value

    @torch.no_grad()
    def _record(self, step: Step) -> None:
        """Log the signs of a collapse in a sample of the features, and whatever the phases report."""
        sample = distributed.first_rows(step.own_features[0].float(), step.batch.counts, MONITORED_ROWS)
        if distributed.is_main():
            rows = sample.cpu().numpy()
            step.record("embedding/spread", spread(rows))
            step.record("embedding/effective_rank", effective_rank(rows))
        for name, value in self.phases.logs(self.phase, step.own_projections, len(step.batch.rows)).items():
            step.record(name, value)


def _checkpointed_blocks(encoder: Encoder, is_compiled: bool) -> list[nn.Module]:
    """Return the encoder's blocks of several layers for `train.activation_checkpoints`, or refuse that setting."""
    names = [name for name in blocks_of(encoder.body) if list(encoder.body.get_submodule(name).children())]
    if not names:
        raise UserError(
            f"{encoder.spec.name} has no list of blocks for train.activation_checkpoints. Use train.chunk_size.",
            code="no-blocks",
        )
    if is_compiled and training_layers(encoder.body):  # a compiled checkpoint would bypass the `NormPolicy`
        raise UserError(
            "train.activation_checkpoints cannot be compiled for a network whose BatchNorm trains. Set "
            "train.chunk_size instead, or train.compile=false.",
            code="cannot-compile",
        )
    return [encoder.body.get_submodule(name) for name in names]


def _projector(config: Config, fan_in: int) -> nn.Sequential:
    if config.recipe.projector == "identity":
        return nn.Sequential(nn.Identity())
    build = lipschitz_projector if config.loss.objective == "wasserstein" else projector
    return build(fan_in, config.model.projector_hidden, config.model.projector_dim)


def _usable_labels(data: Dataset, fraction: float, seed: int) -> dict[str, np.ndarray]:
    """Return each task's labels [rows], with MISSING for all but a `fraction` of the training rows'."""
    usable = {task: np.full(len(data.split), MISSING) for task in data.tasks}
    for task, labels in usable.items():
        rows = data.labelled(task, fraction, seed)
        labels[rows] = data.tasks[task].codes[rows]
    return usable
