"""A faster float32 linear layer for inference on a CPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

LEAST_WEIGHTS = 100_000  # below that, choosing the kernel takes longer than it saves


class OneDnnLinear(TorchFunctionMode):
    """Within it, large linear layers over tokens use the kernel that `torch.compile` would give them.

    torch's default for float32 is MKL, which on AMD's processors is about four times slower. There is no gradient.
    """

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.linear and not kwargs and _gains(*args[:2]):
            x, weight, *bias = args
            return torch.ops.mkldnn._linear_pointwise(x, weight, bias[0] if bias else None, "none", [], "")
        return function(*args, **(kwargs or {}))


def _gains(x: Tensor, weight: Tensor) -> bool:
    is_large = x.ndim > 2 and x.numel() > 0 and weight.numel() >= LEAST_WEIGHTS
    is_plain = x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return is_large and is_plain and not torch.is_grad_enabled() and torch.backends.mkldnn.is_available()
