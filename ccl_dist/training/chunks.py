"""Gradient caching (Gao et al., 2021): encode a batch in chunks, and still give the loss every negative.

The forward pass keeps only each chunk's output. Once the loss has sent its gradient back to those, each chunk is
encoded again, with the same random numbers, and differentiated. torch's activation checkpoints do just that.

BatchNorm takes its statistics from one chunk, on all ranks together, and updates its running ones once for each.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ccl_dist.models.batch_norm import global_statistics
from ccl_dist.sending import send


def encode_in_chunks(encode: Callable[[Tensor], Tensor], module: nn.Module, x: Tensor, chunks: int) -> Tensor:
    """`encode(x)` for x [n, ...], with the activations of one chunk in memory at a time. `module` owns the weights."""
    order = send(chunk_order(len(x)), x.device)
    outputs = [
        checkpoint(
            lambda rows: encode(x[rows]),
            rows,
            use_reentrant=False,
            context_fn=lambda: (nullcontext(), _replaying(module)),
        )
        for rows in order.tensor_split(chunks)
    ]
    return torch.cat(outputs)[order.argsort()]


def chunk_order(n: int) -> Tensor:
    """The order in which views go into chunks. If partners shared a chunk, its statistics would give them away."""
    return torch.randperm(n, generator=torch.Generator().manual_seed(0))


@contextmanager
def _replaying(module: nn.Module) -> Iterator[None]:
    before = [buffer.clone() for buffer in module.buffers()]
    try:
        with global_statistics():
            yield
    finally:
        for buffer, value in zip(module.buffers(), before, strict=True):
            buffer.data.copy_(value)
