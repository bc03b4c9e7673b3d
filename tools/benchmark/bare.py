"""The speed that no trainer can pass."""

from collections.abc import Callable

import torch

from ccl_dist.training.loop import Trainer


def bare_encoder(like: Trainer, steps: int) -> Callable[[], None]:
    """Return a function that runs forward and backward passes on two views in memory, with no loss and no update."""
    encoder = like.objective.encoder
    x = next(like.batches()).views.flatten(0, 1)
    encode = torch.compile(encoder.forward, dynamic=False) if like.settings.compile else encoder

    def passes() -> None:
        for _ in range(steps):
            encoder.zero_grad()
            with like.autocast():
                features = encode(x)
            features.float().square().mean().backward()

    return passes
