"""Finished runs, grouped into arms (one setting over seeds) and studies (arms on the same test rows)."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np

from ccl_dist.config import flat_settings
from ccl_dist.config.methods import REFERENCE
from ccl_dist.evaluation.assignments import CLUSTERING, Assignments
from ccl_dist.evaluation.comparison import Difference, difference, mean_over_seeds
from ccl_dist.evaluation.figures import caveats
from ccl_dist.evaluation.intervals import Estimate
from ccl_dist.evaluation.outputs import HeldOut
from ccl_dist.runs import HARMLESS, RunFolder
from ccl_dist.storage import fingerprint

_NOT_A_SETTING = {*HARMLESS, "seed", "eval.leakage"} - {"model.weights"}


class Run:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.config = folder.config()
        self.metrics = folder.read("metrics.json")
        self.settings = {key: value for key, value in flat_settings(self.config).items() if key not in _NOT_A_SETTING}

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
    def figures(self) -> dict[str, dict[str, Estimate]]:
        """By task. They are computed again, for the bootstrap draws that pair this run with others."""
        return self.rows.figures()

    @property
    def question(self) -> str:
        """Equal for runs whose figures can be compared: the same test rows, groups and labels."""
        held = self.rows
        labels = (part for task in held.labels.values() for part in (task.names, task.codes))
        return fingerprint(
            held.arrays_file,
            held.source_rows,
            held.units,
            held.groups.codes,
            held.groups.names,
            list(held.labels),
            *labels,
        )


@dataclass(frozen=True, eq=False)
class Arm:
    label: str
    runs: list[Run]
    """One for each seed."""

    @property
    def method(self) -> str:
        return self.runs[0].config.method

    @property
    def settings(self) -> dict[str, Any]:
        return self.runs[0].settings

    def mean(self, task: str, metric: str, part: str = "tasks") -> Estimate:
        """Over seeds, on the test rows or, with `part="validation"`, on those."""
        return _mean((run.metrics[part][task] for run in self.runs), metric)

    def without_budget(self, task: str, metric: str) -> Estimate:
        """What the plain probe would have scored, had the run no budget."""
        return _mean((run.metrics["tasks"][task]["budget"]["without"] for run in self.runs), metric)

    def clustering(self, score: str) -> Estimate:
        return _mean((run.metrics["clustering"] for run in self.runs), score)

    def paired_with(self, other: "Arm") -> list[tuple[Run, Run]]:
        """The runs of the seeds that both arms have."""
        theirs = {run.config.seed: run for run in other.runs}
        return [(run, theirs[run.config.seed]) for run in self.runs if run.config.seed in theirs]

    def leakage(self, metric: str, of_inputs: bool = False) -> Estimate:
        return _mean((run.metrics.get("input_leakage" if of_inputs else "leakage", {}) for run in self.runs), metric)

    def group_rates(self, task: str) -> dict[tuple[str, str], Estimate]:
        """By group and rate, over seeds. With more than two classes, only the accuracy is a single figure."""
        by_run = [run.metrics["tasks"][task]["groups"] for run in self.runs]
        return {
            (group, rate): _mean((each[group] for each in by_run), rate)
            for group, rates in by_run[0].items()
            for rate in ("accuracy", "selection_rate", "tpr", "fpr")
            if rate in rates
        }

    def is_degenerate(self, task: str) -> bool:
        return any(run.metrics["flags"] or run.metrics["tasks"].get(task, {}).get("flags") for run in self.runs)

    def caveats(self) -> list[str]:
        return list(dict.fromkeys(f"{self.label}: {line}" for run in self.runs for line in caveats(run.metrics)))


@dataclass(frozen=True)
class Study:
    name: str
    arms: list[Arm]

    @property
    def tasks(self) -> list[str]:
        return list(self.arms[0].runs[0].metrics["tasks"])

    @cached_property
    def varied(self) -> list[str]:
        """The settings, other than the method, in which the arms differ."""
        return [key for key in _varied(arm.settings for arm in self.arms) if key != "method"]

    def selected(self, task: str) -> list[Arm]:
        """For each method, the arm with the best mean validation accuracy, or without one the plainest."""
        by_method = _grouped(self.arms, lambda arm: arm.method)
        if not self.tasks:
            return [min(arms, key=lambda arm: len(arm.label)) for arms in by_method]
        return [max(arms, key=lambda arm: arm.mean(task, "accuracy", "validation").value or 0) for arms in by_method]

    def highlighted(self) -> list[Arm]:
        """The arms that get a plot of their own."""
        return self.selected(next(iter(self.tasks), CLUSTERING))

    def contrasts(self, task: str) -> list[tuple[Arm, Arm, list[tuple[Run, Run]]]]:
        """Each method's selected arm against SimCLR's, or else the first, with their runs paired by seed.

        A clustering's other arms are ablations, and go against their own method's.
        """
        chosen = {arm.method: arm for arm in self.selected(task)}
        reference = chosen.get(REFERENCE, next(iter(chosen.values())))
        pairs = [(arm, reference) for arm in chosen.values()]
        pairs += [(arm, chosen[arm.method]) for arm in self.arms if task == CLUSTERING]
        return [(arm, other, runs) for arm, other in pairs if arm is not other and (runs := arm.paired_with(other))]

    def differences(self, task: str, metrics: Sequence[str]) -> list[tuple[Arm, Arm, int, dict[str, Difference]]]:
        """For each contrast: the arm, its reference, the number of shared seeds, and the differences."""
        found = []
        for arm, reference, pairs in self.contrasts(task):
            degenerate = arm.is_degenerate(task) or reference.is_degenerate(task)
            ours, theirs = ([run.figures[task] for run in side] for side in zip(*pairs, strict=True))
            by_metric = {m: difference(m, [f[m] for f in ours], [f[m] for f in theirs], degenerate) for m in metrics}
            found.append((arm, reference, len(pairs), by_metric))
        return found


def studies(folders: Iterable[RunFolder]) -> list[Study]:
    found = []
    for runs in _grouped(map(Run, folders), lambda run: run.question):
        _tell_files_apart(runs)
        unset = dict.fromkeys(key for run in runs for key in run.settings)  # runs may differ in their terms
        for run in runs:
            run.settings = unset | run.settings
        varied = [key for key in _varied(run.settings for run in runs) if key != "method"]
        settings = _grouped(runs, lambda run: fingerprint(run.settings))
        arms = []
        for alike in settings:
            by_seed = {run.config.seed: run for run in alike}  # a copy of a run is no new evidence
            own = alike[0].settings
            # What most arms share goes without saying.
            sharing = {key: sum(each[0].settings[key] == own[key] for each in settings) for key in varied}
            telling = [key for key in varied if 2 * sharing[key] <= len(settings)]
            label = " ".join([own["method"], *(f"{key}={own[key]}" for key in telling)])
            arms.append(Arm(label, [by_seed[seed] for seed in sorted(by_seed)]))
        arms.sort(key=lambda arm: (arm.method != REFERENCE, arm.method, [_order(arm.settings[key]) for key in varied]))
        found.append(Study(runs[0].config.name, arms))
    return found


def _tell_files_apart(runs: list[Run]) -> None:
    """A path is no setting, since files move. Other inputs under the same data settings are one, though."""
    for alike in _grouped(
        runs, lambda run: run.config.data.model_dump_json(exclude={"path", "sheet", "cache_dir", "loader"})
    ):
        versions = _grouped(alike, lambda run: run.folder.status()["fingerprints"]["inputs"])
        for number, same in enumerate(versions, start=1):
            for run in same:
                run.settings["inputs"] = (
                    f"{number}:{Path(same[0].config.data.path or '').name}" if len(versions) > 1 else None
                )


def _mean(by_run: Iterable[dict[str, Any]], metric: str) -> Estimate:
    absent = {"value": None, "reason": "not measured"}
    return mean_over_seeds([Estimate(**figures.get(metric, absent)) for figures in by_run], metric)


def _order(value: Any) -> tuple[float, str]:
    return (value, "") if isinstance(value, int | float) else (np.inf, str(value))


def _varied(settings: Iterable[dict[str, Any]]) -> list[str]:
    first, *others = settings
    return [key for key in first if any(other[key] != first[key] for other in others)]


def _grouped(items: Iterable[Any], key: Any) -> list[list[Any]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())
