"""FSCL (Park et al., 2022) as a plug-in. examples/fscl-sweep.yaml runs it beside CCL.

A view is drawn to all views of its class, and pushed only from views of other classes in its own group.
"""

import torch
from torch.nn import functional as F

from ccl_dist import Step, Term


class FSCL(Term):
    def __init__(self, temperature: float = 0.1) -> None:
        super().__init__()
        self.temperature = temperature

    def forward(self, step: Step) -> torch.Tensor:
        z = F.normalize(step.projections.flatten(0, 1))  # [2n, d]: both views of the global batch
        (labels,) = step.labels.values()
        labels = labels.repeat(2)
        groups = step.groups.repeat(2)
        labelled = (labels[:, None] >= 0) & (labels >= 0)  # [2n, 2n]: an unknown label is negative
        positives = ((labels[:, None] == labels) & labelled).fill_diagonal_(False)
        negatives = (labels[:, None] != labels) & (groups[:, None] == groups) & labelled
        anchors = negatives.any(dim=1)

        similarity = z[anchors] @ z.T / self.temperature
        attraction = (similarity * positives[anchors]).sum(dim=1) / positives[anchors].sum(dim=1)
        repulsion = similarity.masked_fill(~negatives[anchors], -torch.inf).logsumexp(dim=1)
        return (repulsion - attraction).sum() / anchors.sum().clamp(min=1)
