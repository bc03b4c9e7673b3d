"""Image views: uint8 [n, side, side, 3] -> float32 [2, n, 3, size, size] in [0, 1]."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from ccl_dist.core.arrays import Floats, Ints
from ccl_dist.core.config import ViewsConfig
from ccl_dist.data.geometry import (
    blurred,
    by_columns,
    crop_taps,
    draw_boxes,
    draw_gammas,
    draw_warps,
    erased,
    flipped,
    gamma_corrected,
    is_warped,
    resample,
    warp,
)
from ccl_dist.data.sampler import local_blocks
from ccl_dist.nn.distributed import send

CPU_CHUNK_PIXELS = 1 << 17  # as many as stay in a core's cache through all the passes
CROP_ATTEMPTS = 10
LUMA = (0.2989, 0.587, 0.114)


@dataclass(frozen=True)
class ImageViews:
    config: ViewsConfig
    size: int
    fused: bool = False
    """Whether `render` is compiled."""

    def __call__(self, batch: Tensor, rng: np.random.Generator, rows: Ints, local: slice) -> Tensor:
        blocks = list(local_blocks(rng, len(rows), local))

        def drawn(draw: Callable[[np.random.Generator, tuple[int, int]], NDArray[Any]]) -> Tensor:
            """[2 * local rows, ...], on the device."""
            values = np.concatenate([draw(block.rng, (2, block.size))[:, block.local] for block in blocks], axis=1)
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
        if config.plain_first:
            views[: len(batch)] = self.plain(batch)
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


class Draws(NamedTuple):
    """One value of each parameter for each view of each image: arrays of equal shape."""

    top: Floats
    left: Floats
    height: Floats
    width: Floats
    flip: NDArray[np.bool_]
    brightness: Floats
    contrast: Floats
    saturation: Floats
    """Zero for a greyscale view."""
    hue: Floats
    sigma: Floats
    """Zero for no blur."""


def draw(config: ViewsConfig, rng: np.random.Generator, shape: tuple[int, ...], side: int) -> Draws:
    """Independent parameters for square images of `side` pixels."""

    def chance(probability: float) -> NDArray[np.bool_]:
        return rng.random(shape) < probability

    def factor(strength: float) -> Floats:
        return np.where(jitter, rng.uniform(max(0, 1 - strength), 1 + strength, shape), 1)

    (height, width), gave_up = _crop_sizes(config, rng, shape, side)
    room = side - np.array([height, width])
    top, left = np.floor(np.where(gave_up, room / 2, rng.random(room.shape) * (room + 1)))
    jitter = chance(config.jitter)
    return Draws(
        top=top,
        left=left,
        height=height,
        width=width,
        flip=chance(config.flip),
        brightness=factor(config.brightness),
        contrast=factor(config.contrast),
        saturation=factor(config.saturation) * ~chance(config.greyscale),
        hue=rng.uniform(-config.hue, config.hue, shape) * jitter,
        sigma=rng.uniform(*config.blur_sigma, shape) * chance(config.blur),
    )


def _crop_sizes(
    config: ViewsConfig, rng: np.random.Generator, shape: tuple[int, ...], side: int
) -> tuple[Floats, NDArray[np.bool_]]:
    """Heights and widths [2, *shape] of the first attempt that fits, and where none did: those take the centre."""
    area = side**2 * rng.uniform(*config.crop_scale, (CROP_ATTEMPTS + 1, *shape))
    least, greatest = np.log(config.crop_ratio)
    ratio = np.exp(rng.uniform(least, greatest, area.shape))
    ratio[-1] = fallback = np.clip(1, *config.crop_ratio)
    area[-1] = side**2 * min(fallback, 1 / fallback)
    sizes = np.sqrt([area / ratio, area * ratio]).round().clip(min=1)
    first = (sizes <= side).all(axis=0).argmax(axis=0)
    return np.take_along_axis(sizes, first[None, None], axis=1)[:, 0], first == CROP_ATTEMPTS


def colour_maps(brightness: Tensor, contrast: Tensor, saturation: Tensor, hue: Tensor) -> tuple[Tensor, Tensor]:
    """Parameters [n] -> the matrices [n, 3, 3] for a pixel's own colour and for its image's mean colour."""
    brightness, contrast, saturation, angle = (
        x[:, None, None] for x in (brightness, contrast, saturation, 2 * math.pi * hue)
    )
    eye = torch.eye(3, device=hue.device)
    grey = torch.stack([eye.new_full((3,), share) for share in LUMA], dim=1)
    cross = (eye.roll(1, 0) - eye.roll(1, 1)) / math.sqrt(3)
    rotation = angle.cos() * eye + angle.sin() * cross + (1 - angle.cos()) / 3
    of_pixel = brightness * contrast * rotation @ (saturation * eye + (1 - saturation) * grey)
    return of_pixel, brightness * (1 - contrast) * grey


def recolour(images: Tensor, of_pixel: Tensor, of_mean: Tensor, out: Tensor) -> None:
    """Apply `colour_maps` to images [n, 3, size, size], and write them to `out`, clipped to [0, 1]."""
    pixels = images.flatten(2)
    offset = of_mean @ pixels.mean(dim=2, keepdim=True)
    if torch.compiler.is_compiling():  # it fuses a sum of products with the clipping, but not a matrix product
        mixed = offset + (of_pixel[..., None] * pixels[:, None]).sum(dim=2)
    else:
        mixed = torch.baddbmm(offset, of_pixel, pixels, out=out.flatten(2))
    out.flatten(2).copy_(mixed.clamp_(0, 1))
