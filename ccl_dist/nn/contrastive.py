"""Conditional InfoNCE (Ma et al., 2022): an anchor's negatives all share its group.

With s_ij = cos(u_i, u_j) / temperature, z the group and i+ the other view of i,

    L_i = -s_{i,i+} + log sum_{j != i, z_j = z_i} exp(s_ij)

and the loss is the mean of L_i over the anchors that have a negative. For a continuous z the sum is over all j != i,
and s_ij - |z_i - z_j|^2 / (2 h^2) takes the place of s_ij. A small bandwidth h gives the above, and a large one SimCLR.
"""

import math
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from ccl_dist.nn import distributed
from ccl_dist.nn.tiles import Block, Layout, upper_triangle

# Cosines are bounded, so from here up exp(s) fits float32 with room to spare, and needs no shift by the maximum.
MIN_SYMMETRIC_TEMPERATURE = 0.03


class ConditionalInfoNCE(nn.Module):
    """The CCL loss, in memory linear in the batch. With one group it is SimCLR's NT-Xent.

    Args:
        temperature: Divides the cosine similarities.
        gather: Whether to take negatives from all ranks. Each rank then returns its own anchors' share,
            scaled so that DDP's mean over ranks gives the loss and gradient of one process on the whole
            batch. Ranks may hold different numbers of rows, but all of them must call the loss.
        unknown: The group number, if any, that means "not known". Such rows are contrasted with everyone.
        bandwidth: For a continuous attribute, in its own unit. A negative then counts by a Gaussian kernel of this
            standard deviation, and NaN means "not known".

    Example:
        >>> z1, z2, groups = torch.randn(8, 16), torch.randn(8, 16), torch.arange(8) % 2
        >>> loss = ConditionalInfoNCE(temperature=0.25)(z1, z2, groups)
    """

    def __init__(
        self,
        temperature: float = 0.25,
        *,
        gather: bool = True,
        unknown: int | None = None,
        bandwidth: float | None = None,
    ) -> None:
        super().__init__()
        if not 0 < temperature < math.inf:
            raise ValueError(f"temperature must be a positive number, not {temperature}")
        if bandwidth is not None and not 0 < bandwidth < math.inf:
            raise ValueError(f"bandwidth must be a positive number, not {bandwidth}")
        self.temperature = temperature
        self.bandwidth = bandwidth
        self.gather = gather
        self.unknown = unknown

    def forward(self, z1: Tensor, z2: Tensor, groups: Tensor) -> Tensor:
        """z1, z2 [n, d]: two views' embeddings, of any length. Returns a scalar.

        groups [n] are integers or, with a bandwidth, [n] or [n, k] floats.
        """
        if z1.ndim != 2 or z1.shape != z2.shape or groups.shape[: 1 if self.bandwidth else None] != z1.shape[:1]:
            shapes = ", ".join(str(list(x.shape)) for x in (z1, z2, groups))
            raise ValueError(f"expected z1 [n, d], z2 [n, d] and groups [n], not {shapes}")
        if groups.is_floating_point() and not self.bandwidth:
            raise ValueError("groups must be integers; for a continuous attribute, give a bandwidth")
        pairs, groups = torch.stack([z1, z2], dim=1), groups.detach().double() if self.bandwidth else groups.long()
        counts, local = [len(pairs)], slice(0, len(pairs))
        if self.gather:
            counts = distributed.row_counts(pairs)
            local = distributed.local_rows(counts)
            pairs, groups = _gathered(pairs, groups, counts) if len(counts) > 1 else (pairs, groups)
        if self.bandwidth:
            places = groups[:, None] if groups.ndim == 1 else groups.flatten(1)
            places = (places - places.nanmean(dim=0)) / self.bandwidth  # centred, since float32 would round a date
            layout = Layout.of_continuous(
                places.to(pairs.device, torch.promote_types(pairs.dtype, torch.float32)), local
            )
        else:
            layout = Layout.of(groups.cpu().numpy(), local, self.unknown)
        return info_nce(pairs, layout, self.temperature) * len(counts)

    def extra_repr(self) -> str:
        return (
            f"temperature={self.temperature}, gather={self.gather}, unknown={self.unknown}, bandwidth={self.bandwidth}"
        )


def _gathered(pairs: Tensor, groups: Tensor, counts: list[int]) -> tuple[Tensor, Tensor]:
    """In one collective: the groups' bytes travel as further columns, each a whole number that any float can hold."""
    raw = groups.to(pairs.device).unsqueeze(-1).flatten(1).contiguous().view(torch.uint8)
    both = distributed.gather_rows(torch.cat([pairs.flatten(1), raw.to(pairs.dtype)], dim=1), counts)
    flat, raw = both.split([2 * pairs.shape[2], raw.shape[1]], dim=1)
    return flat.unflatten(1, (2, -1)), raw.detach().to(torch.uint8).view(groups.dtype).view(-1, *groups.shape[1:])


def info_nce(pairs: Tensor, layout: Layout, temperature: float) -> Tensor:
    """The share of the loss that falls on the layout's anchors. pairs [n, 2, d]: the global batch."""
    with torch.autocast(pairs.device.type, enabled=False):
        return _SummedLoss.apply(layout.arrange(pairs), layout, temperature) / max(layout.n_anchors, 1)


def anchor_losses(u: Tensor, layout: Layout, temperature: float, grad: Tensor | None = None) -> Tensor:
    """L_i for the unit vectors u [2n, d]; zero for what is not an anchor. Not differentiable.

    The gradient of their sum is added to `grad` [2n, d], if given, so that the backward pass has no logits to keep.
    """
    losses = u.new_zeros(len(u))
    for block in layout.blocks:
        least = MIN_SYMMETRIC_TEMPERATURE * (1 if layout.places is None else 2)  # a far row's penalty needs room too
        if block.anchors == block.candidates and temperature >= least:
            block_grad = None if grad is None else grad[block.anchors]
            losses[block.anchors] = _symmetric_losses(u[block.anchors], layout, temperature, block_grad)
        else:
            for tile in block.tiles(u.device):
                losses[tile.anchors] = _tile_losses(u, layout, tile, temperature, grad)
    return losses


def _tile_losses(u: Tensor, layout: Layout, tile: Block, temperature: float, grad: Tensor | None) -> Tensor:
    anchors, candidates = u[tile.anchors] / temperature, u[tile.candidates]
    logits = layout.logits(anchors, candidates, *tile)
    logits.diagonal(tile.diagonal).fill_(-math.inf)
    partners = tile.partners(u.device)
    p = logits.softmax(dim=1)
    # The log-sum-exp, read off the largest probability: the partner's own may have underflowed.
    losses = logits.amax(1) - logits.gather(1, partners)[:, 0] - p.amax(1).log()
    if grad is not None:
        p.scatter_(1, partners, p.gather(1, partners) - 1)
        grad[tile.anchors].addmm_(p, candidates, alpha=1 / temperature)
        grad[tile.candidates].addmm_(p.T, anchors)
    return losses


def _symmetric_losses(u: Tensor, layout: Layout, temperature: float, grad: Tensor | None) -> Tensor:
    """For a group u [m, d] in which every view is an anchor. Since s_ij = s_ji, half of the products do.

    With e = exp(s) and its row sums t, the gradient at u_i is sum_j e_ij (1/t_i + 1/t_j) u_j - 2 u_i+, over the
    temperature. A first pass over the upper triangle finds t, and a second the gradient.
    """
    scaled, (squares, kept) = u / temperature, upper_triangle(len(u), u.device)

    def odds(rows: slice, columns: slice) -> Tensor:
        e = layout.logits(u[rows], scaled[columns], rows, columns).exp_()  # with places, u is the whole batch
        return e.fill_diagonal_(0) if rows == columns else e

    totals, saved = u.new_zeros(len(u)), list[Tensor]()
    for rows, columns in squares:
        totals[rows] += (e := odds(rows, columns)).sum(dim=1)
        if rows != columns:
            totals[columns] += e.sum(dim=0)
        saved += [e] * (len(saved) < kept)
    partners = scaled.unflatten(0, (-1, 2)).flip(1).flatten(0, 1)
    if grad is not None:
        grad.sub_(partners, alpha=2)
        inverse = totals.reciprocal()
        for (rows, columns), e in zip_longest(squares, saved):
            weights = (odds(rows, columns) if e is None else e).mul_(inverse[rows, None] + inverse[columns])
            grad[rows].addmm_(weights, scaled[columns])
            if rows != columns:
                grad[columns].addmm_(weights.T, scaled[rows])
    return totals.log() - torch.linalg.vecdot(u, partners)


class _SummedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, u: Tensor, layout: Layout, temperature: float) -> Tensor:
        grad = torch.zeros_like(u) if ctx.needs_input_grad[0] else None
        total = anchor_losses(u, layout, temperature, grad).sum()
        ctx.save_for_backward(grad)
        return total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor, None, None]:
        return outer * ctx.saved_tensors[0], None, None


@torch.no_grad()
def mutual_information(u: Tensor, layout: Layout, temperature: float) -> Tensor:
    """The paper's lower bound on I(view 1; view 2 | group), in nats, for the unit vectors u [2n, d].

    Only the other view's rows are candidates, so the bound cannot exceed the log of a group's size in the
    batch. It compares between runs only at equal group sizes and temperature.
    """
    total = u.new_zeros(())
    for tile in layout.tiles(u.device):
        logits = layout.logits(u[tile.anchors] / temperature, u[tile.candidates], *tile)
        partners = tile.partners(u.device)
        same_view = torch.arange(logits.shape[1], device=u.device) % 2 != partners % 2
        log_p = logits.masked_fill_(same_view, -math.inf).log_softmax(dim=1)
        total += (log_p.gather(1, partners) + math.log(logits.shape[1] / 2)).sum()
    return total / max(layout.n_anchors, 1)
