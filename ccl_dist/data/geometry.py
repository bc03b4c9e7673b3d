"""Crop, resize, flip and blur as one weighted sum of pixels along each axis.

All four are linear and act on rows and columns separately, so they compose as small tables of taps, and the
pixels are touched only twice.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from ccl_dist.core.config import ViewsConfig

KNOTS = 4  # an elastic bend is smooth between this many random displacements along each side
SIDES = (0.2, 0.5)
CENTRES = (0.15, 0.85)


class Taps(NamedTuple):
    """Output pixel i of image n is the sum over k of weight[n, i, k] times input pixel source[n, i, k]."""

    source: Tensor
    weight: Tensor

    def select(self, images: slice) -> "Taps":
        return Taps(self.source[images], self.weight[images])


def crop_taps(start: Tensor, length: Tensor, side: int, size: int) -> Taps:
    """Bilinear, antialiased resizing of [start, start + length) to `size` pixels. start, length: [n]."""
    start, length = start[:, None, None], length[:, None, None]
    scale = length / size
    reach = scale.clamp(min=1)
    centre = (torch.arange(size, device=start.device)[:, None] + 0.5) * scale - 0.5
    source = (centre - reach).floor() + 1 + torch.arange(-(-2 * max(side, size) // size), device=start.device)
    weight = (1 - (source - centre).abs() / reach).clamp(min=0) * ((source >= 0) & (source < length))
    return Taps((source + start).clamp(0, side - 1).long(), weight / weight.sum(dim=2, keepdim=True))


def flipped(taps: Taps, flip: Tensor) -> Taps:
    """Mirror the images where `flip` [n] is set."""
    return Taps(*(torch.where(flip[:, None, None], part.flip(1), part) for part in taps))


def blurred(taps: Taps, sigma: Tensor, radius: int) -> Taps:
    """Follow `taps` with a Gaussian blur of `sigma` [n] that reflects at the edges."""
    last = taps.source.shape[1] - 1
    offsets = torch.arange(-radius, radius + 1, device=sigma.device)
    kernel = (-0.5 * (offsets / sigma[:, None].clamp(min=1e-3)) ** 2).softmax(dim=1)
    neighbours = last - (last - (torch.arange(last + 1, device=sigma.device)[:, None] + offsets).abs()).abs()
    weight = taps.weight[:, neighbours] * kernel[:, None, :, None]
    # Far tails would make denormal products, on which a CPU is a hundred times slower.
    return Taps(taps.source[:, neighbours].flatten(2), F.threshold(weight, 1e-12, 0).flatten(2))


def by_columns(images: Tensor) -> Tensor:
    """uint8 [n, side, side, 3] -> floats [n, columns, 3 * rows]. Both views start from it."""
    n, side = images.shape[:2]
    return _transposed(images.flatten(2)).float().view(n, side, 3 * side)


def resample(images: Tensor, rows: Taps, columns: Taps) -> Tensor:
    """Images `by_columns` -> [n, 3, size, size]. Only whole lines mix fast, hence the transpose."""
    (n, side, _), size = images.shape, rows.source.shape[1]
    planes = _transposed(_mix_lines(images, columns)).view(3 * n, side, size)
    return _mix_lines(planes, Taps(*(part.repeat_interleave(3, dim=0) for part in rows))).view(n, 3, size, size)


def _mix_lines(lines: Tensor, taps: Taps) -> Tensor:
    """[n, count, length] -> [n, size, length]. `embedding_bag` is a fused gather and weighted sum."""
    n, count, length = lines.shape
    source = taps.source + torch.arange(0, n * count, count, device=lines.device)[:, None, None]
    mixed = F.embedding_bag(
        source.flatten(0, 1), lines.flatten(0, 1), per_sample_weights=taps.weight.flatten(0, 1), mode="sum"
    )
    return mixed.view(n, taps.source.shape[1], length)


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
