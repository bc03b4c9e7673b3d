"""The task type that ends in clusters. A task type fits the stages after the encoder, and scores the finished model."""

from dataclasses import dataclass, replace
from typing import cast

import numpy as np
from numpy.typing import NDArray

from ccl_dist.core.arrays import Ints
from ccl_dist.core.config import ClusterConfig
from ccl_dist.core.errors import UserError
from ccl_dist.core.layers import ClusterHead, Layers
from ccl_dist.data.dataset import Dataset, ImageInputs
from ccl_dist.methods.objective import Objective
from ccl_dist.metrics.clustering import cluster_warnings
from ccl_dist.metrics.intervals import as_dicts
from ccl_dist.metrics.leakage import collapse_warnings
from ccl_dist.metrics.rates import MAX_CELLS
from ccl_dist.metrics.scored import CLUSTERING, Assessment, Assignments, Embedded, Embeddings
from ccl_dist.model.heads import Clusters
from ccl_dist.model.model import Model
from ccl_dist.model.stage import Stage
from ccl_dist.nn.encoders import as_layers
from ccl_dist.tables.splits import Split

THUMBNAIL_SIZE = 32
THUMBNAILS = 12  # for each cluster, shared out among the groups
MAX_CLUSTERS_SHOWN = 40


@dataclass
class Clustering:
    """The task type of a run whose model ends in clusters. Building it refuses settings that cannot be scored."""

    data: Dataset
    settings: ClusterConfig
    seed: int
    clusters: Clusters | None = None
    """The clusters of a finished model. They stay as they are, since they depend on no label."""
    shows_images: bool = False
    """Whether the assessment includes thumbnails of each cluster's members."""

    def __post_init__(self) -> None:
        data = self.data
        k = self.settings.k or 0
        if len(data.tasks) > 1:
            raise UserError("Clusters are scored against one label. Name just one in data.label.", code="one-label")
        most_categories = max(len(column.names) for column in (data.groups, *data.tasks.values()))
        if k > len(data.split) // 2 or k * most_categories > MAX_CELLS:
            raise UserError(
                f"cluster.k={k} needs twice as many rows, and at most {MAX_CELLS // k:,} groups or classes. There are "
                f"{len(data.split):,} and {most_categories}. Lower it.",
                code="cluster-count",
            )

    def rows(self) -> dict[Split, Ints]:
        """Return the rows to embed. Clustering has only training rows."""
        return {Split.TRAIN: self.data.rows(Split.TRAIN)}

    def fit(self, embedded: Embeddings, objective: Objective | None) -> list[Stage]:
        """Return the stage that assigns the clusters.

        The clusters lie in the projector's space, unless there is no projector or it must be told the group. They then
        lie in the encoder's. If training has learnt no centres there, k-means finds them.
        """
        space = Layers((), ())  # the layers between the encoder and the centres
        centres = None
        if objective and objective.projector and not objective.group_inputs:
            space = as_layers(objective.projector)
            centres = objective.phases.centres()
        if self.clusters:
            return [self.clusters]
        x = embedded[Split.TRAIN].x
        k = self.settings.k or 0
        return [Clusters(ClusterHead.of(space, centres, x, k, self.settings.temperature, self.seed))]

    def learnt(self, objective: Objective) -> Clusters | None:
        """Return the clusters that training has placed so far, if any. They need no embeddings."""
        if objective.phases.centres() is None:
            return None
        no_rows = Embedded(np.empty(0, np.int64), np.empty((0, 0), np.float32))
        return cast(Clusters, self.fit({Split.TRAIN: no_rows}, objective)[0])

    def assess(self, model: Model, embedded: Embeddings) -> Assessment:
        """Assign every row to a cluster, and score the clusters."""
        head = cast(Clusters, model.last).head
        k = len(head.centres)
        rows, x = embedded[Split.TRAIN]
        clusters, confidence = model.last.answers(x)
        thumbnails = _thumbnails(self.data, clusters, k if self.shows_images else 0)
        scored = self.data.scored_rows(rows, x)
        assigned = Assignments(**vars(scored), k=k, clusters=clusters, confidence=confidence, thumbnails=thumbnails)
        flags = [*collapse_warnings(assigned.embeddings), *cluster_warnings(clusters, k)]
        scores = as_dicts(assigned.metrics()[CLUSTERING])
        scores["counts"] = dict(zip(self.data.groups.names, assigned.counts().T.tolist(), strict=True))
        metrics = {CLUSTERING: scores, "tasks": {}, "validation": {}, "leakage": {}, "flags": flags}
        return Assessment(metrics, replace(assigned, embeddings=head.directions(assigned.embeddings)))


def _thumbnails(data: Dataset, clusters: Ints, k: int) -> NDArray[np.uint8]:
    """Return images [clusters, THUMBNAILS, side, side, 3] of the members of the first `k` clusters.

    `clusters` [rows] holds each row's cluster. The members are random, not the most typical ones, and the groups take
    turns. At most `MAX_CLUSTERS_SHOWN` clusters are shown, and none for a table.
    """
    shown = min(k, MAX_CLUSTERS_SHOWN) if isinstance(data.inputs, ImageInputs) else 0
    thumbnails = np.full((shown, THUMBNAILS, THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3), 255, np.uint8)
    if not isinstance(data.inputs, ImageInputs) or not shown:
        return thumbnails
    shuffled = np.random.default_rng(0).permutation(len(clusters))
    groups = data.groups.codes
    rows = []
    slots = []
    for cluster in range(shown):
        members = shuffled[clusters[shuffled] == cluster]
        turn = np.zeros(len(members), int)  # each member's position among those of its own group
        for group in np.unique(groups[members]):
            in_group = groups[members] == group
            turn[in_group] = np.arange(in_group.sum())
        chosen = members[np.argsort(turn, kind="stable")[:THUMBNAILS]]
        rows += sorted(chosen, key=lambda row: groups[row])
        slots += [(cluster, column) for column in range(len(chosen))]
    for position, pixels in data.inputs.images.take(np.array(rows, int)).decoded(THUMBNAIL_SIZE):
        thumbnails[slots[position]] = pixels
    return thumbnails
