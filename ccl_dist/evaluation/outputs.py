"""A run's test rows on disk: predictions.csv for people, and test.safetensors for comparisons and plots."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from ccl_dist.data.manifest import Manifest
from ccl_dist.data.tables.categories import MISSING, Categories
from ccl_dist.errors import UserError
from ccl_dist.evaluation.assessment import Assessment
from ccl_dist.evaluation.intervals import Floats, Ints
from ccl_dist.evaluation.metrics import Scores, score_predictions
from ccl_dist.evaluation.probes import Matrix
from ccl_dist.runs import RunFolder
from ccl_dist.storage import write_bytes, write_csv

SAMPLE_ROWS = 600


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

    @classmethod
    def of(cls, assessment: Assessment, manifest: Manifest) -> "HeldOut":
        rows = assessment.test.rows
        sample = np.sort(np.random.default_rng(0).permutation(len(rows))[:SAMPLE_ROWS])
        return cls(
            manifest.source_rows[rows],
            manifest.units[rows],
            manifest.groups.take(rows),
            {name: labels.take(rows) for name, labels in manifest.tasks.items()},
            {name: task.probabilities for name, task in assessment.tasks.items()},
            sample,
            assessment.test.x[sample],
        )

    @classmethod
    def read(cls, run: RunFolder) -> "HeldOut":
        data, path = run.read("data.json"), run.path / "test.safetensors"
        try:
            arrays = load_file(path)
        except (SafetensorError, OSError) as error:
            raise UserError(f"{path} is missing or damaged. Delete metrics.json and run the command again.") from error
        tasks = list(enumerate(data["tasks"].items()))
        return cls(
            arrays["source_rows"],
            arrays["units"],
            Categories(arrays["groups"], tuple(data["groups"])),
            {name: Categories(arrays[f"labels{i}"], tuple(classes)) for i, (name, classes) in tasks},
            {name: arrays[f"probabilities{i}"] for i, (name, _) in tasks},
            arrays["sample"],
            arrays["embeddings"],
        )

    def write(self, run: RunFolder) -> None:
        arrays: dict[str, Any] = {
            name: getattr(self, name) for name in ("source_rows", "units", "sample", "embeddings")
        }
        arrays["groups"] = self.groups.codes
        for i, name in enumerate(self.labels):
            arrays |= {f"labels{i}": self.labels[name].codes, f"probabilities{i}": self.probabilities[name]}
        write_bytes(run.path / "test.safetensors", save(arrays))
        header = ("row", "task", "group", "label", "prediction", "score")
        write_csv(run.path / "predictions.csv", header, self._predictions())

    def scores(self, task: str) -> Scores:
        known = self.labels[task].codes != MISSING
        p = self.probabilities[task][known]
        return score_predictions(
            self.labels[task].take(known), p.argmax(axis=1), self.groups.take(known), self.units[known], p
        )

    def _predictions(self) -> Iterator[tuple[object, ...]]:
        """Two classes are written as 0 and 1, with the score of 1; more by name, with the winner's score."""
        groups = [*self.groups.names, ""]
        for task, labels in self.labels.items():
            p, binary = self.probabilities[task], len(labels.names) == 2
            classes = [*((0, 1) if binary else labels.names), ""]
            columns = (
                self.source_rows,
                self.groups.codes,
                labels.codes,
                p.argmax(axis=1),
                p[:, 1] if binary else p.max(axis=1),
            )
            for row, group, label, prediction, chance in zip(*columns, strict=True):
                yield row, task, groups[group], classes[label], classes[prediction], f"{chance:.8g}"
