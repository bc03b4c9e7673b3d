"""The term that keeps a row's content in its embedding."""

from torch import Tensor, nn
from torch.nn import functional as F

from ccl_dist.errors import UserError
from ccl_dist.terms.step import Setup, Step, Term, full_precision


class Reconstruction(Term):
    """The squared error of a decoder. It is linear, so that what it needs stays within a linear probe's reach."""

    uses_projector = False

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        if len(setup.input_shape) > 1:
            raise UserError("loss.reconstruction is for tables. Set it to 0.")
        self.decoder = nn.Linear(setup.dim, setup.input_shape[0])

    def forward(self, step: Step) -> Tensor:
        decoded = self.decoder(full_precision(step.own_features))
        error = F.mse_loss(decoded, step.batch.inputs.to(decoded).expand_as(decoded), reduction="sum")
        return error * step.ranks / (2 * len(step.batch.rows))
