"""Packs for machines without FFCV: a table of [offset, length] for each image, then the images' bytes."""

import io
from collections.abc import Generator, Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ccl_dist.data.images import Pixels
from ccl_dist.data.loaders import check_rows
from ccl_dist.data.plan import Rows

SUFFIX = ".memmap"
JPEG_QUALITY = 90


def to_jpeg(pixels: Pixels) -> bytes:
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG", quality=JPEG_QUALITY)
    return buffer.getvalue()


def _from_jpeg(content: bytes) -> Pixels:
    return np.asarray(Image.open(io.BytesIO(content)))


def write(path: Path, images: Iterable[tuple[int, Pixels]], count: int, size: int, encoding: str) -> None:
    spans = np.zeros((count, 2), "<i8")
    with path.open("wb") as file:
        file.seek(spans.nbytes)
        for position, pixels in images:
            spans[position] = (file.tell(), file.write(to_jpeg(pixels) if encoding == "jpeg" else pixels.tobytes()))
        file.seek(0)
        file.write(spans.tobytes())


class Reader:
    name = "memmap"

    def __init__(self, path: Path, count: int, size: int, encoding: str) -> None:
        self._bytes = np.asarray(np.memmap(path, np.uint8, mode="r"))
        self._spans = self._bytes[: 16 * count].view("<i8").reshape(count, 2)
        self._shape, self._encoding = (size, size, 3), encoding

    def batches(self, plan: Sequence[Rows]) -> Generator[Tensor, None, None]:
        check_rows(plan, len(self._spans))
        for rows in plan:
            batch = np.empty((len(rows), *self._shape), np.uint8)
            for image, (start, length) in zip(batch, self._spans[rows].tolist(), strict=True):
                stored = self._bytes[start : start + length]
                image[:] = _from_jpeg(stored.tobytes()) if self._encoding == "jpeg" else stored.reshape(self._shape)
            yield torch.from_numpy(batch)
