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

from ccl_dist.data.files import ARCHIVES, File, list_files
from ccl_dist.data.images import SUFFIXES, decode_files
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
        decoded = decode_files(files, self.decode_size)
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
        if files := [file for file in list_files(path) if file.name.lower().endswith(SUFFIXES)]:
            return files
        raise UserError(f"{path} holds no image. The known kinds are {', '.join(SUFFIXES)}.")
    files = [File(str(path), Path(path)) for path in inputs]
    if absent := next((file for file in files if not file.path.is_file()), None):
        raise UserError(f"{absent} is not a file. Check the path.")
    return files
