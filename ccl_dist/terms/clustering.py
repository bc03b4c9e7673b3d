"""The terms of fair clustering, which act on the soft assignments."""

from torch import Tensor
from torch.nn import functional as F

from ccl_dist.losses.alignment import sinkhorn
from ccl_dist.losses.clustering import entropy, sharpening_kl
from ccl_dist.terms.step import Setup, Step, Term

REGULARISERS = {"entropy": entropy, "kl": sharpening_kl}


class SelfLabels(Term):
    """Cross-entropy towards the clusters that the last round of self-labelling found."""

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        setup.require_mixed_batches("Clustering")

    def forward(self, step: Step) -> Tensor:
        log_p = step.log_assignments.flatten(0, 1)
        assert step.clusterer is not None
        targets = step.clusterer.targets[step.send(step.batch.rows)].long().repeat(2)
        return F.nll_loss(log_p, targets, ignore_index=-1, reduction="sum") / len(targets)


class EqualAssignments(Term):
    """The Sinkhorn divergence between the groups' sets of soft assignments."""

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        setup.require_mixed_batches("Clustering")

    def forward(self, step: Step) -> Tensor:
        # The first views are as good a sample as the second, and this is the costly term.
        divergence = sinkhorn(step.log_assignments[0].exp(), step.host_groups)
        step.record("cluster/sinkhorn", divergence)
        return divergence


class Sharpening(Term):
    """Makes each assignment more certain."""

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.name = setup.recipe.cluster.regulariser

    def forward(self, step: Step) -> Tensor:
        value = REGULARISERS[self.name](step.log_assignments, step.host_groups).mean()
        step.record(f"cluster/{self.name}", value)
        return value
