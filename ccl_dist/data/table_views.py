"""Table views: float32 [n, features] -> [2, n, features]."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from ccl_dist.core.arrays import Ints, Rows
from ccl_dist.core.config import ViewsConfig
from ccl_dist.data.sampler import Block, local_blocks
from ccl_dist.nn.distributed import send

MAX_DONORS = 50_000


@dataclass(frozen=True)
class TableViews:
    """The paper's Gaussian noise, and optionally a neighbour as the second view and corruption (Bahri et al., 2022)."""

    config: ViewsConfig
    donors: Tensor | None = None
    """[donors, features]: training rows, which serve as neighbours and lend a corrupted column its value."""
    columns: Tensor | None = None
    """[features]: the column that each feature encodes, since a column's features are replaced together."""
    neighbours: Ints | None = None
    """[dataset rows, k]: the nearest donors."""

    @classmethod
    def of(
        cls, config: ViewsConfig, matrix: Rows, widths: list[int], groups: Ints, train: Ints, device: torch.device
    ) -> "TableViews":
        """`widths` are the columns' numbers of features, and `train` are the training rows, shuffled."""
        if not config.corruption and not config.neighbours:
            return cls(config)
        donors = train[:MAX_DONORS]
        columns = torch.repeat_interleave(torch.tensor(widths)).to(device) if config.corruption else None
        neighbours = nearest(matrix, groups, donors, config.neighbours) if config.neighbours else None
        return cls(config, torch.from_numpy(matrix[donors]).to(device), columns, neighbours)

    def __call__(self, batch: Tensor, rng: np.random.Generator, rows: Ints, local: slice) -> Tensor:
        blocks = local_blocks(rng, len(rows), local)
        views = [self._of_block(batch[block.held], rows[local][block.held], block) for block in blocks]
        return torch.cat(views, dim=1) if len(views) > 1 else views[0]

    def _of_block(self, batch: Tensor, rows: Ints, block: Block) -> Tensor:
        # torch's normal draws are vectorised, and three times as fast as numpy's.
        device, shape, local = batch.device, (2, block.size, batch.shape[1]), block.local
        generator = torch.Generator(device).manual_seed(int(block.rng.integers(2**63)))
        noise = torch.randn(shape, generator=generator, device=device)
        if self.donors is not None and self.neighbours is not None:
            partners = self.neighbours[rows, block.rng.integers(self.neighbours.shape[1], size=block.size)[local]]
            batch = torch.stack([batch, self.donors[send(partners, device)]])
        if self.donors is not None and self.columns is not None:
            # One draw for each feature is more than one for each column.
            swap = torch.rand(shape, generator=generator, device=device)[:, local, self.columns]
            donor = torch.randint(len(self.donors), shape, generator=generator, device=device)[:, local, self.columns]
            others = self.donors.gather(0, donor.flatten(0, 1)).view_as(donor)
            batch = torch.where(swap < self.config.corruption, others, batch)
        return batch.add(noise[:, local], alpha=self.config.noise)

    def plain(self, batch: Tensor) -> Tensor:
        return batch


def nearest(matrix: Rows, groups: Ints, donors: Ints, k: int) -> NDArray[np.int64]:
    """[rows, k]: for each row of matrix [rows, features], the positions in `donors` of the nearest other rows.

    Nearness is the cosine, after each group's mean is taken away, so that neighbours may cross groups.
    """
    _, codes = np.unique(groups, return_inverse=True)
    offered = torch.from_numpy(matrix[donors])
    members = (offered[codes[donors] == code] for code in range(codes.max() + 1))
    means = torch.stack([each.sum(dim=0) / max(len(each), 1) for each in members])
    candidates = F.normalize(offered - means[codes[donors]])
    found = []
    for rows in np.array_split(np.arange(len(matrix)), -(-len(matrix) // 1024)):
        similarity = (torch.from_numpy(matrix[rows]) - means[codes[rows]]) @ candidates.T
        similarity.masked_fill_(torch.from_numpy(rows[:, None] == donors), -torch.inf)
        found.append(similarity.topk(min(k, len(donors) - 1)).indices)
    return torch.cat(found).numpy()
