"""The term of the supervised baseline."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ccl_dist.core.errors import UserError
from ccl_dist.methods.term import Setup, Step, Term, full_precision
from ccl_dist.tables.categories import MISSING


class Supervised(Term):
    """Cross-entropy on the labels, through a linear head for each task."""

    uses_projector = False

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        if not setup.classes:
            raise UserError("Supervised training needs labels. Set data.label.")
        self.heads = nn.ModuleList(nn.Linear(setup.dim, count) for count in setup.classes.values())

    def forward(self, step: Step) -> Tensor:
        features = full_precision(step.own_features).flatten(0, 1)
        losses = [
            F.cross_entropy(head(features), labels[step.batch.local].repeat(2), ignore_index=MISSING, reduction="sum")
            for head, labels in zip(self.heads, step.labels.values(), strict=True)
        ]
        known = sum(int((labels != MISSING).sum()) for labels in step.host_labels.values())
        return torch.stack(losses).sum() * step.ranks / max(1, 2 * known)
