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
    """FSCL's bias protocol (Park et al., 2022), on as many rows as it allows.

    The nth class goes with the nth group. If there are more of one, the other starts again from its first.
    """
    shape, result = (len(labels.names), len(groups.names)), np.full_like(split, UNUSED)
    if min(shape) < 2:
        raise UserError(
            "data.skew ties classes to groups, and needs two of each. Set data.sensitive, or unset it.",
            code="cannot-skew",
        )
    classes, members = np.indices(shape).reshape(2, -1)
    is_paired = goes_with(classes, members, min(shape))
    skewed_shares = np.where(is_paired, (data.skew or 1) * (~is_paired).sum() / is_paired.sum(), 1)
    order = generator(data.split_seed, Stream.SKEW).permutation(len(split))
    for part in Split:
        rows = order[split[order] == part]
        cells = [rows[(labels.codes[rows] == y) & (groups.codes[rows] == g)] for y, g in np.ndindex(shape)]
        shares = skewed_shares if part is Split.TRAIN else np.ones(len(cells))
        unit = int(min(len(cell) / share for cell, share in zip(cells, shares, strict=True)))
        if not unit:
            raise UserError(
                f"The {part.name.lower()} rows are too few in some cell of label and group. Lower data.skew, or merge "
                "rare classes or groups.",
                code="too-few-rows",
            )
        for cell, share in zip(cells, shares, strict=True):
            result[cell[: round(unit * share)]] = part
    return result
