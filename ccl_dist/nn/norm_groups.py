"""BatchNorm over fixed groups of the global batch. One rank encodes a whole group, so no layer needs a collective.

The batch is cut into blocks of rows. A block's first views form four groups of neighbours, and its second views four
groups that each take every fourth row. So no view shares statistics with its partner, and its group's rows are spread
evenly over the partner's: the statistics do not say where the partner is. None of this depends on the ranks.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ccl_dist.core.arrays import Ints
from ccl_dist.nn import distributed
from ccl_dist.nn.batch_norm import Layer, training_layers
from ccl_dist.nn.folded_norm import FoldedBatchNorm, Run, Tiles
from ccl_dist.nn.recompute import recomputed, training_pass

GROUPS = 4  # of a block, for each view
MIN_VIEWS = 4  # in a group


def group_numbers(blocks: Sequence[int], views: int = 2) -> Ints:
    """[views, rows]: each view's group, in a batch whose blocks have so many rows. They are numbered block by block."""
    sizes = np.array(blocks)
    each = GROUPS if sizes.min() >= GROUPS * MIN_VIEWS else 1
    block = np.repeat(np.arange(len(sizes)), sizes)
    place = np.arange(sizes.sum()) - (sizes.cumsum() - sizes)[block]
    first, second = place * each // sizes[block], each + place % each
    return np.stack([first, second])[:views] + views * each * block


@dataclass(frozen=True)
class Route:
    """How a rank's views reach the ranks that encode their groups, and which groups reach this rank."""

    n_groups: int
    """Of the whole batch."""
    sizes: list[int]
    """Of the groups that this rank encodes, in rising order."""
    order: Ints
    """Sorts the views that have reached this rank into those groups."""
    leaving: Ints | None
    """Sorts this rank's own views by the rank that they go to. None if no rank has any to send."""
    sent: list[int]
    received: list[int]


@lru_cache(maxsize=16)
def route_of(blocks: tuple[int, ...], counts: tuple[int, ...], rank: int, views: int) -> Route:
    """For ranks that hold `counts` rows of the batch. The groups are dealt out in order, as evenly as they can be."""
    numbers, ranks = group_numbers(blocks, views), len(counts)
    sizes = np.bincount(numbers.ravel())
    holders = np.broadcast_to(np.repeat(np.arange(ranks), counts), numbers.shape)
    encoders = numbers * ranks // len(sizes)
    destinations = encoders[holders == rank]

    sources = holders[encoders == rank]
    arriving = numbers[encoders == rank][np.argsort(sources, kind="stable")]
    return Route(
        n_groups=len(sizes),
        sizes=sorted(sizes[np.unique(arriving)].tolist()),
        order=np.lexsort([arriving, sizes[arriving]]),
        leaving=np.argsort(destinations, kind="stable") if (holders != encoders).any() else None,
        sent=np.bincount(destinations, minlength=ranks).tolist(),
        received=np.bincount(sources, minlength=ranks).tolist(),
    )


class GroupBatchNorm:
    """Runs the networks of one step so that BatchNorm takes each view's statistics from its own group."""

    def __init__(self, blocks: Sequence[int], counts: Sequence[int], local: slice, views: int) -> None:
        """`counts` are the ranks' numbers of rows, of which this rank holds those that are `local`."""
        self.route = route_of(tuple(blocks), tuple(counts), distributed.rank() if len(counts) > 1 else 0, views)
        self._layers: list[Layer] = []
        self._sums: list[Tensor] = []

    def apply(self, network: Callable[[Tensor], Tensor], x: Tensor, chunk_views: int | None = None) -> Tensor:
        """The network's output for x [views * local rows, ...].

        With `chunk_views`, it keeps the activations of only so many views at a time, or of one group if that is more.
        """
        route = self.route
        if route.leaving is None:
            return _in_order(route.order, lambda x: self._encode(network, x, chunk_views), x)

        def elsewhere(x: Tensor) -> Tensor:
            arrived = distributed.exchange(x, route.sent, route.received)
            encoded = _in_order(route.order, lambda x: self._encode(network, x, chunk_views), arrived)
            return distributed.exchange(encoded, route.received, route.sent)

        return _in_order(route.leaving, elsewhere, x)

    def finish(self) -> None:
        """Move the running statistics towards the mean of all groups'. Every rank calls it after its last pass."""
        if not self._layers:
            return
        sums = torch.cat(self._sums, dim=1)
        means, variances = (distributed.all_sum(sums) / self.route.n_groups).unbind()
        widths = [len(layer.running_mean) for layer in self._layers]  # type: ignore[arg-type]
        targets: dict[Any, tuple[Tensor, float]] = {}
        for layer, mean, variance in zip(self._layers, means.split(widths), variances.split(widths), strict=True):
            targets[layer.running_mean] = mean, layer.momentum
            targets[layer.running_var] = variance, layer.momentum
        values, momenta = zip(*targets.values(), strict=True)
        torch._foreach_lerp_(list(targets), values, momenta)

    def _encode(self, network: Callable[[Tensor], Tensor], x: Tensor, chunk_views: int | None) -> Tensor:
        """For x, which is sorted by group."""
        module = network if isinstance(network, nn.Module) else nn.Identity()
        chunks = [runs_of(sizes, x.is_cpu) for sizes in _in_chunks(self.route.sizes, chunk_views)]
        norm_layers = training_layers(module)
        tiles = Tiles(norm_layers, {run.groups for runs in chunks for run in runs})
        outputs, found = [], []
        for runs, part in zip(chunks, x.split([sum(run.views for run in runs) for runs in chunks]), strict=True):
            with training_pass(mode := FoldedBatchNorm(runs, tiles)):
                outputs.append(network(part) if len(chunks) == 1 else recomputed(network, module, part))
            found.append(mode.take_statistics())

        (layers, sums), *others = found
        if layers:
            self._layers += layers
            self._sums.append(sum((more for _, more in others), sums))
        counters = [each.num_batches_tracked for each in norm_layers if each.num_batches_tracked is not None]
        if others and counters:  # all chunks are one batch
            torch._foreach_add_(counters, -len(others))
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def runs_of(sizes: list[int], singly: bool) -> list[Run]:
    """Groups of one size are normalised together, which saves a GPU its launches. A CPU would lose by the copies."""
    if singly:
        return [Run(1, size) for size in sizes]
    return [Run(sizes.count(size), size) for size in dict.fromkeys(sizes)]


def _in_chunks(sizes: list[int], chunk_views: int | None) -> list[list[int]]:
    if not sizes or not chunk_views:
        return [sizes]
    groups = max(1, chunk_views // max(sizes))
    return [sizes[start : start + groups] for start in range(0, len(sizes), groups)]


def _in_order(order: Ints, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply `function` to the rows of x in this `order`, and put its result back in theirs."""
    there, back = distributed.send(np.stack([order, order.argsort()]), x.device)
    return function(x.index_select(0, there)).index_select(0, back)
