"""What every stage can do: apply itself, describe itself, and give and take what it has learnt."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from numpy.typing import NDArray

from ccl_dist.data.tables.table import Conventions, Table
from ccl_dist.models.layers import Matrix

Arrays = dict[str, NDArray[Any]]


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

    @abstractmethod
    def state(self) -> State: ...

    @classmethod
    @abstractmethod
    def restore(cls, state: State, trust_code: bool) -> Self:
        """`trust_code` allows an import path in the state to be imported."""


@dataclass(frozen=True)
class Stream:
    """Rows on their way through a model."""

    key: str
    names: Sequence[Any]
    """What identifies each input, in order: its `row` or its `file`, as `key` says."""
    batches: Iterator[tuple[Any, Matrix]]
    """Positions and their values. An archive's images come in the order in which they are stored."""
    table: Table | None = None
    """Where the rows came from, if that was a table."""


class Preprocess(Stage):
    """The first stage: from what the user has to numbers."""

    example: ClassVar[str]
    """What the model card calls an argument of `embed`."""

    @abstractmethod
    def stream(self, inputs: Any, batch_size: int, conventions: Conventions) -> Stream: ...


class Transform(Stage):
    """A stage in the middle."""

    @property
    @abstractmethod
    def dim(self) -> int:
        """Of its output."""

    @abstractmethod
    def __call__(self, x: Matrix) -> Matrix:
        """[n, ...] -> [n, dim]."""


class Decide(Stage):
    """The last stage: from embeddings to answers."""

    explanation: ClassVar[str]
    """Of the figures by which such a stage is judged."""

    @property
    @abstractmethod
    def columns(self) -> list[str]:
        """The names of its answers."""

    @abstractmethod
    def __call__(self, x: Matrix) -> list[NDArray[Any]]:
        """[n, dim] -> an array [n] for each column."""


def below(prefix: str, arrays: Arrays) -> Arrays:
    """The arrays whose names start with `prefix`, without it."""
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}
