"""Two views of a batch, made on the training device."""

from typing import Protocol

import numpy as np
from torch import Tensor


class Views(Protocol):
    def __call__(self, batch: Tensor, rng: np.random.Generator, total: int, own: slice) -> Tensor:
        """[n, ...] -> [2, n, ...], for a `batch` that is the rows `own` of a global batch of `total` rows.

        Draws are made for the whole global batch, so that a row's views do not depend on the rank it is on.
        """
        ...

    def plain(self, batch: Tensor) -> Tensor:
        """The encoder's input for `batch` without any augmentation."""
        ...
