"""Less memory for more time: activations that are dropped, and computed again in the backward pass."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

Statistics = AbstractContextManager[object]
"""A context that decides where BatchNorm takes its statistics. It can be entered more than once."""

_STATISTICS: ContextVar[Statistics | None] = ContextVar("statistics", default=None)


@contextmanager
def training_pass(statistics: Statistics) -> Iterator[None]:
    """Wrap a forward pass of training, so that whatever is computed again later uses the same `statistics`."""
    token = _STATISTICS.set(statistics)
    try:
        with statistics:
            yield
    finally:
        _STATISTICS.reset(token)


def recomputed(function: Callable[..., Any], owner: nn.Module, *arguments: Any, **options: Any) -> Any:
    """Call `function`, and keep only its arguments for the backward pass. `owner` has the buffers that it changes.

    Without gradients it is a plain call. So it is outside a `training_pass`, unless it is being compiled.
    """
    if not torch.is_grad_enabled():
        return function(*arguments, **options)
    if torch.compiler.is_compiling():  # the compiler replays its own graph, and changes each buffer once
        return checkpoint(function, *arguments, use_reentrant=False, **options)
    statistics = _STATISTICS.get()
    if statistics is None:
        return function(*arguments, **options)
    contexts = nullcontext(), _replaying(owner, statistics)  # for the first pass, and for the second
    return checkpoint(function, *arguments, use_reentrant=False, context_fn=lambda: contexts, **options)


@contextmanager
def _replaying(owner: nn.Module, statistics: Statistics) -> Iterator[None]:
    """Wrap the second pass, which must take the same statistics as the first and leave the buffers as they were."""
    before: list[Tensor] = [buffer.clone() for buffer in owner.buffers()]
    try:
        with training_pass(statistics):
            yield
    finally:
        for buffer, value in zip(owner.buffers(), before, strict=True):
            buffer.data.copy_(value)


def in_chunks(network: nn.Module, x: Tensor, chunk_rows: int | None) -> Tensor:
    """Return `network(x)`, with the activations of only `chunk_rows` rows in memory at a time.

    The network must have no BatchNorm that trains.
    """
    with training_pass(nullcontext()):
        if not chunk_rows or len(x) <= chunk_rows:
            return network(x)
        return torch.cat([recomputed(network, network, part) for part in x.split(chunk_rows)])


def add_activation_checkpoints(blocks: list[nn.Module]) -> None:
    """Make each block keep only its input. Its name and the names of its weights stay as they are."""
    for block in blocks:
        block.forward = partial(recomputed, block.forward, block)
