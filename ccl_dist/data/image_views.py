"""Make two random views of each image: uint8 [n, side, side, 3] -> float32 [2, n, 3, size, size] in [0, 1].

`side` is the side of a stored image in pixels, and `size` that of a view. The random parameters of a batch are drawn
block by block, where a block is a stretch of the global batch with a generator of its own (see `sampler.Block`).
"""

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
from ccl_dist.data.sampler import Block, local_blocks
from ccl_dist.nn.distributed import send

CPU_CHUNK_PIXELS = 1 << 17  # for each thread: as many as stay in the cache through all the passes
CROP_ATTEMPTS = 10
LUMA = (0.2989, 0.587, 0.114)  # the shares of red, green and blue in grey

Sampler = Callable[[np.random.Generator, tuple[int, int]], NDArray[Any]]
"""A function that takes a generator and the shape (views, rows), and draws parameters [views, rows, ...]."""


@dataclass(frozen=True)
class ImageViews:
    """The `loader.Views` of images: random crops, flips, colour changes and blurs, and optionally warps and erasing."""

    config: ViewsConfig
    size: int
    fused: bool = False
    """Whether `render` is compiled."""

    def __call__(self, batch: Tensor, rng: np.random.Generator, rows: Ints, local: slice) -> Tensor:
        """Return two views [2, n, 3, size, size] of the images in `batch` [n, side, side, 3].

        `rows` are the dataset rows of the global batch, and `batch` is its part `local`.
        """
        blocks = list(local_blocks(rng, len(rows), local))
        if not len(batch):
            return torch.empty(2, 0, 3, self.size, self.size, device=batch.device)
        config = self.config
        side = batch.shape[1]

        def draw_stacked(rng: np.random.Generator, shape: tuple[int, int]) -> NDArray[Any]:
            """Return the fields of `Draws` as one array [views, rows, fields]."""
            return np.stack(draw(config, rng, shape, side), axis=-1)

        def draw_and_send(sampler: Sampler) -> Tensor:
            return send(_draw_for_local_rows(sampler, blocks), batch.device, torch.float32)

        draws = Draws(*_draw_for_local_rows(draw_stacked, blocks).T)
        # [2 * n, 3, size, size]: the first views of all images, and then the second views.
        views = render(batch, draws, self.size, blurs=config.blur > 0, fused=self.fused)
        if is_warped(config):
            views = warp(views, draw_and_send(partial(draw_warps, config)))
        if config.erase:
            views = erased(views, draw_and_send(partial(draw_boxes, config.erase)))
        if config.gamma != (1, 1):
            views = gamma_corrected(views, draw_and_send(partial(draw_gammas, config)))
        if config.plain_first:
            views[: len(batch)] = self.plain(batch)
        return views.unflatten(0, (2, len(batch)))

    def plain(self, batch: Tensor) -> Tensor:
        return resized(batch, self.size)


def _draw_for_local_rows(sampler: Sampler, blocks: list[Block]) -> NDArray[Any]:
    """Draw parameters for two views of all rows of `blocks`, and return this rank's, as [2 * local rows, ...]."""
    by_block = [sampler(block.rng, (2, block.size))[:, block.local] for block in blocks]
    values = np.concatenate(by_block, axis=1)
    return values.reshape(-1, *values.shape[2:])


def resized(batch: Tensor, size: int) -> Tensor:
    """Turn uint8 images [n, side, side, 3] into float32 [n, 3, size, size] in [0, 1], without any augmentation."""
    images = batch.permute(0, 3, 1, 2) / 255
    return images if batch.shape[1] == size else F.interpolate(images, size, mode="bilinear", antialias=True)


def render(batch: Tensor, draws: "Draws", size: int, blurs: bool = True, fused: bool = False) -> Tensor:
    """Return the views [views * n, 3, size, size] that draws [views * n] describe, of images [n, side, side, 3].

    The small tables of parameters are worked out on the host, and sent to the device in one copy. `_render` gives
    their shapes. Without `blurs` the drawn blurs are skipped, and with `fused` the work on the device is compiled.
    """
    direction = 1 - 2.0 * draws.flip  # -1 for a mirrored view, and otherwise 1
    along_rows = [draws.top, draws.height, np.ones_like(direction)]
    along_columns = [draws.left, draws.width, direction]
    # [2 axes, 3 parameters, views * n] becomes [3 parameters, 2 axes * views * n, 1, 1].
    crops = np.array([along_rows, along_columns]).transpose(1, 0, 2).reshape(3, -1, 1, 1)
    # Dividing by 255 here spares a pass over the pixels.
    colours = np.concatenate(colour_maps(draws.brightness, draws.contrast, draws.saturation, draws.hue), axis=2) / 255
    radius = max(1, size // 20)  # a blur's kernel is about a tenth of a view wide
    kernels = gaussian_kernels(draws.sigma, radius)

    parameters = [crops, colours, np.vstack([kernels, kernels])]
    sent_crops, sent_colours, sent_kernels = _send_together(parameters, batch.device)
    neighbours = send(neighbours_within(radius, size), batch.device) if blurs else None
    renderer = _fused_render() if fused else _render
    return renderer(batch, sent_crops, sent_colours, sent_kernels, neighbours, size)


def _send_together(arrays: list[NDArray[Any]], device: torch.device) -> list[Tensor]:
    """Return the arrays as float32 tensors on the device, to which they go in one copy."""
    flat = send(np.concatenate(arrays, axis=None, dtype=np.float32), device)
    pieces = flat.split([array.size for array in arrays])
    return [piece.view(array.shape) for piece, array in zip(pieces, arrays, strict=True)]


def _render(
    batch: Tensor, crops: Tensor, colours: Tensor, kernels: Tensor, neighbours: Tensor | None, size: int
) -> Tensor:
    """Do the part of `render` that runs on the device, for m = views * n views in all.

    Args:
        batch: The uint8 images [n, side, side, 3].
        crops: The start, length and direction [3, 2m, 1, 1] of each crop, along the rows and then along the columns.
        colours: The two `colour_maps` of each view, side by side in [m, 3, 6].
        kernels: The blur kernels [2m, k], for the rows and then for the columns.
        neighbours: The pixels [size, k] that a kernel weighs, or None for no blur.
        size: The side of a view.
    """
    n, side = batch.shape[:2]
    # The taps say which input pixels make up each output pixel along one axis, and with what weights.
    taps = crop_taps(start=crops[0], length=crops[1], direction=crops[2], side=side, size=size)
    if neighbours is not None:
        taps = blurred(taps, kernels, neighbours)
    source = taps.source.unflatten(0, (2, -1, n))  # [2 axes, views, n, size, taps]
    weight = taps.weight.unflatten(0, (2, -1, n))
    rows = Taps(source[0], weight[0])
    columns = Taps(source[1], weight[1])
    colours = colours.unflatten(0, (-1, n))  # [views, n, 3, 6]

    def render_some(pixels: Tensor, part: tuple[slice, slice]) -> Tensor:
        """Return a `part` of the [views, n], not yet clipped. `pixels` are that part's images, `by_columns`."""
        cropped = resample(pixels, rows.select(part), columns.select(part))
        return recoloured(cropped, colours[part].flatten(0, 1))

    if not batch.is_cpu or torch.compiler.is_compiling():
        return render_some(by_columns(batch), (slice(None), slice(None))).clamp_(0, 1)
    views = colours.new_empty(len(colours), n, 3, size, size)
    chunk = max(1, CPU_CHUNK_PIXELS * torch.get_num_threads() // side**2)
    for start in range(0, n, chunk):
        images = slice(start, start + chunk)
        pixels = by_columns(batch[images])
        for view in range(len(views)):  # one at a time, so that each thread keeps the same images in every pass
            rendered = render_some(pixels, (slice(view, view + 1), images))
            torch.clamp(rendered, 0, 1, out=views[view, images])  # clips and copies in one pass
    return views.flatten(0, 1)


@cache
def _fused_render() -> Callable[..., Tensor]:
    return torch.compile(_render, dynamic=False)


class Draws(NamedTuple):
    """The random parameters of views. All fields have the same shape, with one value for each view of each image."""

    top: Floats
    left: Floats
    height: Floats
    width: Floats
    flip: NDArray[np.bool_]
    brightness: Floats
    contrast: Floats
    saturation: Floats
    """A greyscale view has a saturation of zero."""
    hue: Floats
    sigma: Floats
    """The blur's standard deviation in pixels, which is zero for no blur."""


def draw(config: ViewsConfig, rng: np.random.Generator, shape: tuple[int, ...], side: int) -> Draws:
    """Draw independent parameters, each of this `shape`, for views of square images of `side` pixels."""

    def chance(probability: float) -> NDArray[np.bool_]:
        return rng.random(shape) < probability

    def factor(strength: float) -> Floats:
        """Draw a factor within `strength` of 1 for each view that is jittered. The other views get 1."""
        return np.where(is_jittered, rng.uniform(max(0, 1 - strength), 1 + strength, shape), 1)

    sizes, is_centred = _crop_sizes(config, rng, shape, side)
    height, width = sizes
    room = side - sizes  # [2, *shape]: the pixels by which a crop can move down, and to the right
    random_corners = rng.random(room.shape) * (room + 1)
    top, left = np.floor(np.where(is_centred, room / 2, random_corners))
    is_jittered = chance(config.jitter)  # whether a view's brightness, contrast, saturation and hue change
    return Draws(
        top=top,
        left=left,
        height=height,
        width=width,
        flip=chance(config.flip),
        brightness=factor(config.brightness),
        contrast=factor(config.contrast),
        saturation=factor(config.saturation) * ~chance(config.greyscale),
        hue=rng.uniform(-config.hue, config.hue, shape) * is_jittered,
        sigma=rng.uniform(*config.blur_sigma, shape) * chance(config.blur),
    )


def _crop_sizes(
    config: ViewsConfig, rng: np.random.Generator, shape: tuple[int, ...], side: int
) -> tuple[Floats, NDArray[np.bool_]]:
    """Return the crops' heights and widths [2, *shape], and a mask of the crops that are to be centred.

    A crop takes the first of its random attempts that fits in the image. If none does, it falls back on the centre.
    """
    area = side**2 * rng.uniform(*config.crop_scale, (CROP_ATTEMPTS + 1, *shape))
    least, greatest = np.log(config.crop_ratio)
    ratio = np.exp(rng.uniform(least, greatest, area.shape))  # width to height, [attempts, *shape]
    # The last attempt is the fallback: the largest crop that has the allowed ratio nearest to a square's.
    fallback_ratio = np.clip(1, *config.crop_ratio)
    ratio[-1] = fallback_ratio
    area[-1] = side**2 * min(fallback_ratio, 1 / fallback_ratio)
    sizes = np.sqrt([area / ratio, area * ratio]).round().clip(min=1)  # heights and widths, [2, attempts, *shape]
    first_fit = (sizes <= side).all(axis=0).argmax(axis=0)  # [*shape]: the number of the attempt that is taken
    chosen = np.take_along_axis(sizes, first_fit[None, None], axis=1)[:, 0]
    return chosen, first_fit == CROP_ATTEMPTS


def colour_maps(brightness: Floats, contrast: Floats, saturation: Floats, hue: Floats) -> tuple[Floats, Floats]:
    """Turn parameters [n] into two matrices [n, 3, 3], for a pixel's own colour and for its image's mean colour.

    A pixel's new RGB colour is `of_pixel @ its colour + of_mean @ the mean colour`. Brightness, contrast and saturation
    are factors, for which 1 changes nothing, and hue is a share of a full turn of the colour wheel.
    """
    brightness = brightness[:, None, None]
    contrast = contrast[:, None, None]
    saturation = saturation[:, None, None]
    angle = 2 * math.pi * hue[:, None, None]
    eye = np.eye(3)
    grey = np.tile(LUMA, (3, 1))  # the matrix that turns a colour into its grey
    # The hue turns about the axis of greys, (1, 1, 1) / sqrt(3), by Rodrigues' formula. `cross` is the matrix of the
    # cross product with that axis, and the axis's outer product with itself is 1/3 in every entry.
    cross = (np.roll(eye, 1, 0) - np.roll(eye, 1, 1)) / math.sqrt(3)
    rotation = np.cos(angle) * eye + np.sin(angle) * cross + (1 - np.cos(angle)) / 3
    # Saturation blends a pixel with its own grey, and contrast blends it with the grey of the image's mean.
    of_pixel = brightness * contrast * rotation @ (saturation * eye + (1 - saturation) * grey)
    of_mean = brightness * (1 - contrast) * grey
    return of_pixel, of_mean


def recoloured(images: Tensor, colours: Tensor) -> Tensor:
    """Apply the two `colour_maps`, side by side in [n, 3, 6], to images [n, 3, size, size]. Nothing is clipped."""
    pixels = images.flatten(2)
    of_pixel, of_mean = colours.chunk(2, dim=2)
    offset = torch.bmm(of_mean, pixels.mean(dim=2, keepdim=True))
    if torch.compiler.is_compiling():  # the compiler fuses a sum of products with the clipping, but not a matmul
        mixed = offset + (of_pixel[..., None] * pixels[:, None]).sum(dim=2)
    else:
        mixed = torch.baddbmm(offset, of_pixel, pixels)
    return mixed.view(images.shape)
