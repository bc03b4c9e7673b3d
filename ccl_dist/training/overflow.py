"""Under fp16 a step may overflow. The loss scaler then skips its update, and this undoes the rest of that step."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from ccl_dist.nn.batch_norm import training_layers


@contextmanager
def keeping_statistics_finite(module: nn.Module) -> Iterator[None]:
    """If any running statistic is not finite afterwards, all go back. The host does not wait to find that out."""
    layers = training_layers(module)
    buffers = [each for layer in layers for each in (layer.running_mean, layer.running_var) if each is not None]
    if not buffers:
        yield
        return
    before = torch.cat(buffers)
    yield
    after = torch.cat(buffers)
    kept = torch.where(after.sum().isfinite(), after, before)
    # `data`, since the backward pass has saved these buffers, though it does not read them.
    torch._foreach_copy_([each.data for each in buffers], kept.split(list(map(len, buffers))))
