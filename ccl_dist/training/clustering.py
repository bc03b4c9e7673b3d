"""Fair clustering: CCL alone at first, then k-means, then the three terms together."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ccl_dist import distributed
from ccl_dist.config import Config
from ccl_dist.data.manifest import Manifest
from ccl_dist.losses.alignment import sinkhorn
from ccl_dist.losses.clustering import entropy, log_assignments, sharpening_kl
from ccl_dist.models.clusters import k_means, sample, unit
from ccl_dist.models.encoders import Encoder
from ccl_dist.models.layers import Matrix, in_parts
from ccl_dist.models.self_labels import Ints, diffused, paired_clusters
from ccl_dist.training.contrastive import Contrastive, refuse_one_group_batches
from ccl_dist.training.embedding import embed, frozen, rows_at_a_time
from ccl_dist.training.feed import Batch, Feed
from ccl_dist.training.objectives import Readings

REGULARISERS = {"entropy": entropy, "kl": sharpening_kl}


class Clustering(Contrastive):
    """The first stage is CCL alone, and the last has the three terms. Any between are rounds of self-labelling."""

    targets: Tensor
    _ddp_params_and_buffers_to_ignore = ("targets",)  # ranks have them already, and DDP would send them every step

    def __init__(self, encoder: Encoder, config: Config, manifest: Manifest) -> None:
        refuse_one_group_batches(config)
        super().__init__(encoder, config, manifest)
        cluster = self.cluster = config.cluster
        self.seed, self.batch_size = config.seed, rows_at_a_time(config.train)
        self.align_weight = config.loss.align_weight * cluster.align
        rounds = np.linspace(cluster.start / 2, cluster.start, cluster.self_labelling, endpoint=False)
        self.stages = (0.0, *rounds, cluster.start)
        self.centres = nn.Parameter(torch.zeros(cluster.k or 0, config.model.projector_dim))
        self.register_buffer("targets", torch.zeros(len(self.conditions) if len(rounds) else 0, dtype=torch.int32))

    @property
    def is_self_labelling(self) -> bool:
        return 0 < self.stage < len(self.stages) - 1

    def begin_stage(self, feed: Feed) -> None:
        rows, placed = np.arange(len(self.conditions)), self.cluster_space()[1]
        if self.is_self_labelling:
            features = embed(self.encoder, feed, rows, self.batch_size)
            targets, centres = distributed.on_main(lambda: self._self_labels(features, placed))
            self.targets.copy_(torch.from_numpy(targets))
        elif self.stage and placed is None:
            u = embed(nn.Sequential(self.encoder, self.projector), feed, sample(rows, self.seed), self.batch_size)
            centres = distributed.on_main(lambda: k_means(u, len(self.centres), self.seed))
        else:
            return
        self.centres.data.copy_(torch.from_numpy(centres))

    def _self_labels(self, features: Matrix, centres: Matrix | None) -> tuple[Ints, Matrix]:
        """Every row's target, and the centres, which the first round places."""
        k, seed = len(self.centres), self.seed + self.stage
        with frozen(self.projector):
            parts = map(torch.from_numpy, in_parts(features))
            u = np.concatenate([self.projector(part.to(self.centres)).cpu().float().numpy() for part in parts])
        if centres is None and self.cluster.pair_groups:
            clusters, centres = paired_clusters(features, u, self.conditions, k, seed)
        else:
            centres = k_means(sample(u, seed), k, seed) if centres is None else centres
            clusters = (u @ unit(centres).T).argmax(axis=1)
        return diffused(clusters, features, self.conditions, k, seed), centres

    def cluster_space(self) -> tuple[nn.Sequential, Matrix | None]:
        return self.projector, self.centres.detach().cpu().numpy() if self.centres.any() else None

    def total(self, contrast: Tensor, pairs: Tensor, batch: Batch, observe: bool) -> tuple[Tensor, Readings]:
        if self.stage == 0:
            return contrast + 0 * self.centres.sum(), {}  # DDP waits for a gradient of every weight
        cluster, conditions = self.cluster, self.conditions[batch.rows]
        # Every rank computes the whole of each term, so DDP's mean leaves it as it is.
        with torch.autocast(pairs.device.type, enabled=False):
            log_p = log_assignments(pairs.transpose(0, 1), self.centres, cluster.temperature)
            if self.is_self_labelling:
                targets = self.targets[torch.from_numpy(batch.rows).to(pairs.device, non_blocking=True)].long()
                misses = F.nll_loss(log_p.flatten(0, 1), targets.repeat(2), ignore_index=-1, reduction="sum")
                return contrast + misses / (2 * len(targets)), {}
            regulariser = REGULARISERS[cluster.regulariser](log_p, conditions).mean()
            # The first views are as good a sample as the second, and this is the costly term.
            divergence = sinkhorn(log_p[0].exp(), conditions) if cluster.sinkhorn_weight or observe else 0 * contrast
        loss = (
            cluster.contrastive_weight * contrast
            + cluster.sinkhorn_weight * divergence
            + cluster.regulariser_weight * regulariser
        )
        if not observe:
            return loss, {}
        confidence, clusters = log_p.detach().flatten(0, 1).max(dim=1)
        shares = clusters.bincount(minlength=len(self.centres)) / len(clusters)
        return loss, {
            "cluster/sinkhorn": divergence.item(),
            f"cluster/{cluster.regulariser}": regulariser.item(),
            "cluster/confidence": confidence.exp().mean().item(),
            "cluster/largest_share": shares.max().item(),
            "cluster/smallest_share": shares.min().item(),
        }
