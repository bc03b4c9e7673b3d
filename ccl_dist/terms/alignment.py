"""The term that makes the groups' embeddings alike."""

from torch import Tensor

from ccl_dist.losses.alignment import mmd, on_sphere, sinkhorn
from ccl_dist.terms.step import Setup, Step, Term

DISTANCES = {"mmd": mmd, "sinkhorn": sinkhorn}


class Alignment(Term):
    """The mean distance between each two groups' distributions of encoder outputs."""

    uses_projector = False

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        setup.require_mixed_batches("Alignment")
        self.distance = DISTANCES[setup.recipe.loss.align]

    def forward(self, step: Step) -> Tensor:
        # A row's two views are not independent samples, so each view is a batch of its own.
        distance = self.distance(on_sphere(step.features), step.host_groups).mean()
        step.record("contrast/alignment", distance)
        return distance
