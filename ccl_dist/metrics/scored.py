"""The rows that a run is scored on: as lines of a CSV file for people, and as arrays for comparisons and plots.

A run's answers are its heads' scores for those rows, and its tallies. A tally [n, 2] counts, for each row, the evidence
for and against the embedding in one metric of robustness.py. A baseline is another set of answers for the same rows.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ccl_dist.core.arrays import Arrays, Floats, Ints, Matrix, below, prefixed
from ccl_dist.metrics.classification import Scores, score_probabilities
from ccl_dist.metrics.clustering import score_clusters
from ccl_dist.metrics.intervals import Estimate, as_dicts
from ccl_dist.metrics.probes import Labelled
from ccl_dist.metrics.registry import metrics_of
from ccl_dist.metrics.robustness import share_in_favour
from ccl_dist.tables.categories import MISSING, Categories
from ccl_dist.tables.splits import Split

CLUSTERING = "clustering"
"""The name that stands in place of a task's, among the metrics of a clustering."""
KEPT_EMBEDDINGS = 600  # how many rows' embeddings are stored for plots
BASELINES = {
    "plain_heads": "new head without limits",
    "old_heads": "old head",
    "stored_heads": "stored head",
    "untouched": "untouched",
    "leace": "LEACE, new head",
    "leace_old_heads": "LEACE, old head",
}
"""The other answers that may stand beside a run's own, with their titles. training/evidence.py says what they are."""


@dataclass(frozen=True)
class ScoredRows:
    """What is stored about the scored rows of any run, whatever its model answered."""

    source_rows: Ints
    """[n]: each row's position in the file or the dataset that it came from."""
    ids: Ints
    """[n]: codes that are equal for rows that are resampled together."""
    groups: Categories
    labels: dict[str, Categories]
    """The labels of each task."""
    sample: Ints
    """The positions among these rows whose embeddings are kept."""
    embeddings: Matrix
    """[sample, dim]: the embeddings of those rows."""

    @staticmethod
    def stored_in(arrays: Arrays, summary: dict[str, Any]) -> "ScoredRows":
        """Undo `to_arrays`. The `summary`, which is a run's data.json, has the names of the groups and classes."""
        labels = {}
        for i, (task, classes) in enumerate(summary["tasks"].items()):
            labels[task] = Categories(arrays[f"labels{i}"], tuple(classes))
        return ScoredRows(
            source_rows=arrays["source_rows"],
            ids=arrays["units"],
            groups=Categories(arrays["groups"], tuple(summary["groups"])),
            labels=labels,
            sample=arrays["sample"],
            embeddings=arrays["embeddings"],
        )

    def to_arrays(self) -> Arrays:
        arrays: Arrays = {"source_rows": self.source_rows, "units": self.ids, "groups": self.groups.codes}
        arrays |= {f"labels{i}": labels.codes for i, labels in enumerate(self.labels.values())}
        return arrays | {"sample": self.sample, "embeddings": self.embeddings}


@dataclass(frozen=True)
class HeldOut(ScoredRows):
    """The test rows of a run that has heads, with the heads' answers."""

    arrays_file = "test.safetensors"
    lines_file = "predictions.csv"
    header = ("row", "task", "group", "label", "prediction", "score")

    probabilities: dict[str, Floats]
    """For each task, the head's scores [n, classes], whose highest is the prediction."""
    unconstrained: dict[str, Floats]
    """For each task with fairness limits, the probabilities of a probe without limits. Files call them "unbudgeted"."""
    tallies: dict[str, dict[str, Ints]] = field(default_factory=dict)
    """The tallies of robustness.py, by task and metric."""
    baselines: dict[str, "HeldOut"] = field(default_factory=dict)
    """Other answers for the same rows, by their names in `BASELINES`. Some may answer only some tasks."""

    @classmethod
    def from_arrays(cls, arrays: Arrays, summary: dict[str, Any]) -> "HeldOut":
        rows = ScoredRows.stored_in(arrays, summary)
        held_out = cls(**vars(rows), probabilities={}, unconstrained={})._with_answers(arrays)
        baselines = {}
        for name in BASELINES:
            stored = below(f"{name}/", arrays)  # the arrays whose names start so, without that prefix
            if stored:
                baselines[name] = held_out._with_answers(stored)
        return replace(held_out, baselines=baselines)

    def _with_answers(self, arrays: Arrays) -> "HeldOut":
        """Undo `_answers_as_arrays`: return the same rows with the answers that `arrays` holds."""

        def by_task(name: str) -> dict[str, Any]:
            """Return the arrays of one kind. Each one's name ends in its task's position, as in "probabilities0"."""
            return {task: arrays[f"{name}{i}"] for i, task in enumerate(self.labels) if f"{name}{i}" in arrays}

        tallies: dict[str, dict[str, Ints]] = {}
        for metric in metrics_of("embedding"):
            for task, tally in by_task(metric).items():
                tallies.setdefault(task, {})[metric] = tally
        return replace(self.answered(by_task("probabilities"), tallies), unconstrained=by_task("unbudgeted"))

    def to_arrays(self) -> Arrays:
        arrays = super().to_arrays() | self._answers_as_arrays()
        for name, baseline in self.baselines.items():
            arrays |= prefixed(f"{name}/", baseline._answers_as_arrays())
        return arrays

    def _answers_as_arrays(self) -> Arrays:
        """Name each array by its kind and its task's position, as in "probabilities0"."""
        arrays: Arrays = {}
        for i, task in enumerate(self.labels):
            answers = {"probabilities": self.probabilities.get(task), "unbudgeted": self.unconstrained.get(task)}
            named = {**answers, **self.tallies.get(task, {})}
            arrays |= {f"{name}{i}": values for name, values in named.items() if values is not None}
        return arrays

    def answered(self, probabilities: dict[str, Floats], tallies: dict[str, dict[str, Ints]]) -> "HeldOut":
        """Return the same rows, with these answers alone."""
        return replace(self, probabilities=probabilities, unconstrained={}, tallies=tallies, baselines={})

    def scores(self, task: str, unconstrained: bool = False) -> Scores:
        """Return the metrics of the task's head or, with `unconstrained`, those of its probe without limits."""
        probabilities = (self.unconstrained if unconstrained else self.probabilities)[task]
        return score_probabilities(self.labels[task], probabilities, self.groups, self.ids)

    def robustness(self, task: str) -> dict[str, Estimate]:
        """Return the robustness index and the tied heads' accuracy, as far as the task has their tallies."""
        return {metric: share_in_favour(tally, self.ids) for metric, tally in self.tallies.get(task, {}).items()}

    def metrics(self) -> dict[str, dict[str, Estimate]]:
        return {task: self.scores(task).metrics | self.robustness(task) for task in self.probabilities}

    def baseline_metrics(self) -> dict[str, Any]:
        """Return `baselines` of metrics.json: estimates by baseline, task and metric."""
        by_baseline = {}
        for name, baseline in self.baselines.items():
            by_baseline[name] = {task: as_dicts(metrics) for task, metrics in baseline.metrics().items()}
        return by_baseline

    def lines(self) -> Iterator[tuple[object, ...]]:
        """Yield the lines of predictions.csv, one for each task and row.

        Two classes are written as 0 and 1, with the score of 1. More are written by name, with the winner's score.
        """
        groups = [*self.groups.names, ""]  # MISSING is -1, and so finds the blank
        for task, labels in self.labels.items():
            probabilities = self.probabilities[task]
            is_binary = len(labels.names) == 2
            classes = [0, 1, ""] if is_binary else [*labels.names, ""]
            scores = probabilities[:, 1] if is_binary else probabilities.max(axis=1)
            columns = (self.source_rows, self.groups.codes, labels.codes, probabilities.argmax(axis=1), scores)
            for row, group, label, prediction, score in zip(*columns, strict=True):
                yield row, task, groups[group], classes[label], classes[prediction], f"{score:.8g}"


@dataclass(frozen=True)
class Assignments(ScoredRows):
    """The rows of a clustering, with their clusters.

    They have one label at most, and their embeddings lie in the space in which they were clustered.
    """

    arrays_file = "clusters.safetensors"
    lines_file = "assignments.csv"

    k: int
    """The number of clusters."""
    clusters: Ints
    """[n]: each row's cluster."""
    confidence: Floats
    """[n]: the probability of each row's cluster."""
    thumbnails: NDArray[np.uint8]
    """[clusters, images, side, side, 3]: some images of each cluster. A table has none."""

    @classmethod
    def from_arrays(cls, arrays: Arrays, summary: dict[str, Any]) -> "Assignments":
        rows = ScoredRows.stored_in(arrays, summary)
        return cls(
            **vars(rows),
            k=int(arrays["k"][0]),
            clusters=arrays["clusters"],
            confidence=arrays["confidence"],
            thumbnails=arrays["thumbnails"],
        )

    def to_arrays(self) -> Arrays:
        arrays: Arrays = {"clusters": self.clusters, "confidence": self.confidence, "thumbnails": self.thumbnails}
        return super().to_arrays() | arrays | {"k": np.array([self.k])}

    def metrics(self) -> dict[str, dict[str, Estimate]]:
        labels = next(iter(self.labels.values()), None)
        scores = score_clusters(self.clusters, self.confidence, self.k, groups=self.groups, labels=labels, ids=self.ids)
        return {CLUSTERING: scores}

    def counts(self) -> Ints:
        """Return how many rows of each group each cluster has: [k, groups]."""
        known = self.groups.codes != MISSING
        n_groups = len(self.groups.names)
        flat_index = self.clusters[known] * n_groups + self.groups.codes[known]  # each row's place in [k, groups]
        return np.bincount(flat_index, minlength=self.k * n_groups).reshape(self.k, n_groups)

    @property
    def header(self) -> list[str]:
        return ["row", "group", "cluster", "confidence", *("label" for _ in self.labels)]

    def lines(self) -> Iterator[tuple[object, ...]]:
        """Yield the lines of assignments.csv, one for each row."""
        labels = [_names_of_rows(categories) for categories in self.labels.values()]
        confidence = (f"{value:.8g}" for value in self.confidence)
        return zip(self.source_rows, _names_of_rows(self.groups), self.clusters, confidence, *labels, strict=True)


def _names_of_rows(categories: Categories) -> NDArray[Any]:
    """Return the name [n] of each row's category, which is blank where that is MISSING."""
    return np.array([*categories.names, ""], object)[categories.codes]  # MISSING is -1, and so finds the blank


class Embedded(NamedTuple):
    """Some rows of a dataset, with their embeddings."""

    rows: Ints
    """[n]: the rows' positions in the dataset."""
    x: Matrix
    """[n, dim]: the embeddings."""

    def where(self, mask: Any) -> "Embedded":
        return self if mask.all() else Embedded(self.rows[mask], self.x[mask])

    def known(self, values: Categories) -> "Embedded":
        """Return the rows that have a value in `values`, which covers the whole dataset."""
        return self.where(values.codes[self.rows] != MISSING)

    def with_labels(self, labels: Categories) -> Labelled:
        """Pair the embeddings with their codes in `labels`, which covers the whole dataset."""
        return Labelled(self.x, labels.codes[self.rows])


Embeddings = dict[Split, Embedded]


class Assessment(NamedTuple):
    """The outcome of evaluating a run: its metrics, and the rows that they were measured on."""

    metrics: dict[str, Any]
    """The body of metrics.json."""
    rows: HeldOut | Assignments
