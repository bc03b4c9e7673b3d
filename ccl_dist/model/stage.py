"""The interfaces of a model's stages, and the types in which inputs pass through them.

A model is one `Preprocess`, then some `Transform`s, then one `Predictor`. An input is a row of a table or an image, and
its position is its place among the inputs of one call, counted from zero.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from numpy.typing import NDArray
from torch import nn

from ccl_dist.core.archives import FileReader
from ccl_dist.core.arrays import Array, Arrays, Ints, Matrix
from ccl_dist.core.errors import UserError
from ccl_dist.model.modules import Formula
from ccl_dist.tables.table import Conventions, Table


@dataclass(frozen=True)
class State:
    """All that is needed to restore a stage. It holds no code."""

    kind: str
    settings: dict[str, Any] = field(default_factory=dict)
    """Plain values, which are stored as JSON."""
    arrays: Arrays = field(default_factory=dict)


class Stage(ABC):
    """One step of a model. It can apply itself, describe itself, and give and take what it has learnt."""

    kind: ClassVar[str]
    """The name under which the stage is stored."""

    @abstractmethod
    def describe(self) -> str:
        """Return the stage's lines for the model card."""

    def to_torch(self) -> nn.Module:
        """Return a module that does what calling the stage does, and shares no weights with it."""
        return Formula(self)

    @abstractmethod
    def state(self) -> State:
        """Return all that `restore` needs."""

    @classmethod
    @abstractmethod
    def restore(cls, state: State, trust_code: bool) -> Self:
        """Build the stage from its state. `trust_code` allows an import path in the state to be imported."""


@dataclass(frozen=True)
class Reading:
    """The arguments of `Model.embed` that say how to read the inputs."""

    batch_size: int = 256
    conventions: Conventions = field(default_factory=Conventions)
    skip_bad: bool = False
    folder: Path | None = None
    file_column: str | None = None
    encoding: str | None = None
    is_certified: bool = False
    """Whether the model has a certificate. Warnings about the inputs then say what it does not cover."""
    wants_columns: bool = False
    """Whether to read the metadata that lies beside a folder's images, as their table."""
    files: FileReader | None = None
    """A reader that keeps an archive open from one stream to the next."""

    def __post_init__(self) -> None:
        if self.batch_size < 1:
            raise UserError(f"The batch size cannot be {self.batch_size}. Use 1 or more.", code="bad-argument")


@dataclass(frozen=True)
class BatchStream:
    """Rows on their way through a model. `names` and `skipped` are whole once the batches have been read."""

    names: Sequence[str | int]
    """What identifies each input, in order: its file, or else its position."""
    count: int | None
    """The number of inputs, or None if a generator gives them."""
    batches: Iterator[tuple[Any, Matrix]]
    """Each batch's positions, as a slice or a list, and its values [n, ...].

    The batches need not be in the inputs' order: an archive's images come in the order in which they are stored.
    """
    table: Table | None = None
    """Where the rows came from, if that was a table or a sheet."""
    skipped: Mapping[int, str] = field(default_factory=dict)
    """By position, what is wrong with each input that no batch holds."""

    @property
    def key(self) -> str:
        """The heading for a column of the `names`: `row` or `file`."""
        return "row" if isinstance(self.names, range) or any(isinstance(name, int) for name in self.names) else "file"


class Opened(ABC):
    """Files that have been listed, or a table that has been read. Any part of them can be streamed on its own."""

    key: ClassVar[str]
    """The heading for a column of the `names`: `row` or `file`."""
    table: Table | None
    """The table or sheet that the inputs came from, with all of its columns, if there is one."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def names(self, rows: slice) -> Any:
        """Return an array of what identifies these inputs: their files, or else their positions."""

    @abstractmethod
    def stored_order(self) -> Ints:
        """Return the inputs' positions, in the order in which they read fastest."""

    @abstractmethod
    def take(self, positions: Ints) -> Self:
        """Return the inputs at these positions, without the table."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Return a hash that changes with any of the inputs."""


class Preprocess(Stage):
    """The first stage, which turns the user's tables or images into numbers."""

    example: ClassVar[str]
    """The name of the variable that the model card's example passes to `embed`."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The shape of one input in a batch of the `stream`."""

    @abstractmethod
    def open(self, path: Path, reading: Reading) -> Opened:
        """Read or list the inputs, and refuse all that can be refused before any of them is encoded."""

    @abstractmethod
    def stream(self, inputs: Any, reading: Reading) -> BatchStream:
        """Return the inputs as batches of numbers [n, *shape]. They may be `Opened` already."""

    def __call__(self, x: Matrix) -> Matrix:
        """Finish a batch of the `stream`. This is the part of the preprocessing that `to_torch` can do too."""
        return x


class Transform(Stage):
    """A stage in the middle, which turns numbers into numbers."""

    @property
    @abstractmethod
    def dim(self) -> int:
        """The number of dimensions of the stage's output."""

    @abstractmethod
    def __call__(self, x: Matrix) -> Matrix:
        """[n, ...] -> [n, dim]."""

    def on(self, device: torch.device) -> Self:
        """Return the same stage, computing on `device` if that is worth it. Its input and output stay on the host."""
        return self


class Predictor(Stage):
    """The last stage, which turns embeddings into answers: the columns that `Model.predict` returns."""

    @property
    @abstractmethod
    def columns(self) -> list[str]:
        """The names of its answers."""

    @abstractmethod
    def __call__(self, x: Array) -> dict[str, Array]:
        """From embeddings [n, dim], compute an array [n] for each of the `columns` that holds numbers, by its name."""

    def answers(self, x: Matrix) -> list[NDArray[Any]]:
        """Return an array [n] for each of the `columns`, from embeddings [n, dim]."""
        return list(self(x).values())
