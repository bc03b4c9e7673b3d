"""Random erasing (Zhong et al., 2020), so that no single stroke or patch decides what an image is."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

SIDES = (0.2, 0.5)
CENTRES = (0.15, 0.85)


def draw_boxes(chance: float, rng: np.random.Generator, shape: tuple[int, ...]) -> NDArray[np.float32]:
    """[*shape, 2, 2]: the centre (y, x) and the height and width, as shares of the side."""
    sides = rng.uniform(*SIDES, (*shape, 2)) * (rng.random((*shape, 1)) < chance)
    return np.stack([rng.uniform(*CENTRES, (*shape, 2)), sides], axis=-2).astype(np.float32)


def erased(images: Tensor, boxes: Tensor) -> Tensor:
    """Fill boxes [n, 2, 2] of images [n, 3, size, size] with the first pixel's colour, which is the background's."""
    size, (centres, sides) = images.shape[-1], boxes[..., None].unbind(1)
    rows, columns = (((torch.arange(size, device=images.device) + 0.5) / size - centres).abs() < sides / 2).unbind(1)
    return torch.where(rows[:, None, :, None] & columns[:, None, None, :], images[:, :, :1, :1], images)
