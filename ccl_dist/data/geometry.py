"""Crop, resize, flip and blur as one weighted sum of pixels along each axis.

All four are linear and act on rows and columns separately, so they compose as small tables of taps, and the
pixels are touched only twice.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from ccl_dist.core.arrays import Floats, Ints
from ccl_dist.core.config import ViewsConfig

KNOTS = 4  # an elastic bend is smooth between this many random displacements along each side
SIDES = (0.2, 0.5)
CENTRES = (0.15, 0.85)


class Taps(NamedTuple):
    """Output pixel i of image n is the sum over k of weight[n, i, k] times input pixel source[n, i, k]."""

    source: Tensor
    weight: Tensor

    def select(self, images: slice) -> "Taps":
        """For taps [views, n, size, k]."""
        return Taps(self.source[:, images], self.weight[:, images])


def crop_taps(start: Tensor, length: Tensor, direction: Tensor, side: int, size: int) -> Taps:
    """Bilinear, antialiased resizing of [start, start + length) to `size` pixels. A `direction` of -1 mirrors it.

    All three are [n, 1, 1].
    """
    scale, last = length / size, length - 1
    reach = scale.clamp(min=1)
    from_the_middle = torch.arange((1 - size) / 2, size / 2, device=start.device)[:, None]
    centre = torch.addcmul(last / 2, from_the_middle, scale * direction)
    source = (centre - reach).floor_() + torch.arange(1, 1 + math.ceil(2 * max(side, size) / size), device=start.device)
    inside = source.clamp(min=0).minimum(last)
    weight = (reach - (source - centre).abs_()).clamp_(min=0).mul_(inside == source)
    return Taps(inside.add_(start).long(), weight.div_(weight.sum(dim=2, keepdim=True)))


def gaussian_kernels(sigma: Floats, radius: int) -> Floats:
    """[n] -> [n, 2 * radius + 1]. A `sigma` of 0 gives no blur."""
    kernels = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma[:, None].clip(min=1e-3)) ** 2)
    return kernels / kernels.sum(axis=1, keepdims=True)


def neighbours_within(radius: int, size: int) -> Ints:
    """[size, 2 * radius + 1]: the pixels around each, reflected at the edges."""
    return sliding_window_view(np.pad(np.arange(size), radius, "reflect"), 2 * radius + 1).copy()


def blurred(taps: Taps, kernels: Tensor, neighbours: Tensor) -> Taps:
    """Follow `taps` with a blur, for which kernels [n, k] weigh each pixel's neighbours [size, k]."""
    weight = taps.weight[:, neighbours].mul_(kernels[:, None, :, None])
    # Far tails would make denormal products, on which a CPU is a hundred times slower.
    return Taps(taps.source[:, neighbours].flatten(2), F.threshold(weight, 1e-12, 0).flatten(2))


def by_columns(images: Tensor) -> Tensor:
    """uint8 [n, side, side, 3] -> floats [n, columns, 3 * rows]. Both views start from it."""
    n, side = images.shape[:2]
    return _transposed(images.flatten(2)).float().view(n, side, 3 * side)


def resample(images: Tensor, rows: Taps, columns: Taps) -> Tensor:
    """Images `by_columns` -> [views * n, 3, size, size], for taps [views, n, size, k].

    Only whole lines mix fast, hence the transpose between the two axes.
    """
    (views, n, size, _), side = rows.source.shape, images.shape[1]
    planes = _transposed(_mix_lines(images, columns).flatten(0, 1)).view(views * n * 3, side, size)
    of_each_colour = Taps(*(part[:, :, None].expand(-1, -1, 3, -1, -1) for part in rows))
    return _mix_lines(planes, of_each_colour, stacks=(views, n, 3)).flatten(0, 1)


def _mix_lines(lines: Tensor, taps: Taps, stacks: tuple[int, ...] = (-1,)) -> Tensor:
    """[n, count, length] -> [..., size, length], for taps [..., size, k] whose last `stacks` axes count the n.

    `embedding_bag` is a fused gather and weighted sum.
    """
    n, count, length = lines.shape
    source = taps.source + torch.arange(0, n * count, count, device=lines.device).view(*stacks, 1, 1)
    weight = taps.weight.contiguous().flatten(0, -2)
    mixed = F.embedding_bag(source.flatten(0, -2), lines.flatten(0, 1), per_sample_weights=weight, mode="sum")
    return mixed.view(*source.shape[:-1], length)


def _transposed(x: Tensor) -> Tensor:
    """`x.mT.contiguous()` for x [n, a, b]. On a CPU that is a scalar loop, and the channel shuffle a vectorised one."""
    n, a, b = x.shape
    if not x.is_cpu or torch.compiler.is_compiling():
        return x.mT.contiguous()
    pixels = x.view(1, n, 1, a * b).permute(0, 3, 1, 2)  # channels last, with a matrix for each pixel
    return F.channel_shuffle(pixels, a).permute(0, 2, 3, 1).view(n, b, a)


def is_warped(config: ViewsConfig) -> bool:
    return any((config.rotation, config.shear, config.shift, config.elastic, config.zoom != (1, 1)))


def draw_warps(config: ViewsConfig, rng: np.random.Generator, shape: tuple[int, ...]) -> NDArray[np.float32]:
    """[*shape, 2, KNOTS, KNOTS]: the point (x, y) of the image, in [-1, 1], that each knot of the view shows."""
    angle = np.radians(rng.uniform(-config.rotation, config.rotation, shape))
    shear = rng.uniform(-config.shear, config.shear, shape)
    cos, sin = np.cos(angle), np.sin(angle)
    linear = np.stack([cos, cos * shear - sin, sin, sin * shear + cos], axis=-1).reshape(*shape, 2, 2)
    linear /= _log_uniform(rng, config.zoom, (*shape, 1, 2))
    knots = np.reshape(np.meshgrid(*[np.linspace(-1, 1, KNOTS)] * 2), (2, -1))
    points = linear @ knots + 2 * rng.uniform(-config.shift, config.shift, (*shape, 2, 1))
    points += 2 * config.elastic * rng.standard_normal(points.shape)
    return points.reshape(*shape, 2, KNOTS, KNOTS).astype(np.float32)


def warp(images: Tensor, knots: Tensor) -> Tensor:
    """Bend images [n, 3, size, size] by knots [n, 2, KNOTS, KNOTS]. The border repeats, whatever its colour."""
    size = images.shape[-1]
    between = F.interpolate(torch.eye(KNOTS, device=images.device)[None], size, mode="linear", align_corners=True)[0]
    grid = (between.T @ knots @ between).permute(0, 2, 3, 1)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=True)


def draw_gammas(config: ViewsConfig, rng: np.random.Generator, shape: tuple[int, ...]) -> NDArray[np.float32]:
    return _log_uniform(rng, config.gamma, shape).astype(np.float32)


def gamma_corrected(images: Tensor, gammas: Tensor) -> Tensor:
    """images [n, 3, size, size] to the power of gammas [n], which thickens or thins a stroke."""
    return images.clamp(min=1e-6).log_().mul_(gammas[:, None, None, None]).exp_()


def _log_uniform(rng: np.random.Generator, limits: tuple[float, float], shape: tuple[int, ...]) -> NDArray[np.float64]:
    low, high = np.log(limits)
    return np.exp(rng.uniform(low, high, shape))


def draw_boxes(chance: float, rng: np.random.Generator, shape: tuple[int, ...]) -> NDArray[np.float32]:
    """[*shape, 2, 2]: the centre (y, x) and the height and width, as shares of the side."""
    sides = rng.uniform(*SIDES, (*shape, 2)) * (rng.random((*shape, 1)) < chance)
    return np.stack([rng.uniform(*CENTRES, (*shape, 2)), sides], axis=-2).astype(np.float32)


def erased(images: Tensor, boxes: Tensor) -> Tensor:
    """Fill boxes [n, 2, 2] of images [n, 3, size, size] with the first pixel's colour, which is the background's."""
    size, (centres, sides) = images.shape[-1], boxes[..., None].unbind(1)
    rows, columns = (((torch.arange(size, device=images.device) + 0.5) / size - centres).abs() < sides / 2).unbind(1)
    return torch.where(rows[:, None, :, None] & columns[:, None, None, :], images[:, :, :1, :1], images)
