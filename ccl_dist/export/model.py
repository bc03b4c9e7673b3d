"""Apply a finished model to new rows or images, on the CPU."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import torch

from ccl_dist.console import log
from ccl_dist.data.files import ARCHIVES, File, list_files
from ccl_dist.data.images import SUFFIXES, decode_files
from ccl_dist.data.tables.features import Matrix, Preprocessing
from ccl_dist.data.tables.reading import read_table
from ccl_dist.data.tables.table import Table
from ccl_dist.data.views.images import resized
from ccl_dist.errors import UserError
from ccl_dist.evaluation.probes import score
from ccl_dist.export.bundle import Bundle

Inputs: TypeAlias = pd.DataFrame | str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def load(path: str | os.PathLike[str]) -> "Model":
    """The model in an export or in the folder of a finished run."""
    return Model(Bundle.read(Path(path)))


@dataclass(frozen=True)
class Stream:
    """Embeddings on their way."""

    key: str
    names: Sequence[Any]
    """What identifies each input, in order: its `row` or its `file`, as `key` says."""
    batches: Iterator[tuple[Any, Matrix]]
    """Positions and their embeddings. An archive's images come in the order in which they are stored."""


class Model:
    """An encoder with its preprocessing and probes. It needs no label, and no attribute unless that was an input.

    A table model takes a DataFrame or a table file. An image model takes a list of paths, or a folder or
    archive, whose images are taken in the order of their names.
    """

    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle
        self.encoder = bundle.encoder
        """The torch module. It takes encoded rows [n, features], or images [n, 3, size, size] in [0, 1]."""
        self.backbone = bundle.backbone
        """If the model has one, the frozen torch module that takes the images and feeds the encoder."""
        self.tasks = bundle.description.tasks
        """Each task's classes. Of two, the second is the positive one."""

    def embed(self, inputs: Inputs, batch_size: int = 256) -> Matrix:
        """The encoder's output, [n, dim], in input order, after the erasure if the run had one."""
        stream = self.stream(inputs, batch_size)
        out = np.empty((len(stream.names), self.encoder.dim), np.float32)
        for positions, x in stream.batches:
            out[positions] = x
        return out

    def predict(self, inputs: Inputs, batch_size: int = 256) -> pd.DataFrame:
        """One row for each input: `prediction`, `class` and `score`, each prefixed `<task>.` if there are several.

        Of two classes, `prediction` is 0 or 1 and `score` is the probability of 1. Of more, they are the
        likeliest class and its probability. A clustering model gives `cluster` and `confidence` instead.
        """
        clusters = self._bundle.clusters
        heads = [clusters] if clusters else list(self._bundle.probes.values())
        if not heads:
            raise UserError("This model has no probe, because it had no label. Add one: ccl eval RUN data.label=COLUMN")
        stream = self.stream(inputs, batch_size)
        winners, scores = (np.empty((len(heads), len(stream.names)), dtype) for dtype in (np.int64, float))
        for positions, x in stream.batches:
            for i, head in enumerate(heads):
                p = head.probabilities(x)
                winners[i, positions], scores[i, positions] = p.argmax(axis=1), p.max(axis=1) if clusters else score(p)
        columns: dict[str, Any] = {stream.key: stream.names}
        if clusters:
            columns |= {"cluster": winners[0], "confidence": scores[0]}
        for i, (task, classes) in enumerate(self.tasks.items()):
            prefix, named = (f"{task}." if len(self.tasks) > 1 else "", np.array(classes, dtype=object)[winners[i]])
            columns[f"{prefix}prediction"] = winners[i] if len(classes) == 2 else named
            columns |= {f"{prefix}class": named, f"{prefix}score": scores[i]}
        return pd.DataFrame(columns, index=inputs.index if isinstance(inputs, pd.DataFrame) else None)

    def stream(self, inputs: Inputs, batch_size: int = 256) -> Stream:
        if batch_size < 1:
            raise UserError(f"The batch size cannot be {batch_size}. Use 1 or more.")
        if preprocessing := self._bundle.description.preprocessing:
            table = _table(inputs, preprocessing)
            rows = range(len(table))
            parts = (slice(start, start + batch_size) for start in rows[::batch_size])
            encoded = (self._encode(torch.from_numpy(x)) for x in preprocessing.batches(table, batch_size))
            return Stream("row", rows, zip(parts, encoded, strict=False))
        files = _files(inputs)
        return Stream("file", [file.name for file in files], self._image_batches(files, batch_size))

    def _image_batches(self, files: list[File], batch_size: int) -> Iterator[tuple[Any, Matrix]]:
        size = (self._bundle.description.backbone or self.encoder.spec).input_shape[-1]
        decoded = decode_files(files, self._bundle.description.decode_size or size)
        while batch := list(islice(decoded, batch_size)):
            positions, pixels = zip(*batch, strict=True)
            yield list(positions), self._encode(resized(torch.from_numpy(np.stack(pixels)), size))

    @torch.no_grad()
    def _encode(self, x: torch.Tensor) -> Matrix:
        embedded = self.encoder(self.backbone(x) if self.backbone else x).numpy()
        return self._bundle.eraser(embedded) if self._bundle.eraser else embedded


def _table(inputs: Inputs, preprocessing: Preprocessing) -> Table:
    if isinstance(inputs, pd.DataFrame):
        return Table.of_frame(inputs, "the DataFrame")
    if isinstance(inputs, str | os.PathLike):
        table = read_table(Path(inputs), [feature.column for feature in preprocessing.features])
        if table.notes or np.ptp(table.lines) >= len(table):
            skipped = "; ".join(["blank rows are skipped", *table.notes])
            log.warning("The output follows the %s data rows of %s, not its lines: %s.", len(table), inputs, skipped)
        return table
    raise UserError("This model was trained on a table. Give it a DataFrame or the path of a table file.")


def _files(inputs: Inputs) -> list[File]:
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
