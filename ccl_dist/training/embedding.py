"""The frozen encoder's output for rows of the manifest."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from ccl_dist import distributed
from ccl_dist.config import TrainConfig
from ccl_dist.data.plan import Rows
from ccl_dist.models.modes import frozen
from ccl_dist.training.feed import Feed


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
            feed.stop_if_asked()
            gathered = distributed.gather_rows(_encode(encoder, feed.views.plain(inputs)), counts)
            if distributed.is_main():
                out = out if start else np.empty((len(rows), gathered.shape[1]), np.float32)
                out[start : start + batch_size] = gathered.cpu().numpy()
    return out


def _encode(encoder: nn.Module, x: Tensor) -> Tensor:
    """A last batch may leave this rank no rows, which many networks cannot take."""
    return encoder(x) if len(x) else encoder(x.new_zeros(1, *x.shape[1:]))[:0]
