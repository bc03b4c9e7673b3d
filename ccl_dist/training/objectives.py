"""What is trained on top of the encoder: heads, and a loss over the global batch."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ccl_dist.config import Config
from ccl_dist.data.manifest import Manifest
from ccl_dist.data.tables.categories import MISSING
from ccl_dist.errors import UserError
from ccl_dist.models.collapse import effective_rank, spread
from ccl_dist.models.encoders import Encoder
from ccl_dist.models.layers import Matrix
from ccl_dist.training.chunks import encode_in_chunks
from ccl_dist.training.feed import Batch, Feed

Readings = dict[str, float]


class Objective(nn.Module):
    is_conditional = False
    """Whether the method may know the groups. If not, all rows count as one."""
    stages: tuple[float, ...] = (0.0,)
    """The shares of the schedule at which each stage begins."""
    stage = 0
    """The one that the loop is in, or ended in."""

    def __init__(self, encoder: Encoder, config: Config, manifest: Manifest) -> None:
        super().__init__()
        self.encoder, self.chunk_size = encoder, config.train.chunk_size
        self.conditions = manifest.conditions * self.is_conditional
        self._encode = torch.compile(encoder.forward) if config.train.compile else encoder.forward

    def forward(self, batch: Batch, observe: bool = False) -> tuple[Tensor, Readings]:
        """This rank's loss, whose mean over ranks is the batch's, and, if asked, readings for the monitor."""
        x = batch.views.flatten(0, 1)
        chunks = -(-max(batch.counts) // (self.chunk_size or len(batch.rows)))  # equal on all ranks, for BatchNorm
        encoded = encode_in_chunks(self._encode, self.encoder, x, chunks) if chunks > 1 else self._encode(x)
        features = encoded.unflatten(0, batch.views.shape[:2])
        loss, readings = self.loss(features, batch, observe)
        if observe:
            sample = batch.gather(features.detach())[:1024, 0].float().cpu().numpy()
            readings |= {"embedding/spread": spread(sample), "embedding/effective_rank": effective_rank(sample)}
        return loss, readings

    def loss(self, features: Tensor, batch: Batch, observe: bool) -> tuple[Tensor, Readings]:
        """features [2, own rows, dim]: the encoder's output."""
        raise NotImplementedError

    def begin_stage(self, feed: Feed) -> None:
        """Called on every rank before a stage's first step. A checkpoint must hold whatever it changes."""

    def cluster_space(self) -> tuple[nn.Sequential, Matrix | None]:
        """The layers after the encoder whose output is to be clustered, and any centres [k, d] learnt there."""
        return nn.Sequential(), None


class Supervised(Objective):
    """Cross-entropy on the labels, through a linear head for each task."""

    def __init__(self, encoder: Encoder, config: Config, manifest: Manifest) -> None:
        super().__init__(encoder, config, manifest)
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
