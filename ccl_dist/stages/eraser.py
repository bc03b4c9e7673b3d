"""The stage that erases the attribute linearly."""

from dataclasses import asdict, dataclass
from typing import Self

from torch import nn

from ccl_dist.evaluation.erasure import Eraser
from ccl_dist.models.layers import Matrix
from ccl_dist.stages.modules import Erase
from ccl_dist.stages.stage import State, Transform


@dataclass(frozen=True)
class EraserStage(Transform):
    kind = "eraser"

    eraser: Eraser

    @property
    def dim(self) -> int:
        return len(self.eraser.mean)

    def __call__(self, x: Matrix) -> Matrix:
        return self.eraser(x)

    def to_torch(self) -> nn.Module:
        return Erase(self.eraser)

    def describe(self) -> str:
        return "Eraser: LEACE, which gives all groups one mean. `embed` applies it; the bare encoder does not."

    def state(self) -> State:
        return State(self.kind, arrays=asdict(self.eraser))

    @classmethod
    def restore(cls, state: State, trust_code: bool) -> Self:
        return cls(Eraser(**state.arrays))
