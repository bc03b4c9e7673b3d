"""From a run's embeddings to its probes, predictions and figures."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ccl_dist.config import Config
from ccl_dist.data.manifest import Manifest
from ccl_dist.data.plan import Stream, generator
from ccl_dist.data.splits import Split
from ccl_dist.data.tables.categories import MISSING, Categories
from ccl_dist.errors import UserError
from ccl_dist.evaluation.budget import BudgetHead, Rows, fit_budget_head
from ccl_dist.evaluation.erasure import Eraser, fit_eraser
from ccl_dist.evaluation.intervals import Floats, Ints
from ccl_dist.evaluation.leakage import collapse_flags, leakage
from ccl_dist.evaluation.metrics import MAX_CELLS, Scores, refuse_too_many_cells, score_probabilities
from ccl_dist.evaluation.probes import Labelled, Probe, fit_probe
from ccl_dist.models.layers import Matrix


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
    probe: Probe | BudgetHead
    probabilities: Floats
    """[test rows, classes], for rows without a label too."""
    test: Scores
    validation: Scores
    budget: dict[str, Any] | None
    unbudgeted: Floats | None
    """Under a budget, the probabilities that the plain probe would have given."""

    def to_dict(self) -> dict[str, Any]:
        return self.test.to_dict() | ({"budget": self.budget} if self.budget else {})


@dataclass(frozen=True)
class Assessment:
    test: Embedded
    tasks: dict[str, TaskResult]
    leakage: dict[str, Any]
    flags: list[str]
    eraser: Eraser | None

    def to_dict(self) -> dict[str, Any]:
        return {
            "tasks": {name: task.to_dict() for name, task in self.tasks.items()},
            "validation": {name: task.validation.to_dict() for name, task in self.tasks.items()},
            "leakage": self.leakage,
            "flags": self.flags,
        }


def refuse_unassessable(manifest: Manifest, config: Config) -> None:
    """What would otherwise fail only after training."""
    groups = manifest.groups
    if config.clusters:
        if len(manifest.tasks) > 1:
            raise UserError("Clusters are scored against one label. Name just one in data.label.")
        k, widest = config.cluster.k or 0, max(len(each.names) for each in (groups, *manifest.tasks.values()))
        if k > len(manifest.split) // 2 or k * widest > MAX_CELLS:
            raise UserError(
                f"cluster.k={k} needs twice as many rows, and at most {MAX_CELLS // k:,} groups or classes. There are "
                f"{len(manifest.split):,} and {widest}. Lower it."
            )
    if (config.eval.every or config.eval.budget) and not manifest.tasks:
        raise UserError("eval.every, eval.max_dp and eval.max_eo need a label to probe. Set data.label, or unset them.")
    if config.eval.erase and len(groups.keep(manifest.rows(Split.TRAIN)).names) < 2:
        raise UserError("eval.erase needs training rows of two known groups. Fill the attribute in, or unset it.")
    for name, labels in manifest.tasks.items():
        refuse_too_many_cells(groups, labels)
        if not config.eval.budget:
            continue
        if len(labels.names) != 2:
            raise UserError(f"A fairness budget needs two classes, and {name!r} has more. Name one in data.positive.")
        train, val = manifest.labelled(name, config.eval.label_fraction, config.seed), manifest.rows(Split.VAL)
        if any(len(groups.keep(rows[labels.codes[rows] == y]).names) < 2 for rows in (train, val) for y in (0, 1)):
            raise UserError(
                f"A fairness budget needs each class of {name!r} in two groups, among both training and validation "
                "rows. Raise data.val_fraction or eval.label_fraction."
            )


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
    eraser = None
    if config.eval.erase:
        eraser = fit_eraser(*train.where(manifest.groups.codes[train.rows] != MISSING).with_labels(manifest.groups))
        train, val, test = (Embedded(part.rows, eraser(part.x)) for part in (train, val, test))
    tasks = {name: _task(name, train, val, test, manifest, config) for name in manifest.tasks}
    leaks = {}
    if config.eval.leakage:
        groups = manifest.groups
        by_group = train.with_labels(groups), val.with_labels(groups), test.with_labels(groups)
        leaks = leakage(*by_group, groups.names, manifest.units[test.rows])
    leaked = {name: each.to_dict() for name, each in leaks.items()}
    return Assessment(test, tasks, leaked, collapse_flags(test.x), eraser)


def quick_readings(train: Embedded, val: Embedded, manifest: Manifest, config: Config) -> dict[str, float]:
    """A linear probe's validation figures, for TensorBoard."""
    readings = {}
    for name, labels in manifest.tasks.items():
        fit, check = (part.with_labels(labels) for part in _usable(name, manifest, config, train, val))
        probe = fit_probe("linear", fit, check, len(labels.names))
        figures = _score(name, val.rows, probe.probabilities(val.x), manifest).figures
        for metric in ("accuracy", "dp", "eo", "eopp"):
            if (value := figures[metric].value) is not None:
                readings[f"validation/{name}/{metric}"] = value
    return readings


def _task(name: str, train: Embedded, val: Embedded, test: Embedded, manifest: Manifest, config: Config) -> TaskResult:
    labels, groups = manifest.tasks[name], manifest.groups
    usable = _usable(name, manifest, config, train, val, test)
    fit, check = (part.with_labels(labels) for part in usable[:2])
    probe = fit_probe(config.eval.probe, fit, check, len(labels.names), config.seed)
    plain = probe.balanced(fit.y) if config.eval.balanced else probe
    head: Probe | BudgetHead = plain
    budget = unbudgeted = None
    if config.eval.budget:
        parts = [Rows(part.x, labels.codes[part.rows], groups.codes[part.rows]) for part in usable]
        head, budget = fit_budget_head(probe, parts, len(groups.names), config.eval, config.seed)
        free = _score(name, test.rows, unbudgeted := plain.probabilities(test.x), manifest).figures
        budget["without"] = {metric: estimate.to_dict() for metric, estimate in free.items()}
    on_test, on_val = head.probabilities(test.x), head.probabilities(val.x)
    tested, validated = _score(name, test.rows, on_test, manifest), _score(name, val.rows, on_val, manifest)
    return TaskResult(head, on_test, tested, validated, budget, unbudgeted)


def _usable(task: str, manifest: Manifest, config: Config, train: Embedded, *held_out: Embedded) -> list[Embedded]:
    """Of each part, the rows whose label may be used."""
    allowed = np.isin(train.rows, manifest.labelled(task, config.eval.label_fraction, config.seed))
    return [train.where(allowed), *(part.where(manifest.tasks[task].codes[part.rows] != MISSING) for part in held_out)]


def _score(task: str, rows: Ints, probabilities: Floats, manifest: Manifest) -> Scores:
    labels, groups = manifest.tasks[task], manifest.groups
    return score_probabilities(labels.take(rows), probabilities, groups.take(rows), manifest.units[rows])
