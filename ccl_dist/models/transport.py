"""An encoder for embeddings, which starts by moving every group onto one Gaussian.

Between two Gaussians the map that moves rows least is linear and known (Olkin and Pukelsheim, 1982). A row's group is
not given, so it goes through all groups' maps, mixed by a linear guess of its group. The better that guess, the better
this hides. What is left, because groups are not Gaussian, is for the layers after it to learn.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ccl_dist.models.layers import Matrix

COMPONENTS = 64


class Transport(nn.Module):
    """[n, fan_in] -> [n, components], in falling order of variance."""

    basis: Tensor
    """[fan_in, components]."""
    guess: Tensor
    """[fan_in + 1, groups]: the weights of the logits, and below them the biases."""
    maps: Tensor
    """[groups, components + 1, components]: likewise."""

    def __init__(self, fan_in: int, components: int, groups: int, width: int) -> None:
        super().__init__()
        self.register_buffer("basis", torch.zeros(fan_in, components))
        self.register_buffer("guess", torch.zeros(fan_in + 1, groups))
        self.register_buffer("maps", torch.zeros(groups, components + 1, components))
        hidden = [nn.Linear(components + groups, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
        self.correction = nn.Sequential(*hidden, last := nn.Linear(width, components, bias=False))
        last.weight.data *= 0.01

    def forward(self, x: Tensor) -> Tensor:
        chances = (x @ self.guess[:-1] + self.guess[-1]).softmax(dim=1)
        by_group = x @ self.basis @ self.maps[:, :-1] + self.maps[:, -1:]  # [groups, n, components]
        moved = (chances.T[:, :, None] * by_group).sum(dim=0)
        return moved + self.correction(torch.cat([moved, 4 * chances - 4 / chances.shape[1]], dim=1))

    def fill(self, basis: Matrix, guess: Matrix, maps: NDArray[np.floating]) -> None:
        for buffer, values in ((self.basis, basis), (self.guess, guess), (self.maps, maps)):
            buffer.copy_(torch.from_numpy(np.ascontiguousarray(values)))
