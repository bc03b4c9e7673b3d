"""The CCL loss as a module for a user's own training loop. contrastive.py has the maths."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ccl_dist.nn import distributed
from ccl_dist.nn.contrastive import info_nce, loss_and_gradient
from ccl_dist.nn.precision import full_type
from ccl_dist.nn.tiles import Layout


class ConditionalInfoNCE(nn.Module):
    """The CCL loss, in memory linear in the batch. With one group it is SimCLR's NT-Xent.

    Args:
        temperature: The number that the cosine similarities are divided by.
        gather: Whether to take negatives from all ranks. Each rank then returns its own anchors' share,
            scaled so that DDP's mean over ranks gives the loss and gradient of one process on the whole
            batch. Ranks may hold different numbers of rows, but all of them must call the loss.
        unknown: The group number, if any, that means "not known". Such rows are contrasted with everyone.
        bandwidth: Set this for a continuous attribute, in the attribute's own unit. A negative then counts by a
            Gaussian kernel of this standard deviation, and NaN means "not known".

    Example:
        >>> import torch
        >>> from ccl_dist import ConditionalInfoNCE
        >>> z1, z2 = torch.randn(2, 8, 16)
        >>> groups = torch.arange(8) % 2
        >>> criterion = ConditionalInfoNCE(temperature=0.25)
        >>> criterion(z1, z2, groups).shape
        torch.Size([])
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
        """Compute the loss for two views of each of n rows.

        Args:
            z1: The embeddings [n, d] of the first views. They need not have unit length.
            z2: The embeddings [n, d] of the second views.
            groups: Each row's group [n], as integers. With a bandwidth, each row's attribute [n] or [n, k], as floats.

        Returns:
            A scalar, which is the mean loss of the views that have a negative.

        Raises:
            ValueError: If the shapes do not agree, or if the groups are floats and there is no bandwidth.
        """
        shape_of_groups = groups.shape[:1] if self.bandwidth else groups.shape  # an attribute may have columns
        if z1.ndim != 2 or z1.shape != z2.shape or shape_of_groups != z1.shape[:1]:
            shapes = ", ".join(str(list(x.shape)) for x in (z1, z2, groups))
            raise ValueError(f"expected z1 [n, d], z2 [n, d] and groups [n], not {shapes}")
        if groups.is_floating_point() and not self.bandwidth:
            raise ValueError("groups must be integers; for a continuous attribute, give a bandwidth")
        pairs = torch.stack([z1, z2], dim=1)
        groups = groups.detach().double() if self.bandwidth else groups.long()
        if torch.compiler.is_compiling():
            return _opaque_loss(pairs, groups, self.temperature, self.gather, self.unknown, self.bandwidth)
        pairs, layout, counts = _laid_out(pairs, groups, self.gather, self.unknown, self.bandwidth)
        return info_nce(pairs, layout, self.temperature) * len(counts)

    def extra_repr(self) -> str:
        return (
            f"temperature={self.temperature}, gather={self.gather}, unknown={self.unknown}, bandwidth={self.bandwidth}"
        )


def _laid_out(
    pairs: Tensor, groups: Tensor, gather: bool, unknown: int | None, bandwidth: float | None
) -> tuple[Tensor, Layout, list[int]]:
    """Return the whole batch's pairs [n, 2, d], their layout, and the number of rows on each rank.

    `pairs` and `groups` are this rank's. With a bandwidth, `groups` holds the values of a continuous attribute.
    """
    counts = distributed.row_counts(pairs) if gather else [len(pairs)]
    local = distributed.local_rows(counts)
    if len(counts) > 1:
        pairs, groups = _gathered(pairs, groups, counts)
    if not bandwidth:
        return pairs, Layout.of(groups.cpu().numpy(), local, unknown), counts
    values = groups[:, None] if groups.ndim == 1 else groups.flatten(1)
    values = (values - values.nanmean(dim=0)) / bandwidth  # centred, since float32 would round a date
    return pairs, Layout.of_continuous(values.to(pairs.device, full_type(pairs)), local), counts


def _gathered(pairs: Tensor, groups: Tensor, counts: list[int]) -> tuple[Tensor, Tensor]:
    """Gather the pairs and the groups of all ranks in one collective.

    The groups' bytes travel as further columns of the pairs. A byte is a whole number that any type of float can hold.
    """
    columns = groups.to(pairs.device).unsqueeze(-1).flatten(1)
    group_bytes = columns.contiguous().view(torch.uint8)
    both = distributed.gather_rows(torch.cat([pairs.flatten(1), group_bytes.to(pairs.dtype)], dim=1), counts)
    flat_pairs, all_bytes = both.split([2 * pairs.shape[2], group_bytes.shape[1]], dim=1)
    all_pairs = flat_pairs.unflatten(1, (2, -1))
    all_groups = all_bytes.detach().to(torch.uint8).view(groups.dtype)
    return all_pairs, all_groups.view(-1, *groups.shape[1:])


# The layout depends on the groups' values, which a compiler cannot trace. To it, the loss and its gradient are two
# operators whose results have known shapes. The second lays the batch out again, since a layout is no tensor.


@torch.library.custom_op("ccl_dist::loss", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _opaque_loss(
    pairs: Tensor, groups: Tensor, temperature: float, gather: bool, unknown: int | None, bandwidth: float | None
) -> Tensor:
    """Return what `ConditionalInfoNCE` returns, as one operator that a compiler does not look into."""
    pairs, layout, counts = _laid_out(pairs, groups, gather, unknown, bandwidth)
    return loss_and_gradient(pairs, layout, temperature, wants_gradient=False)[0] * len(counts)


@torch.library.custom_op("ccl_dist::gradient", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _opaque_gradient(
    outer: Tensor,
    pairs: Tensor,
    groups: Tensor,
    temperature: float,
    gather: bool,
    unknown: int | None,
    bandwidth: float | None,
) -> Tensor:
    """Return the gradient of `_opaque_loss` at this rank's pairs, times the `outer` gradient."""
    everyone, layout, counts = _laid_out(pairs, groups, gather, unknown, bandwidth)
    _, grad = loss_and_gradient(everyone, layout, temperature)
    assert grad is not None
    return distributed.sum_to_owners(grad * (outer * len(counts)), counts).to(pairs.dtype)


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    pairs, groups, *ctx.settings = inputs
    ctx.save_for_backward(pairs, groups)


def _backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
    pairs, groups = ctx.saved_tensors
    temperature, gather, unknown, bandwidth = ctx.settings
    grad = _opaque_gradient(outer, pairs, groups, temperature, gather, unknown, bandwidth)
    return grad, None, None, None, None, None


_opaque_loss.register_fake(lambda pairs, *_: pairs.new_empty((), dtype=full_type(pairs)))
_opaque_gradient.register_fake(lambda _, pairs, *__: pairs.new_empty(pairs.shape))
_opaque_loss.register_autograd(_backward, setup_context=_keep_inputs)
