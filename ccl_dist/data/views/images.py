"""Image views: uint8 [n, side, side, 3] -> float32 [2, n, 3, size, size] in [0, 1]."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from ccl_dist.config import ViewsConfig
from ccl_dist.data.plan import Rows
from ccl_dist.data.views.blocks import own_blocks
from ccl_dist.data.views.colour import colour_maps, recolour
from ccl_dist.data.views.draws import draw
from ccl_dist.data.views.erase import draw_boxes, erased
from ccl_dist.data.views.resample import blurred, by_columns, crop_taps, flipped, resample
from ccl_dist.data.views.warp import draw_gammas, draw_warps, gamma_corrected, is_warped, warp
from ccl_dist.sending import send

CPU_CHUNK_PIXELS = 1 << 17  # as many as stay in a core's cache through all the passes


@dataclass(frozen=True)
class ImageViews:
    config: ViewsConfig
    size: int
    fused: bool = False
    """Whether `render` is compiled."""

    def __call__(self, batch: Tensor, rng: np.random.Generator, rows: Rows, own: slice) -> Tensor:
        blocks = list(own_blocks(rng, len(rows), own))

        def drawn(draw: Callable[[np.random.Generator, tuple[int, int]], NDArray[Any]]) -> Tensor:
            """[2 * own rows, ...], on the device."""
            values = np.concatenate([draw(block.rng, (2, block.size))[:, block.own] for block in blocks], axis=1)
            return send(values, batch.device, torch.float32).flatten(0, 1)

        config, side = self.config, batch.shape[1]
        draws = drawn(lambda rng, shape: np.stack(draw(config, rng, shape, side), axis=-1))
        views = (_fused_render() if self.fused else render)(batch, draws, self.size, config.blur > 0)
        if is_warped(config):
            views = warp(views, drawn(partial(draw_warps, config)))
        if config.erase:
            views = erased(views, drawn(partial(draw_boxes, config.erase)))
        if config.gamma != (1, 1):
            views = gamma_corrected(views, drawn(partial(draw_gammas, config)))
        return views.unflatten(0, (2, len(batch)))

    def plain(self, batch: Tensor) -> Tensor:
        return resized(batch, self.size)


def resized(batch: Tensor, size: int) -> Tensor:
    """uint8 [n, side, side, 3] -> float32 [n, 3, size, size] in [0, 1]."""
    images = batch.permute(0, 3, 1, 2) / 255
    return images if batch.shape[1] == size else F.interpolate(images, size, mode="bilinear", antialias=True)


def render(batch: Tensor, draws: Tensor, size: int, blurs: bool = True) -> Tensor:
    """[views * n, 3, size, size], for draws [views * n, parameters] in the order of `Draws`."""
    n, side = batch.shape[:2]
    top, left, height, width, flip, *colour, sigma = draws.unbind(1)
    rows = crop_taps(top, height, side, size)
    columns = flipped(crop_taps(left, width, side, size), flip.bool())
    if blurs:
        rows, columns = (blurred(taps, sigma, radius=max(1, size // 20)) for taps in (rows, columns))
    of_pixel, of_mean = (matrix / 255 for matrix in colour_maps(*colour))

    views = draws.new_empty(len(draws), 3, size, size)
    in_chunks = batch.is_cpu and not torch.compiler.is_compiling()
    chunk = max(1, CPU_CHUNK_PIXELS * torch.get_num_threads() // side**2 if in_chunks else n)
    for start in range(0, n, chunk):
        images = by_columns(batch[start : start + chunk])
        for first in range(start, len(draws), n):
            part = slice(first, first + len(images))
            cropped = resample(images, rows.select(part), columns.select(part))
            recolour(cropped, of_pixel[part], of_mean[part], out=views[part])
    return views


@cache
def _fused_render() -> Callable[[Tensor, Tensor, int, bool], Tensor]:
    return torch.compile(render, dynamic=False)
