"""Stand-ins for a process group, and for what torch offers only on real devices."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional as F
from torch.testing._internal.distributed.fake_pg import FakeStore

from ccl_dist.data import loader

GPU = torch.device("meta")
IN_HALF_PRECISION = ("conv2d", "linear", "scaled_dot_product_attention")
IN_FULL_PRECISION = ("layer_norm", "group_norm")
_REAL_AUTOCAST = torch.autocast
_IS_AUTOCAST_ENABLED = torch.is_autocast_enabled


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
    """Let the product treat the meta device as it would a GPU."""
    stand_ins = {
        "torch.autocast": _autocast,
        "torch.is_autocast_enabled": _is_autocast_enabled,
        "torch.Generator": _Generator,
        "torch.optim.adam._device_dtype_check_for_fused": lambda *_: None,
        "torch.nn.utils.clip_grad._device_has_foreach_support": lambda _: True,
        "torch.nn.utils.clip_grad._has_foreach_support": lambda *_: True,
    }
    with ExitStack() as stack:
        for name, stand_in in stand_ins.items():
            stack.enter_context(patch(name, stand_in))
        stack.enter_context(patch.object(loader, "to_device", _without_streams))
        for name in (*IN_HALF_PRECISION, *IN_FULL_PRECISION):
            casting = _casting(getattr(F, name), to_half=name in IN_HALF_PRECISION)
            stack.enter_context(patch.object(F, name, casting))
        yield


def _autocast(device_type: str, *arguments: Any, **options: Any) -> torch.autocast:
    """Stand in for `torch.autocast`. The meta device has no autocast, so the CPU's holds the state."""
    return _REAL_AUTOCAST("cpu" if device_type == "meta" else device_type, *arguments, **options)


def _is_autocast_enabled(device_type: str = "cuda") -> bool:
    return _IS_AUTOCAST_ENABLED("cpu" if device_type == "meta" else device_type)


def _casting(function: Callable[..., Tensor], to_half: bool) -> Callable[..., Tensor]:
    """Wrap `function` in the casts that autocast makes for it on a GPU."""

    def cast_and_call(*arguments: Any, **options: Any) -> Tensor:
        if _IS_AUTOCAST_ENABLED("cpu"):
            dtype = torch.get_autocast_dtype("cpu") if to_half else torch.float32
            arguments = tuple(value.to(dtype) if isinstance(value, Tensor) else value for value in arguments)
        return function(*arguments, **options)

    return cast_and_call


class _Generator(torch.Generator):
    """A generator on the CPU, whatever device is asked for. The meta device has none."""

    def __new__(cls, device: object = None) -> "_Generator":
        return super().__new__(cls)


def _without_streams(batches: Iterator[Tensor], device: torch.device) -> Iterator[Tensor]:
    return (batch.to(device, non_blocking=True) for batch in batches)
