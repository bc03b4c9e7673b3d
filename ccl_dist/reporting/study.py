"""Finished runs, grouped into arms (one setting over seeds) and studies (arms on the same test rows)."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ccl_dist.config import presets
from ccl_dist.config.methods import METHODS, REFERENCE
from ccl_dist.evaluation.assignments import CLUSTERING
from ccl_dist.evaluation.comparison import Difference, difference
from ccl_dist.evaluation.intervals import Estimate
from ccl_dist.evaluation.selection import METRICS
from ccl_dist.reporting.arm import Arm
from ccl_dist.reporting.choices import Choices
from ccl_dist.reporting.finished import Run, grouped
from ccl_dist.reporting.folds import with_folds_pooled
from ccl_dist.runs import RunFolder
from ccl_dist.storage import fingerprint


@dataclass(frozen=True)
class Study:
    name: str
    arms: list[Arm]
    choices: Choices = field(default_factory=Choices)

    @property
    def tasks(self) -> list[str]:
        return list(self.arms[0].runs[0].metrics["tasks"])

    @cached_property
    def varied(self) -> list[str]:
        """The settings, other than the method, in which the arms differ."""
        return [key for key in _varied(arm.settings for arm in self.arms) if key != "method"]

    @property
    def title(self) -> str:
        """The user's own name for the experiment. A preset's says little, so that gives way to the data's."""
        data = self.arms[0].runs[0].config.data
        if self.name not in (*presets(), "run"):
            return self.name
        is_own = data.source in ("table", "images", "embeddings")
        return data.path.name if is_own and data.path else data.source.rpartition(":")[2]

    @property
    def is_sweep(self) -> bool:
        """Whether some method has several settings."""
        return len({arm.method for arm in self.arms}) < len(self.arms)

    @property
    def folds(self) -> int:
        return len(self.arms[0].runs[0].folders)

    def selected(self, task: str) -> list[Arm]:
        """For each method, the arm that the rule takes on validation rows, or without those the plainest."""
        by_method = grouped(self.arms, lambda arm: arm.method)
        if not self.tasks:
            return [min(arms, key=lambda arm: len(arm.label)) for arms in by_method]
        # A constant prediction keeps to any limit on a gap.
        sound = ([arm for arm in arms if not arm.is_degenerate(task)] or arms for arms in by_method)
        return [arms[self.choices.selection.choose([_validation(arm, task) for arm in arms])] for arms in sound]

    def reference(self, task: str) -> Arm:
        """The arm that the user named, or the selected one of the method that they named, or SimCLR's, or the first."""
        chosen = {arm.method: arm for arm in self.selected(task)}
        named = {arm.label: arm for arm in self.arms} | chosen
        return named.get(self.choices.reference or REFERENCE) or chosen.get(REFERENCE, next(iter(chosen.values())))

    def cautions(self, arm: Arm, task: str | None = None) -> list[str]:
        """The arm's own, and one if it was selected though it breaks the rule."""
        rule, lines = self.choices.selection, arm.cautions(task)
        for each in (each for each in self.tasks if rule.limits and task in (None, each)):
            if arm in self.selected(each) and not rule.is_met_by(_validation(arm, each)):
                limits = " and ".join(limit.text for limit in rule.limits)
                lines.append(f"{each}: no usable setting has {limits} on validation; this one is nearest.")
        return lines

    def all_cautions(self) -> list[str]:
        return [f"{arm.label}: {line}" for arm in self.arms for line in self.cautions(arm)]

    def highlighted(self) -> list[Arm]:
        """The arms that get a plot of their own."""
        return self.selected(next(iter(self.tasks), CLUSTERING))

    def contrasts(self, task: str) -> list[tuple[Arm, Arm, list[tuple[Run, Run]]]]:
        """Each method's selected arm against the reference, with their runs paired by seed.

        A clustering's other arms are ablations, and go against their own method's.
        """
        chosen = {arm.method: arm for arm in self.selected(task)}
        pairs = [(arm, self.reference(task)) for arm in chosen.values()]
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


def studies(folders: Iterable[RunFolder], choices: Choices | None = None) -> list[Study]:
    found = []
    for runs in grouped(with_folds_pooled([*map(Run, folders)]), lambda run: run.question):
        _tell_files_apart(runs)
        unset = dict.fromkeys(key for run in runs for key in run.settings)  # runs may differ in their terms
        for run in runs:
            run.settings = unset | run.settings
        varied = [key for key in _varied(run.settings for run in runs) if key != "method"]
        settings = grouped(runs, lambda run: fingerprint(run.settings))
        by_arm = [alike[0].settings for alike in settings]
        arms = []
        for alike in settings:
            by_seed = {run.config.seed: run for run in alike}  # a copy of a run is no new evidence
            label = _label(alike[0].settings, by_arm, varied)
            arms.append(Arm(label, [by_seed[seed] for seed in sorted(by_seed)]))
        arms.sort(key=lambda arm: (arm.method != REFERENCE, arm.method, [_order(arm.settings[key]) for key in varied]))
        found.append(Study(runs[0].config.name, arms, choices or Choices()))
    return found


def _label(own: dict[str, Any], by_arm: list[dict[str, Any]], varied: list[str]) -> str:
    """An arm's method, and the settings that tell it apart. What most arms share goes without saying."""
    method = own["method"]
    telling = [key for key in varied if 2 * sum(each[key] == own[key] for each in by_arm) <= len(by_arm)]
    if METHODS[method].weights is None:
        # A baseline has no loss. It names a loss's setting only where two of its arms would otherwise share a label.
        needed = _varied(each for each in by_arm if each["method"] == method)
        telling = [key for key in telling if key in needed or not key.startswith(("loss.", "hide."))]
    return " ".join([method, *(f"{key}={own[key]}" for key in telling)])


def _tell_files_apart(runs: list[Run]) -> None:
    """A path is no setting, since files move. Other inputs under the same data settings are one, though."""
    for alike in grouped(
        runs, lambda run: run.config.data.model_dump_json(exclude={"path", "sheet", "cache_dir", "loader"})
    ):
        versions = grouped(alike, lambda run: run.folder.status()["fingerprints"]["inputs"])
        for number, same in enumerate(versions, start=1):
            for run in same:
                run.settings["inputs"] = (
                    f"{number}:{Path(same[0].config.data.path or '').name}" if len(versions) > 1 else None
                )


def _validation(arm: Arm, task: str) -> dict[str, Estimate]:
    return {metric: arm.mean(task, metric, "validation") for metric in METRICS}


def _order(value: Any) -> tuple[float, str]:
    return (value, "") if isinstance(value, int | float) else (np.inf, str(value))


def _varied(settings: Iterable[dict[str, Any]]) -> list[str]:
    first, *others = settings
    return [key for key in first if any(other[key] != first[key] for other in others)]
