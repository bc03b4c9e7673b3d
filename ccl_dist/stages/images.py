"""The first stage of a model of images."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import islice
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from ccl_dist.console import log
from ccl_dist.data.files import File, read_each
from ccl_dist.data.given_images import detached, square_of
from ccl_dist.data.images import FULL_DEPTH, on_threads
from ccl_dist.data.listed_images import Absent, Listed, list_inputs
from ccl_dist.errors import UserError
from ccl_dist.models.layers import Matrix
from ccl_dist.stages.modules import Resize
from ccl_dist.stages.stage import Preprocess, Reading, State, Stream


@dataclass(frozen=True)
class CentreSquares(Preprocess):
    kind = "images"
    example = "images"

    size: int
    """The side that the next stage takes."""
    decode_size: int
    """The side that files are decoded to first, as they were for training."""
    bits: int = FULL_DEPTH
    """Those that the 16-bit images of training used."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (3, self.decode_size, self.decode_size)

    def stream(self, inputs: Any, reading: Reading) -> Stream:
        listed = list_inputs(inputs, reading.folder, reading.file_column)
        known = listed.images if isinstance(listed.images, list) else []
        if not reading.skip_bad and (absent := next((each for each in known if isinstance(each, Absent)), None)):
            raise UserError(absent.reason)
        names: list[str | int] = []
        skipped: dict[int, str] = {}
        squares = self._squares(_contents(listed, names), names, skipped if reading.skip_bad else None)
        return Stream(names, listed.count, _batches(squares, reading.batch_size), listed.sheet, skipped)

    def __call__(self, x: Matrix) -> Matrix:
        return x if self.size == self.decode_size else self.to_torch()(torch.from_numpy(x)).numpy()

    def to_torch(self) -> nn.Module:
        return Resize(self.decode_size, self.size)

    def describe(self) -> str:
        return f"Input: the centre square in RGB at {self.size} px, scaled to [0, 1]"

    def state(self) -> State:
        return State(self.kind, asdict(self))

    @classmethod
    def restore(cls, state: State, trust_code: bool) -> Self:
        return cls(**state.settings)

    def _squares(
        self, contents: Iterator[tuple[int, Any]], names: list[str | int], skipped: dict[int, str] | None
    ) -> Iterator[tuple[int, Matrix]]:
        """A bad image goes into `skipped`. Without that, it is an error."""

        def square_or_fault(item: tuple[int, Any]) -> tuple[int, Matrix | str]:
            position, image = item
            if isinstance(image, Absent):
                return position, image.reason
            try:
                return position, square_of(image, self.decode_size, self.bits)
            except ValueError as error:
                name = names[position] if isinstance(names[position], str) else f"Image {position}"
                return position, f"{name} cannot be read ({error}). Replace or remove it."

        for position, result in on_threads(square_or_fault, contents):
            if not isinstance(result, str):
                yield position, result
            elif skipped is None:
                raise UserError(f"{result} To go on without bad images, pass --skip-bad or skip_bad=True.")
            else:
                log.warning("Skipped: %s", result)
                skipped[position] = result


def _contents(listed: Listed, names: list[str | int]) -> Iterator[tuple[int, Any]]:
    """Each image with its position, while `names` fills. Those in archives come last, in one pass over each."""
    archived: list[tuple[int, File]] = []
    for position, image in enumerate(listed.images):
        names.append(image.name if isinstance(image, File | Absent) else position)
        if isinstance(image, File) and image.member:
            archived.append((position, image))
        else:
            yield position, detached(image)
    for number, content in read_each([file for _, file in archived]):
        yield archived[number][0], content


def _batches(squares: Iterator[tuple[int, Matrix]], batch_size: int) -> Iterator[tuple[Any, Matrix]]:
    while batch := list(islice(squares, batch_size)):
        positions, pixels = zip(*batch, strict=True)
        yield list(positions), np.array(pixels).transpose(0, 3, 1, 2)
