"""One image as a caller may hold it, as the square that a model takes."""

import os
from typing import Any, TypeAlias

import numpy as np
import torch
from PIL import Image, ImageOps

from ccl_dist.data.files import File, read_each
from ccl_dist.data.images import FORMATS, decode, faults_as_value_errors, square
from ccl_dist.data.tables.features import Matrix

OneImage: TypeAlias = str | os.PathLike[str] | bytes | Image.Image | np.ndarray | torch.Tensor
CHANNELS = (1, 3, 4)


def detached(image: Any) -> Any:
    """What a thread can decode while the caller goes on, and closes its file. Anything else stays as it is."""
    if _is_unread(image):  # as a file it is decoded just as in training, and the caller's object stays small
        image.fp.seek(0)
        return image.fp.read()
    return image.read() if hasattr(image, "read") else image


def _is_unread(image: Any) -> bool:
    """Whether it is fresh from `Image.open`, and so cannot have been changed."""
    if not isinstance(image, Image.Image) or image.format not in FORMATS:
        return False
    return bool(getattr(image, "tile", None) and getattr(image, "fp", None)) and image.tell() == 0


def square_of(image: Any, size: int, bits: int) -> Matrix:
    """[size, size, 3] in [0, 1]. Whatever is wrong with the image becomes a ValueError."""
    if isinstance(image, np.ndarray | torch.Tensor):
        return _square_of_array(_channels_last(image), size, bits)
    with faults_as_value_errors():
        if isinstance(image, File):
            image = dict(read_each([image]))[0]
        if isinstance(image, bytes | bytearray | memoryview):
            return _scaled(decode(bytes(image), size, bits))
        if isinstance(image, Image.Image):
            return _scaled(square(ImageOps.exif_transpose(image), size, bits))
    raise ValueError(f"a {type(image).__name__} is no path, bytes, PIL image, array or tensor")


def _channels_last(image: np.ndarray | torch.Tensor) -> np.ndarray:
    """[height, width, channels]. Where both ends could be channels, each library's own habit decides."""
    is_tensor = isinstance(image, torch.Tensor)
    if isinstance(image, torch.Tensor):
        image = (image.float() if image.is_floating_point() else image).numpy(force=True)
    if image.ndim == 2 and image.size:
        return image[:, :, None]
    if image.ndim == 3 and image.size:
        if image.shape[0] in CHANNELS and (is_tensor or image.shape[2] not in CHANNELS):
            return image.transpose(1, 2, 0)
        if image.shape[2] in CHANNELS:
            return image
    raise ValueError(
        f"its shape is {list(image.shape)}, and must have 1, 3 or 4 channels first or last; several grey images are "
        "[n, height, width, 1]"
    )


def _square_of_array(pixels: np.ndarray, size: int, bits: int) -> Matrix:
    if pixels.dtype.kind == "f":
        if not 0 <= pixels.min() <= pixels.max() <= 1:
            raise ValueError("floats must lie in [0, 1]: divide by 255, and leave normalising to the model")
        if pixels.shape == (size, size, 3):
            return pixels.astype(np.float32)
        pixels = (pixels * 255).round().astype(np.uint8)
    elif pixels.dtype != np.uint8 and (pixels.dtype != np.uint16 or pixels.shape[2] > 1):
        raise ValueError(f"{pixels.dtype} has no known range: use uint8, uint16 for grey, or floats in [0, 1]")
    if pixels.shape == (size, size, 3):
        return _scaled(pixels)
    return _scaled(square(Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels), size, bits))


def _scaled(pixels: np.ndarray) -> Matrix:
    return np.divide(pixels, 255, dtype=np.float32)
