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
        log_p = step.own_log_assignments.flatten(0, 1)
        assert step.clusterer is not None
        targets = step.clusterer.targets[step.send(step.batch.rows[step.batch.own])].long().repeat(2)
        return F.nll_loss(log_p, targets, ignore_index=-1, reduction="sum") * step.ranks / (2 * len(step.batch.rows))


class EqualAssignments(Term):
    """The Sinkhorn divergence between the groups' sets of soft assignments."""

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        setup.require_mixed_batches("Clustering")

    def forward(self, step: Step) -> Tensor:
        # The first views are as good a sample as the second, and this is the costly term.
        share = sinkhorn(step.own_log_assignments[0].exp(), step.host_groups, counts=step.batch.counts)
        step.record_sum("cluster/sinkhorn", share)
        return share * step.ranks


class Sharpening(Term):
    """Makes each assignment more certain."""

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.name = setup.recipe.cluster.regulariser

    def forward(self, step: Step) -> Tensor:
        share = REGULARISERS[self.name](step.own_log_assignments, step.host_groups, counts=step.batch.counts).mean()
        step.record_sum(f"cluster/{self.name}", share)
        return share * step.ranks
