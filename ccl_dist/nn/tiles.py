"""The layout that makes conditioning cheap: sorted by group, the matrix of logits is block diagonal."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ccl_dist.nn.distributed import send
from ccl_dist.nn.fast_linear import product
from ccl_dist.nn.precision import full_precision

# A tile of logits stays in a CPU's cache, and is large enough to keep a GPU busy.
MIN_TILE_ROWS = 128
CPU_TILE_LOGITS = 1 << 18
GPU_TILE_LOGITS = 1 << 23
MAX_PENALTY = 55  # on a far row's logit. More would make denormal numbers, on which a CPU is very slow.
KEPT_LOGITS = 1 << 24  # between two passes; the rest are computed again


def unit_length(x: Tensor) -> Tensor:
    """`F.normalize` over the last axis, with a backward pass that is several times cheaper."""
    return x * torch.linalg.vecdot(x, x).clamp(min=1e-24).rsqrt().unsqueeze(-1)


class Block(NamedTuple):
    """Anchors that share their candidates, among which they stand themselves."""

    anchors: slice
    candidates: slice

    @property
    def diagonal(self) -> int:
        """The diagonal of the block's logits on which each anchor meets itself."""
        return self.anchors.start - self.candidates.start

    def partners(self, device: torch.device) -> Tensor:
        """[anchors, 1]: the column of each anchor's other view."""
        rows = torch.arange(self.anchors.start, self.anchors.stop, device=device)
        return (rows ^ 1)[:, None] - self.candidates.start

    def tiles(self, device: torch.device) -> Iterator["Block"]:
        """This block, cut into tiles of a few anchors each."""
        first = self.anchors.start
        for tile in row_tiles(self.anchors.stop - first, self.candidates.stop - self.candidates.start, device):
            yield Block(slice(first + tile.start, first + tile.stop), self.candidates)


@dataclass(frozen=True)
class Layout:
    """The 2n views of a global batch, sorted by group, with a row's two views at 2i and 2i + 1."""

    order: NDArray[np.int64]
    """[n]: the rows, sorted by group."""
    blocks: list[Block]
    """One for each group that has negatives. The anchors are this rank's, and may be none."""
    spans: list[slice]
    """Each block's anchors on all ranks together."""
    places: Tensor | None = None
    """[2n, k]: each view's continuous attribute, in bandwidths. NaN is unknown."""

    @property
    def n_anchors(self) -> int:
        return sum(span.stop - span.start for span in self.spans)

    @classmethod
    def of(cls, groups: NDArray[np.int64], local: slice, unknown: int | None = None) -> "Layout":
        """Lay out `groups` [n]. Rows of the group `unknown` take every row as a candidate."""
        order = np.argsort(groups, kind="stable")
        blocks, spans = [], []
        for group, start, size in zip(*np.unique(groups[order], return_index=True, return_counts=True), strict=True):
            first, last = (0, len(groups)) if group == unknown else (int(start), int(start + size))
            if last - first > 1:
                # The sort is stable, so a rank's rows are still neighbours within their group.
                low, high = start + np.searchsorted(order[start : start + size], [local.start, local.stop])
                blocks.append(Block(slice(2 * int(low), 2 * int(high)), slice(2 * first, 2 * last)))
                spans.append(slice(2 * int(start), 2 * int(start + size)))
        return cls(order, blocks, spans)

    @classmethod
    def of_continuous(cls, places: Tensor, local: slice) -> "Layout":
        """All rows are candidates, and count by their nearness. places [n, k] are in bandwidths."""
        return replace(cls.of(np.zeros(len(places), np.int64), local), places=places.repeat_interleave(2, dim=0))

    def own_anchors(self) -> NDArray[np.bool_]:
        """[2n]: which views are this rank's anchors."""
        is_anchor = np.zeros(2 * len(self.order), bool)
        for block in self.blocks:
            is_anchor[block.anchors] = True
        return is_anchor

    def logits(self, anchors: Tensor, candidates: Tensor, rows: slice, columns: slice) -> Tensor:
        """The products of those two, plus the logarithm of a Gaussian kernel on the `places` of these views."""
        logits = product(anchors, candidates.T)
        if self.places is not None:
            first, second = self.places[rows].to(logits), self.places[columns].to(logits)
            squares = (first[:, :1] - second[:, 0]).square_()
            for axis in range(1, first.shape[1]):
                squares.addcmul_(difference := first[:, axis, None] - second[:, axis], difference)
            logits.sub_(squares.nan_to_num_(0).clamp_(max=2 * MAX_PENALTY), alpha=0.5)
        return logits

    def arrange(self, pairs: Tensor) -> Tensor:
        """[n, 2, d] -> [2n, d] unit vectors in the layout's order, in float32 at least."""
        pairs = full_precision(pairs)
        return unit_length(pairs.index_select(0, send(self.order, pairs.device)).flatten(0, 1))

    def tiles(self, device: torch.device) -> Iterator[Block]:
        return (tile for block in self.blocks for tile in block.tiles(device))


def row_tiles(rows: int, columns: int, device: torch.device) -> list[slice]:
    """Cuts of a matrix of rows x columns into tiles of a few whole rows each."""
    height = max(MIN_TILE_ROWS, _tile_logits(device) // columns)
    return [slice(start, min(start + height, rows)) for start in range(0, rows, height)]


def upper_triangle(m: int, device: torch.device) -> tuple[list[tuple[slice, slice]], int]:
    """The squares (rows, columns) that cover the upper triangle of m x m logits, and how many may be kept at once."""
    logits = _tile_logits(device)
    count = -(-m // math.isqrt(logits))
    cuts = [slice(i * m // count, (i + 1) * m // count) for i in range(count)]
    return list(combinations_with_replacement(cuts, 2)), max(1, KEPT_LOGITS // logits)


def _tile_logits(device: torch.device) -> int:
    return CPU_TILE_LOGITS if device.type == "cpu" else GPU_TILE_LOGITS
