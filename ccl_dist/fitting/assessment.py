"""A model's figures, and the rows behind them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ccl_dist.budgets.leaning import leanings
from ccl_dist.budgets.limits import is_within
from ccl_dist.config import EvalConfig
from ccl_dist.data.inputs import TableInputs
from ccl_dist.data.manifest import Manifest
from ccl_dist.data.plan import Rows
from ccl_dist.data.splits import Split
from ccl_dist.evaluation.assignments import Assignments
from ccl_dist.evaluation.cluster_scores import cluster_flags
from ccl_dist.evaluation.intervals import Floats
from ccl_dist.evaluation.leakage import collapse_flags, leakage
from ccl_dist.evaluation.metrics import Scores, score_probabilities
from ccl_dist.evaluation.outputs import HeldOut
from ccl_dist.fitting.embedded import Embedded, Embeddings
from ccl_dist.models.layers import Matrix
from ccl_dist.stages.clusters import Clusters
from ccl_dist.stages.heads import Heads
from ccl_dist.stages.model import Model

LEANING_ROWS = 4000


@dataclass(frozen=True)
class Assessment:
    figures: dict[str, Any]
    """The body of metrics.json."""
    rows: HeldOut | Assignments


def assess(model: Model, encoded: Embeddings, data: Manifest, settings: EvalConfig) -> Assessment:
    """`encoded` is the encoder's output, which still goes through the model's later stages."""
    embedded = {split: Embedded(part.rows, model.after_encoder(part.x)) for split, part in encoded.items()}
    match model.last:
        case Heads() as heads:
            return _assess_heads(model, heads, embedded, data, settings)
        case Clusters() as clusters:
            return _assess_clusters(clusters, embedded[Split.TRAIN], data)
    raise NotImplementedError(model.last.kind)


def score(task: str, rows: Rows, probabilities: Floats, data: Manifest) -> Scores:
    return score_probabilities(data.tasks[task].take(rows), probabilities, data.groups.take(rows), data.units[rows])


def _assess_heads(model: Model, heads: Heads, embedded: Embeddings, data: Manifest, settings: EvalConfig) -> Assessment:
    train, val, test = (embedded[split] for split in Split)
    on_test, unbudgeted, tested, validated = {}, {}, {}, {}
    for task, head in heads.heads.items():
        choice = heads.choices.get(task)
        on_test[task], on_val = (
            head.probabilities(test.x),
            choice.validation_scores if choice else head.probabilities(val.x),
        )
        tested[task] = score(task, test.rows, on_test[task], data).to_dict()
        validated[task] = score(task, val.rows, on_val, data).to_dict()
        if choice:
            unbudgeted[task] = choice.plain.probabilities(test.x)
            without = score(task, test.rows, unbudgeted[task], data).figures
            accuracy, majority = (tested[task][name]["value"] for name in ("accuracy", "majority_accuracy"))
            if not settings.balanced and accuracy is not None and accuracy < majority:
                tested[task]["flags"].append("The budget leaves it less accurate than the majority class.")
            tested[task]["budget"] = {
                "limits": settings.budget,
                "without": {name: each.to_dict() for name, each in without.items()},
                "leans_on": _leanings(model, heads, task, data),
                **_on_test_rows(task, test.rows, on_test[task], data, settings),
                **(choice.frontier.report(test.for_budget(data.tasks[task], data.groups)) if choice.frontier else {}),
                **({"certificate": heads.certificates[task].to_dict()} if task in heads.certificates else {}),
            }

    leaks = {}
    if settings.leakage:
        by_group = train.with_labels(data.groups), val.with_labels(data.groups), test.with_labels(data.groups)
        leaks = {
            name: each.to_dict() for name, each in leakage(*by_group, data.groups.names, data.units[test.rows]).items()
        }
    figures = {"tasks": tested, "validation": validated, "leakage": leaks, "flags": collapse_flags(test.x)}
    return Assessment(figures, HeldOut.of(data, test.rows, test.x, on_test, unbudgeted))


def _on_test_rows(task: str, rows: Rows, scores: Floats, data: Manifest, settings: EvalConfig) -> dict[str, Any]:
    """The limited metrics, for the groups that the budget is about."""
    each = data.attributes if settings.budget_groups == "each" else {" & ".join(data.attributes): data.groups}
    found = []
    for attribute, groups in each.items():
        figures = score_probabilities(data.tasks[task].take(rows), scores, groups.take(rows), data.units[rows]).figures
        found += [{"metric": metric, "attribute": attribute, **figures[metric].to_dict()} for metric in settings.budget]
    defined = (each for each in found if each["value"] is not None)
    met = all(is_within(each["metric"], each["value"], settings.budget[each["metric"]]) for each in defined)
    return {"test": found, "met_on_test": met}


def _leanings(model: Model, heads: Heads, task: str, data: Manifest) -> list[dict[str, Any]]:
    if not isinstance(data.inputs, TableInputs):
        return []

    def decide(x: Matrix) -> Rows:
        for stage in model.middle:
            x = stage(x)
        return np.stack(
            [head.probabilities(x).argmax(axis=1) for head in (heads.heads[task], heads.choices[task].plain)]
        )

    rows = np.random.default_rng(0).permutation(data.rows(Split.TRAIN))[:LEANING_ROWS]
    return leanings(data.inputs.matrix[rows], data.inputs.preprocessing, decide, heads.classes[task])


def _assess_clusters(clusters: Clusters, embedded: Embedded, data: Manifest) -> Assessment:
    assigned = Assignments.of(clusters.head, embedded.x, data)
    scores = {name: estimate.to_dict() for name, estimate in assigned.scores().items()}
    counts = dict(zip(data.groups.names, assigned.counts().T.tolist(), strict=True))
    flags = collapse_flags(embedded.x[assigned.sample]) + cluster_flags(assigned.clusters, assigned.k)
    figures = {"clustering": scores | {"counts": counts}, "tasks": {}, "validation": {}, "leakage": {}, "flags": flags}
    return Assessment(figures, assigned)
