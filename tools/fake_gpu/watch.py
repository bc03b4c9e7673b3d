"""Count what a step asks of the fake GPU."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten


def _channels(x: Tensor, count: int) -> tuple[Tensor, ...]:
    """Return `count` tensors with one number for each channel of x."""
    return tuple(x.new_empty(x.shape[1], dtype=torch.float32) for _ in range(count))


KERNELS: dict[Any, Callable[..., Any]] = {
    aten.batch_norm_update_stats.default: lambda x, *_: _channels(x, 2),
    aten.batch_norm_stats.default: lambda x, *_: _channels(x, 2),
    aten.batch_norm_gather_stats_with_counts.default: lambda x, *_: _channels(x, 2),
    aten.batch_norm_elemt.default: lambda x, *_: torch.empty_like(x),
    aten.batch_norm_backward_reduce.default: lambda x, *_: _channels(x, 4),
    aten.batch_norm_backward_elemt.default: lambda x, *_: torch.empty_like(x),
    aten._amp_update_scale_.default: lambda scale, *_: scale,
}
"""The shapes of the results of those GPU kernels that the meta device lacks."""


class Watch(TorchDispatchMode):
    """Counts operations, collectives and the host's waits, and refuses a mix of host and device tensors.

    Whatever the host reads from the device is 0, and whatever mask it applies keeps all rows.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.operations = Counter[str]()
        """All operations but views, collectives included. Each costs the host a call, and most cost a launch."""
        self.collectives = Counter[str]()
        self.waits = 0
        self.sent = 0
        """The bytes that the collectives sent and received."""
        self.largest = 0
        """The bytes of the largest tensor that any operation gave."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self._call(func, args, kwargs or {})
        if not getattr(func, "is_view", True) and func.namespace != "profiler":
            self.operations[func.__name__.partition(".")[0]] += 1
            sizes = [leaf.nbytes for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
            self.largest = max([self.largest, *sizes])
        return result

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run one operation, and count it if it is a collective or a wait. Make up what the meta device cannot give."""
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        name = func.__name__.partition(".")[0].strip("_")
        if func.namespace in ("c10d", "_c10d_functional") and name != "wait_tensor":
            self.sent += sum(tensor.nbytes for tensor in tensors)
            self.collectives[name] += 1
            return func(*args, **kwargs)
        on_device = any(tensor.is_meta for tensor in tensors)
        if func is aten._to_copy.default and kwargs.get("device", args[0].device) != args[0].device:
            if not kwargs.get("non_blocking"):
                self.waits += 1
            if on_device:
                return torch.zeros(args[0].shape, dtype=kwargs.get("dtype", args[0].dtype))
        elif on_device and func is aten._local_scalar_dense.default:
            self.waits += 1
            return 0
        elif on_device and func is aten.index.Tensor and tensors[1].dtype == torch.bool:
            self.waits += 1  # the size of the result depends on the mask's values
            return args[0].clone()
        elif on_device and any(tensor.is_cpu and tensor.ndim for tensor in tensors):
            raise RuntimeError(f"{func} was given tensors of both the host and the device")
        elif on_device and func in KERNELS:
            return KERNELS[func](*args)
        return func(*args, **kwargs)
