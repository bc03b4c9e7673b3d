"""A model's test rows: as lines for people, and as arrays for comparisons and plots."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ccl_dist.data.manifest import Manifest
from ccl_dist.data.tables.categories import Categories
from ccl_dist.evaluation.intervals import Estimate, Floats, Ints
from ccl_dist.evaluation.metrics import Scores, score_probabilities
from ccl_dist.evaluation.probes import score
from ccl_dist.models.layers import Matrix

SAMPLE_ROWS = 600


def sample_rows(n: int) -> Ints:
    """The positions whose embeddings are kept for the report."""
    return np.sort(np.random.default_rng(0).permutation(n)[:SAMPLE_ROWS])


@dataclass(frozen=True)
class HeldOut:
    arrays_file = "test.safetensors"
    lines_file = "predictions.csv"
    header = ("row", "task", "group", "label", "prediction", "score")

    source_rows: Ints
    units: Ints
    groups: Categories
    labels: dict[str, Categories]
    probabilities: dict[str, Floats]
    sample: Ints
    """The positions among these rows whose embeddings are kept."""
    embeddings: Matrix
    unbudgeted: dict[str, Floats]
    """For each task with a budget, the plain probe's probabilities."""

    @classmethod
    def of(
        cls, data: Manifest, rows: Ints, x: Matrix, probabilities: dict[str, Floats], unbudgeted: dict[str, Floats]
    ) -> "HeldOut":
        """x [rows, dim]: the embeddings of these `rows` of the manifest."""
        labels, sample = {task: labels.take(rows) for task, labels in data.tasks.items()}, sample_rows(len(rows))
        known = data.source_rows[rows], data.units[rows], data.groups.take(rows), labels
        return cls(*known, probabilities, sample, x[sample], unbudgeted)

    @classmethod
    def from_arrays(cls, arrays: dict[str, Any], summary: dict[str, Any]) -> "HeldOut":
        """`summary`, as in data.json, has the names of groups and classes."""
        tasks = list(enumerate(summary["tasks"].items()))
        return cls(
            arrays["source_rows"],
            arrays["units"],
            Categories(arrays["groups"], tuple(summary["groups"])),
            {name: Categories(arrays[f"labels{i}"], tuple(classes)) for i, (name, classes) in tasks},
            {name: arrays[f"probabilities{i}"] for i, (name, _) in tasks},
            arrays["sample"],
            arrays["embeddings"],
            {name: arrays[f"unbudgeted{i}"] for i, (name, _) in tasks if f"unbudgeted{i}" in arrays},
        )

    def to_arrays(self) -> dict[str, Any]:
        arrays = {name: getattr(self, name) for name in ("source_rows", "units", "sample", "embeddings")}
        arrays["groups"] = self.groups.codes
        for i, name in enumerate(self.labels):
            arrays |= {f"labels{i}": self.labels[name].codes, f"probabilities{i}": self.probabilities[name]}
            arrays |= {f"unbudgeted{i}": self.unbudgeted[name]} if name in self.unbudgeted else {}
        return arrays

    def figures(self) -> dict[str, dict[str, Estimate]]:
        return {task: self.scores(task).figures for task in self.labels}

    def scores(self, task: str) -> Scores:
        return score_probabilities(self.labels[task], self.probabilities[task], self.groups, self.units)

    def without_budget(self, task: str) -> dict[str, Estimate]:
        """The plain probe's figures. Empty if its probabilities were not stored."""
        if task not in self.unbudgeted:
            return {}
        return score_probabilities(self.labels[task], self.unbudgeted[task], self.groups, self.units).figures

    def lines(self) -> Iterator[tuple[object, ...]]:
        """Two classes are written as 0 and 1, with the score of 1; more by name, with the winner's score."""
        groups = [*self.groups.names, ""]
        for task, labels in self.labels.items():
            p, binary = self.probabilities[task], len(labels.names) == 2
            classes = [*((0, 1) if binary else labels.names), ""]
            columns = (self.source_rows, self.groups.codes, labels.codes, p.argmax(axis=1), score(p))
            for row, group, label, prediction, chance in zip(*columns, strict=True):
                yield row, task, groups[group], classes[label], classes[prediction], f"{chance:.8g}"
