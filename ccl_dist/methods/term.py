"""What a term is built from, and what it is given at each step."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from ccl_dist.core.arrays import Matrix
from ccl_dist.core.config import Config
from ccl_dist.core.errors import UserError
from ccl_dist.core.methods import Target
from ccl_dist.data.loader import Batch
from ccl_dist.methods.passes import Passes
from ccl_dist.methods.phases import Phases
from ccl_dist.nn import distributed
from ccl_dist.nn.distributed import send
from ccl_dist.nn.encoders import EncoderSpec
from ccl_dist.nn.precision import full_precision
from ccl_dist.tables.categories import Categories

Logs = dict[str, float]


@dataclass(frozen=True)
class Setup:
    """A term gets this if its constructor has an argument called `setup`."""

    encoder: EncoderSpec
    dim: int
    """Of the encoder's output."""
    groups: Categories
    """Of all rows."""
    sensitive_values: Matrix | None
    """[rows, columns]: a continuous attribute, standardised. NaN is unknown."""
    classes: dict[str, int]
    """Each task's number of classes."""
    steps: int
    """Of the whole schedule."""
    config: Config
    network: Callable[[], nn.Sequential]
    """Gives the modules that turn views into projections, such as a momentum teacher copies."""

    @property
    def input_shape(self) -> tuple[int, ...]:
        """Of one row, as the encoder takes it."""
        return self.encoder.input_shape

    def require_mixed_batches(self, term: str) -> None:
        if self.config.train.batches != "mixed":
            raise UserError(
                f"{term} compares the groups within a batch. Set train.batches=mixed.", code="unmixed-batches"
            )


@dataclass
class Step:
    """One step's tensors, in float32 at least. A group or label of -1 is not known.

    The properties cover all n rows of the global batch. A term that uses only those needs to know nothing about
    ranks: each computes the whole of it, and their mean is the same. A term that takes the `own_` tensors instead
    returns this rank's part of the sum, times `ranks`.
    """

    batch: Batch
    own_features: Tensor
    """[2, local rows, dim]."""
    own_projections: Tensor | None
    host_groups: NDArray[np.int64]
    """[n], on the host, where reading them does not wait for a GPU."""
    host_labels: dict[str, NDArray[np.int64]]
    phases: Phases | None = None
    is_logged: bool = False
    passes: Passes | None = None
    """Runs a term's own networks as the encoder and the projector are run."""
    logs: Logs = field(default_factory=dict)

    @cached_property
    def views(self) -> Tensor:
        """[2, n, ...]: what the encoder was given."""
        return self.batch.gather(self.batch.views).transpose(0, 1)

    @cached_property
    def features(self) -> Tensor:
        """[2, n, dim]: the encoder's output for each view."""
        return full_precision(self.batch.gather(self.own_features)).transpose(0, 1)

    @cached_property
    def projections(self) -> Tensor:
        """[2, n, model.projector_dim]: the projector's output."""
        assert self.own_projections is not None, "a term that reads projections must leave uses_projector true"
        return full_precision(self.batch.gather(self.own_projections)).transpose(0, 1)

    @cached_property
    def log_assignments(self) -> Tensor:
        """[2, n, cluster.k]: the logarithm of each view's soft assignment."""
        return self.batch.gather(self.local_log_assignments).transpose(0, 1)

    @cached_property
    def local_log_assignments(self) -> Tensor:
        """[2, local rows, cluster.k]."""
        assert self.phases is not None
        return self.phases.log_assignments(self.own_projections)

    @cached_property
    def groups(self) -> Tensor:
        """[n]."""
        return self.send(self.host_groups)

    @cached_property
    def labels(self) -> dict[str, Tensor]:
        """For each task, [n]."""
        return {task: self.send(labels) for task, labels in self.host_labels.items()}

    @property
    def ranks(self) -> int:
        return len(self.batch.counts)

    def send(self, array: NDArray[np.generic]) -> Tensor:
        return send(array, self.own_features.device)

    def record(self, name: str, value: Tensor | float) -> None:
        """Show a number in TensorBoard. It costs nothing on a step that is not logged."""
        if self.is_logged:
            self.logs[name] = value.item() if isinstance(value, Tensor) else value

    def record_sum(self, name: str, share: Tensor) -> None:
        """`record` the sum of all ranks' shares. Every rank must call it."""
        if self.is_logged:
            self.record(name, distributed.all_sum(share))


class Term(nn.Module):
    """A part of the loss. Its parameters train with the encoder, and are kept in checkpoints."""

    uses_projector: ClassVar[bool] = True
    """An objective has a projector if any of its terms says so."""
    uses_second_view: ClassVar[bool] = True
    """If none of them does, only the first views are encoded, and the leading 2 of a step's features is 1."""

    def see_targets(self, targets: Mapping[Target, Tensor]) -> None:
        """Called on every rank before training, with the targets [rows, dim] of a sample of the training rows."""

    def forward(self, step: Step) -> Tensor:
        """A scalar. Autocast is off."""
        raise NotImplementedError

    def after_step(self, step: int) -> None:
        """Called on every rank after each update, without gradients. `step` counts the updates so far."""
