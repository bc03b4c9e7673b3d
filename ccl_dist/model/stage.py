"""What every stage can do: apply itself, describe itself, and give and take what it has learnt."""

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
    """All that a stage knows. It holds no code."""

    kind: str
    settings: dict[str, Any] = field(default_factory=dict)
    """What JSON can write."""
    arrays: Arrays = field(default_factory=dict)


class Stage(ABC):
    kind: ClassVar[str]

    @abstractmethod
    def describe(self) -> str:
        """For the model card."""

    def to_torch(self) -> nn.Module:
        """A module that does what calling the stage does, and shares no weights with it."""
        return Formula(self)

    @abstractmethod
    def state(self) -> State: ...

    @classmethod
    @abstractmethod
    def restore(cls, state: State, trust_code: bool) -> Self:
        """`trust_code` allows an import path in the state to be imported."""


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
    """Of the model, whose warnings then say what the certificate does not cover."""
    wants_columns: bool = False
    """Whether what lies beside a folder's images is to be read as their table."""
    files: FileReader | None = None
    """It keeps an archive open from one stream to the next."""

    def __post_init__(self) -> None:
        if self.batch_size < 1:
            raise UserError(f"The batch size cannot be {self.batch_size}. Use 1 or more.", code="bad-argument")


@dataclass(frozen=True)
class BatchStream:
    """Rows on their way through a model. `names` and `skipped` are whole once the batches have been read."""

    names: Sequence[str | int]
    """What identifies each input, in order: its file, or else its position."""
    count: int | None
    """Of the inputs, unless a generator gives them."""
    batches: Iterator[tuple[Any, Matrix]]
    """Positions and their values. An archive's images come in the order in which they are stored."""
    table: Table | None = None
    """Where the rows came from, if that was a table or a sheet."""
    skipped: Mapping[int, str] = field(default_factory=dict)
    """By position, what is wrong with each input that no batch holds."""

    @property
    def key(self) -> str:
        """What a column of the `names` is called."""
        return "row" if isinstance(self.names, range) or any(isinstance(name, int) for name in self.names) else "file"


class Opened(ABC):
    """Files that have been listed, or a table that has been read. Any part of them can be streamed on its own."""

    key: ClassVar[str]
    """What a column of the `names` is called."""
    table: Table | None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def names(self, rows: slice) -> Any:
        """An array of what identifies these inputs."""

    @abstractmethod
    def stored_order(self) -> Ints:
        """The order in which the inputs read fastest."""

    @abstractmethod
    def take(self, positions: Ints) -> Self:
        """These inputs, without the table."""

    @abstractmethod
    def fingerprint(self) -> str:
        """It changes with any of the inputs."""


class Preprocess(Stage):
    """The first stage: from what the user has to numbers."""

    example: ClassVar[str]
    """What the model card calls an argument of `embed`."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """Of one row of the `stream`."""

    @abstractmethod
    def open(self, path: Path, reading: Reading) -> Opened:
        """It refuses all that can be refused before any input is encoded."""

    @abstractmethod
    def stream(self, inputs: Any, reading: Reading) -> BatchStream:
        """`inputs` may be `Opened` already."""

    def __call__(self, x: Matrix) -> Matrix:
        """The part of the work that `to_torch` can do too. It comes after the `stream`."""
        return x


class Transform(Stage):
    """A stage in the middle."""

    @property
    @abstractmethod
    def dim(self) -> int:
        """Of its output."""

    @abstractmethod
    def __call__(self, x: Matrix) -> Matrix:
        """[n, ...] -> [n, dim]."""

    def on(self, device: torch.device) -> Self:
        """The same stage, computing there if that is worth it. Its input and output stay on the host."""
        return self


class Predictor(Stage):
    """The last stage: from embeddings to answers."""

    @property
    @abstractmethod
    def columns(self) -> list[str]:
        """The names of its answers."""

    @abstractmethod
    def __call__(self, x: Array) -> dict[str, Array]:
        """[n, dim] -> [n] for each of the answers that is a number."""

    def answers(self, x: Matrix) -> list[NDArray[Any]]:
        """An array [n] for each column."""
        return list(self(x).values())
