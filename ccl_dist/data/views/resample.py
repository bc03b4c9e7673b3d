"""Crop, resize, flip and blur as one weighted sum of pixels along each axis.

All four are linear and act on rows and columns separately, so they compose as small tables of taps, and the
pixels are touched only twice.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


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
