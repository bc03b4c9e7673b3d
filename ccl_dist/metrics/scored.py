"""The rows that a run is scored on: as lines for people, and as arrays for comparisons and plots."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ccl_dist.core.arrays import Arrays, Floats, Ints, Matrix
from ccl_dist.metrics.classification import Scores, score_probabilities
from ccl_dist.metrics.clustering import score_clusters
from ccl_dist.metrics.intervals import Estimate
from ccl_dist.metrics.probes import Labelled
from ccl_dist.tables.categories import MISSING, Categories
from ccl_dist.tables.dataset import Dataset
from ccl_dist.tables.splits import Split

CLUSTERING = "clustering"
"""Stands for the task, among the metrics of a clustering."""
KEPT_EMBEDDINGS = 600


@dataclass(frozen=True)
class ScoredRows:
    source_rows: Ints
    ids: Ints
    groups: Categories
    labels: dict[str, Categories]
    sample: Ints
    """The positions among these rows whose embeddings are kept."""
    embeddings: Matrix

    @staticmethod
    def columns_of(data: Dataset, rows: Ints, x: Matrix) -> tuple[Ints, Ints, Categories, Any, Ints, Matrix]:
        """The fields above. x [rows, dim]: the embeddings of these `rows` of the dataset."""
        labels = {task: labels.take(rows) for task, labels in data.tasks.items()}
        sample = np.sort(np.random.default_rng(0).permutation(len(rows))[:KEPT_EMBEDDINGS])
        return data.source_rows[rows], data.ids[rows], data.groups.take(rows), labels, sample, x[sample]

    @staticmethod
    def _stored_columns(arrays: Arrays, summary: dict[str, Any]) -> tuple[Ints, Ints, Categories, Any, Ints, Matrix]:
        """`summary`, as in data.json, has the names of groups and classes."""
        groups, tasks = Categories(arrays["groups"], tuple(summary["groups"])), enumerate(summary["tasks"].items())
        labels = {task: Categories(arrays[f"labels{i}"], tuple(classes)) for i, (task, classes) in tasks}
        return arrays["source_rows"], arrays["units"], groups, labels, arrays["sample"], arrays["embeddings"]

    def to_arrays(self) -> Arrays:
        arrays: Arrays = {"source_rows": self.source_rows, "units": self.ids, "groups": self.groups.codes}
        arrays |= {f"labels{i}": labels.codes for i, labels in enumerate(self.labels.values())}
        return arrays | {"sample": self.sample, "embeddings": self.embeddings}


@dataclass(frozen=True)
class HeldOut(ScoredRows):
    arrays_file = "test.safetensors"
    lines_file = "predictions.csv"
    header = ("row", "task", "group", "label", "prediction", "score")

    probabilities: dict[str, Floats]
    unconstrained: dict[str, Floats]
    """For each task with constraints, the plain probe's probabilities."""

    @classmethod
    def from_arrays(cls, arrays: Arrays, summary: dict[str, Any]) -> "HeldOut":
        def by_task(name: str) -> dict[str, Floats]:
            return {task: arrays[f"{name}{i}"] for i, task in enumerate(summary["tasks"]) if f"{name}{i}" in arrays}

        return cls(*cls._stored_columns(arrays, summary), by_task("probabilities"), by_task("unbudgeted"))

    def to_arrays(self) -> Arrays:
        arrays = super().to_arrays()
        for name, by_task in (("probabilities", self.probabilities), ("unbudgeted", self.unconstrained)):
            arrays |= {f"{name}{i}": by_task[task] for i, task in enumerate(self.labels) if task in by_task}
        return arrays

    def scores(self, task: str, unconstrained: bool = False) -> Scores:
        probabilities = (self.unconstrained if unconstrained else self.probabilities)[task]
        return score_probabilities(self.labels[task], probabilities, self.groups, self.ids)

    def metrics(self) -> dict[str, dict[str, Estimate]]:
        return {task: self.scores(task).metrics for task in self.labels}

    def lines(self) -> Iterator[tuple[object, ...]]:
        """Two classes are written as 0 and 1, with the score of 1; more by name, with the winner's score."""
        groups = [*self.groups.names, ""]
        for task, labels in self.labels.items():
            p, is_binary = self.probabilities[task], len(labels.names) == 2
            classes, scores = [*((0, 1) if is_binary else labels.names), ""], p[:, 1] if is_binary else p.max(axis=1)
            columns = (self.source_rows, self.groups.codes, labels.codes, p.argmax(axis=1), scores)
            for row, group, label, prediction, score in zip(*columns, strict=True):
                yield row, task, groups[group], classes[label], classes[prediction], f"{score:.8g}"


@dataclass(frozen=True)
class Assignments(ScoredRows):
    """It has one label at most, and its embeddings lie in the space in which they were clustered."""

    arrays_file = "clusters.safetensors"
    lines_file = "assignments.csv"

    k: int
    clusters: Ints
    confidence: Floats
    thumbnails: NDArray[np.uint8]
    """[clusters, images, side, side, 3]; none for a table."""

    @classmethod
    def from_arrays(cls, arrays: Arrays, summary: dict[str, Any]) -> "Assignments":
        own = int(arrays["k"][0]), arrays["clusters"], arrays["confidence"], arrays["thumbnails"]
        return cls(*cls._stored_columns(arrays, summary), *own)

    def to_arrays(self) -> Arrays:
        own = {name: getattr(self, name) for name in ("clusters", "confidence", "thumbnails")}
        return super().to_arrays() | own | {"k": np.array([self.k])}

    def metrics(self) -> dict[str, dict[str, Estimate]]:
        labels = next(iter(self.labels.values()), None)
        return {CLUSTERING: score_clusters(self.clusters, self.confidence, self.k, self.groups, labels, self.ids)}

    def counts(self) -> Ints:
        """[k, groups]."""
        known, n_groups = self.groups.codes != MISSING, len(self.groups.names)
        cells = self.clusters[known] * n_groups + self.groups.codes[known]
        return np.bincount(cells, minlength=self.k * n_groups).reshape(self.k, n_groups)

    @property
    def header(self) -> list[str]:
        return ["row", "group", "cluster", "confidence", *["label"] * len(self.labels)]

    def lines(self) -> Iterator[tuple[object, ...]]:
        groups, *labels = (np.array([*c.names, ""], object)[c.codes] for c in (self.groups, *self.labels.values()))
        confidence = (f"{value:.8g}" for value in self.confidence)
        return zip(self.source_rows, groups, self.clusters, confidence, *labels, strict=True)


class Embedded(NamedTuple):
    rows: Ints
    """[n]: positions in the dataset."""
    x: Matrix
    """[n, dim]."""

    def where(self, mask: Any) -> "Embedded":
        return self if mask.all() else Embedded(self.rows[mask], self.x[mask])

    def known(self, values: Categories) -> "Embedded":
        return self.where(values.codes[self.rows] != MISSING)

    def with_labels(self, labels: Categories) -> Labelled:
        return Labelled(self.x, labels.codes[self.rows])


Embeddings = dict[Split, Embedded]


class Assessment(NamedTuple):
    metrics: dict[str, Any]
    """The body of metrics.json."""
    rows: HeldOut | Assignments
