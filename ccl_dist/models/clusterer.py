"""The clusters' centres while they are learnt, and the phases in which that happens."""

from collections.abc import Callable
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor, nn

from ccl_dist import distributed
from ccl_dist.config import ClusterConfig
from ccl_dist.models.clusters import k_means, sample, unit
from ccl_dist.models.layers import Matrix, in_parts
from ccl_dist.models.modes import frozen
from ccl_dist.models.self_labels import Ints, diffused, paired_clusters

Embed = Callable[[nn.Module, Ints], Matrix]
"""A network's output for some rows, on rank 0."""


class Phase(IntEnum):
    """In the order of the weights in `config.methods.ByPhase`."""

    PRETRAINING = 0
    SELF_LABELLING = 1
    CLUSTERING = 2


class Clusterer(nn.Module):
    targets: Tensor
    """[rows]: each row's cluster in this round of self-labelling."""

    def __init__(self, settings: ClusterConfig, dim: int, groups: Ints, seed: int) -> None:
        super().__init__()
        self.settings, self.groups, self.seed = settings, groups, seed
        self.centres = nn.Parameter(torch.zeros(settings.k or 0, dim))
        self.register_buffer("targets", torch.zeros(len(groups) if settings.self_labelling else 0, dtype=torch.int32))

    def schedule(self) -> list[tuple[float, Phase]]:
        """The phases in order, each with the share of the steps at which it begins."""
        start = self.settings.start
        rounds = np.linspace(start / 2, start, self.settings.self_labelling, endpoint=False)
        return [(0, Phase.PRETRAINING), *((share, Phase.SELF_LABELLING) for share in rounds), (start, Phase.CLUSTERING)]

    def placed_centres(self) -> Matrix | None:
        return self.centres.detach().cpu().numpy() if self.centres.any() else None

    def begin(self, period: int, encoder: nn.Module, projector: nn.Module, embed: Embed) -> None:
        """Prepare for the `period`th entry of the schedule. Every rank calls it."""
        phase, rows, placed = self.schedule()[period][1], np.arange(len(self.groups)), self.placed_centres()
        if phase is Phase.SELF_LABELLING:
            features = embed(encoder, rows)
            targets, centres = distributed.on_main(lambda: self._label(features, projector, self.seed + period))
            self.targets.copy_(torch.from_numpy(targets))
            self.centres.data.copy_(torch.from_numpy(centres))
        elif phase is Phase.CLUSTERING and placed is None:
            u = embed(nn.Sequential(encoder, projector), sample(rows, self.seed))
            centres = distributed.on_main(lambda: k_means(u, len(self.centres), self.seed))
            self.centres.data.copy_(torch.from_numpy(centres))

    def _label(self, features: Matrix, projector: nn.Module, seed: int) -> tuple[Ints, Matrix]:
        """Every row's target, and the centres, which the first round places."""
        k, centres = len(self.centres), self.placed_centres()
        with frozen(projector):
            parts = map(torch.from_numpy, in_parts(features))
            u = np.concatenate([projector(part.to(self.centres)).cpu().float().numpy() for part in parts])
        if centres is None and self.settings.pair_groups:
            clusters, centres = paired_clusters(features, u, self.groups, k, seed)
        else:
            centres = k_means(sample(u, seed), k, seed) if centres is None else centres
            clusters = (u @ unit(centres).T).argmax(axis=1)
        return diffused(clusters, features, self.groups, k, seed), centres
