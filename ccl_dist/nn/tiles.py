"""The layout that makes conditioning cheap: sorted by group, the matrix of logits is block diagonal.

The matrix has a row for each anchor, and a column for each candidate: a view that the anchor is compared with. The
candidates are the anchor's negatives, its partner (the other view of its row), and the anchor itself, which is masked.
A "block" is one group's part of the matrix. A "tile" is a few rows of a block, which are computed at a time.
"""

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
    """Scale x to unit length along its last axis, like `F.normalize` but several times cheaper in the backward pass."""
    return x * torch.linalg.vecdot(x, x).clamp(min=1e-24).rsqrt().unsqueeze(-1)


class Block(NamedTuple):
    """A range of anchors and the range of candidates that they share, which includes the anchors themselves."""

    anchors: slice
    candidates: slice

    @property
    def diagonal(self) -> int:
        """The diagonal of the block's logits on which each anchor meets itself."""
        return self.anchors.start - self.candidates.start

    def partners(self, device: torch.device) -> Tensor:
        """Return the column [anchors, 1] of each anchor's other view in the block's logits."""
        rows = torch.arange(self.anchors.start, self.anchors.stop, device=device)
        partners = rows ^ 1  # a row's views stand at 2i and 2i + 1
        return partners[:, None] - self.candidates.start

    def tiles(self, device: torch.device) -> Iterator["Block"]:
        """Cut this block into tiles of a few anchors each."""
        first = self.anchors.start
        n_anchors = self.anchors.stop - first
        n_candidates = self.candidates.stop - self.candidates.start
        for tile in row_tiles(n_anchors, n_candidates, device):
            yield Block(slice(first + tile.start, first + tile.stop), self.candidates)


@dataclass(frozen=True)
class Layout:
    """The 2n views of a global batch, sorted by group, with a row's two views at 2i and 2i + 1."""

    order: NDArray[np.int64]
    """The rows [n] of the batch, sorted by group."""
    blocks: list[Block]
    """A block for each group that has negatives. Its anchors are this rank's views, and may be none."""
    spans: list[slice]
    """For each block, the range of its anchors on all ranks together, which is all the views of its group."""
    places: Tensor | None = None
    """Each view's continuous attribute [2n, columns] over the bandwidth, if there is one. NaN means "not known"."""

    @property
    def n_anchors(self) -> int:
        """How many views have a negative, on all ranks together."""
        return sum(span.stop - span.start for span in self.spans)

    @classmethod
    def of(cls, groups: NDArray[np.int64], local: slice, unknown: int | None = None) -> "Layout":
        """Lay out a batch with these `groups` [n], of which this rank holds the `local` rows.

        Rows of the group `unknown` take every row as a candidate.
        """
        order = np.argsort(groups, kind="stable")
        numbers, starts, sizes = np.unique(groups[order], return_index=True, return_counts=True)
        blocks = []
        spans = []
        for group, start, size in zip(numbers, starts, sizes, strict=True):
            stop = start + size
            candidates = _views_of(0, len(groups)) if group == unknown else _views_of(start, stop)
            if candidates.stop - candidates.start > 2:  # more than an anchor and its partner
                # The sort is stable, so a rank's rows are still neighbours within their group.
                local_start, local_stop = start + np.searchsorted(order[start:stop], [local.start, local.stop])
                blocks.append(Block(_views_of(local_start, local_stop), candidates))
                spans.append(_views_of(start, stop))
        return cls(order, blocks, spans)

    @classmethod
    def of_continuous(cls, places: Tensor, local: slice) -> "Layout":
        """Lay out a batch in which all rows are candidates, and count by the nearness of their `places`.

        The places [n, columns] are the rows' values of the attribute, divided by the kernel's bandwidth.
        """
        one_group = cls.of(np.zeros(len(places), np.int64), local)
        return replace(one_group, places=places.repeat_interleave(2, dim=0))

    def own_anchors(self) -> NDArray[np.bool_]:
        """Return a mask [2n] of the views that are this rank's anchors."""
        is_anchor = np.zeros(2 * len(self.order), bool)
        for block in self.blocks:
            is_anchor[block.anchors] = True
        return is_anchor

    def logits(self, anchors: Tensor, candidates: Tensor, rows: slice, columns: slice) -> Tensor:
        """Return the products [a, c] of `anchors` [a, d] and `candidates` [c, d].

        With a continuous attribute, the logarithm of a Gaussian kernel on the views' `places` is added. `rows` and
        `columns` say where the anchors and the candidates stand in the layout.
        """
        logits = product(anchors, candidates.T)
        if self.places is not None:
            of_anchors = self.places[rows].to(logits)
            of_candidates = self.places[columns].to(logits)
            squared_distances = (of_anchors[:, :1] - of_candidates[:, 0]).square_()
            for axis in range(1, of_anchors.shape[1]):
                difference = of_anchors[:, axis, None] - of_candidates[:, axis]
                squared_distances.addcmul_(difference, difference)
            logits.sub_(squared_distances.nan_to_num_(0).clamp_(max=2 * MAX_PENALTY), alpha=0.5)
        return logits

    def arrange(self, pairs: Tensor) -> Tensor:
        """Turn pairs [n, 2, d] into unit vectors [2n, d] in the layout's order, in float32 at least."""
        pairs = full_precision(pairs)
        return unit_length(pairs.index_select(0, send(self.order, pairs.device)).flatten(0, 1))

    def tiles(self, device: torch.device) -> Iterator[Block]:
        return (tile for block in self.blocks for tile in block.tiles(device))


def _views_of(start: int, stop: int) -> slice:
    """Return where the views of the sorted rows from `start` to `stop` lie in a layout."""
    return slice(2 * int(start), 2 * int(stop))


def row_tiles(rows: int, columns: int, device: torch.device) -> list[slice]:
    """Cut a matrix of rows x columns into tiles of a few whole rows each, and return each tile's rows."""
    height = max(MIN_TILE_ROWS, _tile_logits(device) // columns)
    return [slice(start, min(start + height, rows)) for start in range(0, rows, height)]


def upper_triangle(m: int, device: torch.device) -> tuple[list[tuple[slice, slice]], int]:
    """Cut the upper triangle of m x m logits into squares.

    Return the rows and the columns of each square, and how many squares may be kept in memory at once.
    """
    logits_per_square = _tile_logits(device)
    squares_per_side = math.ceil(m / math.isqrt(logits_per_square))
    cuts = [slice(i * m // squares_per_side, (i + 1) * m // squares_per_side) for i in range(squares_per_side)]
    return list(combinations_with_replacement(cuts, 2)), max(1, KEPT_LOGITS // logits_per_square)


def _tile_logits(device: torch.device) -> int:
    return CPU_TILE_LOGITS if device.type == "cpu" else GPU_TILE_LOGITS
