"""Make two random views of each row of a table: float32 [n, features] -> [2, n, features].

A column of the table is encoded as one or more features. Donors are training rows whose values a view may borrow. To
corrupt a column is to replace its value by that of a random donor. The random draws are made block by block, where a
block is a stretch of the global batch with a generator of its own (see `sampler.Block`).
"""

import math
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
    """The `loader.Views` of a table, which add Gaussian noise as the CCL paper does.

    Optionally the second view is a neighbour of the row, and columns are corrupted (Bahri et al., 2022).
    """

    config: ViewsConfig
    donors: Tensor | None = None
    """[donors, features]: training rows, which serve as neighbours and lend a corrupted column its value."""
    columns: Tensor | None = None
    """[features]: the column that each feature encodes, since a column's features are replaced together."""
    neighbours: Ints | None = None
    """[dataset rows, k]: the positions in `donors` of each row's nearest neighbours."""

    @classmethod
    def of(
        cls, config: ViewsConfig, matrix: Rows, widths: list[int], groups: Ints, train: Ints, device: torch.device
    ) -> "TableViews":
        """Make the views of a dataset with the inputs `matrix` [rows, features] and the `groups` [rows].

        `widths` are the columns' numbers of features, and `train` are the training rows, shuffled.
        """
        if not config.corruption and not config.neighbours:
            return cls(config)
        donors = train[:MAX_DONORS]
        # Widths of [1, 3] give the columns [0, 1, 1, 1].
        columns = torch.repeat_interleave(torch.tensor(widths)).to(device) if config.corruption else None
        neighbours = nearest(matrix, groups, donors, config.neighbours) if config.neighbours else None
        return cls(config, donors=torch.from_numpy(matrix[donors]).to(device), columns=columns, neighbours=neighbours)

    def __call__(self, batch: Tensor, rng: np.random.Generator, rows: Ints, local: slice) -> Tensor:
        """Return two views [2, n, features] of `batch`, which is the part `local` of the global batch's `rows`."""
        blocks = local_blocks(rng, len(rows), local)
        views = [self._of_block(batch[block.held], rows[local][block.held], block) for block in blocks]
        return torch.cat(views, dim=1) if len(views) > 1 else views[0]

    def _of_block(self, batch: Tensor, rows: Ints, block: Block) -> Tensor:
        """Return views [2, n, features] of this rank's n `rows` in one block, whose inputs are `batch`."""
        device = batch.device
        # Draws are made for the whole block, and `local` picks this rank's. So they are the same on any rank.
        shape = (2, block.size, batch.shape[1])
        local = block.local
        # torch's normal draws are vectorised, and three times as fast as numpy's.
        generator = torch.Generator(device).manual_seed(int(block.rng.integers(2**63)))
        noise = torch.randn(shape, generator=generator, device=device)
        if self.donors is not None and self.neighbours is not None:
            choices = block.rng.integers(self.neighbours.shape[1], size=block.size)
            partners = self.neighbours[rows, choices[local]]  # [n]: the donor that becomes each row's second view
            batch = torch.stack([batch, self.donors[send(partners, device)]])
        if self.donors is not None and self.columns is not None:
            # A column's features share one draw: those of column c all take draw c, and the spare draws go unused.
            # `swap`, `donor` and `donor_values` are [2, n, features].
            swap = torch.rand(shape, generator=generator, device=device)[:, local, self.columns]
            donor = torch.randint(len(self.donors), shape, generator=generator, device=device)[:, local, self.columns]
            donor_values = self.donors.gather(0, donor.flatten(0, 1)).view_as(donor)
            batch = torch.where(swap < self.config.corruption, donor_values, batch)
        return batch.add(noise[:, local], alpha=self.config.noise)

    def plain(self, batch: Tensor) -> Tensor:
        return batch


def nearest(matrix: Rows, groups: Ints, donors: Ints, k: int) -> NDArray[np.int64]:
    """Return the positions [rows, k] in `donors` of the nearest other rows to each row of `matrix` [rows, features].

    `donors` are the rows of `matrix` that may be chosen, and `groups` [rows] are the groups of all rows. Nearness is
    the cosine, after each group's mean is taken away, so that neighbours may cross groups.
    """
    _, codes = np.unique(groups, return_inverse=True)  # [rows]: the groups, numbered from 0
    donor_inputs = torch.from_numpy(matrix[donors])
    donor_codes = codes[donors]
    by_group = (donor_inputs[donor_codes == code] for code in range(codes.max() + 1))
    means = torch.stack([members.sum(dim=0) / max(len(members), 1) for members in by_group])
    candidates = F.normalize(donor_inputs - means[donor_codes])

    neighbours = []
    n_chunks = math.ceil(len(matrix) / 1024)
    for rows in np.array_split(np.arange(len(matrix)), n_chunks):
        # [rows, donors]. A row's own length does not change its ranking, so only the candidates are normalised.
        similarity = (torch.from_numpy(matrix[rows]) - means[codes[rows]]) @ candidates.T
        is_itself = torch.from_numpy(rows[:, None] == donors)
        similarity.masked_fill_(is_itself, -torch.inf)
        neighbours.append(similarity.topk(min(k, len(donors) - 1)).indices)
    return torch.cat(neighbours).numpy()
