"""`data.skew` ties the label to the attribute in the training rows, to study a bias of known strength."""

import numpy as np
from numpy.typing import NDArray

from ccl_dist.core.config import DataConfig
from ccl_dist.core.errors import UserError
from ccl_dist.core.seeds import Stream, generator
from ccl_dist.metrics.robustness import goes_with
from ccl_dist.tables.categories import Categories
from ccl_dist.tables.splits import UNUSED, Split


def skewed(split: NDArray[np.int8], labels: Categories, groups: Categories, data: DataConfig) -> NDArray[np.int8]:
    """Return the split [rows] under FSCL's bias protocol (Park et al., 2022). Rows that it leaves out become UNUSED.

    A cell is the rows of one class and one group. The nth class is paired with the nth group. If there are more of one,
    the other starts again from its first. In training, the paired cells have `data.skew` times as many rows as the
    others together. In validation and test, all cells have the same size. As many rows are kept as that allows.
    """
    shape = (len(labels.names), len(groups.names))
    if min(shape) < 2:
        raise UserError(
            "data.skew ties classes to groups, and needs two of each. Set data.sensitive, or unset it.",
            code="cannot-skew",
        )
    cell_classes, cell_groups = np.indices(shape).reshape(2, -1)  # each [cells], in the order of `np.ndindex`
    is_paired = goes_with(cell_classes, cell_groups, cycle=min(shape))
    # A cell's share is its size relative to an unpaired cell's.
    paired_share = (data.skew or 1) * (~is_paired).sum() / is_paired.sum()
    skewed_shares = np.where(is_paired, paired_share, 1)

    result = np.full_like(split, UNUSED)
    order = generator(data.split_seed, Stream.SKEW).permutation(len(split))
    for part in Split:
        rows = order[split[order] == part]
        cells = [
            rows[(labels.codes[rows] == label) & (groups.codes[rows] == group)] for label, group in np.ndindex(shape)
        ]
        shares = skewed_shares if part is Split.TRAIN else np.ones(len(cells))
        # The cell that has the fewest rows for its share sets the size of all.
        rows_per_share = int(min(len(cell) / share for cell, share in zip(cells, shares, strict=True)))
        if not rows_per_share:
            raise UserError(
                f"The {part.name.lower()} rows are too few in some cell of label and group. Lower data.skew, or merge "
                "rare classes or groups.",
                code="too-few-rows",
            )
        for cell, share in zip(cells, shares, strict=True):
            result[cell[: round(rows_per_share * share)]] = part
    return result
