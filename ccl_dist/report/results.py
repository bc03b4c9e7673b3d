"""The results of one run, or of runs on all folds of a dataset.

A run's metrics.json becomes a "long table": a flat dict with one estimate for each `Key`. Every table and plot is built
from that. An `Estimate` is a value with its 95% interval.

In metrics.json, `flags` are warnings about the results, and `harm` are warnings that training made a pretrained network
worse. Each entry of `tasks`, which is called `tested` here, has one task's metrics on the test rows. Under fairness
limits it also has a `budget`, which reports call the task's "constraints". That holds:

- `limits`, by metric, and `met_on_test`, which says whether the test rows kept to them.
- `certificate`, and `leans_on`: the proxies that the constrained head uses most.
- `without`: the metrics of the "plain" or "unconstrained" probe, which is a head under no limits.
- `frontier`: the metrics of heads under other limits, and `chosen`: the position of the run's own head among them.

A "fold" is a run that tests one share of the rows, as `data.fold` picks it.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from ccl_dist.constraints.bounds import describe_limits, is_within
from ccl_dist.core.config_files import result_settings
from ccl_dist.core.errors import warning
from ccl_dist.core.run_folder import RunFolder
from ccl_dist.core.storage import fingerprint
from ccl_dist.metrics.intervals import Estimate, as_dicts
from ccl_dist.metrics.registry import HEADLINE, METRICS
from ccl_dist.metrics.scored import CLUSTERING, Assignments, HeldOut
from ccl_dist.tables.categories import Categories

T = TypeVar("T")
Part = str
"""Says which predictions, on which rows, a metric was measured on.

It is `test`, `validation`, one of `BASELINES`, `unconstrained` for the plain probe beside a constrained head, or
`inputs` for what attackers and probes find in the inputs.
"""
NOT_MEASURED = Estimate(None, reason="not measured")
FOLD = "data.fold"


class Key(NamedTuple):
    """The address of one estimate in the long table."""

    task: str
    """The task's name. It is empty for leakage and for a clustering's scores."""
    metric: str
    part: Part = "test"
    group: str = ""
    """The group's name, for a rate within one group. It is empty for a metric over all groups."""


Results = dict[Key, Estimate]


def long_table(metrics: dict[str, Any]) -> Results:
    """Flatten the content of a metrics.json into one estimate for each `Key`."""
    results: Results = {}

    def add(estimates: dict[str, Any], *, task: str, part: Part, group: str = "") -> None:
        for metric in METRICS:
            if metric in estimates:
                results[Key(task, metric, part, group)] = Estimate(**estimates[metric])

    add(metrics["leakage"] | metrics.get(CLUSTERING, {}), task="", part="test")
    add(metrics.get("input_leakage", {}), task="", part="inputs")
    for task, tested in metrics["tasks"].items():
        add(tested, task=task, part="test")
        add(metrics["validation"][task], task=task, part="validation")
        add(tested.get("budget", {}).get("without", {}), task=task, part="unconstrained")
        add(metrics.get("on_inputs", {}).get(task, {}), task=task, part="inputs")
        for group, rates in tested["groups"].items():
            add(rates, task=task, part="test", group=group)
    for baseline, tasks in metrics.get("baselines", {}).items():
        for task, estimates in tasks.items():
            add(estimates, task=task, part=baseline)
    return results


def run_warnings(metrics: dict[str, Any], task: str | None = None) -> list[str]:
    """Return the warnings in a run's metrics.json: the run's own, and those of one `task` or of all tasks."""
    lines = list(metrics["flags"])
    for name, tested in metrics["tasks"].items():
        if task in (None, name):
            lines += [f"{name}: {line}" for line in _task_warnings(tested)]
    return lines


def _task_warnings(tested: dict[str, Any]) -> Iterator[str]:
    """Yield a task's stored warnings, and more for limits that are uncertified or missed, and for undefined metrics."""
    yield from tested["flags"]
    constraints = tested.get("budget")
    if constraints:
        limits = describe_limits(constraints["limits"])
        if not confidence_of(constraints):
            text = (
                f"The limits ({limits}) have no confidence, and new data may well miss them. Set eval.confidence=0.95."
            )
            yield warning("no-confidence", text)
        if not constraints["met_on_test"]:
            noise = "They are a sample too: see whether their interval reaches the limit."
            yield warning("missed-on-test", f"The limits ({limits}) were missed on the test rows. {noise}")
    if len(tested["groups"]) > 1:
        for metric in HEADLINE:
            if tested[metric]["value"] is None:
                yield warning("undefined", f"{metric} is undefined: {tested[metric]['reason']}.")


def confidence_of(constraints: dict[str, Any]) -> float | None:
    """Return the confidence at which a task's limits are certified, or None if they have no certificate."""
    return constraints.get("certificate", {}).get("confidence")


class Run:
    """A finished run, with its config, its metrics.json, and the long table of its results."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.folders = [folder]
        """The folders that the results come from. There are several if folds are pooled."""
        self.config = folder.config()
        self.metrics = folder.read("metrics.json")
        self.results = long_table(self.metrics)
        settings = result_settings(self.config) | {"model.weights": self.config.model.weights}
        settings["method"] = folder.method_title()
        self.settings = {key: value for key, value in settings.items() if key not in ("seed", "eval.leakage")}
        """The settings in which the seeds of one configuration agree."""
        self._resampled_baselines: dict[str, dict[str, dict[str, Estimate]]] = {}

    @cached_property
    def rows(self) -> HeldOut | Assignments:
        """The rows that the run is scored on, with its predictions or clusters for them, read from its folder."""
        kind = Assignments if CLUSTERING in self.metrics else HeldOut
        return kind.from_arrays(self.folder.read_arrays(kind.arrays_file), self.folder.read("data.json"))

    @property
    def held_out(self) -> HeldOut:
        """`rows`, typed for a run that ends in probes."""
        return cast(HeldOut, self.rows)

    @property
    def assignments(self) -> Assignments:
        """`rows`, typed for a run that ends in clusters."""
        return cast(Assignments, self.rows)

    @cached_property
    def resampled(self) -> dict[str, dict[str, Estimate]]:
        """The estimates by task and metric, computed again from `rows` so that they have their bootstrap draws.

        metrics.json does not hold the draws, and a paired difference between two runs needs them.
        """
        return self.rows.metrics()

    def resampled_part(self, part: Part) -> dict[str, dict[str, Estimate]]:
        """Return `resampled` for the `test` part, or the like for one of the run's baselines."""
        if part == "test":
            return self.resampled
        if part not in self._resampled_baselines:
            self._resampled_baselines[part] = self.held_out.baselines[part].metrics()
        return self._resampled_baselines[part]

    @property
    def test_set(self) -> str:
        """A hash of the test rows, their groups and their labels. It is equal for runs that can be compared."""
        rows = self.rows
        # The file's name tells clusterings from other runs. `source_rows` are the rows' positions in the user's data,
        # and `ids` are equal for rows that are resampled together, such as one person's.
        hashed = [rows.arrays_file, rows.source_rows, rows.ids, list(rows.labels)]
        for column in (rows.groups, *rows.labels.values()):
            hashed += [column.names, column.codes]
        return fingerprint(*hashed)


class Pooled(Run):
    """Runs on all folds of one dataset, as one run that tested every row. Leakage and validation are means over them.

    What only one model can have, such as a certificate or a map of its embedding, is the first fold's.
    """

    def __init__(self, folds: Sequence[Run]) -> None:
        super().__init__(folds[0].folder)
        self.folders = [fold.folder for fold in folds]
        self.settings[FOLD] = "pooled"
        self.rows = _joined([fold.held_out for fold in folds])
        self.metrics["flags"] = tally([fold.metrics["flags"] for fold in folds], unit="folds")
        self.metrics["harm"] = tally([fold.metrics.get("harm", []) for fold in folds], unit="folds")
        self.metrics["baselines"] = self.rows.baseline_metrics()
        for task in self.rows.labels:
            self.metrics["tasks"][task] = self._task(task, [fold.metrics["tasks"][task] for fold in folds])
        self.results = long_table(self.metrics)
        for key in self.results:
            is_leakage = not key.task
            if is_leakage or key.part == "validation":  # neither can be computed again from the test rows
                self.results[key] = _averaged([fold.results.get(key, NOT_MEASURED) for fold in folds])

    def _task(self, task: str, folds: list[dict[str, Any]]) -> dict[str, Any]:
        """Build one task's entry of metrics.json from the pooled rows. `folds` has each fold's own entry for it."""
        rows = self.held_out
        pooled: dict[str, Any] = rows.scores(task).to_dict() | as_dicts(rows.robustness(task))
        pooled["flags"] = tally([fold["flags"] for fold in folds], unit="folds")
        constraints = folds[0].get("budget")
        if not constraints:
            return pooled
        if task in rows.unconstrained:
            constraints = constraints | {"without": as_dicts(rows.scores(task, unconstrained=True).metrics)}
        limits = constraints["limits"]
        is_met = all(is_within(name, pooled[name]["value"], limits) for name in limits)
        if self.config.eval.budget_groups == "each":
            # The limits are on each attribute alone, but the stored rows have only the attributes' combinations.
            is_met = all(fold["budget"]["met_on_test"] for fold in folds)
        return pooled | {"budget": constraints | {"met_on_test": is_met}}


def with_folds_pooled(runs: Sequence[Run]) -> Iterator[Run]:
    """Replace each complete set of folds by one `Pooled` run. Other runs stay as they are."""
    for alike in grouped(runs, _apart_from_the_fold):
        pooled: list[Run] = []
        for folds in _sets_of_folds(alike):
            pooled += folds
            yield Pooled(folds)
        yield from (run for run in alike if run not in pooled)


def _sets_of_folds(alike: list[Run]) -> list[tuple[Run, ...]]:
    """Deal runs into sets that have one run of each fold: first each fold's lowest seed, then its next, and so on.

    The runs in `alike` differ only in their fold and seed. There is no set if a fold is missing, or for a clustering.
    A set whose folds overlap is left out.
    """
    config = alike[0].config
    by_fold = grouped(alike, lambda run: run.config.data.fold)
    has_every_fold = len(by_fold) > 1 and np.isclose(len(by_fold), 1 / config.data.test_fraction)
    if not has_every_fold or config.clusters:
        return []
    by_fold.sort(key=lambda runs: runs[0].config.data.fold)
    for runs in by_fold:
        runs.sort(key=lambda run: run.config.seed)
    return [folds for folds in zip(*by_fold, strict=False) if _are_disjoint(folds)]


def _apart_from_the_fold(run: Run) -> str:
    """Return a fingerprint that is equal for runs that differ only in their fold and seed."""
    return fingerprint(run.settings | {FOLD: None}, run.config.data.path, run.config.data.sheet)


def _are_disjoint(folds: Sequence[Run]) -> bool:
    """Whether the folds share no test row, and have the same groups. If the file changed, they may not."""
    rows = np.concatenate([fold.held_out.source_rows for fold in folds])
    return len(np.unique(rows)) == len(rows) and len({fold.held_out.groups.names for fold in folds}) == 1


def _joined(folds: list[HeldOut]) -> HeldOut:
    """Concatenate the folds' test rows. The sample of embeddings stays the first fold's.

    `tallies` are the counts [rows, 2] behind the robustness metrics, by task and metric: see metrics/robustness.py.
    A task's tallies, or a baseline, are kept only if every fold has them.
    """

    def categories(columns: list[Categories]) -> Categories:
        return Categories(np.concatenate([column.codes for column in columns]), columns[0].names)

    first = folds[0]
    tallies = {}
    for task, by_metric in first.tallies.items():
        if all(fold.tallies.get(task, {}).keys() == by_metric.keys() for fold in folds):
            tallies[task] = {metric: np.vstack([fold.tallies[task][metric] for fold in folds]) for metric in by_metric}
    baselines = {}
    for name in first.baselines:
        if all(name in fold.baselines for fold in folds):
            baselines[name] = _joined([fold.baselines[name] for fold in folds])
    return replace(
        first,
        source_rows=np.concatenate([fold.source_rows for fold in folds]),
        ids=np.concatenate([fold.ids for fold in folds]),
        groups=categories([fold.groups for fold in folds]),
        labels={task: categories([fold.labels[task] for fold in folds]) for task in first.labels},
        probabilities={task: np.vstack([fold.probabilities[task] for fold in folds]) for task in first.probabilities},
        unconstrained={task: np.vstack([fold.unconstrained[task] for fold in folds]) for task in first.unconstrained},
        tallies=tallies,
        baselines=baselines,
    )


def _averaged(folds: list[Estimate]) -> Estimate:
    """Average the folds' values, and the ends of their intervals. If any is undefined, so is the result."""
    for estimate in folds:
        if estimate.value is None:
            return estimate
    value, low, high = np.array([[estimate.value, estimate.low, estimate.high] for estimate in folds]).mean(axis=0)
    return Estimate(value, low, high)


def grouped(items: Iterable[T], key: Callable[[T], object]) -> list[list[T]]:
    """Split `items` into lists with an equal `key`, in the order in which each key first appears."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def tally(lines_by_run: Sequence[Sequence[str]], unit: str) -> list[str]:
    """Merge several runs' warnings, so that each comes once.

    One that only some runs have ends in a remark such as "(2 of 3 seeds)", where `unit` is "seeds". Warnings that
    differ only in decimal numbers in brackets count as one, and lose those brackets.
    """
    runs_with = defaultdict(set)
    wordings = defaultdict(set)
    for run, lines in enumerate(lines_by_run):
        for line in lines:
            gist = _without_numbers(line)
            runs_with[gist].add(run)
            wordings[gist].add(line)
    merged = []
    for gist, runs in runs_with.items():
        line = wordings[gist].pop() if len(wordings[gist]) == 1 else gist
        if len(runs) < len(lines_by_run):
            line += f" ({len(runs)} of {len(lines_by_run)} {unit})"
        merged.append(line)
    return merged


def _without_numbers(line: str) -> str:
    """Remove each remark in brackets that holds a decimal number."""
    return re.sub(r" \([^()]*\d\.\d[^()]*\)", "", line)
