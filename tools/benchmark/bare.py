"""The speed that no trainer can pass."""

from collections.abc import Callable

import torch

from ccl_dist.training.loop import Trainer


def bare_encoder(like: Trainer, steps: int) -> Callable[[], None]:
    """Forward and backward passes on two views that are in memory already. No loss, and no update."""
    encoder, x = like.objective.encoder, next(like.batches()).views.flatten(0, 1)
    encode = torch.compile(encoder.forward, dynamic=False) if like.settings.compile else encoder

    def passes() -> None:
        for _ in range(steps):
            encoder.zero_grad()
            with like.autocast():
                features = encode(x)
            features.float().square().mean().backward()

    return passes
