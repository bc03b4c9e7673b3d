"""BatchNorm over the global batch, on CPUs and GPUs alike.

Statistics per rank would let the network tell which rank a view is on, and so narrow down its partner. torch's
SyncBatchNorm refuses CPUs, makes the host wait for the GPU in every layer, and breaks a compiled graph.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from ccl_dist.nn import distributed
from ccl_dist.nn.precision import full_type


class Layer(NamedTuple):
    """The arguments that a BatchNorm layer passes to `F.batch_norm`. Each tensor is [channels]."""

    running_mean: Tensor | None
    running_var: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    momentum: float
    eps: float


def training_layers(network: nn.Module) -> list[_BatchNorm]:
    """Return the network's BatchNorm layers that take their statistics from the batch."""
    return [module for module in network.modules() if isinstance(module, _BatchNorm) and module.training]


class BatchNormMode(TorchFunctionMode):
    """Within this context, every training call of `F.batch_norm` goes to `normalise`.

    Catching the call, instead of swapping modules, also covers subclasses such as timm's fused ones.
    """

    def normalise(self, x: Tensor, layer: Layer) -> Tensor:
        """Return the layer's output for x [n, channels, ...]."""
        raise NotImplementedError

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        handler = self._batch_norm if func is F.batch_norm else func
        return handler(*args, **(kwargs or {}))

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
        if not training:
            return F.batch_norm(x, running_mean, running_var, weight, bias, training=False, momentum=momentum, eps=eps)
        return self.normalise(x, Layer(running_mean, running_var, weight, bias, momentum, eps))


def global_statistics(counts: Sequence[int] | None = None) -> AbstractContextManager[object]:
    """Return a context in which BatchNorm takes its statistics from all ranks.

    `counts` are the ranks' numbers of rows. Without them, each layer spends one more collective to count its values.
    """
    if distributed.world_size() == 1:
        return nullcontext()
    if not counts or not min(counts):  # a rank without rows cannot tell how many values a row has
        return GlobalBatchNorm()
    return GlobalBatchNorm(row_counts=(counts[distributed.rank()], sum(counts)))


class GlobalBatchNorm(BatchNormMode):
    """Within this context, BatchNorm takes its statistics from the rows of all ranks."""

    def __init__(self, row_counts: tuple[int, int] | None = None) -> None:
        """`row_counts` holds the number of rows on this rank and in the whole batch, if they are known."""
        super().__init__()
        self.row_counts = row_counts

    def normalise(self, x: Tensor, layer: Layer) -> Tensor:
        """Normalise x [local rows, channels, ...] by all ranks' moments, and move the layer's running statistics."""
        local_count = x.numel() // x.shape[1]
        count = self._count(local_count, x)
        mean, var = _global_moments(x.detach(), layer, local_count / count)
        if layer.running_mean is not None and layer.running_var is not None:
            layer.running_mean.lerp_(mean, layer.momentum)
            degrees_of_freedom = count - 1 + (count == 1)  # at least 1, with no branch that would wait for a GPU
            layer.running_var.lerp_(var * (count / degrees_of_freedom), layer.momentum)
        weight = torch.ones_like(mean) if layer.weight is None else layer.weight
        bias = torch.zeros_like(mean) if layer.bias is None else layer.bias
        return _Normalise.apply(x, weight, bias, mean, var, count, layer.eps)

    def _count(self, local_count: int, x: Tensor) -> Tensor | int:
        """Return the number of values in a channel, on all ranks together."""
        if self.row_counts is None:
            return distributed.add_up(x.new_full((), local_count, dtype=torch.float64))
        local_rows, rows = self.row_counts
        return local_count * rows // local_rows


def _global_moments(x: Tensor, layer: Layer, fraction: Tensor | float) -> tuple[Tensor, Tensor]:
    """Return the mean and the variance [channels] over all ranks.

    x [n, channels, ...] is this rank's input, and `fraction` is the part of all ranks' values that x holds.
    """
    dtype = full_type(x)
    moments = _local_moments(x, layer, dtype).double()
    mean = moments[0]
    spread = moments[1]  # the variance at first. Both are views, so the steps below change `moments`.
    spread.addcmul_(mean, mean)  # to the mean square, which unlike the variance can be averaged over ranks
    distributed.add_up(moments.mul_(fraction))
    spread.addcmul_(mean, mean, value=-1).clamp_(min=0)  # and back to the variance
    mean, var = moments.to(dtype)
    return mean, var


def _local_moments(x: Tensor, layer: Layer, dtype: torch.dtype) -> Tensor:
    """Return the mean and the variance of x [n, channels, ...], stacked as [2, channels]."""
    if not len(x):
        return x.new_zeros(2, x.shape[1], dtype=dtype)
    if torch.compiler.is_compiling() or layer.running_mean is None or x.numel() == x.shape[1]:
        var, mean = torch.var_mean(x.to(dtype), [0, *range(2, x.ndim)], correction=0)
        return torch.stack([mean, var])
    # This kernel needs no copy of x in float32. With a momentum of 0 the running statistics only set the type.
    return torch.stack(torch.batch_norm_update_stats(x, layer.running_mean, layer.running_var, 0.0))


class _Normalise(torch.autograd.Function):
    """BatchNorm with given moments, whose backward pass knows that they depend on every rank's input.

    `count` is the number of values in a channel, on all ranks together.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, var: Tensor, count: Tensor | int, eps: float
    ) -> Tensor:
        ctx.count = count
        ctx.eps = eps
        if not len(x):
            ctx.save_for_backward(x, weight)
            return x.clone()
        out, *saved = torch.native_batch_norm(x, weight, bias, mean, var, training=False, momentum=0.0, eps=eps)
        ctx.save_for_backward(x, weight, mean, var, *saved)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, *moments = ctx.saved_tensors
        if not len(x):
            distributed.add_up(weight.new_zeros(2, len(weight)))  # the other ranks wait for this one in the sum below
            return grad, torch.zeros_like(weight), torch.zeros_like(weight), None, None, None, None

        mean, var, saved_mean, saved_inverse_std = moments

        def with_fixed_moments(grad: Tensor, wanted: list[bool]) -> tuple[Tensor, Tensor, Tensor]:
            """Return the gradients of x, the weight and the bias, where `wanted`, as if the moments were constants."""
            return torch.ops.aten.native_batch_norm_backward(
                grad, x, weight, mean, var, saved_mean, saved_inverse_std, train=False, eps=ctx.eps, output_mask=wanted
            )

        _, grad_weight, grad_bias = with_fixed_moments(grad, wanted=[False, True, True])
        # With y the normalised x, what flows through the moments is mean(grad * y) * y + mean(grad), where the means
        # are over all ranks. That is affine in y, so BatchNorm's own kernel computes it.
        slope, offset = distributed.add_up(torch.stack([grad_weight, grad_bias])) / ctx.count
        through_moments = torch.native_batch_norm(
            x, slope, offset, mean, var, training=False, momentum=0.0, eps=ctx.eps
        )[0]
        grad_x = with_fixed_moments(grad - through_moments, wanted=[True, False, False])[0]
        return grad_x, grad_weight, grad_bias, None, None, None, None
