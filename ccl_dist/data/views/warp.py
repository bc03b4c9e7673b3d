"""Views for handwriting and the like: rotation, shear, zoom, shift and elastic bends in one pass, then gamma."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from ccl_dist.config import ViewsConfig

KNOTS = 4  # an elastic bend is smooth between this many random displacements along each side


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
