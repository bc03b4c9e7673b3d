"""The phases into which a method divides training. Each kind of phase has its own weights of the terms."""

from collections.abc import Callable
from typing import ClassVar

from torch import Tensor, nn

from ccl_dist.core.arrays import Ints, Matrix
from ccl_dist.core.config import Config
from ccl_dist.core.errors import UserError
from ccl_dist.core.methods import PhaseKind

Embed = Callable[[nn.Module, Ints], Matrix]
"""A function that returns a network's output for some rows of the dataset, on rank 0."""


class Phases(nn.Module):
    """One phase that lasts to the end. A method with more has a subclass, whose state is kept in checkpoints."""

    uses_projector: ClassVar[bool] = False
    """Whether the phases read the projector's output, so that the run needs a projector even if no term does."""

    def __init__(self, config: Config, groups: Ints) -> None:
        """`groups` [rows] holds each row's group, as far as training may know it."""
        super().__init__()
        self.schedule = [(0.0, PhaseKind.PRETRAINING)]
        """The phases in order, each with the share of the steps at which it begins."""

    def begin(self, phase: int, encoder: nn.Module, projector: nn.Module | None, embed: Embed) -> None:
        """Prepare for an entry of the schedule. Every rank calls it, before that phase's first step."""

    def logs(self, phase: int, projections: Tensor | None, rows: int) -> dict[str, Tensor]:
        """Return what to log of a step, from this rank's projections of a batch of `rows`. Every rank calls it."""
        return {}

    def centres(self) -> Matrix | None:
        """Return the clusters' centres [k, model.projector_dim], if any have been learnt."""
        return None

    def log_assignments(self, projections: Tensor | None) -> Tensor:
        """Return the logarithm [..., k] of the soft assignments of projections [..., model.projector_dim]."""
        raise UserError(
            "A term needs the clusters' centres, which only method=cluster learns. Set it.", code="no-clusters"
        )
