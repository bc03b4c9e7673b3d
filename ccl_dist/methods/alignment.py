"""The term that makes the groups' embeddings alike."""

from collections.abc import Callable

from torch import Tensor

from ccl_dist.core.fields import Distance
from ccl_dist.methods.term import Setup, Step, Term
from ccl_dist.nn.alignment import mmd, on_sphere, sinkhorn

DISTANCES: dict[str, Callable[..., Tensor]] = {"mmd": mmd, "sinkhorn": sinkhorn}


class Alignment(Term):
    """The mean distance between each two groups' distributions of encoder outputs."""

    uses_projector = False

    def __init__(self, setup: Setup, distance: Distance) -> None:
        super().__init__()
        setup.require_mixed_batches("Alignment")
        self.distance = DISTANCES[distance]

    def forward(self, step: Step) -> Tensor:
        # A row's two views are not independent samples, so each view is a batch of its own.
        counts = step.batch.counts
        share = self.distance(on_sphere(step.own_features, counts), step.host_groups, counts=counts).mean()
        step.record_sum("contrast/alignment", share)
        return share * step.ranks
