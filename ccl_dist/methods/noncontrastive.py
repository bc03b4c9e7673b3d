"""The self-supervised baselines that have no negatives."""

import math
from copy import deepcopy

import torch
from torch import Tensor
from torch.nn import functional as F

from ccl_dist.core.fields import NonNegative, Probability
from ccl_dist.methods.passes import Encoding
from ccl_dist.methods.term import Setup, Step, Term
from ccl_dist.nn.encoders import projector
from ccl_dist.nn.precision import full_precision
from ccl_dist.nn.tiles import unit_length


class Byol(Term):
    """BYOL (Grill et al., 2020): predict the other view's projection under a moving average of the network."""

    def __init__(self, setup: Setup, momentum: Probability = 0.99) -> None:
        super().__init__()
        model = setup.config.model
        self.predictor = projector(model.projector_dim, model.projector_hidden, model.projector_dim)
        student = setup.network()
        frozen = {id(weight): weight for weight in student.parameters() if not weight.requires_grad}
        # The teacher is the moving average, and its last module is the projector. As deepcopy's memo, `frozen` makes it
        # share the weights that never change.
        self.teacher = deepcopy(student, memo=frozen).requires_grad_(False)
        self._encoding = Encoding(*self.teacher[:-1], is_compiled=setup.config.train.compile)
        self._student = setup.network
        self._momentum = momentum
        self._steps = setup.steps

    def forward(self, step: Step) -> Tensor:
        """Return this rank's share of the mean squared distance from prediction to target, summed over both views."""
        assert step.own_projections is not None and step.passes is not None
        predicted = step.passes.project(self.predictor, step.own_projections)
        with torch.no_grad():
            if step.batch.step == 0:  # some buffers are fitted to the data after the teacher was copied
                for copied, buffer in zip(self.teacher.buffers(), self._student().buffers(), strict=True):
                    copied.copy_(buffer)
            features = step.passes.encode(self._encoding, step.batch.views)
            targets = step.passes.project(self.teacher[-1], features)
        predicted = unit_length(full_precision(predicted))
        of_other_view = unit_length(full_precision(targets.flip(0)))
        distances = 2 - 2 * torch.linalg.vecdot(predicted, of_other_view)
        return distances.sum() * step.ranks / len(step.batch.rows)

    def after_step(self, step: int) -> None:
        """Move the teacher's weights towards the student's, with a momentum that rises to 1 along a cosine."""
        one_less_momentum = (1 - self._momentum) * (1 + math.cos(math.pi * step / self._steps)) / 2
        pairs = zip(self.teacher.parameters(), self._student().parameters(), strict=True)
        unshared = [(average, weight) for average, weight in pairs if average is not weight]
        averages, weights = zip(*unshared, strict=True)
        torch._foreach_lerp_(averages, weights, one_less_momentum)


class VicReg(Term):
    """VICReg (Bardes et al., 2022): the views agree, and each output varies over the batch, apart from the others."""

    def __init__(self, invariance: NonNegative = 25, variance: NonNegative = 25, covariance: NonNegative = 1) -> None:
        super().__init__()
        self.invariance = invariance
        self.variance = variance
        self.covariance = covariance

    def forward(self, step: Step) -> Tensor:
        """Return the weighted sum of the views' squared difference, any lack of variance, and the covariances."""
        z = step.projections  # [2, n, d]
        centred = z - z.mean(dim=1, keepdim=True)
        covariances = centred.mT @ centred / max(1, z.shape[1] - 1)  # [2, d, d]
        variances = covariances.diagonal(dim1=1, dim2=2)
        too_flat = F.relu(1 - (variances + 1e-4).sqrt()).mean()  # how far the standard deviations lie below 1
        redundant = (covariances.square().sum() - variances.square().sum()) / z.shape[2]  # the squares off the diagonal
        return self.invariance * F.mse_loss(z[0], z[1]) + self.variance * too_flat + self.covariance * redundant
