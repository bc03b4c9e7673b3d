"""A model's figures, and the rows behind them."""

from dataclasses import dataclass
from typing import Any

from ccl_dist.config import EvalConfig
from ccl_dist.data.manifest import Manifest
from ccl_dist.data.plan import Rows
from ccl_dist.data.splits import Split
from ccl_dist.evaluation.assignments import Assignments
from ccl_dist.evaluation.cluster_scores import cluster_flags
from ccl_dist.evaluation.intervals import Floats
from ccl_dist.evaluation.leakage import collapse_flags, leakage
from ccl_dist.evaluation.metrics import Scores, score_probabilities
from ccl_dist.evaluation.outputs import HeldOut
from ccl_dist.fitting.goals import Embedded, Embeddings
from ccl_dist.stages.clusters import Clusters
from ccl_dist.stages.heads import Heads
from ccl_dist.stages.model import Model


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
            return _assess_heads(heads, embedded, data, settings)
        case Clusters() as clusters:
            return _assess_clusters(clusters, embedded[Split.TRAIN], data)
    raise NotImplementedError(model.last.kind)


def score(task: str, rows: Rows, probabilities: Floats, data: Manifest) -> Scores:
    return score_probabilities(data.tasks[task].take(rows), probabilities, data.groups.take(rows), data.units[rows])


def _assess_heads(heads: Heads, embedded: Embeddings, data: Manifest, settings: EvalConfig) -> Assessment:
    train, val, test = (embedded[split] for split in Split)
    on_test = {task: head.probabilities(test.x) for task, head in heads.heads.items()}
    tested = {task: score(task, test.rows, p, data).to_dict() for task, p in on_test.items()}
    validated = {
        task: score(task, val.rows, head.probabilities(val.x), data).to_dict() for task, head in heads.heads.items()
    }

    unbudgeted = {task: search.plain.probabilities(test.x) for task, search in heads.searches.items()}
    for task, search in heads.searches.items():
        labels, without = data.tasks[task], score(task, test.rows, unbudgeted[task], data).figures
        report = search.report(test.known(labels).for_budget(labels, data.groups))
        tested[task]["budget"] = report | {"without": {name: each.to_dict() for name, each in without.items()}}

    leaks = {}
    if settings.leakage:
        by_group = train.with_labels(data.groups), val.with_labels(data.groups), test.with_labels(data.groups)
        leaks = {
            name: each.to_dict() for name, each in leakage(*by_group, data.groups.names, data.units[test.rows]).items()
        }
    figures = {"tasks": tested, "validation": validated, "leakage": leaks, "flags": collapse_flags(test.x)}
    return Assessment(figures, HeldOut.of(data, test.rows, test.x, on_test, unbudgeted))


def _assess_clusters(clusters: Clusters, embedded: Embedded, data: Manifest) -> Assessment:
    assigned = Assignments.of(clusters.head, embedded.x, data)
    scores = {name: estimate.to_dict() for name, estimate in assigned.scores().items()}
    counts = dict(zip(data.groups.names, assigned.counts().T.tolist(), strict=True))
    flags = collapse_flags(embedded.x[assigned.sample]) + cluster_flags(assigned.clusters, assigned.k)
    figures = {"clustering": scores | {"counts": counts}, "tasks": {}, "validation": {}, "leakage": {}, "flags": flags}
    return Assessment(figures, assigned)
