"""The contrastive terms: CCL, and SimCLR, which is CCL with everyone in one group."""

import numpy as np
import torch
from torch import Tensor

from ccl_dist.core.arrays import Matrix
from ccl_dist.core.fields import Bound, Positive, Temperature
from ccl_dist.methods.term import Setup, Step, Term
from ccl_dist.nn import bounds, distributed
from ccl_dist.nn.contrastive import anchor_losses, info_nce, mutual_information
from ccl_dist.nn.tiles import Layout
from ccl_dist.tables.categories import MISSING

BOUNDS = {
    "infonce": info_nce,
    "donsker-varadhan": bounds.donsker_varadhan,
    "jensen-shannon": bounds.jensen_shannon,
    "wasserstein": bounds.wasserstein,
}
NEIGHBOURHOOD = 0.02
"""The share of a batch that counts as an anchor's negatives, at the default bandwidth."""


class Contrastive(Term):
    """The CCL loss, in which an anchor's negatives all share its group. Each rank scores its own anchors."""

    is_conditional = True

    def __init__(
        self, setup: Setup, temperature: Temperature, objective: Bound, bandwidth: Positive | None = None
    ) -> None:
        """The `bandwidth` is for a continuous attribute, in its standard deviations."""
        super().__init__()
        self.bound = BOUNDS[objective]
        self.temperature = temperature
        self.groups = setup.groups
        self.places: Matrix | None = None
        """Every row's continuous attribute [rows, columns], over the bandwidth, if the loss is conditioned on one."""
        values = setup.sensitive_values
        if self.is_conditional and values is not None:
            self.places = values / np.float32(bandwidth or default_bandwidth(values))

    def forward(self, step: Step) -> Tensor:
        """Return the share of the loss that falls on this rank's anchors, times the number of ranks."""
        conditions = step.host_groups if self.is_conditional else np.zeros_like(step.host_groups)
        if self.places is None:
            layout = Layout.of(conditions, step.batch.local, unknown=MISSING)
        else:
            layout = Layout.of_continuous(step.send(self.places[step.batch.rows]), step.batch.local)
        pairs = step.projections.transpose(0, 1)  # [n, 2, d]
        if step.is_logged:
            self._record(step, layout.arrange(pairs.detach()), layout)
        return self.bound(pairs, layout, self.temperature) * step.ranks

    @torch.no_grad()
    def _record(self, step: Step, u: Tensor, layout: Layout) -> None:
        """Log the number of negatives, the mutual information and each group's loss.

        These are InfoNCE's figures, whichever bound trains. u [2n, d] holds the unit vectors, in the layout's order:
        sorted by group, with a row's two views side by side.
        """
        negatives = np.zeros(len(u))
        for anchors, block in zip(layout.spans, layout.blocks, strict=True):
            negatives[anchors] = block.candidates.stop - block.candidates.start - 2  # less itself and its other view
        step.record("contrast/negatives_per_anchor", float(negatives.mean()))
        step.record("contrast/anchors_without_negatives", len(u) - layout.n_anchors)
        step.record_sum("contrast/mutual_information", mutual_information(u, layout, self.temperature))

        losses = distributed.all_sum(anchor_losses(u, layout, self.temperature)).cpu().numpy()
        groups = self.groups.codes[step.batch.rows][layout.order].repeat(2)
        for code, name in enumerate(self.groups.names):
            scored = (groups == code) & (negatives > 0)
            if scored.any():
                step.record(f"group_loss/{name}", float(losses[scored].mean()))


class Unconditional(Contrastive):
    """SimCLR's loss, in which all other rows are an anchor's negatives."""

    is_conditional = False


def default_bandwidth(values: Matrix) -> float:
    """Return the bandwidth at which the kernel between two random rows of values [n, k] averages `NEIGHBOURHOOD`."""
    known = values[~np.isnan(values).any(axis=1)]
    first, second = np.random.default_rng(0).choice(known, (2, 20_000))
    squared_distances = np.square(first - second).sum(axis=1)

    def miss(bandwidth: float) -> float:
        return abs(np.exp(-squared_distances / (2 * bandwidth**2)).mean() - NEIGHBOURHOOD)

    return float(min(np.geomspace(1e-3, 10, 200), key=miss))
