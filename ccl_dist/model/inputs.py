"""The first stage of a model: from a table, or from images, to numbers.

`stage.py` describes the methods that both kinds implement, and `Reading`, which holds the caller's options. An input's
position is its place among the inputs of one call.
"""

import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import nn

from ccl_dist.core.archives import File, FileReader, read_each
from ccl_dist.core.arrays import FULL_DEPTH, Ints, Matrix, open_array
from ccl_dist.core.console import log
from ccl_dist.core.errors import UserError
from ccl_dist.core.storage import fingerprint
from ccl_dist.data.workers import on_threads
from ccl_dist.metrics.drift import warn_of_drift
from ccl_dist.model.given_images import Absent, Listed, ListedFiles, detached, list_inputs, list_path, square_of
from ccl_dist.model.modules import Resize
from ccl_dist.model.stage import BatchStream, Opened, Preprocess, Reading, State
from ccl_dist.nn.encoders import Library
from ccl_dist.tables.features import Columns, Preprocessing, Vector
from ccl_dist.tables.frames import table_of, table_of_embeddings
from ccl_dist.tables.reading import read_table
from ccl_dist.tables.table import Table


@dataclass(frozen=True)
class ReadRows(Opened):
    """A table's input columns, parsed but not yet encoded."""

    key = "row"

    columns: Columns
    count: int
    table: Table | None = None

    def __len__(self) -> int:
        return self.count

    def names(self, rows: slice) -> Ints:
        return np.arange(*rows.indices(self.count))

    def stored_order(self) -> Ints:
        return np.arange(self.count)

    def take(self, positions: Ints) -> "ReadRows":
        return ReadRows([column[positions] for column in self.columns], len(positions))

    def fingerprint(self) -> str:
        return fingerprint(*self.columns)


@dataclass(frozen=True)
class TableColumns(Preprocess):
    """The first stage of a table model. It reads the input columns, and encodes them as they were for training."""

    kind = "table"
    example = "frame"

    preprocessing: Preprocessing

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.preprocessing.width,)

    def open(self, path: Any, reading: Reading) -> ReadRows:
        """Read a table from a file or from memory, and warn if its rows are unlike the training rows."""
        if reading.skip_bad or reading.folder or reading.file_column:
            raise UserError(
                "Skipping, a folder and a file column are for images, and this model takes a table.", code="images-only"
            )
        conventions = reading.conventions
        table = self._table(path, reading.encoding)
        table = table.read_with(decimal=conventions.decimal, day_first=conventions.day_first)
        columns = self.preprocessing.read(table)
        warn_of_drift(self.preprocessing, columns, reading.is_certified)
        return ReadRows(columns, len(table), table)

    def stream(self, inputs: Any, reading: Reading) -> BatchStream:
        rows = inputs if isinstance(inputs, ReadRows) else self.open(inputs, reading)
        parts = (slice(start, start + reading.batch_size) for start in range(0, len(rows), reading.batch_size))
        batches = ((part, self.preprocessing.encode(rows.columns, part)) for part in parts)
        return BatchStream(range(len(rows)), len(rows), batches, rows.table)

    def to_torch(self) -> nn.Module:
        return nn.Identity()

    def describe(self) -> str:
        return f"Input columns: {', '.join(self._names)}"

    def state(self) -> State:
        return State(self.kind, self.preprocessing.model_dump(mode="json"))

    @classmethod
    def restore(cls, state: State, trust_code: bool) -> Self:
        return cls(Preprocessing.model_validate(state.settings))

    @property
    def _names(self) -> list[str]:
        return [feature.column for feature in self.preprocessing.features]

    def _table(self, inputs: Any, encoding: str | None) -> Table:
        """Turn a path, a DataFrame, an array or a tensor into a table. Warn if a file's lines are not all rows."""
        is_path = isinstance(inputs, str | os.PathLike)
        origin = "the array"
        if isinstance(inputs, torch.Tensor):
            inputs = inputs.double().numpy(force=True)
        if is_path and Path(inputs).suffix.lower() == ".npy":
            origin = str(inputs)
            inputs = open_array(Path(inputs))
        takes_embeddings = [type(feature) for feature in self.preprocessing.features] == [Vector]
        if isinstance(inputs, np.ndarray) and takes_embeddings:
            return table_of_embeddings(inputs, self._names[0], origin)
        if isinstance(inputs, pd.DataFrame | np.ndarray):
            return table_of(inputs)
        if not is_path:
            raise UserError(
                "This model was trained on a table. Give it a DataFrame, an array or the path of a table file.",
                code="tables-only",
            )
        table = read_table(Path(inputs), self._names, encoding=encoding, usual_encoding=self.preprocessing.encoding)
        # `lines` has each row's line number. Rows on consecutive lines would span only len(table) - 1.
        if table.notes or np.ptp(table.lines) >= len(table):
            skipped = "; ".join(["blank rows are skipped", *table.notes])
            log.warning("The output follows the %s data rows of %s, not its lines: %s.", len(table), inputs, skipped)
        return table


@dataclass(frozen=True)
class Squares(Preprocess):
    """The first stage of an image model. It decodes images into squares, as they were for training."""

    kind = "images"
    example = "images"

    size: int
    """The side that the next stage takes."""
    decode_size: int
    """The side that files are decoded to first, as they were for training."""
    bits: int = FULL_DEPTH
    """How many of their bits the 16-bit images of training used."""
    crop: bool = True
    """Whether an image is cut to its centre square. If not, it is squeezed into one."""
    library: Library = None
    """The library whose way of decoding and resizing is followed, or None for our own."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (3, self.decode_size, self.decode_size)

    def open(self, path: Path, reading: Reading) -> ListedFiles:
        return list_path(path, reading)

    def stream(self, inputs: Any, reading: Reading) -> BatchStream:
        listed = list_inputs(inputs, reading)
        # Both of these are filled as the batches are read.
        names: list[str | int] = []
        skipped: dict[int, str] = {}
        contents = _contents(listed, names, reading.files)
        squares = self._squares(contents, names, skipped if reading.skip_bad else None)
        return BatchStream(names, listed.count, _batches(squares, reading.batch_size), listed.sheet, skipped)

    def __call__(self, x: Matrix) -> Matrix:
        return x if self.size == self.decode_size else self.to_torch()(torch.from_numpy(x)).numpy()

    def to_torch(self) -> nn.Module:
        return Resize(self.decode_size, self.size)

    def describe(self) -> str:
        part = "centre square" if self.crop else "whole frame"
        return f"Input: the {part} in RGB at {self.size} px, scaled to [0, 1]"

    def state(self) -> State:
        return State(self.kind, asdict(self))

    @classmethod
    def restore(cls, state: State, trust_code: bool) -> Self:
        return cls(**state.settings)

    def _squares(
        self, contents: Iterator[tuple[int, Any]], names: list[str | int], skipped: dict[int, str] | None
    ) -> Iterator[tuple[int, Matrix]]:
        """Decode the images on threads, and yield each one's position and pixels [side, side, 3].

        A bad image is noted in `skipped`, or is an error if that is None.
        """

        def square_or_fault(item: tuple[int, Any]) -> tuple[int, Matrix | str]:
            position, image = item
            if isinstance(image, Absent):
                return position, image.reason
            try:
                return position, square_of(image, self.decode_size, self.bits, self.crop, self.library)
            except (ValueError, ImportError) as error:
                name = names[position] if isinstance(names[position], str) else f"Image {position}"
                return position, f"{name} cannot be read ({error}). Replace or remove it."

        for position, result in on_threads(square_or_fault, contents):
            if not isinstance(result, str):
                yield position, result
            elif skipped is None:
                raise UserError(
                    f"{result} To go on without bad images, pass --skip-bad or skip_bad=True.", code="bad-image"
                )
            else:
                log.warning("Skipped: %s", result)
                skipped[position] = result


def _contents(listed: Listed, names: list[str | int], reader: FileReader | None) -> Iterator[tuple[int, Any]]:
    """Yield each image's position and the image, still undecoded, and append its name to `names`.

    Images in archives come last, so that each archive is read in one pass.
    """
    archived: list[tuple[int, File]] = []
    for position, image in enumerate(listed.images):
        names.append(image.name if isinstance(image, File | Absent) else position)
        if isinstance(image, File) and image.member:  # it lies inside an archive or a Parquet file
            archived.append((position, image))
        else:
            yield position, detached(image)
    for number, content in read_each([file for _, file in archived], reader):
        position, _ = archived[number]
        yield position, content


def _batches(squares: Iterator[tuple[int, Matrix]], batch_size: int) -> Iterator[tuple[Any, Matrix]]:
    """Stack the squares into batches [n, 3, side, side], each with its positions."""
    while batch := list(islice(squares, batch_size)):
        positions, pixels = zip(*batch, strict=True)
        yield list(positions), np.array(pixels).transpose(0, 3, 1, 2)
