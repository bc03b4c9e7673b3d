"""Two views of a batch, made on the training device."""

from typing import Protocol

import numpy as np
from torch import Tensor

from ccl_dist.data.plan import Rows


class Views(Protocol):
    def __call__(self, batch: Tensor, rng: np.random.Generator, rows: Rows, own: slice) -> Tensor:
        """[n, ...] -> [2, n, ...], for a `batch` that is the part `own` of the global batch of manifest `rows`.

        A row's views depend on `rng` and its place in the global batch, and not on the rank it is on.
        """
        ...

    def plain(self, batch: Tensor) -> Tensor:
        """The encoder's input for `batch` without any augmentation."""
        ...
