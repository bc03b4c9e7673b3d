"""Contexts that change torch's global state, and put it back."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


@contextmanager
def frozen(module: nn.Module) -> Iterator[None]:
    """At rest, and in true float32 on a GPU too, so that an export gives the same answers on a CPU."""
    training, tf32 = module.training, torch.backends.cudnn.allow_tf32
    module.eval()
    torch.backends.cudnn.allow_tf32 = False
    try:
        with torch.no_grad():
            yield
    finally:
        module.train(training)
        torch.backends.cudnn.allow_tf32 = tf32


@contextmanager
def seeded(seed: int = 0) -> Iterator[None]:
    """For building networks, which draw their initial weights from the global generator."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
