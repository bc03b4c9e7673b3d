"""A clustering's rows: as lines for people, and as arrays for comparisons and plots."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ccl_dist.data.images import Pixels
from ccl_dist.data.inputs import ImageInputs
from ccl_dist.data.manifest import Manifest
from ccl_dist.data.tables.categories import MISSING, Categories
from ccl_dist.evaluation.cluster_scores import score_clusters
from ccl_dist.evaluation.intervals import Estimate, Floats, Ints
from ccl_dist.evaluation.outputs import sample_rows
from ccl_dist.models.clusters import ClusterHead
from ccl_dist.models.layers import Matrix

CLUSTERING = "clustering"
"""Stands for the task, among the figures of a clustering."""
THUMBNAIL_SIZE = 32
THUMBNAILS = 12  # for each cluster, shared out among the groups
MAX_CLUSTERS_SHOWN = 40
_ARRAYS = ("source_rows", "units", "clusters", "confidence", "sample", "embeddings", "thumbnails")


@dataclass(frozen=True)
class Assignments:
    arrays_file = "clusters.safetensors"
    lines_file = "assignments.csv"

    source_rows: Ints
    units: Ints
    groups: Categories
    labels: dict[str, Categories]
    """The one label that the clusters are scored against, if there is one."""
    k: int
    clusters: Ints
    confidence: Floats
    sample: Ints
    """The positions among these rows whose embeddings are kept."""
    embeddings: Matrix
    """In the space in which they were clustered."""
    thumbnails: Pixels
    """[clusters, THUMBNAILS, side, side, 3]; none for a table."""

    @classmethod
    def of(cls, head: ClusterHead, x: Matrix, manifest: Manifest) -> "Assignments":
        """x [rows, dim]: the embeddings of all the manifest's rows."""
        p, sample = head.probabilities(x), sample_rows(len(x))
        k, clusters = p.shape[1], p.argmax(axis=1)
        rows = (manifest.source_rows, manifest.units, manifest.groups, manifest.tasks)
        thumbnails = _thumbnails(manifest, clusters, k)
        return cls(*rows, k, clusters, p.max(axis=1), sample, head.directions(x[sample]), thumbnails)

    @classmethod
    def from_arrays(cls, arrays: dict[str, Any], summary: dict[str, Any]) -> "Assignments":
        """`summary`, as in data.json, has the names of groups and classes."""
        return cls(
            groups=Categories(arrays["groups"], tuple(summary["groups"])),
            labels={name: Categories(arrays["labels0"], tuple(classes)) for name, classes in summary["tasks"].items()},
            k=int(arrays["k"][0]),
            **{name: arrays[name] for name in _ARRAYS},
        )

    def to_arrays(self) -> dict[str, Any]:
        arrays: dict[str, Any] = {name: getattr(self, name) for name in _ARRAYS}
        arrays |= {"groups": self.groups.codes, "k": np.array([self.k])}
        return arrays | {f"labels{i}": labels.codes for i, labels in enumerate(self.labels.values())}

    @property
    def header(self) -> list[str]:
        return ["row", "group", "cluster", "confidence", *["label"] * len(self.labels)]

    def figures(self) -> dict[str, dict[str, Estimate]]:
        return {CLUSTERING: self.scores()}

    def scores(self) -> dict[str, Estimate]:
        labels = next(iter(self.labels.values()), None)
        return score_clusters(self.clusters, self.confidence, self.k, self.groups, labels, self.units)

    def counts(self) -> Ints:
        """[k, groups]."""
        known, n_groups = self.groups.codes != MISSING, len(self.groups.names)
        cells = self.clusters[known] * n_groups + self.groups.codes[known]
        return np.bincount(cells, minlength=self.k * n_groups).reshape(self.k, n_groups)

    def lines(self) -> Iterator[tuple[object, ...]]:
        groups, *labels = (np.array([*c.names, ""], object)[c.codes] for c in (self.groups, *self.labels.values()))
        confidence = (f"{value:.8g}" for value in self.confidence)
        return zip(self.source_rows, groups, self.clusters, confidence, *labels, strict=True)


def _thumbnails(manifest: Manifest, clusters: Ints, k: int) -> Pixels:
    """Random members, not the most typical ones, with the groups taking turns."""
    shown = min(k, MAX_CLUSTERS_SHOWN) if isinstance(manifest.inputs, ImageInputs) else 0
    sheet = np.full((shown, THUMBNAILS, THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3), 255, np.uint8)
    if not isinstance(manifest.inputs, ImageInputs):
        return sheet
    shuffled, groups = np.random.default_rng(0).permutation(len(clusters)), manifest.groups.codes
    slots, rows = [], []
    for cluster in range(shown):
        members = shuffled[clusters[shuffled] == cluster]
        turn = np.zeros(len(members), int)
        for group in np.unique(groups[members]):
            turn[groups[members] == group] = np.arange((groups[members] == group).sum())
        chosen = members[np.argsort(turn, kind="stable")[:THUMBNAILS]]
        rows += sorted(chosen, key=lambda row: groups[row])
        slots += [(cluster, column) for column in range(len(chosen))]
    for position, pixels in manifest.inputs.images.take(np.array(rows, int)).decoded(THUMBNAIL_SIZE):
        sheet[slots[position]] = pixels
    return sheet
