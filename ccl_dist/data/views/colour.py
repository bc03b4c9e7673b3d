"""Brightness, contrast, saturation, hue and greyscale as one affine map of each image's colours.

Unlike torchvision we clip once, at the end. Without clipping in between the first three commute, so there
is no order to shuffle. Hue is a rotation about the grey axis, which meets HSV's at each third of a turn.
"""

import math

import torch
from torch import Tensor

LUMA = (0.2989, 0.587, 0.114)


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
