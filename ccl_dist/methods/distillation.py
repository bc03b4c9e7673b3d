"""The terms that draw the encoder's output towards a pretrained network's features, as targets.py has moved them."""

from collections.abc import Mapping

from torch import Tensor
from torch.nn import functional as F

from ccl_dist.core.errors import UserError
from ccl_dist.core.methods import Target
from ccl_dist.methods.term import Step, Term
from ccl_dist.nn.precision import full_precision


class Distillation(Term):
    """The squared error between the student's output and its target, whose variance is 1 on average."""

    uses_projector = False
    uses_second_view = False

    def forward(self, step: Step) -> Tensor:
        if "teacher" not in step.batch.targets:
            raise UserError("The term `distillation` needs a teacher. Set method=distill.", code="no-teacher")
        return _squared_error(step, step.batch.targets["teacher"])


class Anchor(Term):
    """The squared error to the network's own features before training, as a share of their variance.

    It keeps what the network knew, and keeps it where heads that were fitted on the untouched network look for it.
    """

    uses_projector = False

    def see_targets(self, targets: Mapping[Target, Tensor]) -> None:
        """Keep the targets' mean variance, which scales the error."""
        self.variance = max(float(targets["anchor"].var(dim=0).mean()), 1e-12)

    def forward(self, step: Step) -> Tensor:
        return _squared_error(step, step.batch.targets["anchor"]) / self.variance


def _squared_error(step: Step, targets: Tensor) -> Tensor:
    """Return this rank's share of the mean squared error between the features and the targets [local rows, dim].

    The share is multiplied by the number of ranks, since DDP averages over them.
    """
    z = full_precision(step.own_features)
    error = F.mse_loss(z, targets.to(z).expand_as(z), reduction="sum")
    n_views, _, dim = z.shape
    return error * step.ranks / (n_views * len(step.batch.rows) * dim)
