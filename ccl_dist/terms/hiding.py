"""The terms that hide the attribute, and the one that keeps the rest."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ccl_dist import distributed
from ccl_dist.data.plan import Stream, generator
from ccl_dist.data.tables.categories import MISSING
from ccl_dist.losses.dependence import contrasts, dependence, draw_waves
from ccl_dist.terms.step import Setup, Step, Term, full_precision

HIDDEN = 128
IMAGE_SIDE = 16
RAMP = 0.3  # of the schedule. An encoder that must hide from its first step never learns what to keep.


class Content(Term):
    """The share of the inputs' variance that a decoder cannot recover. Images count at a small size.

    The decoder is told the group, so keeping the group in the embedding would not help it.
    """

    uses_projector = False

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.n_groups = len(setup.groups.names)
        outputs = setup.input_shape[0] if len(setup.input_shape) == 1 else 3 * IMAGE_SIDE**2
        fan_in = setup.dim + self.n_groups
        self.decoder: nn.Module = nn.Linear(fan_in, outputs)  # embeddings are read linearly, and should stay so
        if setup.recipe.model.encoder != "transport":
            self.decoder = nn.Sequential(nn.Linear(fan_in, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, outputs))

    def forward(self, step: Step) -> Tensor:
        z, rows = full_precision(step.own_features), len(step.batch.rows)
        groups = step.send(step.host_groups[step.batch.own])
        told = (groups[:, None] == torch.arange(self.n_groups, device=z.device)).to(z).expand(2, -1, -1)
        target = _content(step).to(z)
        error = F.mse_loss(self.decoder(torch.cat([z, told], dim=2)), target.expand(2, -1, -1), reduction="sum")
        flat = target.flatten(0, 1)
        mean, square = distributed.all_sum(torch.stack([flat, flat.square()]).sum(dim=1)) / (rows * len(target))
        return error * step.ranks / (2 * rows * (square - mean.square()).sum().clamp(min=1e-6))


def _content(step: Step) -> Tensor:
    """[1 or 2, own rows, d]: the clean row, or what each view of an image shows."""
    if step.batch.inputs.ndim == 2:
        return step.batch.inputs[None]
    views = step.batch.views
    return F.adaptive_avg_pool2d(views.flatten(0, 1), IMAGE_SIDE).flatten(1).unflatten(0, views.shape[:2])


class Dependence(Term):
    """What a kernel regression could learn of the group: see `losses/dependence.py`."""

    uses_projector = False

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        setup.require_mixed_batches("Hiding")
        self.seed, self.steps = setup.recipe.seed, setup.steps

    def forward(self, step: Step) -> Tensor:
        z, groups = full_precision(step.own_features[0]), step.host_groups  # a row's two views are no two samples
        waves = step.send(draw_waves(z.shape[1], generator(self.seed, Stream.KERNEL, step.batch.step))).to(z)
        c = step.send(contrasts(groups, step.batch.own)).to(z)
        return _ramp(step, self.steps) * dependence(z, c, waves, len(groups), int((groups != MISSING).sum()))


class Adversary(Term):
    """The usual baseline: an MLP learns the group, and the encoder gets its gradient reversed (Ganin et al., 2016)."""

    uses_projector = False

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        setup.require_mixed_batches("An adversary")
        self.steps = setup.steps
        hidden = [nn.Linear(setup.dim, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, HIDDEN), nn.ReLU()]
        self.network = nn.Sequential(*hidden, nn.Linear(HIDDEN, len(setup.groups.names)))

    def forward(self, step: Step) -> Tensor:
        z = full_precision(step.own_features).flatten(0, 1)
        logits = self.network(z.detach() - _ramp(step, self.steps) * (z - z.detach()))  # z, with its gradient reversed
        groups = step.send(step.host_groups[step.batch.own]).repeat(2)
        misses = F.cross_entropy(logits, groups, ignore_index=MISSING, reduction="sum")
        return misses * step.ranks / max(1, 2 * int((step.host_groups != MISSING).sum()))


def _ramp(step: Step, steps: int) -> float:
    return min(1.0, (step.batch.step + 1) / (RAMP * steps))
