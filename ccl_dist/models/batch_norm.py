"""BatchNorm over the global batch on CPU ranks, where torch's SyncBatchNorm refuses to run.

Statistics per rank would let the network tell which rank a view is on, and so narrow down its partner.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ccl_dist import distributed


def global_statistics(device: torch.device) -> AbstractContextManager[object]:
    """The context for a training forward pass. On GPUs, the layers have been swapped for SyncBatchNorm instead."""
    return GlobalBatchNorm() if distributed.world_size() > 1 and device.type == "cpu" else nullcontext()


class GlobalBatchNorm(TorchFunctionMode):
    """Within this context every training call of `F.batch_norm` takes its statistics from all ranks.

    Catching the call, instead of swapping modules, also covers subclasses such as timm's fused ones.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return (_batch_norm if func is F.batch_norm else func)(*args, **(kwargs or {}))


def _batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if not training:
        return F.batch_norm(x, running_mean, running_var, weight, bias, False, momentum, eps)
    count, mean, var = _global_moments(x.detach())
    if running_mean is not None and running_var is not None:
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(var * count / max(count - 1, 1), momentum)
    weight = torch.ones_like(mean) if weight is None else weight
    bias = torch.zeros_like(mean) if bias is None else bias
    return _Normalise.apply(x, weight, bias, mean, var, count, eps)


def _global_moments(x: Tensor) -> tuple[float, Tensor, Tensor]:
    """The number of values per channel, and their mean and variance [channels], for x [n, channels, ...]."""
    channels, dtype = x.shape[1], torch.promote_types(x.dtype, torch.float32)
    sums = torch.zeros(3, channels, dtype=torch.float64, device=x.device)
    if len(x):
        scratch = x.new_zeros(2, channels, dtype=dtype)  # its type decides that of the moments
        mean, var = (moment.double() for moment in torch.batch_norm_update_stats(x, scratch[0], scratch[1], 0.0))
        sums = torch.stack([torch.ones_like(mean), mean, var + mean**2]) * (x.numel() // channels)
    count, first, second = distributed.all_sum(sums)
    mean = first / count
    return count[0].item(), mean.to(dtype), (second / count - mean**2).clamp(min=0).to(dtype)


class _Normalise(torch.autograd.Function):
    """BatchNorm with given moments, whose backward pass knows that they depend on every rank's input."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, var: Tensor, count: float, eps: float
    ) -> Tensor:
        ctx.save_for_backward(x, weight, mean, var)
        ctx.count, ctx.eps = count, eps
        return F.batch_norm(x, mean, var, weight, bias, False, 0.0, eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, var = ctx.saved_tensors
        grad_x, grad_weight, grad_bias = (torch.zeros_like(x[:0]), torch.zeros_like(mean), torch.zeros_like(mean))
        if len(x):
            # The gradients as if the moments were constants.
            grad_x, grad_weight, grad_bias = torch.ops.aten.native_batch_norm_backward(
                grad, x, weight, mean, var, None, None, False, ctx.eps, [True, True, True]
            )
        # What flows through the moments is affine in x, so the same fused kernel computes it.
        slope, offset = distributed.all_sum(torch.stack([grad_weight, grad_bias])) / ctx.count
        scale = weight * (var + ctx.eps).rsqrt()
        grad_x -= F.batch_norm(x, mean, var, scale * slope, scale * offset, False, 0.0, ctx.eps)
        return grad_x, grad_weight, grad_bias, None, None, None, None
