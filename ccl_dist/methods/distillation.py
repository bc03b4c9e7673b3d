"""Distillation from a teacher whose features have been moved, each by its row's true group, onto one distribution.

The student never gets the group. It learns to give what the teacher would give if the groups were alike.
"""

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from ccl_dist.core.arrays import Ints, Matrix
from ccl_dist.core.errors import UserError
from ccl_dist.methods.term import Step, Term, full_precision
from ccl_dist.nn.transport import principal_axes, transported


class Distillation(Term):
    """The squared error between the student's output and its target, whose variance is 1 on average."""

    uses_projector = uses_second_view = False

    def forward(self, step: Step) -> Tensor:
        z = full_precision(step.own_features)
        if step.batch.inputs.shape != z.shape[1:]:
            raise UserError("The term `distillation` needs a teacher. Set method=distill.")
        error = F.mse_loss(z, step.batch.inputs.to(z).expand_as(z), reduction="sum")
        return error * step.ranks / (len(z) * len(step.batch.rows) * z.shape[2])


def distillation_targets(features: Matrix, groups: Ints, train: Ints, dim: int, strength: float) -> Matrix:
    """[rows, dim], from the teacher's features [rows, any]. All is fitted on the rows `train`, in random order.

    The leading principal components are half whitened, so that the student does not spend itself on the first few.
    Each row then goes along its group's optimal map onto the pooled distribution: all the way from a `strength` of 1.
    """
    if dim > features.shape[1]:
        raise UserError(f"hide.dim={dim} is more than the teacher's {features.shape[1]} features. Lower it.")
    x = features - features[train].mean(axis=0)
    axes = principal_axes(x[train])[:, :dim]
    x = x @ (axes * np.sign(axes.sum(axis=0)))  # or a run that resumes elsewhere might find an axis turned round
    x /= np.sqrt(x[train].std(axis=0).clip(1e-6))
    if strength:
        x += min(strength, 1) * (transported(x, groups, train) - x)
    return (x / np.sqrt(x[train].var(axis=0).mean()).clip(1e-12)).astype(np.float32)
