"""Image views: uint8 [n, side, side, 3] -> float32 [2, n, 3, size, size] in [0, 1]."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from ccl_dist.config import ViewsConfig
from ccl_dist.data.plan import Rows
from ccl_dist.data.views.colour import colour_maps, recolour
from ccl_dist.data.views.draws import Draws, draw
from ccl_dist.data.views.erase import draw_boxes, erased
from ccl_dist.data.views.resample import blurred, crop_taps, flipped, resample
from ccl_dist.data.views.warp import draw_gammas, draw_warps, gamma_corrected, is_warped, warp

CPU_CHUNK_PIXELS = 1 << 17  # as many as stay in a core's cache through all the passes


@dataclass(frozen=True)
class ImageViews:
    config: ViewsConfig
    size: int

    def __call__(self, batch: Tensor, rng: np.random.Generator, rows: Rows, own: slice) -> Tensor:
        draws = draw(self.config, rng, (2, len(rows)), side=batch.shape[1])
        views = render(batch, Draws._make(values[:, own] for values in draws), self.size)

        def then(change: Callable[[Tensor, Tensor], Tensor], values: NDArray[np.float32]) -> Tensor:
            sent = torch.from_numpy(values[:, own]).to(views.device, non_blocking=True)
            return change(views.flatten(0, 1), sent.flatten(0, 1)).view_as(views)

        if is_warped(self.config):
            views = then(warp, draw_warps(self.config, rng, (2, len(rows))))
        if self.config.erase:
            views = then(erased, draw_boxes(self.config.erase, rng, (2, len(rows))))
        if self.config.gamma != (1, 1):
            views = then(gamma_corrected, draw_gammas(self.config, rng, (2, len(rows))))
        return views

    def plain(self, batch: Tensor) -> Tensor:
        return resized(batch, self.size)


def resized(batch: Tensor, size: int) -> Tensor:
    """uint8 [n, side, side, 3] -> float32 [n, 3, size, size] in [0, 1]."""
    images = batch.permute(0, 3, 1, 2) / 255
    return images if batch.shape[1] == size else F.interpolate(images, size, mode="bilinear", antialias=True)


def render(batch: Tensor, draws: Draws, size: int) -> Tensor:
    """Apply `draws` [views, n] to the batch."""
    n_views, n = draws.top.shape
    side = batch.shape[1]
    sent = torch.from_numpy(np.array(draws, dtype=np.float32)).to(batch.device, non_blocking=True)
    top, left, height, width, flip, *colour, sigma = sent.flatten(1)

    rows = crop_taps(top, height, side, size)
    columns = flipped(crop_taps(left, width, side, size), flip.bool())
    if draws.sigma.any():
        rows, columns = (blurred(taps, sigma, radius=max(1, size // 20)) for taps in (rows, columns))
    of_pixel, of_mean = (matrix / 255 for matrix in colour_maps(*colour))

    views = torch.empty(n_views * n, 3, size, size, device=batch.device, dtype=torch.float32)
    chunk = max(1, CPU_CHUNK_PIXELS * torch.get_num_threads() // side**2 if batch.is_cpu else n)
    for start in range(0, n, chunk):
        images = batch[start : start + chunk].float()
        for first in range(start, n_views * n, n):
            part = slice(first, first + len(images))
            cropped = resample(images, rows.select(part), columns.select(part))
            recolour(cropped, of_pixel[part], of_mean[part], out=views[part])
    return views.view(n_views, n, 3, size, size)
