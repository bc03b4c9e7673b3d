"""The task type that ends in a head for each label: a plain probe, or one within fairness constraints.

A task type fits the stages after the encoder, and scores the finished model. A "plain" probe is under no limit. A
"tally" [n, 2] counts how often each row spoke for the embedding and how often against: see metrics/robustness.py.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ccl_dist.core.arrays import Ints
from ccl_dist.core.config import EvalConfig
from ccl_dist.core.errors import UserError
from ccl_dist.core.layers import fit_eraser
from ccl_dist.core.seeds import Stream, generator
from ccl_dist.data.dataset import Dataset, TableInputs
from ccl_dist.methods.objective import Objective
from ccl_dist.metrics.intervals import Bootstrap, Estimate, as_dicts
from ccl_dist.metrics.leakage import collapse_warnings, leakage
from ccl_dist.metrics.rates import auc, refuse_too_many_cells
from ccl_dist.metrics.registry import HEADLINE
from ccl_dist.metrics.regressors import Measured, leakage_r2, r_squared, regress
from ccl_dist.metrics.robustness import neighbour_tally, share_in_favour
from ccl_dist.metrics.scored import Assessment, Embedded, Embeddings, HeldOut
from ccl_dist.model.heads import EraserStage, Heads
from ccl_dist.model.model import Model
from ccl_dist.model.stage import Stage, Transform
from ccl_dist.tables.categories import MISSING
from ccl_dist.tables.splits import Split
from ccl_dist.training.quantising import MAX_IMAGES, Quantising, most_rows
from ccl_dist.training.task import MIN_PROBE_ROWS, Task

CURVES = (*HEADLINE, "auc", "worst_group_accuracy")
"""The metrics that are followed during training."""


@dataclass
class Probing:
    """The task type of a run whose model ends in a head for each label. Building it refuses impossible settings."""

    data: Dataset
    settings: EvalConfig
    seed: int
    is_trained: bool
    """Whether the encoder was fitted to the training rows, by this run or by one that its weights come from."""
    quantising: Quantising | None = None
    """What chooses the embedding's width and codes, if they are still to be chosen."""
    sized: Sequence[Transform] = ()
    """The width and the codes of a finished model. They stay as they are, and with them their certificate."""

    def __post_init__(self) -> None:
        data = self.data
        settings = self.settings
        if settings.limits and not data.tasks:
            raise UserError("Fairness limits need a label to probe. Set data.label, or unset them.", code="no-label")
        if settings.erase and len(data.groups.keep(data.rows(Split.TRAIN)).names) < 2:
            raise UserError(
                "eval.erase needs training rows of two known groups. Fill the attribute in, or unset it.",
                code="one-group",
            )
        if settings.limits and len(data.groups.names) < 2:
            raise UserError("Fairness limits need groups. Set data.sensitive.", code="no-attribute")
        for labels in data.tasks.values():
            refuse_too_many_cells(data.groups, labels)
        groups_were_seen = self.is_trained or settings.erase
        self.tasks = [Task(name, data, settings, self.seed, groups_were_seen) for name in data.tasks]

    def rows(self, limit: int | None = None) -> dict[Split, Ints]:
        """Return the rows to embed: the test rows, and up to `limit` training and validation rows each.

        Rows with a usable label are taken first. Under fairness limits, or with codes to choose, the sample is random
        instead, since the rows with a label may not be like the others.
        """
        data = self.data
        usable = np.zeros(len(data.split), bool)
        if not self.settings.limits and not self.quantising:
            for task in self.tasks:
                usable |= task.labels.codes != MISSING
        chosen = {Split.TEST: self._test_rows()}
        for split in (Split.TRAIN, Split.VAL):
            rows = generator(self.seed, Stream.SAMPLE).permutation(data.rows(split))
            usable_first = rows[np.argsort(~usable[rows], kind="stable")]
            chosen[split] = np.sort(usable_first[: limit or self.max_rows])
        return chosen

    @property
    def max_rows(self) -> int:
        return most_rows(self.data, self.settings)

    def _test_rows(self) -> Ints:
        """Return all test rows of a table, or a sample of the test images that is the same for any seed.

        Images are sampled because the GPUs stand idle while they are scored.
        """
        rows = self.data.rows(Split.TEST)
        if isinstance(self.data.inputs, TableInputs):
            return rows
        return np.sort(np.random.default_rng(0).permutation(rows)[: max(MAX_IMAGES, self.max_rows)])

    def fit(self, embedded: Embeddings, objective: Objective | None) -> list[Stage]:
        """Fit the stages after the encoder, in order: any width and codes, any eraser, and the heads."""
        train = embedded[Split.TRAIN]
        val = embedded[Split.VAL]
        groups = self.data.groups
        stages = self.quantising.fit(train, val) if self.quantising else list(self.sized)
        for stage in stages:
            train, val = (Embedded(part.rows, stage(part.x)) for part in (train, val))
        if self.settings.erase:
            x, group_numbers = train.known(groups).with_labels(groups)
            eraser = EraserStage(fit_eraser(x, group_numbers))
            stages.append(eraser)
            train, val = (Embedded(part.rows, eraser(part.x)) for part in (train, val))
        heads = {task.name: task.fit(train, val) for task in self.tasks}
        return [*stages, Heads({task.name: task.labels.names for task in self.tasks}, heads)]

    def curves(self, train: Embedded, val: Embedded) -> dict[str, float]:
        """Return the validation metrics of plain probes on the encoder's output, and a linear attacker's leakage.

        These are the curves that are logged during training, from a sample of the rows.

        Codes and limits are left out: their searches take long, and a sample has too few rows for them.
        """
        estimates = {f"leakage/{name}": value for name, value in _linear_leakage(self.data, train, val).items()}
        tallies = self.tallies(val)
        for task in self.tasks:
            if not task.can_learn(train, val):  # a sample may lack a rare class
                continue
            scores = task.score(val.rows, task.fit_plain(train, val).probabilities(val.x))
            of_task = {name: scores.metrics[name] for name in CURVES} | self._shares(tallies, task.name, val)
            for group, accuracy in zip(self.data.groups.names, scores.rates.by_group["accuracy"].value, strict=False):
                of_task[f"group_accuracy/{group}"] = Estimate(None if np.isnan(accuracy[0]) else accuracy[0])
            estimates |= {f"{task.name}/{name}": estimate for name, estimate in of_task.items()}
        return {
            f"validation/{name}": float(estimate.value)
            for name, estimate in estimates.items()
            if estimate.value is not None
        }

    def tallies(self, part: Embedded) -> dict[str, dict[str, Ints]]:
        """Return each task's tally of these rows for the robustness index. Without two groups there are none."""
        data = self.data
        rows = part.rows
        if len(data.groups.names) < 2:
            return {}
        groups = data.groups.codes[rows]
        ids = data.ids[rows]  # one person's rows have one id, and do not count as each other's neighbours
        return {
            task: {"robustness_index": neighbour_tally(part.x, labels.codes[rows], groups, ids)}
            for task, labels in data.tasks.items()
        }

    def _shares(self, tallies: dict[str, dict[str, Ints]], task: str, part: Embedded) -> dict[str, Estimate]:
        """Return each metric's share in favour of the embedding, from one task's tallies of the rows `part`."""
        ids = self.data.ids[part.rows]  # one person's rows have one id, and are resampled together
        return {metric: share_in_favour(tally, ids) for metric, tally in tallies.get(task, {}).items()}

    def assess(self, model: Model, embedded: Embeddings) -> Assessment:
        """Score the fitted heads on the test and validation rows, and let the attackers try the embeddings."""
        train, val, test = (Embedded(embedded[split].rows, model.after_encoder(embedded[split].x)) for split in Split)
        scores = {task.name: task.head.answer(test.x)[0] for task in self.tasks}
        plain = {task.name: task.plain.probabilities(test.x) for task in self.tasks if task.solution}
        scored = self.data.scored_rows(test.rows, test.x)
        held_out = HeldOut(**vars(scored), probabilities=scores, unconstrained=plain, tallies=self.tallies(test))
        tallies = self.tallies(val)
        validation = {}
        for task in self.tasks:
            of_head = task.score(val.rows, task.validation_scores).to_dict()
            validation[task.name] = of_head | as_dicts(self._shares(tallies, task.name, val))
        metrics = {
            "tasks": {task.name: task.assess(model, test) for task in self.tasks},
            "validation": validation,
            "leakage": measure_leakage(self.data, train, val, test) if self.settings.leakage else {},
            "flags": collapse_warnings(test.x),
        }
        if model.certificate:
            metrics["certificate"] = model.certificate.to_dict()
        return Assessment(metrics, held_out)


def _linear_leakage(data: Dataset, train: Embedded, val: Embedded) -> dict[str, Estimate]:
    """Return how well least squares, which takes no time, recovers the attribute of the validation rows.

    That is an AUC, or for a continuous attribute the R2 of its best recovered column. Too few rows give nothing.
    """
    train = train.known(data.groups)
    val = val.known(data.groups)
    groups = data.groups.keep(val.rows)
    if len(groups.names) < 2 or len(train.rows) < MIN_PROBE_ROWS:
        return {}
    bootstrap = Bootstrap(data.ids[val.rows])
    values = data.sensitive_values
    if values is None:
        present = np.unique(data.groups.codes[val.rows])
        one_hot = (data.groups.codes[train.rows, None] == present).astype(np.float32)
        guesses = regress("linear", Measured(train.x, one_hot), val.x)
        return {"linear_auc": auc(groups, guesses, bootstrap)}
    guesses = regress("linear", Measured(train.x, values[train.rows]), val.x)
    by_column = r_squared(values[val.rows], guesses, bootstrap)
    return {"linear_r2": max(by_column, key=lambda estimate: estimate.value or 0)}


def measure_leakage(data: Dataset, train: Embedded, val: Embedded, test: Embedded) -> dict[str, Any]:
    """Return each attacker's score on the test rows, as in metrics.json: an AUC, or R2 for a continuous attribute."""
    values = data.sensitive_values
    if values is not None:
        of_train, of_val, of_test = (Measured(part.x, values[part.rows]) for part in (train, val, test))
        return as_dicts(leakage_r2(of_train, of_val, of_test, data.ids[test.rows]))
    if len(data.groups.names) < 2:
        return {}
    train_groups, val_groups, test_groups = (part.with_labels(data.groups) for part in (train, val, test))
    return as_dicts(leakage(train_groups, val_groups, test_groups, data.groups.names, data.ids[test.rows]))
