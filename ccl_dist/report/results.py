"""The long table of a run's results, from which every table and plot is built. One run's is also given as text."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from ccl_dist.constraints.bounds import describe_limits, is_within
from ccl_dist.constraints.certificate import Certificate
from ccl_dist.constraints.proxies import describe_effect
from ccl_dist.core.config_files import result_settings
from ccl_dist.core.console import TextTable
from ccl_dist.core.errors import warning
from ccl_dist.core.run_folder import RunFolder
from ccl_dist.core.storage import fingerprint
from ccl_dist.metrics.intervals import Estimate, as_dicts
from ccl_dist.metrics.leakage import ABOUT_LEAKAGE, WORST, describe_leakage
from ccl_dist.metrics.registry import HEADLINE, METRICS
from ccl_dist.metrics.regressors import WORST_R2
from ccl_dist.metrics.scored import BASELINES, CLUSTERING, Assignments, HeldOut
from ccl_dist.tables.categories import Categories

T = TypeVar("T")
Part = str
"""`test`, `validation`, one of `BASELINES`, `unconstrained` for the plain probe beside a constrained head, or `inputs`
for what attackers and probes find in the inputs."""
NOT_MEASURED = Estimate(None, reason="not measured")
FOLD = "data.fold"
OF_HEADS = ("accuracy", "worst_group_accuracy", "dp", "eo")
OF_FEATURES = ("robustness_index", "tied_accuracy")
BESIDE_BASELINES = (*OF_HEADS, *OF_FEATURES)


class Key(NamedTuple):
    task: str
    """Empty for leakage and for a clustering's scores."""
    metric: str
    part: Part = "test"
    group: str = ""


Results = dict[Key, Estimate]


def long_table(metrics: dict[str, Any]) -> Results:
    """From metrics.json."""
    cells: list[tuple[str, Part, str, dict[str, Any]]] = [
        ("", "test", "", metrics["leakage"] | metrics.get(CLUSTERING, {})),
        ("", "inputs", "", metrics.get("input_leakage", {})),
    ]
    for task, tested in metrics["tasks"].items():
        cells += [(task, "test", "", tested), (task, "validation", "", metrics["validation"][task])]
        cells.append((task, "unconstrained", "", tested.get("budget", {}).get("without", {})))
        cells.append((task, "inputs", "", metrics.get("on_inputs", {}).get(task, {})))
        cells += [(task, "test", group, rates) for group, rates in tested["groups"].items()]
    for name, tasks in metrics.get("baselines", {}).items():
        cells += [(task, name, "", estimates) for task, estimates in tasks.items()]
    return {
        Key(task, metric, part, group): Estimate(**values[metric])
        for task, part, group, values in cells
        for metric in METRICS
        if metric in values
    }


def run_warnings(metrics: dict[str, Any], task: str | None = None) -> list[str]:
    """What a reader must know before believing a run's results: those of one `task`, or all."""
    tasks = {name: tested for name, tested in metrics["tasks"].items() if task in (None, name)}
    return metrics["flags"] + [f"{name}: {line}" for name, tested in tasks.items() for line in _task_warnings(tested)]


def _task_warnings(tested: dict[str, Any]) -> Iterator[str]:
    yield from tested["flags"]
    if constraints := tested.get("budget"):
        limits = describe_limits(constraints["limits"])
        if not confidence_of(constraints):
            text = (
                f"The limits ({limits}) have no confidence, and new data may well miss them. Set eval.confidence=0.95."
            )
            yield warning("no-confidence", text)
        if not constraints["met_on_test"]:
            noise = "They are a sample too: see whether their interval reaches the limit."
            yield warning("missed-on-test", f"The limits ({limits}) were missed on the test rows. {noise}")
    for metric in HEADLINE if len(tested["groups"]) > 1 else ():
        if tested[metric]["value"] is None:
            yield warning("undefined", f"{metric} is undefined: {tested[metric]['reason']}.")


def confidence_of(constraints: dict[str, Any]) -> float | None:
    return constraints.get("certificate", {}).get("confidence")


class Run:
    """A finished run."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.folders = [folder]
        """More than one if folds are pooled."""
        self.config, self.metrics = folder.config(), folder.read("metrics.json")
        self.results = long_table(self.metrics)
        settings = result_settings(self.config) | {"model.weights": self.config.model.weights}
        settings["method"] = folder.method_title()
        self._resampled_baselines: dict[str, dict[str, dict[str, Estimate]]] = {}
        self.settings = {key: value for key, value in settings.items() if key not in ("seed", "eval.leakage")}

    @cached_property
    def rows(self) -> HeldOut | Assignments:
        """Those that the run is scored on."""
        kind = Assignments if CLUSTERING in self.metrics else HeldOut
        return kind.from_arrays(self.folder.read_arrays(kind.arrays_file), self.folder.read("data.json"))

    @property
    def held_out(self) -> HeldOut:
        return cast(HeldOut, self.rows)

    @property
    def assignments(self) -> Assignments:
        return cast(Assignments, self.rows)

    @cached_property
    def resampled(self) -> dict[str, dict[str, Estimate]]:
        """The metrics by task, computed again for the bootstrap draws that pair this run with others."""
        return self.rows.metrics()

    def resampled_part(self, part: Part) -> dict[str, dict[str, Estimate]]:
        """`resampled` for the `test` part, and the same for any of its baselines."""
        if part == "test":
            return self.resampled
        if part not in self._resampled_baselines:
            self._resampled_baselines[part] = self.held_out.baselines[part].metrics()
        return self._resampled_baselines[part]

    @property
    def test_set(self) -> str:
        """Equal for runs that can be compared: the same test rows, groups and labels."""
        rows = self.rows
        columns = (part for each in (rows.groups, *rows.labels.values()) for part in (each.names, each.codes))
        return fingerprint(rows.arrays_file, rows.source_rows, rows.ids, list(rows.labels), *columns)


class Pooled(Run):
    """Runs on all folds of one dataset, as one run that tested every row. Leakage and validation are means over them.

    What only one model can have, such as a certificate or a map of its embedding, is the first fold's.
    """

    def __init__(self, folds: Sequence[Run]) -> None:
        super().__init__(folds[0].folder)
        self.folders, self.settings[FOLD] = [fold.folder for fold in folds], "pooled"
        self.rows = _joined([fold.held_out for fold in folds])
        self.metrics["flags"] = tally([fold.metrics["flags"] for fold in folds], "folds")
        self.metrics["harm"] = tally([fold.metrics.get("harm", []) for fold in folds], "folds")
        self.metrics["baselines"] = self.rows.baseline_metrics()
        for task in self.rows.labels:
            self.metrics["tasks"][task] = self._task(task, [fold.metrics["tasks"][task] for fold in folds])
        self.results = long_table(self.metrics)
        for key in (key for key in self.results if not key.task or key.part == "validation"):
            self.results[key] = _averaged([fold.results.get(key, NOT_MEASURED) for fold in folds])

    def _task(self, task: str, folds: list[dict[str, Any]]) -> dict[str, Any]:
        rows = self.held_out
        pooled: dict[str, Any] = rows.scores(task).to_dict() | as_dicts(rows.robustness(task))
        pooled["flags"] = tally([fold["flags"] for fold in folds], "folds")
        if not (constraints := folds[0].get("budget")):
            return pooled
        if task in rows.unconstrained:
            constraints = constraints | {"without": as_dicts(rows.scores(task, unconstrained=True).metrics)}
        is_met = all(is_within(name, pooled[name]["value"], constraints["limits"]) for name in constraints["limits"])
        if self.config.eval.budget_groups == "each":  # the stored rows have only the attributes' combinations
            is_met = all(fold["budget"]["met_on_test"] for fold in folds)
        return pooled | {"budget": constraints | {"met_on_test": is_met}}


def with_folds_pooled(runs: Sequence[Run]) -> Iterator[Run]:
    """Each fold's lowest seed goes into one pool, its next into another, and so on. Other runs stay as they are."""
    for alike in grouped(runs, _apart_from_the_fold):
        count, by_fold = 1 / alike[0].config.data.test_fraction, grouped(alike, lambda run: run.config.data.fold)
        pooled: list[Run] = []
        if len(by_fold) > 1 and np.isclose(len(by_fold), count) and not alike[0].config.clusters:
            by_fold.sort(key=lambda same: same[0].config.data.fold)
            in_order = (sorted(same, key=lambda run: run.config.seed) for same in by_fold)
            for folds in filter(_are_disjoint, zip(*in_order, strict=False)):
                pooled += folds
                yield Pooled(folds)
        yield from (run for run in alike if run not in pooled)


def _apart_from_the_fold(run: Run) -> str:
    return fingerprint(run.settings | {FOLD: None}, run.config.data.path, run.config.data.sheet)


def _are_disjoint(folds: Sequence[Run]) -> bool:
    """They are not if the file changed between the runs."""
    rows = np.concatenate([fold.held_out.source_rows for fold in folds])
    return len(np.unique(rows)) == len(rows) and len({fold.held_out.groups.names for fold in folds}) == 1


def _joined(parts: list[HeldOut]) -> HeldOut:
    def categories(each: list[Categories]) -> Categories:
        return Categories(np.concatenate([part.codes for part in each]), each[0].names)

    first = parts[0]
    return replace(
        first,
        source_rows=np.concatenate([part.source_rows for part in parts]),
        ids=np.concatenate([part.ids for part in parts]),
        groups=categories([part.groups for part in parts]),
        labels={task: categories([part.labels[task] for part in parts]) for task in first.labels},
        probabilities={task: np.vstack([part.probabilities[task] for part in parts]) for task in first.probabilities},
        unconstrained={task: np.vstack([part.unconstrained[task] for part in parts]) for task in first.unconstrained},
        tallies={
            task: {name: np.vstack([part.tallies[task][name] for part in parts]) for name in names}
            for task, names in first.tallies.items()
            if all(part.tallies.get(task, {}).keys() == names.keys() for part in parts)
        },
        baselines={
            name: _joined([part.baselines[name] for part in parts])
            for name in first.baselines
            if all(name in part.baselines for part in parts)
        },
    )


def _averaged(folds: list[Estimate]) -> Estimate:
    """One that is undefined in any fold stays so."""
    undefined = next((each for each in folds if each.value is None), None)
    return undefined or Estimate(*np.array([[each.value, each.low, each.high] for each in folds]).mean(axis=0))


def grouped(items: Iterable[T], key: Callable[[T], object]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def tally(lines_by_run: Sequence[Sequence[str]], unit: str) -> list[str]:
    """Each warning once, with how many of the runs have it, unless all do. Numbers in which they differ are cut."""
    found = [(number, line) for number, lines in enumerate(lines_by_run) for line in lines]
    merged = []
    for alike in grouped(found, lambda each: _without_numbers(each[1])):
        runs, wordings = map(set, zip(*alike, strict=True))
        line = alike[0][1] if len(wordings) == 1 else _without_numbers(alike[0][1])
        merged.append(line if len(runs) == len(lines_by_run) else f"{line} ({len(runs)} of {len(lines_by_run)} {unit})")
    return merged


def _without_numbers(line: str) -> str:
    return re.sub(r" \([^()]*\d\.\d[^()]*\)", "", line)


def run_summary(metrics: dict[str, Any]) -> str:
    results = long_table(metrics)
    lines = _of_clusters(metrics, results) if CLUSTERING in metrics else _of_probes(metrics, results)
    first = [f"Warning: {line}" for line in metrics.get("harm", [])]
    return "\n".join([*first, *map(str, lines), *(f"Warning: {line}" for line in run_warnings(metrics))])


def _of_clusters(metrics: dict[str, Any], results: Results) -> Iterator[object]:
    caption = f"{metrics['method']} on the {metrics['rows']['train']:,} rows clustered, with 95% intervals"
    rows = [[METRICS[key.metric].heading, METRICS[key.metric].interval(each)] for key, each in results.items()]
    yield TextTable(caption, ["score", "value"], rows)


def _of_probes(metrics: dict[str, Any], results: Results) -> Iterator[object]:
    yield f"{metrics['method']} on {metrics['rows']['test']:,} test rows, with 95% intervals"
    yield from [metrics["certificate"]["statement"]] if "certificate" in metrics else ()
    names = [key.metric for key in results if not key.task and key.part == "test" and "unseen" not in key.metric]
    for name in (name for name in names if name in (WORST, WORST_R2)):
        yield describe_leakage(results[Key("", name)], results.get(Key("", name, "inputs")), metric=name)
    rows = []
    for task, tested in metrics["tasks"].items():
        majority = METRICS["accuracy"].number(tested["majority_accuracy"]["value"])
        rows.append([task, majority, *(METRICS[name].interval(tested[name]) for name in HEADLINE)])
        if without := tested.get("budget", {}).get("without"):
            rows.append(["  unconstrained", "", *(METRICS[name].interval(without[name]) for name in HEADLINE)])
        if on_inputs := metrics.get("on_inputs", {}).get(task):
            rows.append(["  the inputs", "", *(METRICS[name].interval(on_inputs[name]) for name in HEADLINE)])
    header = ["task", "majority %", *(METRICS[name].heading for name in HEADLINE)]
    yield TextTable("", header, rows) if rows else "No label, so no probe."
    for task in metrics["tasks"]:
        if table := _beside_baselines(task, results):
            yield f"\n{table}"
    for task, tested in metrics["tasks"].items():
        tables, statement = constraint_tables(task, tested.get("budget", {}))
        yield from filter(None, [*tables[:1], statement, *tables[1:]])
    if attackers := [name for name in names if name not in (WORST, WORST_R2)]:
        yield "; ".join(
            f"{METRICS[name].title}: {METRICS[name].interval(results[Key('', name)])}" for name in attackers
        )
        yield ABOUT_LEAKAGE


def _beside_baselines(task: str, results: Results) -> TextTable | None:
    """Values alone, so that it fits a terminal. The report has the intervals, and the paired differences."""
    titles = {"test": "new head"} | {
        part: title for part, title in BASELINES.items() if Key(task, "dp", part) in results
    }
    metrics = [name for name in BESIDE_BASELINES if results.get(Key(task, name), NOT_MEASURED).value is not None]
    rows = []
    for part, title in titles.items():
        values = {name: results.get(Key(task, name, part), NOT_MEASURED).value for name in metrics}
        rows.append([title, *("" if value is None else METRICS[name].number(value) for name, value in values.items())])
    return TextTable("", [task, *(METRICS[name].heading for name in metrics)], rows) if len(rows) > 1 else None


def constraint_tables(whose: str, constraints: dict[str, Any]) -> tuple[list[TextTable], str]:
    """The certificate and the proxy features, as far as there are any, and the certificate's statement."""
    certificate = Certificate.from_dict(constraints["certificate"]) if "certificate" in constraints else None
    tables = [certificate.table(f"{whose}: the certificate")] if certificate else []
    if effects := [[describe_effect(effect)] for effect in constraints.get("leans_on", ())]:
        tables.append(TextTable(f"{whose}: the proxy features that the constraints use most", ["effect"], effects))
    return tables, certificate.statement if certificate else ""
