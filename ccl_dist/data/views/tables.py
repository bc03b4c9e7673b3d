"""Table views: float32 [n, features] -> [2, n, features]."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from ccl_dist.config import ViewsConfig
from ccl_dist.data.plan import Rows
from ccl_dist.data.views.blocks import Block, own_blocks
from ccl_dist.sending import send

MAX_DONORS = 50_000


@dataclass(frozen=True)
class TableViews:
    """The paper's Gaussian noise, and optionally a neighbour as the second view and corruption (Bahri et al., 2022)."""

    config: ViewsConfig
    donors: Tensor | None = None
    """[donors, features]: training rows, which serve as neighbours and lend a corrupted column its value."""
    columns: Tensor | None = None
    """[features]: the column that each feature encodes, since a column's features are replaced together."""
    neighbours: Rows | None = None
    """[manifest rows, k]: the nearest donors."""

    @classmethod
    def of(
        cls, config: ViewsConfig, matrix: Tensor, widths: list[int], groups: Rows, train: Rows, device: torch.device
    ) -> "TableViews":
        """`widths` are the columns' numbers of features, and `train` are the training rows, shuffled."""
        if not config.corruption and not config.neighbours:
            return cls(config)
        donors = train[:MAX_DONORS]
        columns = torch.repeat_interleave(torch.tensor(widths)).to(device) if config.corruption else None
        neighbours = nearest(matrix, groups, donors, config.neighbours) if config.neighbours else None
        return cls(config, matrix[donors].to(device), columns, neighbours)

    def __call__(self, batch: Tensor, rng: np.random.Generator, rows: Rows, own: slice) -> Tensor:
        blocks = own_blocks(rng, len(rows), own)
        views = [self._of_block(batch[block.held], rows[own][block.held], block) for block in blocks]
        return torch.cat(views, dim=1) if len(views) > 1 else views[0]

    def _of_block(self, batch: Tensor, rows: Rows, block: Block) -> Tensor:
        # torch's normal draws are vectorised, and three times as fast as numpy's.
        device, shape, own = batch.device, (2, block.size, batch.shape[1]), block.own
        generator = torch.Generator(device).manual_seed(int(block.rng.integers(2**63)))
        noise = torch.randn(shape, generator=generator, device=device)
        if self.donors is not None and self.neighbours is not None:
            partners = self.neighbours[rows, block.rng.integers(self.neighbours.shape[1], size=block.size)[own]]
            batch = torch.stack([batch, self.donors[send(partners, device)]])
        if self.donors is not None and self.columns is not None:
            # One draw for each feature is more than one for each column.
            swap = torch.rand(shape, generator=generator, device=device)[:, own, self.columns]
            donor = torch.randint(len(self.donors), shape, generator=generator, device=device)[:, own, self.columns]
            others = self.donors.gather(0, donor.flatten(0, 1)).view_as(donor)
            batch = torch.where(swap < self.config.corruption, others, batch)
        return batch.add(noise[:, own], alpha=self.config.noise)

    def plain(self, batch: Tensor) -> Tensor:
        return batch


def nearest(matrix: Tensor, groups: Rows, donors: Rows, k: int) -> NDArray[np.int64]:
    """[rows, k]: for each row of matrix [rows, features], the positions in `donors` of the nearest other rows.

    Nearness is the cosine, after each group's mean is taken away, so that neighbours may cross groups.
    """
    _, codes = np.unique(groups, return_inverse=True)
    members = (donors[codes[donors] == code] for code in range(codes.max() + 1))
    means = torch.stack([matrix[rows].sum(dim=0) / max(len(rows), 1) for rows in members])
    candidates = F.normalize(matrix[donors] - means[codes[donors]])
    found = []
    for rows in np.array_split(np.arange(len(matrix)), -(-len(matrix) // 1024)):
        similarity = (matrix[rows] - means[codes[rows]]) @ candidates.T
        similarity.masked_fill_(torch.from_numpy(rows[:, None] == donors), -torch.inf)
        found.append(similarity.topk(min(k, len(donors) - 1)).indices)
    return torch.cat(found).numpy()
