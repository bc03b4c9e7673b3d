"""An encoder, and the weighted sum of terms that trains it."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.checkpoint import checkpoint

from ccl_dist.core import plugins
from ccl_dist.core.config import Config
from ccl_dist.core.errors import UserError
from ccl_dist.core.methods import TERMS, PhaseKind, Target
from ccl_dist.data.loader import Batch, DataLoader, embed, rows_at_a_time
from ccl_dist.methods.phases import Phases
from ccl_dist.methods.term import Logs, Setup, Step, Term
from ccl_dist.metrics.leakage import effective_rank, spread
from ccl_dist.nn import distributed
from ccl_dist.nn.backbone import Backbone
from ccl_dist.nn.batch_norm import global_statistics
from ccl_dist.nn.distributed import send
from ccl_dist.nn.encoders import Encoder, lipschitz_projector, projector
from ccl_dist.nn.norm_groups import GroupBatchNorm
from ccl_dist.nn.transport import Transport
from ccl_dist.tables.categories import MISSING
from ccl_dist.tables.dataset import Dataset

MONITORED_ROWS = 1024


@dataclass
class TermSpec:
    """A term that is still to be built."""

    path: str
    arguments: dict[str, object]
    target: Target | None = None
    weights: dict[PhaseKind, float] = field(default_factory=dict)

    @classmethod
    def of(cls, use: str, config: Config) -> "TermSpec":
        if use not in TERMS:
            return cls(use, {})
        arguments = {name: config.value(key) for name, key in TERMS[use].keys.items()}
        return cls(f"ccl_dist.methods.{TERMS[use].path}", arguments, TERMS[use].target)


def choose_terms(config: Config) -> dict[str, TermSpec]:
    """The method's terms, and then those of `loss.terms`, which replace or amend any of the same name."""
    specs: dict[str, TermSpec] = {}
    for name, factors, during in config.recipe.terms:
        weight = math.prod(config.value(factor) if isinstance(factor, str) else factor for factor in factors)
        specs.setdefault(name, TermSpec.of(name, config)).weights |= dict.fromkeys(during, weight)
    for name, term in config.loss.terms.items():
        if term.weight is not None:
            specs[name] = replace(
                TermSpec.of(term.use or name, config), weights=dict.fromkeys(PhaseKind.ANY, term.weight)
            )
        if name in specs:
            specs[name].arguments |= term.model_extra or {}
    if not (chosen := {name: spec for name, spec in specs.items() if any(spec.weights.values())}):
        raise UserError(f"method={config.method} has no term with a weight. Add one, as in loss.terms.ccl.weight=1.")
    return chosen


class Objective(nn.Module):
    def __init__(
        self, encoder: Encoder, data: Dataset, config: Config, steps: int, backbone: Backbone | None = None
    ) -> None:
        """A `backbone` is given only if it is to be fine-tuned."""
        super().__init__()
        method, specs = config.recipe, choose_terms(config)
        builders = {name: plugins.resolve(spec.path, f"loss.terms.{name}.use") for name, spec in specs.items()}
        self.train_settings, self.groups = config.train, data.conditions
        self.labels = {} if config.clusters else _usable_labels(data, config.eval.label_fraction, config.seed)
        self.weights = {name: spec.weights for name, spec in specs.items()}

        self.backbone, self.encoder = backbone, encoder
        encode = nn.Sequential(backbone, encoder).forward if backbone else encoder.forward
        # An epoch has batches of two sizes at most. Two fixed graphs are faster than one for any size.
        self._encode = torch.compile(encode, dynamic=False) if config.train.compile else encode
        self.targets = sorted({spec.target for spec in specs.values() if spec.target})
        """The names of those that the loader must serve with each batch."""

        make_phases = plugins.resolve(f"ccl_dist.methods.{method.phases}", "method")
        readers = [make_phases, *builders.values()]
        reads_projections = any(getattr(reader, "uses_projector", True) for reader in readers)
        reads_second_view = any(getattr(builder, "uses_second_view", True) for builder in builders.values())
        self.n_views = 2 if reads_projections or reads_second_view else 1
        self.group_inputs = len(data.groups.names) if method.projector == "conditional" else 0
        self.projector = _projector(config, encoder.dim + self.group_inputs) if reads_projections else None
        self.phases: Phases = make_phases(config, data.conditions)
        self.phase = 0
        """The position in their schedule that training is at, or ended at."""

        classes = {task: len(data.tasks[task].names) for task in self.labels}
        setup = Setup(
            encoder.spec, encoder.dim, data.groups, data.sensitive_values, classes, steps, config, self._network
        )
        self.has_plugins = bool(config.import_paths)
        self.terms = nn.ModuleDict()
        for name, builder in builders.items():
            self.terms[name] = plugins.call(builder, specs[name].arguments, f"loss.terms.{name}", setup=setup)

    def forward(self, batch: Batch, is_logged: bool = False) -> tuple[Tensor, Logs]:
        """This rank's loss, whose mean over ranks is the batch's, and the logs of a logged step."""
        norm = self._group_norm(batch)
        features = self._features(batch, norm)
        groups, labels = self.groups[batch.rows], {task: codes[batch.rows] for task, codes in self.labels.items()}
        projections = self._projections(features, groups[batch.local], norm)
        step = Step(batch, features, projections, groups, labels, self.phases, is_logged)
        with torch.autocast(features.device.type, enabled=False):
            loss = self._idle_parts(step) if len(self.phases.schedule) > 1 or step.ranks > 1 else 0
            for name, term in self.terms.items():
                if weight := self.weights[name].get(self.phase_kind):
                    loss = loss + weight * self._value(name, term(step), step)
            if is_logged:
                self._record(step)
        assert isinstance(loss, Tensor)
        return loss, step.logs

    @property
    def phase_kind(self) -> PhaseKind:
        return self.phases.schedule[self.phase][1]

    @property
    def _ddp_params_and_buffers_to_ignore(self) -> list[str]:
        """Buffers that are equal on all ranks already, and that DDP would send at every step."""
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
        """Called on every rank before a phase's first step. A checkpoint holds whatever it changes."""
        size = rows_at_a_time(self.train_settings)
        self.phases.begin(
            self.phase, self.encoder, self.projector, lambda network, rows: embed(network, loader, rows, size)
        )

    def frozen_weights(self) -> set[str]:
        """The names of the pretrained weights that never train. They are loaded afresh, and so need no checkpoint."""
        networks = nn.ModuleList(filter(None, [self.backbone, self.encoder]))
        frozen = {weight for weight in networks.parameters() if not weight.requires_grad}
        return {name for name, weight in self.named_parameters(remove_duplicate=False) if weight in frozen}

    @torch.no_grad()
    def after_step(self, step: int) -> None:
        for term in self.terms.values():
            if isinstance(term, Term):
                term.after_step(step)

    def _network(self) -> nn.Module:
        return nn.Sequential(*(each for each in (self.backbone, self.encoder, self.projector) if each is not None))

    def unshared_statistics(self, batch: Batch) -> list[Tensor]:
        """The running statistics that this batch has left different on each rank. Their mean is the batch's."""
        if len(batch.counts) == 1 or not (norm := self._group_norm(batch)) or not norm.is_local:
            return []
        layers = (each for each in self._network().modules() if isinstance(each, _BatchNorm) and each.training)
        return [buffer for each in layers for buffer in (each.running_mean, each.running_var) if buffer is not None]

    def _group_norm(self, batch: Batch) -> GroupBatchNorm | None:
        if batch.blocks is None or self._chunks(batch) > 1:  # a chunk has statistics of its own
            return None
        return GroupBatchNorm(batch.blocks, batch.counts, batch.local, self.n_views)

    def _chunks(self, batch: Batch) -> int:
        """Equal on all ranks, for BatchNorm."""
        return -(-max(batch.counts) // (self.train_settings.chunk_size or len(batch.rows)))

    def _features(self, batch: Batch, norm: GroupBatchNorm | None) -> Tensor:
        """[views, local rows, dim]."""
        x = batch.views[: self.n_views].flatten(0, 1)
        if (chunks := self._chunks(batch)) > 1:
            encoded = encode_in_chunks(self._encode, self.encoder, x, chunks)
        else:
            encoded = norm.apply(self._encode, x) if norm else self._encode(x)
        return encoded.unflatten(0, (self.n_views, batch.views.shape[1]))

    def _projections(self, features: Tensor, groups: np.ndarray, norm: GroupBatchNorm | None) -> Tensor | None:
        if self.projector is None:
            return None
        if self.group_inputs:
            one_hot = send(groups[:, None] == np.arange(self.group_inputs), features.device, features.dtype)
            features = torch.cat([features, one_hot.expand(2, -1, -1)], dim=2)
        x = features.flatten(0, 1)
        return (norm.apply(self.projector, x) if norm else self.projector(x)).unflatten(0, features.shape[:2])

    def _idle_parts(self, step: Step) -> Tensor | int:
        """Zero. DDP waits for a gradient of every weight, also of the shared parts that no term reads just now."""
        parts = (step.own_projections, *self.phases.parameters())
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
        for name, value in self.phases.logs(self.phase, step.own_projections, len(step.batch.rows)).items():
            step.record(name, value)


def _projector(config: Config, fan_in: int) -> nn.Sequential:
    if config.recipe.projector == "identity":
        return nn.Sequential(nn.Identity())
    build = lipschitz_projector if config.loss.objective == "wasserstein" else projector
    return build(fan_in, config.model.projector_hidden, config.model.projector_dim)


def _usable_labels(data: Dataset, fraction: float, seed: int) -> dict[str, np.ndarray]:
    """For each task, [rows]: the labels that training may see, and MISSING elsewhere."""
    usable = {task: np.full(len(data.split), MISSING) for task in data.tasks}
    for task, labels in usable.items():
        rows = data.labelled(task, fraction, seed)
        labels[rows] = data.tasks[task].codes[rows]
    return usable


def encode_in_chunks(encode: Callable[[Tensor], Tensor], module: nn.Module, x: Tensor, chunks: int) -> Tensor:
    """`encode(x)` for x [n, ...], with the activations of one chunk in memory at a time. `module` owns the weights."""
    order = send(chunk_order(len(x)), x.device)
    statistics = global_statistics()  # chosen here, since autograd's threads on a GPU do not see `distributed.alone`
    outputs = [
        checkpoint(
            lambda rows: encode(x[rows]),
            rows,
            use_reentrant=False,
            context_fn=lambda: (nullcontext(), _replaying(module, statistics)),
        )
        for rows in order.tensor_split(chunks)
    ]
    return torch.cat(outputs)[order.argsort()]


def chunk_order(n: int) -> Tensor:
    """The order in which views go into chunks. If partners shared a chunk, its statistics would give them away."""
    return torch.randperm(n, generator=torch.Generator().manual_seed(0))


@contextmanager
def _replaying(module: nn.Module, statistics: AbstractContextManager[object]) -> Iterator[None]:
    before = [buffer.clone() for buffer in module.buffers()]
    try:
        with statistics:
            yield
    finally:
        for buffer, value in zip(module.buffers(), before, strict=True):
            buffer.data.copy_(value)
