"""The random parameters of image views, with the distributions of torchvision's transforms."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ccl_dist.config import ViewsConfig

CROP_ATTEMPTS = 10
Floats = NDArray[np.float64]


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
