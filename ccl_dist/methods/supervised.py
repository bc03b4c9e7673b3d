"""The terms of the baselines that see labels."""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ccl_dist.core.arrays import Ints
from ccl_dist.core.errors import UserError
from ccl_dist.core.fields import Temperature
from ccl_dist.methods.term import Setup, Step, Term
from ccl_dist.nn.precision import full_precision
from ccl_dist.nn.tiles import unit_length
from ccl_dist.tables.categories import MISSING


class Supervised(Term):
    """Cross-entropy on the labels, through a linear head for each task."""

    uses_projector = False

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        if not setup.classes:
            raise UserError("Supervised training needs labels. Set data.label.", code="no-label")
        self.heads = nn.ModuleList(nn.Linear(setup.dim, count) for count in setup.classes.values())

    def forward(self, step: Step) -> Tensor:
        """Return this rank's share of the mean loss of a view's known label, times the number of ranks."""
        features = full_precision(step.own_features).flatten(0, 1)
        losses = [
            F.cross_entropy(head(features), labels[step.batch.local].repeat(2), ignore_index=MISSING, reduction="sum")
            for head, labels in zip(self.heads, step.labels.values(), strict=True)
        ]
        known = sum(int((labels != MISSING).sum()) for labels in step.host_labels.values())
        return torch.stack(losses).sum() * step.ranks / max(1, 2 * known)


class Fscl(Term):
    """FSCL+ (Park et al., 2022): a view is drawn to its class, and pushed only from other classes in its own group.

    Every cell of label and group counts the same: as anchors, and as an anchor's positives.
    """

    def __init__(self, setup: Setup, temperature: Temperature) -> None:
        super().__init__()
        if not setup.classes:
            raise UserError("FSCL needs labels. Set data.label.", code="no-label")
        setup.require_mixed_batches("FSCL")
        self.temperature = temperature

    def forward(self, step: Step) -> Tensor:
        """Return this rank's share of the loss, averaged over the tasks, times the number of ranks."""
        u = unit_length(step.projections.transpose(0, 1).flatten(0, 1))  # [2n, d], a row's views side by side
        local = slice(2 * step.batch.local.start, 2 * step.batch.local.stop)
        logits = u[local] @ u.T / self.temperature
        groups = step.host_groups.repeat(2)
        shares = [self._share(step, logits, labels.repeat(2), groups, local) for labels in step.host_labels.values()]
        return torch.stack(shares).mean() * step.ranks

    def _share(self, step: Step, logits: Tensor, labels: Ints, groups: Ints, local: slice) -> Tensor:
        """Return the share of one task's loss that falls on this rank's anchors.

        The logits are [local views, 2n], and the labels and groups [2n]. Which pairs attract and repel is worked out
        for the few cells, on the host, and then looked up for each pair of views.
        """
        cells, cell_of_view, sizes = np.unique([labels, groups], axis=1, return_inverse=True, return_counts=True)
        cell_labels, cell_groups = cells
        # Each matrix is [the anchor's cell, the other view's cell].
        is_known = cell_labels != MISSING
        both_known = is_known[:, None] & is_known
        same_class = (cell_labels[:, None] == cell_labels) & both_known
        same_group = (cell_groups[:, None] == cell_groups) & both_known
        repels = same_group & ~same_class
        has_negatives = repels.any(axis=1)
        cells_in_class = same_class.sum(axis=1, keepdims=True).clip(1)
        other_views = sizes - np.eye(len(sizes))  # in its own cell, an anchor is no positive of itself
        attracts = same_class / cells_in_class / other_views  # the weight of one positive; an anchor's add up to 1
        anchor_weights = has_negatives / sizes / max(1, has_negatives.sum())  # the weight of one anchor, [cells]

        anchor_cells = step.send(cell_of_view.ravel()[local])
        view_cells = step.send(cell_of_view.ravel())
        positives = step.send(attracts).to(logits)[anchor_cells][:, view_cells]
        positives.diagonal(local.start).zero_()  # where an anchor meets itself
        # An anchor without negatives has no weight. It is given all views as negatives, or its loss would be NaN.
        is_negative = step.send(repels | ~has_negatives[:, None])[anchor_cells][:, view_cells]
        losses = logits.masked_fill(~is_negative, -math.inf).logsumexp(dim=1) - (positives * logits).sum(dim=1)
        return losses @ step.send(anchor_weights).to(logits)[anchor_cells]
