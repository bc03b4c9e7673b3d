"""What is trained on top of the encoder: heads, and a loss over the global batch."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ccl_dist import distributed
from ccl_dist.config import Config
from ccl_dist.data.manifest import Manifest
from ccl_dist.data.tables.categories import MISSING
from ccl_dist.errors import UserError
from ccl_dist.losses.blocks import Layout
from ccl_dist.losses.contrastive import anchor_losses, info_nce, mutual_information
from ccl_dist.models.collapse import effective_rank, spread
from ccl_dist.models.encoders import Encoder
from ccl_dist.models.projector import projector
from ccl_dist.training.feed import Batch

Readings = dict[str, float]


class Objective(nn.Module):
    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, batch: Batch, observe: bool = False) -> tuple[Tensor, Readings]:
        """This rank's loss, whose mean over ranks is the batch's, and, if asked, readings for the monitor."""
        features = self.encoder(batch.views.flatten(0, 1)).unflatten(0, batch.views.shape[:2])
        loss, readings = self.loss(features, batch, observe)
        if observe:
            sample = batch.gather(features.detach())[:1024, 0].float().cpu().numpy()
            readings |= {
                "embedding/spread": spread(sample),
                "embedding/effective_rank": effective_rank(sample),
            }
        return loss, readings

    def loss(self, features: Tensor, batch: Batch, observe: bool) -> tuple[Tensor, Readings]:
        """features [2, own rows, dim]: the encoder's output."""
        raise NotImplementedError


class Contrastive(Objective):
    """CCL, or without `conditional`, SimCLR."""

    def __init__(self, encoder: Encoder, config: Config, manifest: Manifest, *, conditional: bool = True) -> None:
        super().__init__(encoder)
        self.projector = projector(encoder.dim, config.model.projector_hidden, config.model.projector_dim)
        self.temperature = config.loss.temperature
        self.groups = manifest.groups
        self.conditions = manifest.groups.codes * conditional

    def loss(self, features: Tensor, batch: Batch, observe: bool) -> tuple[Tensor, Readings]:
        pairs = batch.gather(self.projector(features.flatten(0, 1)).unflatten(0, features.shape[:2]))
        layout = Layout.of(self.conditions[batch.rows], batch.own)
        loss = info_nce(pairs, layout, self.temperature) * len(batch.counts)
        return loss, self._readings(pairs.detach(), layout, batch) if observe else {}

    def _readings(self, pairs: Tensor, layout: Layout, batch: Batch) -> Readings:
        with torch.autocast(pairs.device.type, enabled=False):
            u = layout.arrange(pairs)
            losses = distributed.all_sum(anchor_losses(u, layout, self.temperature)).cpu().numpy()
            information = distributed.all_sum(mutual_information(u, layout, self.temperature)).item()
        negatives = np.zeros(len(u))
        for anchors, candidates in Layout.of(self.conditions[batch.rows], slice(0, len(pairs))).blocks:
            negatives[anchors] = candidates.stop - candidates.start - 2
        groups = self.groups.codes[batch.rows][layout.order].repeat(2)
        by_group = {name: losses[(groups == code) & (negatives > 0)] for code, name in enumerate(self.groups.names)}
        return {
            **{f"group_loss/{name}": float(values.mean()) for name, values in by_group.items() if len(values)},
            "contrast/mutual_information": information,
            "contrast/negatives_per_anchor": float(negatives.mean()),
            "contrast/anchors_without_negatives": len(u) - layout.n_anchors,
        }


class Supervised(Objective):
    """Cross-entropy on the labels, through a linear head for each task."""

    def __init__(self, encoder: Encoder, config: Config, manifest: Manifest) -> None:
        super().__init__(encoder)
        if not manifest.tasks:
            raise UserError("method=supervised needs labels. Set data.label.")
        self.heads = nn.ModuleList(nn.Linear(encoder.dim, len(task.names)) for task in manifest.tasks.values())
        self.labels = np.full((len(manifest.tasks), len(manifest.split)), MISSING)
        for usable, (name, task) in zip(self.labels, manifest.tasks.items(), strict=True):
            rows = manifest.labelled(name, config.eval.label_fraction, config.seed)
            usable[rows] = task.codes[rows]

    def loss(self, features: Tensor, batch: Batch, observe: bool) -> tuple[Tensor, Readings]:
        labels = self.labels[:, batch.rows]
        own = torch.from_numpy(labels[:, batch.own]).to(features.device, non_blocking=True).repeat(1, 2)
        losses = [
            F.cross_entropy(head(features.flatten(0, 1)), targets, ignore_index=MISSING, reduction="sum")
            for head, targets in zip(self.heads, own, strict=True)
        ]
        return torch.stack(losses).sum() * len(batch.counts) / max(1, 2 * int((labels != MISSING).sum())), {}
