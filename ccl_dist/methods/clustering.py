"""The terms of fair clustering, which act on the soft assignments."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from ccl_dist.core.fields import Regulariser
from ccl_dist.methods.term import Setup, Step, Term
from ccl_dist.nn import distributed
from ccl_dist.nn.alignment import sinkhorn
from ccl_dist.nn.distributed import send


class SelfLabels(Term):
    """Cross-entropy towards the clusters that the last round of self-labelling found."""

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        setup.require_mixed_batches("Clustering")

    def forward(self, step: Step) -> Tensor:
        log_p = step.local_log_assignments.flatten(0, 1)
        assert step.clusterer is not None
        targets = step.clusterer.targets[step.send(step.batch.rows[step.batch.local])].long().repeat(2)
        return F.nll_loss(log_p, targets, ignore_index=-1, reduction="sum") * step.ranks / (2 * len(step.batch.rows))


class EqualAssignments(Term):
    """The Sinkhorn divergence between the groups' sets of soft assignments."""

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        setup.require_mixed_batches("Clustering")

    def forward(self, step: Step) -> Tensor:
        # The first views are as good a sample as the second, and this is the costly term.
        share = sinkhorn(step.local_log_assignments[0].exp(), step.host_groups, counts=step.batch.counts)
        step.record_sum("cluster/sinkhorn", share)
        return share * step.ranks


class Sharpening(Term):
    """Makes each assignment more certain."""

    def __init__(self, regulariser: Regulariser) -> None:
        super().__init__()
        self.name = regulariser

    def forward(self, step: Step) -> Tensor:
        share = REGULARISERS[self.name](step.local_log_assignments, step.host_groups, counts=step.batch.counts).mean()
        step.record_sum(f"cluster/{self.name}", share)
        return share * step.ranks


def entropy(log_p: Tensor, groups: NDArray[np.int64], *, counts: list[int] | None = None) -> Tensor:
    """This rank's share of the mean entropy of the assignments. log_p [..., local rows, k], groups [n] -> [...]."""
    return -(log_p.exp() * log_p).sum(dim=(-2, -1)) / len(groups)


def sharpening_kl(log_p: Tensor, groups: NDArray[np.int64], *, counts: list[int] | None = None) -> Tensor:
    """This rank's share of the mean KL(p || q) of Li et al. (2020). log_p [..., local rows, k], groups [n] -> [...].

    q is p squared, over the cluster's total in the row's own group, and normalised. It is a target, so no gradient
    flows through it. Rows of no known group are a group of their own. `counts` are the rows on each of several ranks.
    """
    local = groups[distributed.local_rows(counts)] if counts else groups
    belongs = send(local[:, None] == np.unique(groups), log_p.device, log_p.dtype)
    with torch.no_grad():
        totals = belongs.T @ log_p.exp()
        totals = belongs @ (distributed.all_sum(totals) if counts else totals)
        log_q = (2 * log_p - totals.clamp(min=1e-30).log()).log_softmax(dim=-1)
    return (log_p.exp() * (log_p - log_q)).sum(dim=(-2, -1)) / len(groups)


REGULARISERS = {"entropy": entropy, "kl": sharpening_kl}
