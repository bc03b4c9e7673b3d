"""The paper's other conditional objectives, on the same same-group pairs as InfoNCE, with critic f = cos / temperature.

    donsker-varadhan    E_pos f - log E_neg exp f, within each group
    jensen-shannon      E_pos[-softplus(-f)] - E_neg softplus f
    wasserstein         E_pos f - E_neg f, which needs a Lipschitz critic

Each loss is minus its bound. Groups count in proportion to their anchors. Each function takes the global batch's
`pairs` of views [n, 2, d], and returns the share of the loss that falls on this rank's anchors. An anchor's partner,
or positive, is the other view of its row. tiles.py describes the `layout`, its blocks and their tiles.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from ccl_dist.nn import distributed
from ccl_dist.nn.tiles import Block, Layout

Reduction = Callable[[Tensor, Tensor], Tensor]
"""A function from logits [anchors, candidates], and a mask of the negatives among them, to one value an anchor."""


def jensen_shannon(pairs: Tensor, layout: Layout, temperature: float) -> Tensor:
    """Return this rank's share of minus the Jensen-Shannon bound."""
    positive, negative = _by_anchor(pairs, layout, temperature, lambda f, mask: _mean(F.softplus(f), mask))
    return ((F.softplus(-positive) + negative) * _is_local(layout, pairs)).sum() / max(layout.n_anchors, 1)


def wasserstein(pairs: Tensor, layout: Layout, temperature: float) -> Tensor:
    """Return this rank's share of minus the Wasserstein bound."""
    positive, negative = _by_anchor(pairs, layout, temperature, _mean)
    return ((negative - positive) * _is_local(layout, pairs)).sum() / max(layout.n_anchors, 1)


def donsker_varadhan(pairs: Tensor, layout: Layout, temperature: float) -> Tensor:
    """Return this rank's share of minus the Donsker-Varadhan bound.

    Every rank must call this. The logarithm spans a whole group, so the anchors' terms are summed over ranks.
    """
    positive, negative = _by_anchor(pairs, layout, temperature, _log_mean_exp)
    negative = distributed.shared_sum(negative)
    total = -(positive * _is_local(layout, pairs)).sum() + 0 * negative.sum()  # keeps each rank in the backward pass
    for block, views in zip(layout.blocks, layout.spans, strict=True):
        group_log_mean = negative[views].logsumexp(dim=0) - math.log(views.stop - views.start)
        total = total + group_log_mean * (block.anchors.stop - block.anchors.start)
    return total / max(layout.n_anchors, 1)


def _by_anchor(pairs: Tensor, layout: Layout, temperature: float, reduce: Reduction) -> tuple[Tensor, Tensor]:
    """Return two values for each view, each [2n] in the layout's order.

    The first is f between the view and its partner. The second is `reduce` over the view's negatives, and is 0 unless
    the view is one of this rank's anchors.
    """

    def of_tile(unit_views: Tensor, tile: Block) -> Tensor:
        """Return `reduce` for the tile's anchors. A view at position i belongs to row i // 2."""
        logits = unit_views[tile.anchors] @ unit_views[tile.candidates].T / temperature
        candidate_rows = torch.arange(tile.candidates.start, tile.candidates.stop, device=unit_views.device) // 2
        anchor_rows = (tile.partners(unit_views.device) + tile.candidates.start) // 2
        is_negative = candidate_rows != anchor_rows  # [anchors, candidates]
        return reduce(logits, is_negative)

    with torch.autocast(pairs.device.type, enabled=False):
        unit_views = layout.arrange(pairs)
        negative = 0 * unit_views[:, 0]  # zeros that autograd tracks, even on a rank without anchors
        for tile in layout.tiles(unit_views.device):  # computed again in the backward pass, so that memory stays linear
            negative[tile.anchors] = checkpoint(
                of_tile, unit_views, tile, use_reentrant=False, preserve_rng_state=False
            )
        positive = torch.linalg.vecdot(unit_views[::2], unit_views[1::2]) / temperature
        return positive.repeat_interleave(2), negative


def _is_local(layout: Layout, pairs: Tensor) -> Tensor:
    """Return a mask [2n] of the views that are this rank's anchors, on the device of `pairs`."""
    return distributed.send(layout.own_anchors(), pairs.device)


def _mean(values: Tensor, mask: Tensor) -> Tensor:
    """Average each anchor's values over its negatives, which are all candidates but itself and its partner."""
    return (values * mask).sum(dim=1) / (values.shape[1] - 2)


def _log_mean_exp(logits: Tensor, mask: Tensor) -> Tensor:
    """Return log mean exp of each anchor's logits over its negatives, which are all candidates but two."""
    return logits.masked_fill(~mask, -math.inf).logsumexp(dim=1) - math.log(logits.shape[1] - 2)
