"""BatchNorm over fixed groups of the global batch. One rank encodes a whole group, so no layer needs a collective.

The batch is cut into blocks of rows. A block's first views form four groups of neighbours, and its second views four
groups that each take every fourth row. So no view shares statistics with its partner, and its group's rows are spread
evenly over the partner's: the statistics do not say where the partner is. None of this depends on the ranks.

A "group" here is always such a set of views, and has nothing to do with the attribute. A view's partner is the other
view of its row. A "chunk" is some whole groups that pass through the network together.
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
    """Return each view's group [views, rows], in a batch whose `blocks` have so many rows each.

    The groups are numbered block by block. If any block is too small for `GROUPS` groups of `MIN_VIEWS`, then every
    block has just one group for each view.
    """
    sizes = np.array(blocks)
    groups_per_view = GROUPS if sizes.min() >= GROUPS * MIN_VIEWS else 1
    block = np.repeat(np.arange(len(sizes)), sizes)
    block_starts = sizes.cumsum() - sizes
    place = np.arange(sizes.sum()) - block_starts[block]  # of each row within its block
    of_first_view = place * groups_per_view // sizes[block]
    of_second_view = groups_per_view + place % groups_per_view
    return np.stack([of_first_view, of_second_view])[:views] + views * groups_per_view * block


@dataclass(frozen=True)
class Route:
    """How a rank's views reach the ranks that encode their groups, and which groups reach this rank."""

    n_groups: int
    """How many groups the whole batch has."""
    sizes: list[int]
    """The sizes of the groups that this rank encodes, in rising order."""
    order: Ints
    """The order that sorts the views that have reached this rank into those groups."""
    leaving: Ints | None
    """The order that sorts this rank's own views by the rank that they go to. It is None if no rank sends any."""
    sent: list[int]
    """How many views this rank sends to each rank, itself included."""
    received: list[int]
    """How many views this rank receives from each rank."""


@lru_cache(maxsize=16)
def route_of(blocks: tuple[int, ...], counts: tuple[int, ...], rank: int, views: int) -> Route:
    """Return the route of one `rank`, when the ranks hold `counts` rows of the batch.

    The groups are dealt out to the ranks in order, as evenly as they can be.
    """
    groups = group_numbers(blocks, views)
    ranks = len(counts)
    sizes = np.bincount(groups.ravel())
    # For each view [views, rows]: the rank that has loaded it, and the rank that encodes it.
    loading_ranks = np.broadcast_to(np.repeat(np.arange(ranks), counts), groups.shape)
    encoding_ranks = groups * ranks // len(sizes)
    destinations = encoding_ranks[loading_ranks == rank]  # of the views that this rank has loaded

    # For the views that this rank encodes: where each comes from, and then their groups in the order of arrival.
    sources = loading_ranks[encoding_ranks == rank]
    arriving_groups = groups[encoding_ranks == rank][np.argsort(sources, kind="stable")]
    return Route(
        n_groups=len(sizes),
        sizes=sorted(sizes[np.unique(arriving_groups)].tolist()),
        order=np.lexsort([arriving_groups, sizes[arriving_groups]]),  # by the group's size, and then its number
        leaving=np.argsort(destinations, kind="stable") if (loading_ranks != encoding_ranks).any() else None,
        sent=np.bincount(destinations, minlength=ranks).tolist(),
        received=np.bincount(sources, minlength=ranks).tolist(),
    )


class GroupBatchNorm:
    """Runs the networks of one step so that BatchNorm takes each view's statistics from its own group."""

    def __init__(self, blocks: Sequence[int], counts: Sequence[int], local: slice, views: int) -> None:
        """`blocks` and `counts` are the numbers of rows in each block and on each rank. A row has so many `views`.

        `local`, where this rank's rows lie in the batch, follows from `counts` and is not read.
        """
        rank = distributed.rank() if len(counts) > 1 else 0
        self.route = route_of(tuple(blocks), tuple(counts), rank, views)
        self._layers: list[Layer] = []
        """The layers with running statistics that have been called in this step."""
        self._sums: list[Tensor] = []
        """For each pass, this rank's sums [2, its layers' channels] of the groups' means and of their variances."""

    def apply(self, network: Callable[[Tensor], Tensor], x: Tensor, chunk_views: int | None = None) -> Tensor:
        """Return the network's output for x [views * local rows, ...].

        With `chunk_views`, it keeps the activations of only so many views at a time, or of one group if that is more.
        """
        route = self.route

        def encode_here(x: Tensor) -> Tensor:
            return _in_order(route.order, lambda x: self._encode(network, x, chunk_views), x)

        def encode_elsewhere(x: Tensor) -> Tensor:
            arrived = distributed.exchange(x, route.sent, route.received)
            return distributed.exchange(encode_here(arrived), route.received, route.sent)

        if route.leaving is None:
            return encode_here(x)
        return _in_order(route.leaving, encode_elsewhere, x)

    def finish(self) -> None:
        """Move the running statistics towards the mean of all groups'. Every rank calls it after its last pass."""
        if not self._layers:
            return
        sums = torch.cat(self._sums, dim=1)
        means, variances = (distributed.all_sum(sums) / self.route.n_groups).unbind()
        widths = [len(layer.running_mean) for layer in self._layers]  # type: ignore[arg-type]
        targets: dict[Any, tuple[Tensor, float]] = {}  # by buffer: the value that it moves towards, and how far
        for layer, mean, variance in zip(self._layers, means.split(widths), variances.split(widths), strict=True):
            targets[layer.running_mean] = mean, layer.momentum
            targets[layer.running_var] = variance, layer.momentum
        values, momenta = zip(*targets.values(), strict=True)
        torch._foreach_lerp_(list(targets), values, momenta)

    def _encode(self, network: Callable[[Tensor], Tensor], x: Tensor, chunk_views: int | None) -> Tensor:
        """Run the network on x, which is sorted by group, and keep the groups' statistics for `finish`."""
        module = network if isinstance(network, nn.Module) else nn.Identity()
        chunks = [runs_of(sizes, singly=x.is_cpu) for sizes in _in_chunks(self.route.sizes, chunk_views)]
        norm_layers = training_layers(module)
        tiles = Tiles(norm_layers, {run.groups for runs in chunks for run in runs})
        parts = x.split([sum(run.views for run in runs) for runs in chunks])
        outputs = []
        statistics = []
        for runs, part in zip(chunks, parts, strict=True):
            mode = FoldedBatchNorm(runs, tiles)
            with training_pass(mode):
                outputs.append(network(part) if len(chunks) == 1 else recomputed(network, module, part))
            statistics.append(mode.take_statistics())

        (layers, first_sums), *later_chunks = statistics
        if layers:
            self._layers += layers
            self._sums.append(sum((sums for _, sums in later_chunks), start=first_sums))
        counters = [layer.num_batches_tracked for layer in norm_layers if layer.num_batches_tracked is not None]
        if later_chunks and counters:  # each chunk was counted, but together they are one batch
            torch._foreach_add_(counters, -len(later_chunks))
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def runs_of(sizes: list[int], singly: bool) -> list[Run]:
    """Join groups of one size into runs that are normalised together, unless they are to go `singly`.

    `sizes` are the groups' sizes, in rising order. On a GPU, runs save kernel launches. A CPU would lose more by the
    copies that they need.
    """
    if singly:
        return [Run(1, size) for size in sizes]
    return [Run(sizes.count(size), size) for size in dict.fromkeys(sizes)]


def _in_chunks(sizes: list[int], chunk_views: int | None) -> list[list[int]]:
    """Cut the groups' sizes into chunks of whole groups: at most `chunk_views` views each, or else one group."""
    if not sizes or not chunk_views:
        return [sizes]
    groups = max(1, chunk_views // max(sizes))
    return [sizes[start : start + groups] for start in range(0, len(sizes), groups)]


def _in_order(order: Ints, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply `function` to the rows of x in this `order`, and put the rows of its result back in the order of x."""
    there, back = distributed.send(np.stack([order, order.argsort()]), x.device)
    return function(x.index_select(0, there)).index_select(0, back)
