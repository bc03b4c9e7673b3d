"""BatchNorm over the global batch, on CPUs and GPUs alike.

Statistics per rank would let the network tell which rank a view is on, and so narrow down its partner. torch's
SyncBatchNorm refuses CPUs, makes the host wait for the GPU in every layer, and breaks a compiled graph.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ccl_dist.nn import distributed


def global_statistics() -> AbstractContextManager[object]:
    """The context for a training forward pass."""
    return GlobalBatchNorm() if distributed.world_size() > 1 else nullcontext()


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
        running_var.lerp_(var * (count / (count - 1).clamp(min=1)), momentum)
    weight = torch.ones_like(mean) if weight is None else weight
    bias = torch.zeros_like(mean) if bias is None else bias
    return _Normalise.apply(x, weight, bias, mean, var, count, eps)


def _global_moments(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For x [n, channels, ...]: the number of values in each channel, their mean and their variance, all [channels]."""
    channels, dtype = x.shape[1], torch.promote_types(x.dtype, torch.float32)
    if len(x):
        mean, var = _local_moments(x, dtype).double()
        sums = torch.stack([torch.ones_like(mean), mean, var.addcmul(mean, mean)]) * (x.numel() // channels)
    else:
        sums = x.new_zeros(3, channels, dtype=torch.float64)
    count, first, second = distributed.add_up(sums)
    mean = first / count
    count, mean, var = torch.stack([count, mean, (second / count - mean**2).clamp(min=0)]).to(dtype)
    return count, mean, var


def _local_moments(x: Tensor, dtype: torch.dtype) -> Tensor:
    """[2, channels]: the mean and the variance."""
    if torch.compiler.is_compiling():  # the compiler fuses the cast, and does not know the kernel below
        return torch.stack(torch.var_mean(x.to(dtype), [0, *range(2, x.ndim)], correction=0)[::-1])
    scratch = x.new_zeros(2, x.shape[1], dtype=dtype)  # its type decides that of the moments
    return torch.stack(torch.batch_norm_update_stats(x, scratch[0], scratch[1], 0.0))


class _Normalise(torch.autograd.Function):
    """BatchNorm with given moments, whose backward pass knows that they depend on every rank's input."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, var: Tensor, count: Tensor, eps: float
    ) -> Tensor:
        ctx.save_for_backward(x, weight, mean, var, count)
        ctx.eps = eps
        return F.batch_norm(x, mean, var, weight, bias, False, 0.0, eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, var, count = ctx.saved_tensors
        grad_x, grad_weight, grad_bias = (torch.zeros_like(x[:0]), torch.zeros_like(mean), torch.zeros_like(mean))
        inverse = (var + ctx.eps).rsqrt()
        if len(x):
            # The gradients as if the moments were constants. A CPU reads their first form, and a GPU their second.
            grad_x, grad_weight, grad_bias = torch.ops.aten.native_batch_norm_backward(
                grad, x, weight, mean, var, mean, inverse, False, ctx.eps, [True, True, True]
            )
        # What flows through the moments is affine in x, so the same fused kernel computes it.
        slope, offset = distributed.add_up(torch.stack([grad_weight, grad_bias])) * (weight * inverse / count)
        grad_x -= F.batch_norm(x, mean, var, slope, offset, False, 0.0, ctx.eps)
        return grad_x, grad_weight, grad_bias, None, None, None, None
