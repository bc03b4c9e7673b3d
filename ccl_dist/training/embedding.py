"""The frozen encoder's output for rows of the manifest."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from ccl_dist import distributed
from ccl_dist.config import TrainConfig
from ccl_dist.data.plan import Rows
from ccl_dist.training.feed import Feed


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


def rows_at_a_time(train: TrainConfig) -> int:
    """A global batch for `embed` that needs no more memory than training did."""
    return max(64, min(train.batch_size, (train.chunk_size or train.batch_size) * distributed.world_size()))


def embed(encoder: nn.Module, feed: Feed, rows: Rows, batch_size: int) -> NDArray[np.float32]:
    """[len(rows), dim] on rank 0, and no rows elsewhere. Each row is encoded once, in float32, on one rank."""
    out = np.empty((0, 0), np.float32)
    starts = range(0, len(rows), batch_size)
    with frozen(encoder):
        slices = feed.slices([rows[start : start + batch_size] for start in starts])
        for start, (_, counts, inputs) in zip(starts, slices, strict=True):
            gathered = distributed.gather_rows(encoder(feed.views.plain(inputs)), counts)
            if distributed.is_main():
                out = out if start else np.empty((len(rows), gathered.shape[1]), np.float32)
                out[start : start + batch_size] = gathered.cpu().numpy()
    return out
