"""The contrastive objectives: SimCLR, CCL, Tight-CCL, and CCL with alignment."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from ccl_dist import distributed
from ccl_dist.config import Config
from ccl_dist.data.manifest import Manifest
from ccl_dist.data.tables.categories import MISSING
from ccl_dist.errors import UserError
from ccl_dist.losses import alignment, bounds
from ccl_dist.losses.blocks import Layout
from ccl_dist.losses.contrastive import anchor_losses, info_nce, mutual_information
from ccl_dist.models.encoders import Encoder
from ccl_dist.models.layers import Matrix
from ccl_dist.models.projector import lipschitz_projector, projector
from ccl_dist.training.feed import Batch
from ccl_dist.training.objectives import Objective, Readings

BOUNDS = {
    "infonce": (info_nce, projector),
    "donsker-varadhan": (bounds.donsker_varadhan, projector),
    "jensen-shannon": (bounds.jensen_shannon, projector),
    "wasserstein": (bounds.wasserstein, lipschitz_projector),
}
"""Each `loss.objective`, with the projector that its critic needs."""

DISTANCES = {"mmd": alignment.mmd, "sinkhorn": alignment.sinkhorn}


class Contrastive(Objective):
    """CCL."""

    is_conditional = True
    tells_the_projector = False
    align_weight = 0.0

    def __init__(self, encoder: Encoder, config: Config, manifest: Manifest) -> None:
        super().__init__(encoder, config, manifest)
        self.config, self.groups = config.loss, manifest.groups
        self.hints = len(manifest.groups.names) * self.tells_the_projector
        self.bound, build_projector = BOUNDS[config.loss.objective]
        self.projector = build_projector(
            encoder.dim + self.hints, config.model.projector_hidden, config.model.projector_dim
        )
        if config.loss.reconstruction and len(manifest.input_shape) > 1:
            raise UserError("loss.reconstruction is for tables. Set it to 0.")
        self.decoder = nn.Linear(encoder.dim, manifest.input_shape[0]) if config.loss.reconstruction else None

    def loss(self, features: Tensor, batch: Batch, observe: bool) -> tuple[Tensor, Readings]:
        conditions, ranks = self.conditions[batch.rows], len(batch.counts)
        pairs = batch.gather(self._project(features, conditions[batch.own]))
        layout = Layout.of(conditions, batch.own, unknown=MISSING)
        contrast = self.bound(pairs, layout, self.config.temperature) * ranks
        loss, readings = self.total(contrast, pairs, batch, observe)
        if self.decoder is not None:
            # A linear decoder, so that what it needs also stays within a linear probe's reach.
            error = F.mse_loss(
                self.decoder(features).to(loss.dtype), batch.inputs.to(loss).expand_as(batch.views), reduction="sum"
            )
            loss = loss + self.config.reconstruction * error * ranks / (2 * len(batch.rows))
        if self.align_weight:
            # Every rank computes the whole term, so DDP's mean leaves it as it is. A row's two views are not
            # independent samples, so each view is a batch of its own.
            with torch.autocast(features.device.type, enabled=False):
                x = alignment.on_sphere(batch.gather(features).transpose(0, 1))
                distance = DISTANCES[self.config.align](x, conditions).mean()
            loss = loss + self.align_weight * distance
            readings |= {"contrast/alignment": distance.item()} if observe else {}
        return loss, readings | self._readings(pairs.detach(), layout, batch) if observe else {}

    def total(self, contrast: Tensor, pairs: Tensor, batch: Batch, observe: bool) -> tuple[Tensor, Readings]:
        """The contrastive loss, with whatever a subclass adds. pairs [all rows, 2, d]: the projector's output."""
        return contrast, {}

    def cluster_space(self) -> tuple[nn.Sequential, Matrix | None]:
        return nn.Sequential() if self.hints else self.projector, None

    def _project(self, features: Tensor, conditions: NDArray[np.int64]) -> Tensor:
        if self.hints:
            one_hot = torch.from_numpy(conditions[:, None] == np.arange(self.hints)).to(features, non_blocking=True)
            features = torch.cat([features, one_hot.expand(2, -1, -1)], dim=2)
        return self.projector(features.flatten(0, 1)).unflatten(0, features.shape[:2])

    def _readings(self, pairs: Tensor, layout: Layout, batch: Batch) -> Readings:
        """In InfoNCE's terms, whatever the objective."""
        with torch.autocast(pairs.device.type, enabled=False):
            u = layout.arrange(pairs)
            losses = distributed.all_sum(anchor_losses(u, layout, self.config.temperature)).cpu().numpy()
            information = distributed.all_sum(mutual_information(u, layout, self.config.temperature)).item()
        negatives = np.zeros(len(u))
        for rows, (_, candidates) in zip(layout.spans, layout.blocks, strict=True):
            negatives[rows] = candidates.stop - candidates.start - 2
        groups = self.groups.codes[batch.rows][layout.order].repeat(2)
        by_group = {name: losses[(groups == code) & (negatives > 0)] for code, name in enumerate(self.groups.names)}
        return {
            **{f"group_loss/{name}": float(values.mean()) for name, values in by_group.items() if len(values)},
            "contrast/mutual_information": information,
            "contrast/negatives_per_anchor": float(negatives.mean()),
            "contrast/anchors_without_negatives": len(u) - layout.n_anchors,
        }


class Unconditional(Contrastive):
    """SimCLR."""

    is_conditional = False


class Tight(Contrastive):
    """Tight-CCL: the projector, but never the encoder, is told the group."""

    tells_the_projector = True


class Aligned(Contrastive):
    """CCL plus a distance between the groups' distributions of encoder outputs."""

    def __init__(self, encoder: Encoder, config: Config, manifest: Manifest) -> None:
        refuse_one_group_batches(config)
        super().__init__(encoder, config, manifest)
        self.align_weight = config.loss.align_weight


def refuse_one_group_batches(config: Config) -> None:
    if config.train.batches != "mixed":
        raise UserError(f"method={config.method} compares the groups within a batch. Set train.batches=mixed.")
