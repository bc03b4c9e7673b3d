"""Conditional InfoNCE (Ma et al., 2022): an anchor's negatives all share its group.

With s_ij = cos(u_i, u_j) / temperature, z the group and i+ the other view of i,

    L_i = -s_{i,i+} + log sum_{j != i, z_j = z_i} exp(s_ij)

and the loss is the mean of L_i over the anchors that have a negative. For a continuous z the sum is over all j != i,
and s_ij - |z_i - z_j|^2 / (2 h^2) takes the place of s_ij. A small bandwidth h gives the above, and a large one SimCLR.

Throughout, u holds the views' projections at unit length, and `scaled` is u / temperature. An anchor's partner is the
other view of its row. tiles.py describes the `layout` of the views, its blocks and their tiles.
"""

import math
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ccl_dist.nn import distributed
from ccl_dist.nn.fast_linear import add_product
from ccl_dist.nn.precision import full_precision
from ccl_dist.nn.tiles import Block, Layout, upper_triangle

# Cosines are bounded, so from here up exp(s) fits float32 with room to spare, and needs no shift by the maximum.
MIN_SYMMETRIC_TEMPERATURE = 0.03


def info_nce(pairs: Tensor, layout: Layout, temperature: float) -> Tensor:
    """Return the share of the loss that falls on this rank's anchors. `pairs` [n, 2, d] is the global batch."""
    return _Loss.apply(pairs, layout, temperature)


class _Loss(torch.autograd.Function):
    """The loss, whose gradient is found along with it, so that the backward pass has no logits to keep."""

    @staticmethod
    def forward(ctx: Any, pairs: Tensor, layout: Layout, temperature: float) -> Tensor:
        loss, grad = loss_and_gradient(pairs, layout, temperature, wants_gradient=ctx.needs_input_grad[0])
        ctx.save_for_backward(grad)
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor, None, None]:
        return grad_loss * ctx.saved_tensors[0], None, None


def loss_and_gradient(
    pairs: Tensor, layout: Layout, temperature: float, wants_gradient: bool = True
) -> tuple[Tensor, Tensor | None]:
    """Return `info_nce` and, if it is wanted, its gradient [n, 2, d], without autograd."""
    order, unsort = distributed.send(np.stack([layout.order, layout.order.argsort()]), pairs.device)
    x = full_precision(pairs.index_select(0, order)).flatten(0, 1)  # [2n, d], in the layout's order
    n_anchors = max(layout.n_anchors, 1)
    with torch.autocast(pairs.device.type, enabled=False):
        lengths = torch.linalg.vector_norm(x, dim=1, keepdim=True).clamp_(min=1e-12)
        u = x.div_(lengths)
        grad = torch.zeros_like(u) if wants_gradient else None
        loss = anchor_losses(u, layout, temperature, grad).sum() / n_anchors
        if grad is None:
            return loss, None
        # Scaling to unit length takes out the part of the gradient that lies along the vector.
        grad.addcmul_(u, torch.linalg.vecdot(grad, u)[:, None], value=-1).div_(lengths * n_anchors)
    return loss, grad.view(pairs.shape).index_select(0, unsort)


def anchor_losses(u: Tensor, layout: Layout, temperature: float, grad: Tensor | None = None) -> Tensor:
    """Return L_i [2n] for the unit vectors u [2n, d]. It is zero for a view that is no anchor of this rank.

    Autograd cannot differentiate this. The gradient of the losses' sum is added to `grad` [2n, d], if that is given.
    """
    scaled = u / temperature
    log_sums = u.new_zeros(len(u))
    least_temperature = MIN_SYMMETRIC_TEMPERATURE
    if layout.places is not None:
        least_temperature *= 2  # a far row's penalty needs room in float32 too
    for block in layout.blocks:
        is_symmetric = block.anchors == block.candidates  # every candidate is also an anchor of this rank
        if is_symmetric and temperature >= least_temperature:
            views = block.anchors
            block_grad = None if grad is None else grad[views]
            _symmetric_log_sums(u[views], scaled[views], layout, out=log_sums[views], grad=block_grad)
        else:
            for tile in block.tiles(u.device):
                _log_sums_of_tile(u, scaled, layout, tile, out=log_sums, grad=grad)

    partners = scaled.unflatten(0, (-1, 2)).flip(1).flatten(0, 1)  # [2n, d]: each two neighbours swap places
    is_anchor = layout.own_anchors()
    if not is_anchor.all():
        partners *= distributed.send(is_anchor[:, None], u.device)
    if grad is not None:
        grad.sub_(partners, alpha=2)  # once as the anchor, and once as its partner's partner
    return log_sums.sub_(torch.linalg.vecdot(u, partners))


def _log_sums_of_tile(u: Tensor, scaled: Tensor, layout: Layout, tile: Block, out: Tensor, grad: Tensor | None) -> None:
    """Write log sum_j exp(s_ij) for the tile's anchors to `out` [2n], and add its gradient to `grad`."""
    logits = layout.logits(u[tile.anchors], scaled[tile.candidates], tile.anchors, tile.candidates)
    logits.diagonal(tile.diagonal).fill_(-math.inf)
    probabilities = logits.softmax(dim=1)
    # The logarithm of the sum is any logit less its log probability. The largest cannot have underflowed.
    torch.sub(logits.amax(1), probabilities.amax(1).log_(), out=out[tile.anchors])
    if grad is not None:
        add_product(grad[tile.anchors], probabilities, scaled[tile.candidates])
        grad[tile.candidates].addmm_(probabilities.T, scaled[tile.anchors])


def _symmetric_log_sums(u: Tensor, scaled: Tensor, layout: Layout, out: Tensor, grad: Tensor | None) -> None:
    """Do the work of `_log_sums_of_tile` for a whole group u [m, d] in which every view is an anchor.

    Since s_ij = s_ji, half of the products are enough. With e = exp(s) and its row sums t, the gradient at u_i is
    sum_j e_ij (1/t_i + 1/t_j) u_j, over the temperature. A first pass over the upper triangle finds t, and a second the
    gradient. `out` [m] must start at zero. It holds t until the end, and then log t.
    """
    squares, most_saved = upper_triangle(len(u), u.device)

    def exponentials(rows: slice, columns: slice) -> Tensor:
        """Return one square of e, with 0 where a view meets itself."""
        # The slices matter to the layout only for a continuous attribute, and u is then the whole batch.
        e = layout.logits(u[rows], scaled[columns], rows, columns).exp_()
        return e.fill_diagonal_(0) if rows == columns else e

    saved: list[Tensor] = []
    for rows, columns in squares:
        e = exponentials(rows, columns)
        out[rows].add_(e.sum(dim=1))
        if rows != columns:
            out[columns].add_(e.sum(dim=0))
        if len(saved) < most_saved:
            saved.append(e)
    if grad is not None:
        inverse_sums = out.reciprocal()
        for (rows, columns), e in zip_longest(squares, saved):
            if e is None:  # there was no room to save it
                e = exponentials(rows, columns)
            weights = e.mul_(inverse_sums[rows, None] + inverse_sums[columns])
            add_product(grad[rows], weights, scaled[columns])
            if rows != columns:
                grad[columns].addmm_(weights.T, scaled[rows])
    out.log_()


@torch.no_grad()
def mutual_information(u: Tensor, layout: Layout, temperature: float) -> Tensor:
    """Return this rank's share of the paper's lower bound on I(view 1; view 2 | group), in nats.

    u [2n, d] holds unit vectors. Only the other view's rows are candidates, so the bound cannot exceed the log of a
    group's size in the batch. It compares between runs only at equal group sizes and temperature.
    """
    total = u.new_zeros(())
    for tile in layout.tiles(u.device):
        logits = layout.logits(u[tile.anchors] / temperature, u[tile.candidates], tile.anchors, tile.candidates)
        partners = tile.partners(u.device)
        # First views stand at even positions, and second views at odd ones. This masks those of the anchor's own kind.
        same_view = torch.arange(logits.shape[1], device=u.device) % 2 != partners % 2
        log_p = logits.masked_fill_(same_view, -math.inf).log_softmax(dim=1)
        total += (log_p.gather(1, partners) + math.log(logits.shape[1] / 2)).sum()
    return total / max(layout.n_anchors, 1)
