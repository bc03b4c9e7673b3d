"""How a step runs a network on this rank's views: compiled or not, in chunks, and under the BatchNorm policy.

The policy, in nn/norm_policy.py, says whether BatchNorm takes its statistics from the whole batch or from parts of it.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ccl_dist.nn.batch_norm import training_layers
from ccl_dist.nn.norm_groups import GroupBatchNorm
from ccl_dist.nn.norm_policy import WholeBatchNorm
from ccl_dist.nn.recompute import in_chunks


class Encoding:
    """The chain of networks from views to features, compiled if that is asked for.

    It is no `nn.Module`, so a module that holds it does not list those networks' weights twice.
    """

    def __init__(self, *networks: nn.Module, is_compiled: bool) -> None:
        chain = nn.Sequential(*networks)
        # An epoch has batches of two sizes at most. Two fixed graphs are faster than one for any size.
        self.network: nn.Module = torch.compile(chain, dynamic=False) if is_compiled else chain  # type: ignore[assignment]


@dataclass(frozen=True)
class Passes:
    """The forward passes of one step. Each takes and gives [views, local rows, ...], and every rank must make it."""

    norm: WholeBatchNorm | GroupBatchNorm
    """What gives BatchNorm its statistics in this step."""
    is_autocast: bool
    chunk_rows: int | None
    """How many rows are encoded at a time, or None for all at once."""

    def encode(self, encoding: Encoding, views: Tensor) -> Tensor:
        """Run a large network, of which only one chunk's activations are in memory at a time."""
        chunk_views = self.chunk_rows * len(views) if self.chunk_rows else None
        return self._run(encoding.network, views, chunk_views)

    def project(self, head: nn.Module, features: Tensor) -> Tensor:
        """Run a small network on all rows at once."""
        return self._run(head, features, chunk_views=None)

    def _run(self, network: nn.Module, views: Tensor, chunk_views: int | None) -> Tensor:
        x = views.flatten(0, 1)
        # Chunks that shared a cached cast of the weights would sum their gradients in half precision.
        with torch.autocast(x.device.type, enabled=self.is_autocast, cache_enabled=False):
            if not training_layers(network):
                out = in_chunks(network, x, chunk_views)
            elif isinstance(self.norm, GroupBatchNorm):
                out = self.norm.apply(network, x, chunk_views)
            else:  # the policy chooses this only if no network with BatchNorm goes in chunks
                out = self.norm.apply(network, x)
        return out.unflatten(0, views.shape[:2])
