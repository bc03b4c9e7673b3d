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
    Taps,
    blurred,
    by_columns,
    crop_taps,
    draw_boxes,
    draw_gammas,
    draw_warps,
    erased,
    gamma_corrected,
    gaussian_kernels,
    is_warped,
    neighbours_within,
    resample,
    warp,
)
from ccl_dist.data.sampler import local_blocks
from ccl_dist.nn.distributed import send

CPU_CHUNK_PIXELS = 1 << 16  # as many as stay in a core's cache through all the passes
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

        def drawn(draw: Callable[[np.random.Generator, tuple[int, int]], NDArray[Any]]) -> NDArray[Any]:
            """[2 * local rows, ...]."""
            values = np.concatenate([draw(block.rng, (2, block.size))[:, block.local] for block in blocks], axis=1)
            return values.reshape(-1, *values.shape[2:])

        def sent(draw: Callable[[np.random.Generator, tuple[int, int]], NDArray[Any]]) -> Tensor:
            return send(drawn(draw), batch.device, torch.float32)

        if not len(batch):
            return torch.empty(2, 0, 3, self.size, self.size, device=batch.device)
        config, side = self.config, batch.shape[1]
        draws = Draws(*drawn(lambda rng, shape: np.stack(draw(config, rng, shape, side), axis=-1)).T)
        views = render(batch, draws, self.size, config.blur > 0, self.fused)
        if is_warped(config):
            views = warp(views, sent(partial(draw_warps, config)))
        if config.erase:
            views = erased(views, sent(partial(draw_boxes, config.erase)))
        if config.gamma != (1, 1):
            views = gamma_corrected(views, sent(partial(draw_gammas, config)))
        if config.plain_first:
            views[: len(batch)] = self.plain(batch)
        return views.unflatten(0, (2, len(batch)))

    def plain(self, batch: Tensor) -> Tensor:
        return resized(batch, self.size)


def resized(batch: Tensor, size: int) -> Tensor:
    """uint8 [n, side, side, 3] -> float32 [n, 3, size, size] in [0, 1]."""
    images = batch.permute(0, 3, 1, 2) / 255
    return images if batch.shape[1] == size else F.interpolate(images, size, mode="bilinear", antialias=True)


def render(batch: Tensor, draws: "Draws", size: int, blurs: bool = True, fused: bool = False) -> Tensor:
    """[views * n, 3, size, size], for draws [views * n]. What is small is worked out on the host, and sent at once."""
    radius, mirrored = max(1, size // 20), 1 - 2.0 * draws.flip
    crops = np.array([[draws.top, draws.height, np.ones_like(mirrored)], [draws.left, draws.width, mirrored]])
    colours = np.concatenate(colour_maps(draws.brightness, draws.contrast, draws.saturation, draws.hue), axis=2) / 255
    kernels = gaussian_kernels(draws.sigma, radius)
    parts = crops.transpose(1, 0, 2).reshape(3, -1, 1, 1), colours, np.vstack([kernels, kernels])
    flat = send(np.concatenate(parts, axis=None, dtype=np.float32), batch.device)
    pieces = flat.split([part.size for part in parts])
    sent = [piece.view(part.shape) for piece, part in zip(pieces, parts, strict=True)]
    neighbours = send(neighbours_within(radius, size), batch.device) if blurs else None
    return (_fused_render() if fused else _render)(batch, sent[0], sent[1], sent[2], neighbours, size)


def _render(
    batch: Tensor, crops: Tensor, colours: Tensor, kernels: Tensor, neighbours: Tensor | None, size: int
) -> Tensor:
    """For m views: crops [3, 2m, 1, 1] and kernels [2m, k], each for rows and then columns, and colours [m, 3, 6]."""
    n, side = batch.shape[:2]
    taps = crop_taps(crops[0], crops[1], crops[2], side, size)
    if neighbours is not None:
        taps = blurred(taps, kernels, neighbours)
    rows, columns = (Taps(*(part.unflatten(0, (2, -1, n))[axis] for part in taps)) for axis in (0, 1))
    colours = colours.unflatten(0, (-1, n))

    def render_some(images: slice) -> Tensor:
        cropped = resample(by_columns(batch[images]), rows.select(images), columns.select(images))
        return recoloured(cropped, colours[:, images].flatten(0, 1))

    if not batch.is_cpu or torch.compiler.is_compiling():
        return render_some(slice(None))
    views = colours.new_empty(len(colours), n, 3, size, size)
    chunk = max(1, CPU_CHUNK_PIXELS * torch.get_num_threads() // side**2)
    for start in range(0, n, chunk):
        images = slice(start, start + chunk)
        views[:, images] = render_some(images).unflatten(0, (len(views), -1))
    return views.flatten(0, 1)


@cache
def _fused_render() -> Callable[..., Tensor]:
    return torch.compile(_render, dynamic=False)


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


def colour_maps(brightness: Floats, contrast: Floats, saturation: Floats, hue: Floats) -> tuple[Floats, Floats]:
    """Parameters [n] -> the matrices [n, 3, 3] for a pixel's own colour and for its image's mean colour."""
    brightness, contrast, saturation, angle = (
        x[:, None, None] for x in (brightness, contrast, saturation, 2 * math.pi * hue)
    )
    eye, grey = np.eye(3), np.tile(LUMA, (3, 1))
    cross = (np.roll(eye, 1, 0) - np.roll(eye, 1, 1)) / math.sqrt(3)
    rotation = np.cos(angle) * eye + np.sin(angle) * cross + (1 - np.cos(angle)) / 3
    of_pixel = brightness * contrast * rotation @ (saturation * eye + (1 - saturation) * grey)
    return of_pixel, brightness * (1 - contrast) * grey


def recoloured(images: Tensor, colours: Tensor) -> Tensor:
    """Images [n, 3, size, size] under the two `colour_maps`, side by side in [n, 3, 6], and clipped to [0, 1]."""
    pixels, (of_pixel, of_mean) = images.flatten(2), colours.chunk(2, dim=2)
    offset = torch.bmm(of_mean, pixels.mean(dim=2, keepdim=True))
    if torch.compiler.is_compiling():  # it fuses a sum of products with the clipping, but not a matrix product
        mixed = offset + (of_pixel[..., None] * pixels[:, None]).sum(dim=2)
    else:
        mixed = torch.baddbmm(offset, of_pixel, pixels)
    return mixed.clamp_(0, 1).view(images.shape)
