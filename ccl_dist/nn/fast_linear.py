"""Faster float32 products on a CPU, without gradients.

torch's default is MKL, which on AMD's processors is two to four times slower than oneDNN.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

LEAST_WEIGHTS = 100_000  # below that, choosing the kernel takes longer than it saves
LEAST_MULTIPLICATIONS = 4_000_000


def product(a: Tensor, b: Tensor) -> Tensor:
    """Return `a @ b` for two matrices, through oneDNN where that is faster."""
    is_large = a.numel() * b.shape[1] >= LEAST_MULTIPLICATIONS
    if is_large and _suits_onednn(a):
        return _onednn_linear(a, b.T)
    return a @ b


def add_product(out: Tensor, a: Tensor, b: Tensor) -> None:
    """Add `a @ b` to `out` in place."""
    if out.is_cpu:
        out.add_(product(a, b))
    else:
        out.addmm_(a, b)


class OneDnnLinear(TorchFunctionMode):
    """Within this context, large linear layers over tokens use the kernel that `torch.compile` would give them."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.linear and not kwargs and _is_faster_in_onednn(*args[:2]):
            return _onednn_linear(*args)
        return function(*args, **(kwargs or {}))


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear` with oneDNN. The last three arguments say that no activation is fused into it."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def _is_faster_in_onednn(x: Tensor, weight: Tensor) -> bool:
    """Tell whether a linear layer with this input and weight is faster in oneDNN."""
    is_large = x.ndim > 2 and x.numel() > 0 and weight.numel() >= LEAST_WEIGHTS
    return is_large and _suits_onednn(x)


def _suits_onednn(x: Tensor) -> bool:
    """Tell whether oneDNN (torch's `mkldnn`) applies: x is float32 on a CPU, and autocast and gradients are off."""
    is_plain = x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return is_plain and not torch.is_grad_enabled() and torch.backends.mkldnn.is_available()
