"""From a run's embeddings to its probes, predictions and figures."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ccl_dist.config import Config
from ccl_dist.data.manifest import Manifest
from ccl_dist.data.plan import Stream, generator
from ccl_dist.data.splits import Split
from ccl_dist.data.tables.categories import MISSING, Categories
from ccl_dist.evaluation.intervals import Floats, Ints
from ccl_dist.evaluation.leakage import collapse_flags, leakage
from ccl_dist.evaluation.metrics import Scores, score_predictions
from ccl_dist.evaluation.probes import Labelled, Matrix, Probe, fit_probe


class Embedded(NamedTuple):
    rows: Ints
    """[n]: positions in the manifest."""
    x: Matrix
    """[n, dim]."""

    def where(self, mask: Any) -> "Embedded":
        return self if mask.all() else Embedded(self.rows[mask], self.x[mask])

    def with_labels(self, labels: Categories) -> Labelled:
        return Labelled(self.x, labels.codes[self.rows])


@dataclass(frozen=True)
class TaskResult:
    probe: Probe
    probabilities: Floats
    """[test rows, classes], for rows without a label too."""
    test: Scores
    validation: Scores


@dataclass(frozen=True)
class Assessment:
    test: Embedded
    tasks: dict[str, TaskResult]
    leakage: dict[str, Any]
    flags: list[str]

    def to_dict(self) -> dict[str, Any]:
        return {
            "tasks": {name: task.test.to_dict() for name, task in self.tasks.items()},
            "validation": {name: task.validation.to_dict() for name, task in self.tasks.items()},
            "leakage": self.leakage,
            "flags": self.flags,
        }


def rows_to_embed(manifest: Manifest, config: Config, limit: int) -> dict[Split, Ints]:
    """Every test row, and up to `limit` training and validation rows, those with a usable label first."""
    usable = np.zeros(len(manifest.split), bool)
    for name, labels in manifest.tasks.items():
        usable[manifest.labelled(name, config.eval.label_fraction, config.seed)] = True
        usable |= (manifest.split == Split.VAL) & (labels.codes != MISSING)
    chosen = {Split.TEST: manifest.rows(Split.TEST)}
    for split in (Split.TRAIN, Split.VAL):
        rows = generator(config.seed, Stream.SAMPLE).permutation(manifest.rows(split))
        chosen[split] = np.sort(rows[np.argsort(~usable[rows], kind="stable")[:limit]])
    return chosen


def assess(embedded: dict[Split, Embedded], manifest: Manifest, config: Config) -> Assessment:
    train, val, test = (embedded[split] for split in Split)
    tasks = {}
    for name in manifest.tasks:
        probe = _fit(config.eval.probe, name, train, val, manifest, config)
        probabilities = probe.probabilities(test.x)
        tested = _score(name, test.rows, probabilities, manifest)
        tasks[name] = TaskResult(
            probe, probabilities, tested, _score(name, val.rows, probe.probabilities(val.x), manifest)
        )
    leaks = {}
    if config.eval.leakage:
        groups = manifest.groups
        by_group = train.with_labels(groups), val.with_labels(groups), test.with_labels(groups)
        leaks = leakage(*by_group, groups.names, manifest.units[test.rows])
    return Assessment(test, tasks, {name: each.to_dict() for name, each in leaks.items()}, collapse_flags(test.x))


def quick_readings(train: Embedded, val: Embedded, manifest: Manifest, config: Config) -> dict[str, float]:
    """A linear probe's validation figures, for TensorBoard."""
    readings = {}
    for name in manifest.tasks:
        probe = _fit("linear", name, train, val, manifest, config)
        figures = _score(name, val.rows, probe.probabilities(val.x), manifest).figures
        for metric in ("accuracy", "dp", "eo", "eopp"):
            if (value := figures[metric].value) is not None:
                readings[f"validation/{name}/{metric}"] = value
    return readings


def _fit(kind: str, task: str, train: Embedded, val: Embedded, manifest: Manifest, config: Config) -> Probe:
    labels = manifest.tasks[task]
    train = train.where(np.isin(train.rows, manifest.labelled(task, config.eval.label_fraction, config.seed)))
    val = val.where(labels.codes[val.rows] != MISSING)
    return fit_probe(kind, train.with_labels(labels), val.with_labels(labels), len(labels.names), config.seed)


def _score(task: str, rows: Ints, probabilities: Floats, manifest: Manifest) -> Scores:
    labels, groups = manifest.tasks[task], manifest.groups
    known = labels.codes[rows] != MISSING
    rows, probabilities = rows[known], probabilities[known]
    return score_predictions(
        labels.take(rows),
        probabilities.argmax(axis=1),
        groups.take(rows),
        manifest.units[rows],
        probabilities,
    )
