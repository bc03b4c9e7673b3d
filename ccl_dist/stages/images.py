"""The first stage of a model of images."""

import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch

from ccl_dist.console import log
from ccl_dist.data.files import ARCHIVES, File
from ccl_dist.data.image_names import left_out, list_images
from ccl_dist.data.images import FULL_DEPTH, decode_files
from ccl_dist.data.tables.table import Conventions
from ccl_dist.data.views.images import resized
from ccl_dist.errors import UserError
from ccl_dist.models.layers import Matrix
from ccl_dist.stages.stage import Preprocess, State, Stream


@dataclass(frozen=True)
class CentreSquares(Preprocess):
    kind = "images"
    example = "image_paths"

    size: int
    """The side that the next stage takes."""
    decode_size: int
    """The side that files are decoded to first, as they were for training."""
    bits: int = FULL_DEPTH
    """Those that the 16-bit images of training used."""

    def stream(self, inputs: Any, batch_size: int, conventions: Conventions) -> Stream:
        files = _files(inputs)
        return Stream("file", [file.name for file in files], self._batches(files, batch_size))

    def describe(self) -> str:
        return f"Input: the centre square in RGB at {self.size} px, scaled to [0, 1]"

    def state(self) -> State:
        return State(self.kind, asdict(self))

    @classmethod
    def restore(cls, state: State, trust_code: bool) -> Self:
        return cls(**state.settings)

    def _batches(self, files: list[File], batch_size: int) -> Iterator[tuple[Any, Matrix]]:
        decoded = decode_files(files, self.decode_size, self.bits)
        while batch := list(islice(decoded, batch_size)):
            positions, pixels = zip(*batch, strict=True)
            yield list(positions), resized(torch.from_numpy(np.stack(pixels)), self.size).numpy()


def _files(inputs: Any) -> list[File]:
    if isinstance(inputs, pd.DataFrame):
        raise UserError("This model was trained on images. Give it a list of paths or a folder.")
    if isinstance(inputs, str | os.PathLike):
        path = Path(inputs)
        if not path.is_dir() and not (path.is_file() and path.name.lower().endswith(ARCHIVES)):
            return _files([path])
        files, others = list_images(path)
        if others:
            log.warning("%s", left_out(others, path))
        return files
    files = [File(str(path), Path(path)) for path in inputs]
    if absent := next((file for file in files if not file.path.is_file()), None):
        raise UserError(f"{absent} is not a file. Check the path.")
    return files
