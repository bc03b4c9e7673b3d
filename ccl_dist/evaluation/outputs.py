"""A run's test rows on disk: predictions.csv for people, and test.safetensors for comparisons and plots."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ccl_dist.data.manifest import Manifest
from ccl_dist.data.tables.categories import Categories
from ccl_dist.evaluation.assessment import Assessment
from ccl_dist.evaluation.intervals import Floats, Ints
from ccl_dist.evaluation.metrics import Scores, score_probabilities
from ccl_dist.evaluation.probes import score
from ccl_dist.models.layers import Matrix
from ccl_dist.runs import RunFolder
from ccl_dist.storage import write_csv

SAMPLE_ROWS = 600


def sample_rows(n: int) -> Ints:
    """The positions whose embeddings are kept for the report."""
    return np.sort(np.random.default_rng(0).permutation(n)[:SAMPLE_ROWS])


@dataclass(frozen=True)
class HeldOut:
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
    def of(cls, assessment: Assessment, manifest: Manifest) -> "HeldOut":
        rows = assessment.test.rows
        sample = sample_rows(len(rows))
        return cls(
            manifest.source_rows[rows],
            manifest.units[rows],
            manifest.groups.take(rows),
            {name: labels.take(rows) for name, labels in manifest.tasks.items()},
            {name: task.probabilities for name, task in assessment.tasks.items()},
            sample,
            assessment.test.x[sample],
            {name: task.unbudgeted for name, task in assessment.tasks.items() if task.unbudgeted is not None},
        )

    @classmethod
    def read(cls, run: RunFolder) -> "HeldOut":
        data, arrays = run.read("data.json"), run.read_arrays("test.safetensors")
        tasks = list(enumerate(data["tasks"].items()))
        return cls(
            arrays["source_rows"],
            arrays["units"],
            Categories(arrays["groups"], tuple(data["groups"])),
            {name: Categories(arrays[f"labels{i}"], tuple(classes)) for i, (name, classes) in tasks},
            {name: arrays[f"probabilities{i}"] for i, (name, _) in tasks},
            arrays["sample"],
            arrays["embeddings"],
            {name: arrays[f"unbudgeted{i}"] for i, (name, _) in tasks if f"unbudgeted{i}" in arrays},
        )

    def write(self, run: RunFolder) -> None:
        arrays: dict[str, Any] = {
            name: getattr(self, name) for name in ("source_rows", "units", "sample", "embeddings")
        }
        arrays["groups"] = self.groups.codes
        for i, name in enumerate(self.labels):
            arrays |= {f"labels{i}": self.labels[name].codes, f"probabilities{i}": self.probabilities[name]}
            arrays |= {f"unbudgeted{i}": self.unbudgeted[name]} if name in self.unbudgeted else {}
        run.write_arrays("test.safetensors", arrays)
        header = ("row", "task", "group", "label", "prediction", "score")
        write_csv(run.path / "predictions.csv", header, self._predictions())

    def scores(self, task: str) -> Scores:
        return score_probabilities(self.labels[task], self.probabilities[task], self.groups, self.units)

    def _predictions(self) -> Iterator[tuple[object, ...]]:
        """Two classes are written as 0 and 1, with the score of 1; more by name, with the winner's score."""
        groups = [*self.groups.names, ""]
        for task, labels in self.labels.items():
            p, binary = self.probabilities[task], len(labels.names) == 2
            classes = [*((0, 1) if binary else labels.names), ""]
            columns = (self.source_rows, self.groups.codes, labels.codes, p.argmax(axis=1), score(p))
            for row, group, label, prediction, chance in zip(*columns, strict=True):
                yield row, task, groups[group], classes[label], classes[prediction], f"{chance:.8g}"
