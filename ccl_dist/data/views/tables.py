"""Table views: float32 [n, features] -> [2, n, features]."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ccl_dist.config import ViewsConfig


@dataclass(frozen=True)
class TableViews:
    """The paper's Gaussian noise, and optionally feature corruption (Bahri et al., 2022)."""

    config: ViewsConfig
    donors: Tensor | None = None
    """[rows, features]: training rows, from which a corrupted column takes its value."""
    columns: Tensor | None = None
    """[features]: the column that each feature encodes, since a column's features are replaced together."""

    def __call__(self, batch: Tensor, rng: np.random.Generator, total: int, own: slice) -> Tensor:
        # torch's normal draws are vectorised, and three times as fast as numpy's.
        generator = torch.Generator(batch.device).manual_seed(int(rng.integers(2**63)))
        noise = torch.randn(2, total, batch.shape[1], generator=generator, device=batch.device)
        if self.donors is not None and self.columns is not None:
            shape = (2, total, batch.shape[1])  # one draw for each feature is more than one for each column
            swap = torch.rand(shape, generator=generator, device=batch.device)[:, own, self.columns]
            donor = torch.randint(len(self.donors), shape, generator=generator, device=batch.device)[
                :, own, self.columns
            ]
            others = self.donors.gather(0, donor.flatten(0, 1)).view_as(donor)
            batch = torch.where(swap < self.config.corruption, others, batch)
        return batch.add(noise[:, own], alpha=self.config.noise)

    def plain(self, batch: Tensor) -> Tensor:
        return batch
