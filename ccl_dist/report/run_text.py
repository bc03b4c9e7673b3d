"""The results of one run as text, for a terminal or a model card.

`metrics` is the content of the run's metrics.json, and `results` is the same as a flat dict of estimates by `Key`.
`results.py` explains both, and a task's `budget` or "constraints", which is the record of its fairness limits.
"""

from collections.abc import Iterator
from typing import Any

from ccl_dist.constraints.certificate import Certificate
from ccl_dist.constraints.proxies import describe_effect
from ccl_dist.core.console import TextTable
from ccl_dist.metrics.leakage import ABOUT_LEAKAGE, WORST, describe_leakage
from ccl_dist.metrics.registry import ABOUT_ROBUSTNESS, HEADLINE, METRICS
from ccl_dist.metrics.regressors import WORST_R2
from ccl_dist.metrics.scored import BASELINES, CLUSTERING
from ccl_dist.report.results import NOT_MEASURED, Key, Results, long_table, run_warnings

OF_HEADS = ("accuracy", "worst_group_accuracy", "dp", "eo")
"""The metrics of a head that a run's baselines are compared on."""
OF_FEATURES = ("robustness_index", "tied_accuracy")
"""The metrics of the features themselves that a run's baselines are compared on."""
BESIDE_BASELINES = (*OF_HEADS, *OF_FEATURES)
ABOUT_HEADS = (
    "A head is a small classifier on a network's features. A new head is fitted on the trained network. An old head "
    "was fitted on the untouched network, which is the one that training started from, and is applied unchanged. "
    "LEACE is a linear correction of the untouched network's features, after which all groups have the same mean."
)


def run_summary(metrics: dict[str, Any]) -> str:
    """Write out the content of one run's metrics.json for a terminal, with its warnings."""
    results = long_table(metrics)
    lines = [f"Warning: {line}" for line in metrics.get("harm", [])]
    if CLUSTERING in metrics:
        lines.append(str(_clustering_summary(metrics, results)))
    else:
        lines += map(str, _probe_summary(metrics, results))
    lines += [f"Warning: {line}" for line in run_warnings(metrics)]
    return "\n".join(lines)


def _clustering_summary(metrics: dict[str, Any], results: Results) -> TextTable:
    caption = f"{metrics['method']} on the {metrics['rows']['train']:,} rows clustered, with 95% intervals"
    rows = [[METRICS[key.metric].heading, METRICS[key.metric].interval(score)] for key, score in results.items()]
    return TextTable(caption, ["score", "value"], rows)


def _probe_summary(metrics: dict[str, Any], results: Results) -> Iterator[str | TextTable]:
    """Yield the lines and tables that sum up a run that ends in probes."""
    yield f"{metrics['method']} on {metrics['rows']['test']:,} test rows, with 95% intervals"
    if "certificate" in metrics:
        yield metrics["certificate"]["statement"]
    # Leakage belongs to no task. Of the attackers that learnt on unseen rows, only the report gives the scores.
    leakage = [key.metric for key in results if not key.task and key.part == "test" and "unseen" not in key.metric]
    for name in leakage:
        if name in (WORST, WORST_R2):  # the strongest attacker's AUC, or its R2 for a continuous attribute
            yield describe_leakage(results[Key("", name)], of_inputs=results.get(Key("", name, "inputs")), metric=name)

    yield _headline_table(metrics) if metrics["tasks"] else "No label, so no probe."
    beside = list(filter(None, (_beside_baselines(task, results) for task in metrics["tasks"])))
    for table in beside:
        yield f"\n{table}"
    if beside:
        yield f"{ABOUT_HEADS} {ABOUT_ROBUSTNESS} The run's report.html says which differences are detectable."
    for task, tested in metrics["tasks"].items():
        tables, statement = constraint_tables(task, tested.get("budget", {}))
        yield from tables[:1]
        if statement:  # it belongs under the certificate, which is the first table
            yield statement
        yield from tables[1:]

    attackers = [name for name in leakage if name not in (WORST, WORST_R2)]
    if attackers:
        scores = [f"{METRICS[name].title}: {METRICS[name].interval(results[Key('', name)])}" for name in attackers]
        yield "; ".join(scores)
        yield ABOUT_LEAKAGE


def _headline_table(metrics: dict[str, Any]) -> TextTable:
    """Tabulate each task's accuracy and main gaps.

    Below a task come the same for a head without fairness limits, and for a probe on the inputs, if the run has those.
    """

    def cells(estimates: dict[str, Any]) -> list[str]:
        return [METRICS[name].interval(estimates[name]) for name in HEADLINE]

    rows = []
    for task, tested in metrics["tasks"].items():
        majority = METRICS["accuracy"].number(tested["majority_accuracy"]["value"])
        rows.append([task, majority, *cells(tested)])
        unconstrained = tested.get("budget", {}).get("without")
        if unconstrained:
            rows.append(["  unconstrained", "", *cells(unconstrained)])
        on_inputs = metrics.get("on_inputs", {}).get(task)
        if on_inputs:
            rows.append(["  the inputs", "", *cells(on_inputs)])
    return TextTable("", ["task", "majority %", *(METRICS[name].heading for name in HEADLINE)], rows)


def _beside_baselines(task: str, results: Results) -> TextTable | None:
    """Tabulate the run beside its baselines, such as the untouched network and LEACE. Without any, return None.

    It holds the values alone, so that it fits a terminal. The report has the intervals, and the paired differences.
    """
    # Every baseline that the run has measured has an entry for dp, even an undefined one.
    baselines = {part: title for part, title in BASELINES.items() if Key(task, "dp", part) in results}
    if not baselines:
        return None
    titles = {"test": "new head"} | baselines
    metrics = [name for name in BESIDE_BASELINES if results.get(Key(task, name), NOT_MEASURED).value is not None]
    rows = []
    for part, title in titles.items():
        row = [title]
        for name in metrics:
            value = results.get(Key(task, name, part), NOT_MEASURED).value
            row.append("" if value is None else METRICS[name].number(value))
        rows.append(row)
    return TextTable("", [task, *(METRICS[name].heading for name in metrics)], rows)


def constraint_tables(whose: str, constraints: dict[str, Any]) -> tuple[list[TextTable], str]:
    """Return the tables of a task's certificate and of its proxy features, and the certificate's statement.

    `constraints` is the task's `budget` in metrics.json. A table for which it has nothing is left out, and without a
    certificate the statement is empty. `whose`, such as the task's name, starts the captions.
    """
    tables = []
    statement = ""
    if "certificate" in constraints:
        certificate = Certificate.from_dict(constraints["certificate"])
        tables.append(certificate.table(f"{whose}: the certificate"))
        statement = certificate.statement
    effects = [[describe_effect(effect)] for effect in constraints.get("leans_on", ())]
    if effects:
        tables.append(TextTable(f"{whose}: the proxy features that the constraints use most", ["effect"], effects))
    return tables, statement
