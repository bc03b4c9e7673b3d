"""Under fp16 a step may overflow. The loss scaler then skips its update, and this undoes the rest of that step."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from ccl_dist.nn.batch_norm import training_layers


@contextmanager
def keeping_statistics_finite(module: nn.Module) -> Iterator[None]:
    """Put all of BatchNorm's running statistics back as they were, if any is not finite after this context.

    The choice is made on the device, so the host does not wait for it.
    """
    layers = training_layers(module)
    statistics = [buffer for layer in layers for buffer in (layer.running_mean, layer.running_var)]
    buffers = [buffer for buffer in statistics if buffer is not None]
    if not buffers:
        yield
        return
    before = torch.cat(buffers)
    yield
    after = torch.cat(buffers)
    kept = torch.where(after.sum().isfinite(), after, before)
    # The backward pass has saved these buffers, though it does not read them. Through `data` it sees no change.
    sizes = [len(buffer) for buffer in buffers]
    torch._foreach_copy_([buffer.data for buffer in buffers], kept.split(sizes))
