"""The last stage of a model that assigns rows to clusters."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from torch import nn

from ccl_dist.models.clusters import ClusterHead
from ccl_dist.models.layers import Matrix
from ccl_dist.stages.modules import Assign
from ccl_dist.stages.stage import Decide, State


@dataclass(frozen=True)
class Clusters(Decide):
    kind = "clusters"
    explanation = """\
`di`, `conf_diff` and `eod` are the largest differences between groups in a cluster's share, in the mean confidence and,
averaged over classes, in recall. `balance` and `mnce` are 0 if any cluster holds one group alone."""

    head: ClusterHead

    @property
    def columns(self) -> list[str]:
        return ["cluster", "confidence"]

    def __call__(self, x: Matrix) -> list[NDArray[Any]]:
        p = self.head.probabilities(x)
        return [p.argmax(axis=1), p.max(axis=1)]

    def to_torch(self) -> nn.Module:
        return Assign(self.head)

    def describe(self) -> str:
        centres = self.head.centres
        return f"Clusters: {len(centres)}, at temperature {1 / np.linalg.norm(centres[0]).clip(1e-12):.3g}"

    def state(self) -> State:
        return State(self.kind, arrays=self.head.to_arrays())

    @classmethod
    def restore(cls, state: State, trust_code: bool) -> Self:
        return cls(ClusterHead.from_arrays(state.arrays))
