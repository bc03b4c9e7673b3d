"""The task type that ends in a head for each label: a plain probe, or one within fairness constraints."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from ccl_dist.constraints.bounds import Annotations, Constraints, is_within
from ccl_dist.constraints.favourable import favourable_class
from ccl_dist.constraints.holdout import hold_out, refuse_hopeless
from ccl_dist.constraints.proxies import proxy_effects
from ccl_dist.constraints.solver import Solution, fit_within
from ccl_dist.core.arrays import Floats, Ints, Matrix
from ccl_dist.core.config import EvalConfig
from ccl_dist.core.errors import UserError, warning
from ccl_dist.core.layers import fit_eraser
from ccl_dist.core.seeds import Stream, generator
from ccl_dist.data.dataset import Dataset, TableInputs
from ccl_dist.methods.objective import Objective
from ccl_dist.metrics.classification import Scores, score_probabilities
from ccl_dist.metrics.comparison import difference
from ccl_dist.metrics.intervals import Bootstrap, Estimate, as_dicts
from ccl_dist.metrics.leakage import collapse_warnings, leakage
from ccl_dist.metrics.probes import Labelled, Neighbours, Probe, equal_weights, fit_probe, probe_of_shares
from ccl_dist.metrics.rates import auc, refuse_too_many_cells
from ccl_dist.metrics.registry import HEADLINE
from ccl_dist.metrics.regressors import Measured, leakage_r2, r_squared, regress
from ccl_dist.metrics.robustness import neighbour_tally, share_in_favour
from ccl_dist.metrics.scored import Assessment, Embedded, Embeddings, HeldOut
from ccl_dist.model.heads import EraserStage, Head, Heads
from ccl_dist.model.model import Model
from ccl_dist.model.stage import Stage, Transform
from ccl_dist.tables.categories import MISSING, Categories
from ccl_dist.tables.checks import remedy_for_copies
from ccl_dist.tables.splits import Split
from ccl_dist.tables.table import readings_of
from ccl_dist.training.quantising import MAX_IMAGES, Quantising, most_rows, refuse_unfit_to_certify

MIN_PROBE_ROWS = 12
PROXY_ROWS = 4000
CURVES = (*HEADLINE, "auc", "worst_group_accuracy")


@dataclass
class Probing:
    data: Dataset
    settings: EvalConfig
    seed: int
    is_trained: bool
    quantising: Quantising | None = None
    sized: Sequence[Transform] = ()
    """The width and the codes of a finished model. They stay as they are, and with them their certificate."""

    def __post_init__(self) -> None:
        data, settings = self.data, self.settings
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
        self.tasks = [Task(name, data, settings, self.seed, self.is_trained or settings.erase) for name in data.tasks]

    def rows(self, limit: int | None = None) -> dict[Split, Ints]:
        """The test rows, and up to `limit` training and validation rows, those with a usable label first.

        Limits get a random sample instead, since the rows with a label may not be like the others.
        """
        data = self.data
        usable = np.zeros(len(data.split), bool)
        for task in () if self.settings.limits or self.quantising else self.tasks:
            usable |= task.labels.codes != MISSING
        chosen = {Split.TEST: self._test_rows()}
        for split in (Split.TRAIN, Split.VAL):
            rows = generator(self.seed, Stream.SAMPLE).permutation(data.rows(split))
            chosen[split] = np.sort(rows[np.argsort(~usable[rows], kind="stable")[: limit or self.max_rows]])
        return chosen

    @property
    def max_rows(self) -> int:
        return most_rows(self.data, self.settings)

    def _test_rows(self) -> Ints:
        """All of a table's. Images are sampled, since GPUs stand idle while they are scored, and alike for any seed."""
        rows = self.data.rows(Split.TEST)
        if isinstance(self.data.inputs, TableInputs):
            return rows
        return np.sort(np.random.default_rng(0).permutation(rows)[: max(MAX_IMAGES, self.max_rows)])

    def fit(self, embedded: Embeddings, objective: Objective | None) -> list[Stage]:
        train, val, groups = embedded[Split.TRAIN], embedded[Split.VAL], self.data.groups
        stages = self.quantising.fit(train, val) if self.quantising else list(self.sized)
        for stage in stages:
            train, val = (Embedded(part.rows, stage(part.x)) for part in (train, val))
        if self.settings.erase:
            stages.append(eraser := EraserStage(fit_eraser(*train.known(groups).with_labels(groups))))
            train, val = (Embedded(part.rows, eraser(part.x)) for part in (train, val))
        heads = {task.name: task.fit(train, val) for task in self.tasks}
        return [*stages, Heads({task.name: task.labels.names for task in self.tasks}, heads)]

    def curves(self, train: Embedded, val: Embedded) -> dict[str, float]:
        """The validation metrics of plain probes on the encoder's output, and a linear attacker's leakage.

        Codes and limits are left out: their searches take long, and a sample has too few rows for them.
        """
        found = {f"leakage/{name}": each for name, each in _linear_leakage(self.data, train, val).items()}
        tallies = self.tallies(val)
        for task in self.tasks:
            if not task.can_learn(train, val):  # a sample may lack a rare class
                continue
            scores = task.score(val.rows, task.fit_plain(train, val).probabilities(val.x))
            found |= {f"{task.name}/{name}": scores.metrics[name] for name in CURVES}
            found |= {f"{task.name}/{name}": each for name, each in self._shares(tallies, task.name, val).items()}
            for group, accuracy in zip(self.data.groups.names, scores.rates.by_group["accuracy"].value, strict=False):
                found[f"{task.name}/group_accuracy/{group}"] = Estimate(None if np.isnan(accuracy[0]) else accuracy[0])
        return {f"validation/{name}": float(each.value) for name, each in found.items() if each.value is not None}

    def tallies(self, part: Embedded) -> dict[str, dict[str, Ints]]:
        """By task, the tally of these rows for the robustness index. Without two groups there is none."""
        data, rows = self.data, part.rows
        if len(data.groups.names) < 2:
            return {}
        groups, ids = data.groups.codes[rows], data.ids[rows]
        return {
            task: {"robustness_index": neighbour_tally(part.x, labels.codes[rows], groups, ids)}
            for task, labels in data.tasks.items()
        }

    def _shares(self, tallies: dict[str, dict[str, Ints]], task: str, part: Embedded) -> dict[str, Estimate]:
        ids = self.data.ids[part.rows]
        return {metric: share_in_favour(tally, ids) for metric, tally in tallies.get(task, {}).items()}

    def assess(self, model: Model, embedded: Embeddings) -> Assessment:
        train, val, test = (Embedded(embedded[each].rows, model.after_encoder(embedded[each].x)) for each in Split)
        scores = {task.name: task.head.answer(test.x)[0] for task in self.tasks}
        plain = {task.name: task.plain.probabilities(test.x) for task in self.tasks if task.solution}
        scored = self.data.scored_rows(test.rows, test.x)
        held_out = HeldOut(**vars(scored), probabilities=scores, unconstrained=plain, tallies=self.tallies(test))
        validation, tallies = {}, self.tallies(val)
        for task in self.tasks:
            of_head = task.score(val.rows, task.validation_scores).to_dict()
            validation[task.name] = of_head | as_dicts(self._shares(tallies, task.name, val))
        metrics = {
            "tasks": {task.name: task.assess(model, test) for task in self.tasks},
            "validation": validation,
            "leakage": measure_leakage(self.data, train, val, test) if self.settings.leakage else {},
            "flags": collapse_warnings(test.x),
        }
        metrics |= {"certificate": model.certificate.to_dict()} if model.certificate else {}
        return Assessment(metrics, held_out)


def _linear_leakage(data: Dataset, train: Embedded, val: Embedded) -> dict[str, Estimate]:
    """By least squares, which takes no time."""
    train, val = train.known(data.groups), val.known(data.groups)
    groups, values = data.groups.keep(val.rows), data.sensitive_values
    if len(groups.names) < 2 or len(train.rows) < MIN_PROBE_ROWS:
        return {}
    present, bootstrap = np.unique(data.groups.codes[val.rows]), Bootstrap(data.ids[val.rows])
    targets = (
        (data.groups.codes[train.rows, None] == present).astype(np.float32) if values is None else values[train.rows]
    )
    guesses = regress("linear", Measured(train.x, targets), val.x)
    if values is None:
        return {"linear_auc": auc(groups, guesses, bootstrap)}
    return {"linear_r2": max(r_squared(values[val.rows], guesses, bootstrap), key=lambda each: each.value or 0)}


def measure_leakage(data: Dataset, train: Embedded, val: Embedded, test: Embedded) -> dict[str, Any]:
    if (values := data.sensitive_values) is not None:
        first, second, third = (Measured(part.x, values[part.rows]) for part in (train, val, test))
        return as_dicts(leakage_r2(first, second, third, data.ids[test.rows]))
    if len(data.groups.names) < 2:
        return {}
    by_group = train.with_labels(data.groups), val.with_labels(data.groups), test.with_labels(data.groups)
    return as_dicts(leakage(*by_group, data.groups.names, data.ids[test.rows]))


@dataclass
class Task:
    """One label. Building it refuses limits that its rows could never show."""

    name: str
    data: Dataset
    settings: EvalConfig
    seed: int
    groups_were_seen: bool
    """Whether the embedding was fitted to the training rows. They then say nothing about new rows' gaps."""
    solution: Solution | None = None

    def __post_init__(self) -> None:
        if not self.settings.limits:
            return
        if reason := self.data.findings.outcomes.get(self.name):
            raise UserError(reason, code="label-leak")
        if self.settings.confidence:
            refuse_unfit_to_certify(self.data, self.groups_were_seen)
        positive, classes = self.data.settings.positive, self.labels.names
        is_named = positive is not None and (not isinstance(positive, dict) or self.name in positive)
        is_rule = readings_of(self.name) and readings_of(classes[-1])
        if len(classes) == 2 and not is_named and not is_rule:
            favourable_class(self.name, classes, self.settings.limits, "data.positive")
        train, val = self.data.rows(Split.TRAIN), self.data.rows(Split.VAL)
        annotations = self._annotations.take(np.append(train, val))
        judges = annotations.take(self._held_out(annotations, len(train))[1])
        refuse_hopeless(Constraints.of(self.settings), judges, self._remedy)

    @cached_property
    def labels(self) -> Categories:
        """Those that may be used: no test row's, and `eval.label_fraction` of the training rows'."""
        labels = self.data.tasks[self.name]
        usable = self.data.split == Split.VAL
        usable[self.data.labelled(self.name, self.settings.label_fraction, self.seed)] = True
        return Categories(np.where(usable, labels.codes, MISSING), labels.names)

    def can_learn(self, train: Embedded, val: Embedded) -> bool:
        return len(self.labels.keep(train.rows).names) > 1 and bool(self.labels.keep(val.rows).names)

    def fit_plain(self, train: Embedded, val: Embedded) -> Probe | Neighbours:
        """The probe that the settings ask for, under no limit."""
        settings, n_classes, parts = (
            self.settings,
            len(self.labels.names),
            (train.known(self.labels), val.known(self.labels)),
        )
        fitted_on, chosen_on = (part.with_labels(self.labels) for part in parts)
        cells = self.labels.codes + n_classes * self.data.groups.codes * (settings.balanced == "cells")
        weights = [equal_weights(cells[part.rows]) if settings.balanced else None for part in parts]
        if settings.probe == "knn":
            return Neighbours.of(fitted_on, n_classes, weights[0])
        if settings.balanced == "cells":
            return fit_probe(settings.probe, fitted_on, chosen_on, n_classes, self.seed, weights)
        probe = fit_probe(settings.probe, fitted_on, chosen_on, n_classes, self.seed)
        return probe.balanced(fitted_on.y) if settings.balanced else probe

    def fit(self, train: Embedded, val: Embedded) -> Head:
        self.plain = self.fit_plain(train, val)
        if not self.settings.limits:
            self.validation_scores = self.plain.probabilities(val.x)
            return self.head
        x, annotations = np.concatenate([train.x, val.x]), self._annotations.take(np.append(train.rows, val.rows))
        rows, constraints = self._held_out(annotations, len(train.rows)), Constraints.of(self.settings)
        # Without a confidence nothing is promised, and a constant gets its warning when it is scored.
        learn, or_constant = partial(self._learn, x), constraints.confidence is None
        self.solution = fit_within(constraints, annotations, rows, learn, x.__getitem__, self._remedy, or_constant)
        self.validation_scores = self.head.answer(val.x)[0]
        return self.head

    @property
    def head(self) -> Head:
        return self.solution.head if self.solution else self.plain

    def score(self, rows: Ints, scores: Floats, groups: Categories | None = None) -> Scores:
        labels, groups = self.data.tasks[self.name], groups or self.data.groups
        return score_probabilities(labels.take(rows), scores, groups.take(rows), self.data.ids[rows])

    def assess(self, model: Model, test: Embedded) -> dict[str, Any]:
        """The task's object of metrics.json."""
        tested = self.score(test.rows, scores := self.head.answer(test.x)[0]).to_dict()
        if not self.solution:
            return tested
        accuracy, majority = (tested[name]["value"] for name in ("accuracy", "majority_accuracy"))
        if not self.settings.balanced and accuracy is not None and accuracy < majority:
            tested["flags"].append(
                warning("under-majority", "The limits leave it less accurate than the majority class.")
            )
        limits, limited = self.settings.limits, []
        ours, plain = (self.score(test.rows, each).metrics for each in (scores, self.plain.probabilities(test.x)))
        for gap in (name for name in HEADLINE[1:] if name not in limits):
            if difference(gap, [ours[gap]], [plain[gap]]).verdict == "worse":
                text = f"The limits widened {gap} from {plain[gap].value:.3f} to {ours[gap].value:.3f}."
                tested["flags"].append(warning("widened", text))
        for attribute, groups in self._annotations.attributes.items():
            metrics = self.score(test.rows, scores, groups).metrics
            limited += [{"metric": metric, "attribute": attribute, **metrics[metric].to_dict()} for metric in limits]
        annotations = replace(self._annotations, labels=self.data.tasks[self.name]).take(test.rows)
        tested["budget"] = {
            "limits": limits,
            "without": as_dicts(plain),
            "leans_on": self._proxy_effects(model),
            "test": limited,
            "met_on_test": all(is_within(each["metric"], each["value"], limits) for each in limited),
            "certificate": self.solution.head.certificate.to_dict(),
            **self.solution.frontier(test.x, annotations),
        }
        return tested

    def _proxy_effects(self, model: Model) -> list[dict[str, Any]]:
        if not isinstance(inputs := self.data.inputs, TableInputs):
            return []

        def decide(x: Matrix) -> Ints:
            x = model.encode(x)
            return np.stack([head.answer(x)[0].argmax(axis=1) for head in (self.head, self.plain)])

        rows = np.random.default_rng(0).permutation(self.data.rows(Split.TRAIN))[:PROXY_ROWS]
        return proxy_effects(inputs.matrix[rows], inputs.preprocessing, decide, self.labels.names)

    @property
    def _annotations(self) -> Annotations:
        data, each = self.data, self.settings.budget_groups == "each"
        attributes = data.attributes if each else {" & ".join(data.attributes): data.groups}
        return Annotations(self.labels, attributes, data.ids, is_copy=data.is_copy)

    @property
    def _remedy(self) -> str:
        remedies = ["Add rows, loosen the limit or lower eval.confidence."]
        if self.data.is_copy.any():
            remedies.insert(0, remedy_for_copies(has_settings=True))
        if self.groups_were_seen:
            remedies.append("Only validation rows can judge an encoder that was fitted, so raise data.val_fraction.")
            remedies.append("With method=raw and no eval.erase, training rows are held out too.")
        if len(self.data.attributes) > 1 and self.settings.budget_groups != "each":
            remedies.append("eval.budget_groups=each holds each attribute on its own, in larger groups.")
        return " ".join(remedies)

    def _held_out(self, annotations: Annotations, n_train: int) -> tuple[Ints, Ints]:
        """The rows to learn from and those that judge, among the training rows and after them the validation rows."""
        is_val, rng = np.arange(len(annotations.ids)) >= n_train, np.random.default_rng(self.seed)
        if self.groups_were_seen:
            is_unseen = ~np.isin(annotations.ids, self.data.ids[self.data.rows(Split.TRAIN)])
            return rng.permutation(n_train), rng.permutation(np.flatnonzero(is_val & is_unseen))
        must_judge = np.isin(annotations.ids, annotations.ids[is_val])
        return hold_out(Constraints.of(self.settings), annotations, self.seed, must_judge)

    def _learn(self, x: Matrix, rows: Ints, targets: Ints, n_classes: int) -> Probe:
        """The rows come in random order. A tenth of them choose the probe."""
        cut = max(1, len(targets) // 10)
        if len(targets) < MIN_PROBE_ROWS or len(np.unique(targets[cut:])) < 2:
            return probe_of_shares(x.shape[1], targets, n_classes)
        fitted_on, chosen_on = Labelled(x[rows[cut:]], targets[cut:]), Labelled(x[rows[:cut]], targets[:cut])
        return fit_probe(self.settings.probe, fitted_on, chosen_on, n_classes, self.seed)
