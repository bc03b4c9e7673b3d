"""The terms that keep a row's content in its embedding."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ccl_dist.core.errors import UserError
from ccl_dist.methods.term import Setup, Step, Term
from ccl_dist.nn import distributed
from ccl_dist.nn.precision import full_precision

IMAGE_SIDE = 16
HIDDEN = 128


class Reconstruction(Term):
    """The squared error of a decoder. It is linear, so that what it needs stays within a linear probe's reach."""

    uses_projector = False

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        if len(setup.input_shape) > 1:
            raise UserError("loss.reconstruction is for tables. Set it to 0.", code="tables-only")
        self.decoder = nn.Linear(setup.dim, setup.input_shape[0])

    def forward(self, step: Step) -> Tensor:
        """Return this rank's share of the mean squared error of a view, times the number of ranks."""
        decoded = self.decoder(full_precision(step.own_features))
        error = F.mse_loss(decoded, _clean_rows(step).to(decoded).expand_as(decoded), reduction="sum")
        return error * step.ranks / (2 * len(step.batch.rows))


class ConditionalReconstruction(Term):
    """The share of the inputs' variance that a decoder cannot recover. Images count at a small size.

    The decoder is told the group, so keeping the group in the embedding would not help it. Under `hide.dim=auto`, the
    embedding's width is chosen after training, so the rows take turns at each of the possible widths: their outputs
    beyond it are set to 0. This nested dropout makes the first outputs hold the most.
    """

    uses_projector = False

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.n_groups = len(setup.groups.names)
        self.widths = setup.config.hide.widths
        outputs = setup.input_shape[0] if len(setup.input_shape) == 1 else 3 * IMAGE_SIDE**2
        fan_in = setup.dim + self.n_groups
        self.decoder: nn.Module = nn.Linear(fan_in, outputs)  # embeddings are read linearly, and should stay so
        if setup.encoder.name != "transport":
            self.decoder = nn.Sequential(nn.Linear(fan_in, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, outputs))

    def forward(self, step: Step) -> Tensor:
        """Return this rank's share of the squared error over the batch's variance, times the number of ranks."""
        z = full_precision(step.own_features)  # [2, local rows, dim]
        rows = len(step.batch.rows)
        if len(self.widths) > 1:
            widths = np.resize(self.widths, rows)[step.batch.local]  # each row's, by repeating the list
            z = z * step.send(np.arange(z.shape[2]) < widths[:, None])
        groups = step.send(step.host_groups[step.batch.local])
        one_hot = (groups[:, None] == torch.arange(self.n_groups, device=z.device)).to(z).expand(2, -1, -1)
        target = _content(step).to(z)
        error = F.mse_loss(self.decoder(torch.cat([z, one_hot], dim=2)), target.expand(2, -1, -1), reduction="sum")

        # The variance of what is decoded, over all ranks. `len(target)` is 1 for rows, and 2 for the views of images.
        flat = target.flatten(0, 1)
        sums = distributed.all_sum(torch.stack([flat, flat.square()]).sum(dim=1))
        mean, mean_square = sums / (rows * len(target))
        variance = (mean_square - mean.square()).sum().clamp(min=1e-6)
        return error * step.ranks / (2 * rows * variance)


def _clean_rows(step: Step) -> Tensor:
    """Return the rows as they are stored, or the features that a backbone gave them before it was fine-tuned."""
    return step.batch.targets.get("features", step.batch.inputs)


def _content(step: Step) -> Tensor:
    """Return what is to be decoded: the clean row [1, local rows, d], or each view, shrunk, [2, local rows, d]."""
    rows = _clean_rows(step)
    if rows.ndim == 2:
        return rows[None]
    views = step.batch.views
    return F.adaptive_avg_pool2d(views.flatten(0, 1), IMAGE_SIDE).flatten(1).unflatten(0, views.shape[:2])
