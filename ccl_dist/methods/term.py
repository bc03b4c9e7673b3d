"""What a term is built from, and what it is given at each step.

A "target" is a vector that was computed for each row before training, such as a teacher's features, for a term to aim
at. Projections are the projector's outputs.
"""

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
    """What a term may know of the run when it is built.

    A term is given this if its constructor has an argument called `setup`.

    Example:
        >>> from torch import nn
        >>> from ccl_dist import Setup, Term
        >>> class GroupGuess(Term):
        ...     def __init__(self, setup: Setup) -> None:
        ...         super().__init__()
        ...         self.head = nn.Linear(setup.dim, len(setup.groups.names))
    """

    encoder: EncoderSpec
    """The encoder's architecture."""
    dim: int
    """The width of the encoder's output."""
    groups: Categories
    """The groups of the whole dataset, with their `names`, and each row's number in `codes` [rows]."""
    sensitive_values: Matrix | None
    """A continuous attribute [rows, columns], standardised, or None if there is none. NaN means "not known"."""
    classes: dict[str, int]
    """Each task's number of classes, by the task's name."""
    steps: int
    """The number of steps in the whole schedule."""
    config: Config
    """All settings of the run."""
    network: Callable[[], nn.Sequential]
    """A function that returns the modules that turn views into projections, for a momentum teacher to copy."""

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one row, as the encoder takes it."""
        return self.encoder.input_shape

    def require_mixed_batches(self, term: str) -> None:
        """Refuse a run in which each batch holds a single group.

        Args:
            term: What the message calls the term that needs several groups.

        Raises:
            UserError: If `train.batches` is not "mixed".
        """
        if self.config.train.batches != "mixed":
            raise UserError(
                f"{term} compares the groups within a batch. Set train.batches=mixed.", code="unmixed-batches"
            )


@dataclass
class Step:
    """One step's tensors, which a term's `forward` is given. A group or label of -1 is not known.

    `views`, `features`, `projections`, `log_assignments`, `groups` and `labels` cover all n rows of the global batch. A
    term that uses only those needs to know nothing about ranks: each rank computes the whole term, and their mean is
    the same. A term that takes `own_features` or `own_projections` instead returns this rank's part of the sum, times
    `ranks`. Those two are in the networks' precision, whereas `features` and `projections` are in float32 at least.

    Example:
        >>> from ccl_dist import Step
        >>> def disagreement(step: Step):
        ...     first, second = step.features
        ...     return (first - second).square().mean()
    """

    batch: Batch
    """This rank's part of the batch, with the step's number and the dataset rows that it holds."""
    own_features: Tensor
    """The encoder's output for this rank's views, [2, local rows, dim]."""
    own_projections: Tensor | None
    """The projector's output for this rank's views, [2, local rows, model.projector_dim], if there is a projector."""
    host_groups: NDArray[np.int64]
    """Each row's group [n] as an array on the host, where reading it does not wait for a GPU."""
    host_labels: dict[str, NDArray[np.int64]]
    """Each task's labels [n] as an array on the host, by the task's name."""
    phases: Phases | None = None
    """The method's phases, which hold any clusters' centres."""
    is_logged: bool = False
    """Whether `record` keeps what it is given in this step."""
    passes: Passes | None = None
    """What runs a term's own networks in the same way as the encoder and the projector."""
    logs: Logs = field(default_factory=dict)
    """The numbers that have been recorded in this step, by name."""

    @cached_property
    def views(self) -> Tensor:
        """The views [2, n, ...] that the encoder was given."""
        return self.batch.gather(self.batch.views).transpose(0, 1)

    @cached_property
    def features(self) -> Tensor:
        """The encoder's output for each view, [2, n, dim]."""
        # `gather` puts the rows first, as [n, 2, ...].
        return full_precision(self.batch.gather(self.own_features)).transpose(0, 1)

    @cached_property
    def projections(self) -> Tensor:
        """The projector's output for each view, [2, n, model.projector_dim]."""
        assert self.own_projections is not None, "a term that reads projections must leave uses_projector true"
        # `gather` puts the rows first, as [n, 2, ...].
        return full_precision(self.batch.gather(self.own_projections)).transpose(0, 1)

    @cached_property
    def log_assignments(self) -> Tensor:
        """The logarithm of each view's soft assignment to the clusters, [2, n, cluster.k]."""
        return self.batch.gather(self.local_log_assignments).transpose(0, 1)

    @cached_property
    def local_log_assignments(self) -> Tensor:
        """This rank's rows of `log_assignments`, [2, local rows, cluster.k]."""
        assert self.phases is not None
        return self.phases.log_assignments(self.own_projections)

    @cached_property
    def groups(self) -> Tensor:
        """Each row's group [n], on the device."""
        return self.send(self.host_groups)

    @cached_property
    def labels(self) -> dict[str, Tensor]:
        """Each task's labels [n] on the device, by the task's name."""
        return {task: self.send(labels) for task, labels in self.host_labels.items()}

    @property
    def ranks(self) -> int:
        """The number of ranks that share the batch."""
        return len(self.batch.counts)

    def send(self, array: NDArray[np.generic]) -> Tensor:
        """Copy an array to the step's device, without waiting for the device.

        Args:
            array: Any array of numbers.

        Returns:
            A tensor of the same shape and type.
        """
        return send(array, self.own_features.device)

    def record(self, name: str, value: Tensor | float) -> None:
        """Show a number in TensorBoard. It costs nothing on a step that is not logged.

        Args:
            name: The name of the curve, such as "mine/distance".
            value: A number, or a tensor with one element.
        """
        if self.is_logged:
            self.logs[name] = value.item() if isinstance(value, Tensor) else value

    def record_sum(self, name: str, share: Tensor) -> None:
        """Show the sum of all ranks' shares in TensorBoard. Every rank must call it.

        Args:
            name: The name of the curve.
            share: This rank's part of the number, as a tensor with one element.
        """
        if self.is_logged:
            self.record(name, distributed.all_sum(share))


class Term(nn.Module):
    """One summand of the loss. Subclass it, and name the subclass in `loss.terms.NAME.use`.

    Its parameters train with the encoder, and are kept in checkpoints. Its constructor's arguments are set by
    `loss.terms.NAME.ARGUMENT`, but one that is called `setup` is given a `Setup`.

    Example:
        >>> from ccl_dist import Step, Term
        >>> class EqualMeans(Term):
        ...     uses_projector = False
        ...
        ...     def forward(self, step: Step):
        ...         first = (step.groups == 0).float()
        ...         return ((first - first.mean()) @ step.features / len(first)).square().sum()
    """

    uses_projector: ClassVar[bool] = True
    """Whether the term reads projections. A run has a projector only if something reads them."""
    uses_second_view: ClassVar[bool] = True
    """Whether the term reads both views of a row.

    If no term does and there is no projector, only the first views are encoded. A step's features are then [1, n, dim].
    """

    def see_targets(self, targets: Mapping[Target, Tensor]) -> None:
        """Look at the targets before training. It is called once on every rank, and by default does nothing.

        Args:
            targets: By name, the targets [rows, dim] of a sample of the training rows.
        """

    def forward(self, step: Step) -> Tensor:
        """Compute the term for one step. Autocast is off.

        Args:
            step: The step's views, features, groups and labels.

        Returns:
            A tensor with no axes, which is multiplied by the term's weight and added to the loss.
        """
        raise NotImplementedError

    def after_step(self, step: int) -> None:
        """React to an update of the weights. It is called on every rank, without gradients.

        Args:
            step: The number of updates so far.
        """
