"""One rank of any world, on a GPU that is not there. All use of torch's private test tools is in this file.

Tensors on the `meta` device have shapes and no values, so a whole step runs there in the host's time alone. That
cannot show DDP's reducer, the loss scaler, real streams or a rendezvous.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ccl_dist.data import loader

GPU = torch.device("meta")
aten = torch.ops.aten


@contextmanager
def rank_among(ranks: int) -> Iterator[None]:
    """Be one of `ranks`, whose collectives do nothing but give results of the right shape."""
    dist.init_process_group("fake", store=FakeStore(), rank=min(3, ranks - 1), world_size=ranks)
    try:
        yield
    finally:
        dist.destroy_process_group()


@contextmanager
def fake_gpu() -> Iterator[None]:
    """Stand in for what torch offers only on real devices."""
    stand_ins = {
        "torch.autocast": _Autocast,
        "torch.Generator": _Generator,
        "torch.optim.adam._device_dtype_check_for_fused": lambda *_: None,
        "torch.batch_norm_update_stats": lambda x, mean, var, momentum: (mean, var),
    }
    with ExitStack() as stack:
        for name, stand_in in stand_ins.items():
            stack.enter_context(patch(name, stand_in))
        stack.enter_context(patch.object(loader, "to_device", _without_streams))
        yield


class _Autocast(torch.autocast):
    def __init__(self, _: str, *arguments: Any, **options: Any) -> None:
        super().__init__("cpu", *arguments, **options)


class _Generator(torch.Generator):
    def __new__(cls, device: object = None) -> "_Generator":
        return super().__new__(cls)


def _without_streams(batches: Iterator[Tensor], device: torch.device) -> Iterator[Tensor]:
    return (batch.to(device, non_blocking=True) for batch in batches)


class Watch(TorchDispatchMode):
    """Counts the host's waits for the fake GPU and the collectives, and refuses a mix of host and device tensors.

    Whatever the host reads from the device is 0. An operation whose shape depends on values would wait too: it raises.
    """

    def __init__(self) -> None:
        super().__init__()
        self.waits, self.collectives, self.sent, self.largest = 0, Counter[str](), 0, 0
        """In bytes: what the collectives `sent` and received, and the `largest` tensor that any operation gave."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        on_device = any(each.is_meta for each in tensors)
        if func.namespace == "c10d":
            self.sent += sum(each.nbytes for each in tensors)
            self.collectives[func.__name__.partition(".")[0].strip("_")] += 1
        elif func is aten._local_scalar_dense.default and on_device:
            self.waits += 1
            return 0
        elif func is aten._to_copy.default and kwargs.get("device", args[0].device) != args[0].device:
            self.waits += on_device or not kwargs.get("non_blocking")
            if on_device:
                return torch.zeros(args[0].shape, dtype=kwargs.get("dtype", args[0].dtype))
        elif on_device and any(each.is_cpu and each.ndim for each in tensors):
            raise RuntimeError(f"{func} was given tensors of both the host and the device")
        result = func(*args, **kwargs)
        if not func.is_view:
            self.largest = max([self.largest, *(x.nbytes for x in tree_leaves(result) if isinstance(x, Tensor))])
        return result
