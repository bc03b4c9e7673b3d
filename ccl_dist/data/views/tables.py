"""Table views: float32 [n, features] -> [2, n, features]."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ccl_dist.config import ViewsConfig


@dataclass(frozen=True)
class TableViews:
    """The paper's views: isotropic Gaussian noise on standardised and one-hot features."""

    config: ViewsConfig

    def __call__(self, batch: Tensor, rng: np.random.Generator, total: int, own: slice) -> Tensor:
        # torch's normal draws are vectorised, and three times as fast as numpy's.
        generator = torch.Generator(batch.device).manual_seed(int(rng.integers(2**63)))
        noise = torch.randn(2, total, batch.shape[1], generator=generator, device=batch.device)
        return batch.add(noise[:, own], alpha=self.config.noise)

    def plain(self, batch: Tensor) -> Tensor:
        return batch
