"""What every loader promises, and the simplest one."""

from collections.abc import Generator, Sequence
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ccl_dist.data.plan import Rows


class Loader(Protocol):
    name: str

    def batches(self, plan: Sequence[Rows]) -> Generator[Tensor, None, None]:
        """Exactly the rows asked for, batch by batch, in tensors that the caller may keep."""
        ...


class ArrayLoader:
    """Serves rows from memory."""

    name = "memory"

    def __init__(self, features: NDArray[np.float32 | np.uint8]) -> None:
        self._features = features

    def batches(self, plan: Sequence[Rows]) -> Generator[Tensor, None, None]:
        return (torch.from_numpy(self._features[rows]) for rows in plan)


def check_rows(plan: Sequence[Rows], count: int) -> None:
    """FFCV answers a row that is out of range with another row, or with a segmentation fault."""
    if any(len(rows) and not 0 <= rows.min() <= rows.max() < count for rows in plan):
        raise IndexError(f"the batch plan asks for a row outside the pack's {count}")
