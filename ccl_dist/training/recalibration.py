"""BatchNorm's running statistics after one-group batches, which describe only the last few groups."""

from collections.abc import Iterable

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from ccl_dist.models.batch_norm import global_statistics
from ccl_dist.models.encoders import Encoder
from ccl_dist.training.feed import Batch

BATCHES = 50


def recalibrate(encoder: Encoder, mixed_batches: Iterable[Batch]) -> None:
    """Replace the running statistics with their plain mean over `mixed_batches`."""
    if any(isinstance(module, _BatchNorm) for module in encoder.modules()):
        with global_statistics():
            torch.optim.swa_utils.update_bn((batch.views.flatten(0, 1) for batch in mixed_batches), encoder)
