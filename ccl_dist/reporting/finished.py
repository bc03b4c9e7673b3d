"""A finished run, as reports read it."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, TypeVar, cast

from ccl_dist.config import flat_settings
from ccl_dist.evaluation.assignments import CLUSTERING, Assignments
from ccl_dist.evaluation.comparison import mean_over_seeds
from ccl_dist.evaluation.intervals import Estimate
from ccl_dist.evaluation.outputs import HeldOut
from ccl_dist.runs import HARMLESS, RunFolder
from ccl_dist.storage import fingerprint

T = TypeVar("T")
_NOT_A_SETTING = {*HARMLESS, "seed", "eval.leakage"} - {"model.weights"}


class Run:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.folders = [folder]
        """More than one if folds are pooled."""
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


def mean_of(by_run: Iterable[dict[str, Any]], metric: str) -> Estimate:
    """Of a figure as metrics.json has it."""
    absent = {"value": None, "reason": "not measured"}
    return mean_over_seeds([Estimate(**figures.get(metric, absent)) for figures in by_run], metric)


def grouped(items: Iterable[T], key: Callable[[T], object]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def tally(lines_by_run: Sequence[Sequence[str]], unit: str) -> list[str]:
    """Each caution once, with how many of the runs have it, unless all do. Figures in which they differ are cut."""
    found = [(number, line) for number, lines in enumerate(lines_by_run) for line in lines]
    merged = []
    for alike in grouped(found, lambda each: _without_figures(each[1])):
        runs, wordings = map(set, zip(*alike, strict=True))
        line = alike[0][1] if len(wordings) == 1 else _without_figures(alike[0][1])
        merged.append(line if len(runs) == len(lines_by_run) else f"{line} ({len(runs)} of {len(lines_by_run)} {unit})")
    return merged


def _without_figures(line: str) -> str:
    return re.sub(r" \([^()]*\d\.\d[^()]*\)", "", line)
