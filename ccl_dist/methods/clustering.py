"""Fair clustering: its phases, and its terms, which act on the soft assignments.

A view's soft assignment p [k] is its probability of lying in each cluster. nn/clusterer.py describes the phases. Each
term returns this rank's share of its value times the number of ranks, since DDP averages over them.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from ccl_dist.core.arrays import Ints, Matrix
from ccl_dist.core.config import Config
from ccl_dist.core.fields import Regulariser
from ccl_dist.core.methods import PhaseKind
from ccl_dist.methods.phases import Embed, Phases
from ccl_dist.methods.term import Setup, Step, Term
from ccl_dist.nn import distributed
from ccl_dist.nn.alignment import sinkhorn
from ccl_dist.nn.clusterer import Clusterer, log_assignments
from ccl_dist.nn.distributed import send


class ClusteringPhases(Phases):
    """The phases of clustering: pre-training, any rounds of self-labelling, and then learning the centres."""

    uses_projector = True

    def __init__(self, config: Config, groups: Ints) -> None:
        super().__init__(config, groups)
        self.clusterer = Clusterer(config.cluster, config.model.projector_dim, groups, config.seed)
        self.schedule = self.clusterer.schedule()

    def begin(self, phase: int, encoder: nn.Module, projector: nn.Module | None, embed: Embed) -> None:
        assert projector is not None
        self.clusterer.begin(phase, encoder, projector, embed)

    def logs(self, phase: int, projections: Tensor | None, rows: int) -> dict[str, Tensor]:
        """In the last phase, report how sure the assignments are, and the extreme clusters' shares of the views."""
        if self.schedule[phase][1] is not PhaseKind.CLUSTERING:
            return {}
        log_p = self.log_assignments(projections).flatten(0, 1)
        log_confidence, clusters = log_p.max(dim=1)
        shares = distributed.all_sum(clusters.bincount(minlength=log_p.shape[1])) / (2 * rows)
        return {
            "cluster/confidence": distributed.all_sum(log_confidence.exp().sum() / (2 * rows)),
            "cluster/largest_share": shares.max(),
            "cluster/smallest_share": shares.min(),
        }

    def centres(self) -> Matrix | None:
        return self.clusterer.placed_centres()

    def log_assignments(self, projections: Tensor | None) -> Tensor:
        assert projections is not None
        return log_assignments(projections, self.clusterer.centres, self.clusterer.settings.temperature)


class SelfLabels(Term):
    """Cross-entropy towards the clusters that the last round of self-labelling found."""

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        setup.require_mixed_batches("Clustering")

    def forward(self, step: Step) -> Tensor:
        log_p = step.local_log_assignments.flatten(0, 1)
        assert isinstance(step.phases, ClusteringPhases)
        rows = step.send(step.batch.rows[step.batch.local])
        targets = step.phases.clusterer.targets[rows].long().repeat(2)  # for both views; -1 where a row has none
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
    """A regulariser that makes each assignment more certain. It is one of `REGULARISERS`."""

    def __init__(self, regulariser: Regulariser) -> None:
        super().__init__()
        self.name = regulariser

    def forward(self, step: Step) -> Tensor:
        share = REGULARISERS[self.name](step.local_log_assignments, step.host_groups, counts=step.batch.counts).mean()
        step.record_sum(f"cluster/{self.name}", share)
        return share * step.ranks


def entropy(log_p: Tensor, groups: NDArray[np.int64], *, counts: list[int] | None = None) -> Tensor:
    """Return this rank's share [...] of the mean entropy of the assignments.

    log_p is [..., local rows, k], and groups [n] covers the whole batch.
    """
    return -(log_p.exp() * log_p).sum(dim=(-2, -1)) / len(groups)


def sharpening_kl(log_p: Tensor, groups: NDArray[np.int64], *, counts: list[int] | None = None) -> Tensor:
    """Return this rank's share [...] of the mean KL(p || q) of Li et al. (2020).

    q is p squared, over the cluster's total in the row's own group, and normalised. It is a target, so no gradient
    flows through it. Rows of no known group are a group of their own.

    log_p is [..., local rows, k], and groups [n] covers the whole batch. `counts` are the ranks' numbers of rows, if
    there are several ranks.
    """
    local = groups[distributed.local_rows(counts)] if counts else groups
    belongs = send(local[:, None] == np.unique(groups), log_p.device, log_p.dtype)  # one-hot, [local rows, groups]
    with torch.no_grad():
        by_group = belongs.T @ log_p.exp()  # each cluster's total in each group, [..., groups, k]
        if counts:
            by_group = distributed.all_sum(by_group)
        in_own_group = belongs @ by_group
        log_q = (2 * log_p - in_own_group.clamp(min=1e-30).log()).log_softmax(dim=-1)
    return (log_p.exp() * (log_p - log_q)).sum(dim=(-2, -1)) / len(groups)


REGULARISERS = {"entropy": entropy, "kl": sharpening_kl}
