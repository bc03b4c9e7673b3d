"""The operations on pixels from which image views are made.

Cropping, resizing, flipping and blurring are one weighted sum of pixels along each axis. All four are linear and act
on rows and columns separately, so they compose as small tables of taps, and the pixels are touched only twice.
Warping, gamma correction and erasing are optional, and each takes a pass of its own.

A tap is one input pixel with its weight in an output pixel, and k is the number of taps of an output pixel. There are
n images, with `side` pixels a side, and a view has `size` pixels a side. A knot is a point of a coarse grid over a
view. A warp moves the knots, and the pixels between them follow. Where parameters are drawn, `shape` is (views, rows).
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
BOX_SIDES = (0.2, 0.5)  # the range of an erased box's height and width, as shares of the image's side
BOX_CENTRES = (0.15, 0.85)  # the range of its centre, likewise


class Taps(NamedTuple):
    """A linear map from one line of pixels to another, for each image. Both fields are [..., n, size, k].

    Output pixel i of image j is the sum over t of weight[j, i, t] times input pixel source[j, i, t].
    """

    source: Tensor
    weight: Tensor

    def select(self, part: tuple[slice, slice]) -> "Taps":
        """Return the taps of some views of some images, for taps [views, n, size, k]."""
        return Taps(self.source[part], self.weight[part])


def crop_taps(start: Tensor, length: Tensor, direction: Tensor, side: int, size: int) -> Taps:
    """Return taps [n, size, k] that resize [start, start + length) to `size` pixels, bilinearly and antialiased.

    `start`, `length` and `direction` are [n, 1, 1], and a `direction` of -1 mirrors the crop. The image has `side`
    pixels along this axis.
    """
    # Positions are in input pixels, and count from the crop's start until the last line.
    scale = length / size  # input pixels to an output pixel
    last = length - 1
    reach = scale.clamp(min=1)  # how far from its centre an output pixel draws on the input
    from_the_middle = torch.arange((1 - size) / 2, size / 2, device=start.device)[:, None]
    centre = torch.addcmul(last / 2, from_the_middle, scale * direction)  # [n, size, 1]: of each output pixel
    n_taps = math.ceil(2 * max(side, size) / size)  # twice the reach of the largest crop
    source = (centre - reach).floor_() + torch.arange(1, 1 + n_taps, device=start.device)
    inside = source.clamp(min=0).minimum(last)
    weight = (reach - (source - centre).abs_()).clamp_(min=0)  # a triangle around the centre
    weight.mul_(inside == source)  # pixels outside the crop count for nothing
    return Taps(inside.add_(start).long(), weight.div_(weight.sum(dim=2, keepdim=True)))


def gaussian_kernels(sigma: Floats, radius: int) -> Floats:
    """Return kernels [n, 2 * radius + 1] for `sigma` [n]. A `sigma` of 0 gives no blur."""
    offsets = np.arange(-radius, radius + 1)
    kernels = np.exp(-0.5 * (offsets / sigma[:, None].clip(min=1e-3)) ** 2)
    return kernels / kernels.sum(axis=1, keepdims=True)


def neighbours_within(radius: int, size: int) -> Ints:
    """Return the pixels around each pixel of a line, reflected at its ends, as [size, 2 * radius + 1]."""
    padded = np.pad(np.arange(size), radius, "reflect")
    return sliding_window_view(padded, 2 * radius + 1).copy()


def blurred(taps: Taps, kernels: Tensor, neighbours: Tensor) -> Taps:
    """Follow taps [n, size, k] with a blur, and return both as one set of taps [n, size, width * k].

    The blur's kernels [n, width] weigh the neighbours [size, width] of each output pixel.
    """
    weight = taps.weight[:, neighbours].mul_(kernels[:, None, :, None])  # [n, size, width, k]
    # Far tails would make denormal products, on which a CPU is a hundred times slower.
    return Taps(taps.source[:, neighbours].flatten(2), F.threshold(weight, 1e-12, 0).flatten(2))


def by_columns(images: Tensor) -> Tensor:
    """Turn uint8 images [n, side, side, 3] into floats [n, columns, 3 * rows], from which both views start."""
    n, side = images.shape[:2]
    return _transposed(images.flatten(2)).float().view(n, side, 3 * side)


def resample(images: Tensor, rows: Taps, columns: Taps) -> Tensor:
    """Apply taps [views, n, size, k] along both axes of images from `by_columns`. Return [views * n, 3, size, size].

    Only whole lines mix fast, hence the transpose between the two axes.
    """
    views, n, size, _ = rows.source.shape
    side = images.shape[1]
    # Mixing the columns gives [views, n, size, 3 * side]. Transposed, that is a plane of rows for each colour.
    planes = _transposed(_mix_lines(images, columns).flatten(0, 1)).view(views * n * 3, side, size)
    rows_of_each_colour = Taps(
        source=rows.source[:, :, None].expand(-1, -1, 3, -1, -1),
        weight=rows.weight[:, :, None].expand(-1, -1, 3, -1, -1),
    )
    return _mix_lines(planes, rows_of_each_colour, stacks=(views, n, 3)).flatten(0, 1)


def _mix_lines(lines: Tensor, taps: Taps, stacks: tuple[int, ...] = (-1,)) -> Tensor:
    """Return weighted sums [..., size, length] of lines [n, count, length], for taps [..., size, k].

    Each of the n stacks has `count` lines, and the taps mix lines of one stack. `stacks` is the shape of the taps'
    axes, just before `size`, that together run over the stacks. By default that is one axis.
    `embedding_bag` does the work, since it is a fused gather and weighted sum.
    """
    n, count, length = lines.shape
    # All stacks become one list of n * count lines, so each tap's line is shifted by its stack's first line.
    first_lines = torch.arange(0, n * count, count, device=lines.device)
    source = taps.source + first_lines.view(*stacks, 1, 1)
    weight = taps.weight.contiguous().flatten(0, -2)
    mixed = F.embedding_bag(source.flatten(0, -2), lines.flatten(0, 1), per_sample_weights=weight, mode="sum")
    return mixed.view(*source.shape[:-1], length)


def _transposed(x: Tensor) -> Tensor:
    """Return `x.mT.contiguous()` for x [n, a, b].

    On a CPU that call is a scalar loop, so a channel shuffle, which is vectorised, takes its place.
    """
    n, a, b = x.shape
    if not x.is_cpu or torch.compiler.is_compiling():
        return x.mT.contiguous()
    pixels = x.view(1, n, 1, a * b).permute(0, 3, 1, 2)  # channels last, with a matrix for each pixel
    # Shuffling a * b channels in `a` groups transposes them as a matrix [a, b].
    return F.channel_shuffle(pixels, a).permute(0, 2, 3, 1).view(n, b, a)


def is_warped(config: ViewsConfig) -> bool:
    """Return whether the settings ask for any rotation, shear, shift, bend or zoom."""
    return any((config.rotation, config.shear, config.shift, config.elastic, config.zoom != (1, 1)))


def draw_warps(config: ViewsConfig, rng: np.random.Generator, shape: tuple[int, ...]) -> NDArray[np.float32]:
    """Draw the point (x, y) of the image, in [-1, 1], that each knot of a view shows, as [*shape, 2, KNOTS, KNOTS]."""
    angle = np.radians(rng.uniform(-config.rotation, config.rotation, shape))
    shear = rng.uniform(-config.shear, config.shear, shape)
    cos = np.cos(angle)
    sin = np.sin(angle)
    # [*shape, 2, 2]: the matrix of a rotation times that of a shear. Then x and y each get a zoom of their own.
    linear = np.stack([cos, cos * shear - sin, sin, sin * shear + cos], axis=-1).reshape(*shape, 2, 2)
    linear /= _log_uniform(rng, config.zoom, (*shape, 1, 2))
    along_a_side = np.linspace(-1, 1, KNOTS)
    knots = np.reshape(np.meshgrid(along_a_side, along_a_side), (2, -1))  # [2, KNOTS**2]: each knot's x and y
    # The shift and the bend are shares of a side, which is 2 long here.
    points = linear @ knots + 2 * rng.uniform(-config.shift, config.shift, (*shape, 2, 1))
    points += 2 * config.elastic * rng.standard_normal(points.shape)
    return points.reshape(*shape, 2, KNOTS, KNOTS).astype(np.float32)


def warp(images: Tensor, knots: Tensor) -> Tensor:
    """Bend images [n, 3, size, size], so that each knot shows the point that `knots` [n, 2, KNOTS, KNOTS] gives it.

    A point outside an image gets the colour of the nearest pixel on the border.
    """
    size = images.shape[-1]
    identity = torch.eye(KNOTS, device=images.device)
    knot_weights = F.interpolate(identity[None], size, mode="linear", align_corners=True)[0]  # [KNOTS, size]
    # [n, size, size, 2]: the point that each pixel shows, interpolated between the knots along both axes.
    grid = (knot_weights.T @ knots @ knot_weights).permute(0, 2, 3, 1)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=True)


def draw_gammas(config: ViewsConfig, rng: np.random.Generator, shape: tuple[int, ...]) -> NDArray[np.float32]:
    return _log_uniform(rng, config.gamma, shape).astype(np.float32)


def gamma_corrected(images: Tensor, gammas: Tensor) -> Tensor:
    """Raise images [n, 3, size, size] to the powers `gammas` [n], which thickens or thins a stroke."""
    return images.clamp(min=1e-6).log_().mul_(gammas[:, None, None, None]).exp_()


def _log_uniform(rng: np.random.Generator, limits: tuple[float, float], shape: tuple[int, ...]) -> NDArray[np.float64]:
    low, high = np.log(limits)
    return np.exp(rng.uniform(low, high, shape))


def draw_boxes(chance: float, rng: np.random.Generator, shape: tuple[int, ...]) -> NDArray[np.float32]:
    """Draw boxes [*shape, 2, 2] to erase: the centre (y, x), and the height and width, as shares of the side.

    A view has a box with probability `chance`. The other views get a box of no size.
    """
    sides = rng.uniform(*BOX_SIDES, (*shape, 2))
    has_box = rng.random((*shape, 1)) < chance
    centres = rng.uniform(*BOX_CENTRES, (*shape, 2))
    return np.stack([centres, sides * has_box], axis=-2).astype(np.float32)


def erased(images: Tensor, boxes: Tensor) -> Tensor:
    """Fill a box [n, 2, 2] from `draw_boxes` in each image [n, 3, size, size] with the background's colour.

    That is taken to be the colour of the top left pixel.
    """
    size = images.shape[-1]
    centres, sides = boxes[..., None].unbind(1)  # each [n, 2, 1], for y and x, as shares of the side
    pixel_centres = (torch.arange(size, device=images.device) + 0.5) / size
    in_rows, in_columns = ((pixel_centres - centres).abs() < sides / 2).unbind(1)  # each [n, size]
    in_box = in_rows[:, None, :, None] & in_columns[:, None, None, :]
    return torch.where(in_box, images[:, :, :1, :1], images)
