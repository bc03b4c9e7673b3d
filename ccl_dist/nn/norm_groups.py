"""BatchNorm over fixed groups of the global batch. A rank that holds whole groups needs no collective for it.

The batch is cut into blocks of rows. A block's first views form four groups of neighbours, and its second views four
groups that each take every fourth row. So no view shares statistics with its partner, and its group's rows are spread
evenly over the partner's: the statistics do not say where the partner is. None of this depends on the ranks.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ccl_dist.core.arrays import Ints
from ccl_dist.nn import distributed

GROUPS = 4  # of a block, for each view
MIN_VIEWS = 4  # in a group


def group_numbers(blocks: Sequence[int], local: slice) -> Ints:
    """[2, local rows]: each view's group, in a batch whose blocks have so many rows."""
    sizes, rows = np.array(blocks), np.arange(local.start, local.stop)
    block = sizes.cumsum().searchsorted(rows, side="right")
    place, each = rows - (sizes.cumsum() - sizes)[block], _groups_in_a_block(blocks)
    first, second = place * each // sizes[block], place % each
    return np.stack([first, second + each * len(blocks)]) + each * block


def _groups_in_a_block(blocks: Sequence[int]) -> int:
    return GROUPS if min(blocks) >= GROUPS * MIN_VIEWS else 1


class GroupBatchNorm(TorchFunctionMode):
    """Within it, every training call of `F.batch_norm` takes a view's statistics from its own group."""

    def __init__(self, blocks: Sequence[int], counts: Sequence[int], local: slice, views: int) -> None:
        """`counts` are the ranks' numbers of rows."""
        super().__init__()
        numbers = group_numbers(blocks, local)[:views].ravel()
        self.order = np.argsort(numbers, kind="stable")
        self.is_local = holds_whole_blocks(blocks, counts)
        self.numbers, self.sizes = (each.tolist() for each in np.unique(numbers, return_counts=True))
        self.n_groups = views * len(blocks) * _groups_in_a_block(blocks)

    def apply(self, network: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """x [views * local rows, ...]. It is sorted by group once, so that every layer can take slices."""
        order, inverse = (distributed.send(each, x.device) for each in (self.order, self.order.argsort()))
        x = x.index_select(0, order)
        with self:
            x = network(x)
        return x.index_select(0, inverse)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return (self._batch_norm if func is F.batch_norm else func)(*args, **(kwargs or {}))

    def _batch_norm(
        self,
        x: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        """The running statistics follow the mean of the groups'. If those are local, the caller averages the ranks'."""
        if not training:
            return F.batch_norm(x, running_mean, running_var, weight, bias, False, momentum, eps)
        sizes = [size * len(x) // sum(self.sizes) for size in self.sizes]  # a network may fold patches into its rows
        out, means, variances = (_within if self.is_local else self._across)(x, sizes, weight, bias, eps)
        if running_mean is not None and running_var is not None:
            running_mean.lerp_(means.mean(dim=0).to(running_mean), momentum)
            running_var.lerp_(variances.mean(dim=0).to(running_var), momentum)
        return out

    def _across(
        self, x: Tensor, sizes: list[int], weight: Tensor | None, bias: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """For groups that straddle ranks."""
        values = x.to(torch.promote_types(x.dtype, torch.float32)).unsqueeze(-1).flatten(2)
        group = distributed.send(np.repeat(np.array(self.numbers, np.int64), sizes), x.device)
        each = torch.stack([torch.ones_like(values[:, :, 0]), values.mean(dim=2), values.square().mean(dim=2)], dim=1)
        sums = each.new_zeros(self.n_groups, *each.shape[1:], dtype=torch.float64).index_add(0, group, each.double())
        rows, first, second = distributed.shared_sum(sums).unbind(dim=1)
        mean, count = first / rows, rows * values.shape[2]
        variance = (second / rows - mean**2).clamp(min=0)
        scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
        shift = (0 if bias is None else bias) - mean * scale
        out = torch.addcmul(shift.to(values)[group, :, None], values, scale.to(values)[group, :, None])
        return out.view(x.shape).to(x), mean.detach(), (variance * count / (count - 1).clamp(min=1)).detach()


def _within(
    x: Tensor, sizes: list[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and each group's mean and unbiased variance [groups, channels]."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    means, variances = ([x.new_zeros(x.shape[1], dtype=dtype) for _ in sizes] for _ in range(2))
    parts = zip(x.split(sizes), means, variances, strict=True)
    # Not F.batch_norm, which an outer mode would catch again.
    out = [torch.batch_norm(part, weight, bias, mean, var, True, 1.0, eps, True) for part, mean, var in parts]
    return torch.cat(out), torch.stack(means), torch.stack(variances)


def holds_whole_blocks(blocks: Sequence[int], counts: Sequence[int]) -> bool:
    return bool(np.isin(np.cumsum(counts), np.cumsum(blocks)).all()) and len(blocks) % len(counts) == 0
