"""Finished runs, grouped into configurations (one setting over seeds) and experiments (those on the same test rows)."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ccl_dist.core.config import Config
from ccl_dist.core.config_files import Settings, flat_settings, presets
from ccl_dist.core.errors import UserError, did_you_mean, warning
from ccl_dist.core.methods import REFERENCE
from ccl_dist.core.run_folder import PLUGIN_CODE, WEIGHTS, RunFolder
from ccl_dist.core.storage import fingerprint
from ccl_dist.metrics.comparison import Difference, Selection, difference, mean_over_seeds
from ccl_dist.metrics.intervals import Estimate
from ccl_dist.metrics.leakage import WORST
from ccl_dist.metrics.registry import METRICS, metrics_of
from ccl_dist.metrics.regressors import WORST_R2
from ccl_dist.metrics.scored import CLUSTERING
from ccl_dist.report.results import NOT_MEASURED, Key, Part, Run, grouped, run_warnings, tally, with_folds_pooled

CONDITIONS = ("data.skew", "eval.label_fraction", "data.known_fraction")
"""What an experiment is run under. These stand side by side, and no rule selects among them."""
_CONTENTS = {
    "inputs": ("inputs", ("data.",)),
    WEIGHTS: ("weights", ("model.weights", "model.backbone", "model.encoder", "method")),
    "teacher": ("teacher", ("distill.", "method")),
    PLUGIN_CODE: ("code", ("loss.terms.", "model.encoder", "method")),
}
"""By fingerprint: what a label calls it, and the settings that already tell one content from another."""
_DEFAULTS = flat_settings(Config())
_FOLDERS = re.compile(r"(?<![\w.])/\S*/")


@dataclass(frozen=True)
class ReportOptions:
    metrics: tuple[str, ...] = ()
    reference: str | None = None
    """A method, or a configuration's label."""
    selection: Selection = Selection()  # noqa: RUF009 - it is frozen

    @classmethod
    def parse(cls, metrics: str, reference: str | None, selection: str | None = None) -> "ReportOptions":
        names, known = (
            [name.strip() for name in metrics.split(",") if name.strip()],
            (*metrics_of("task", "embedding", "clustering"), WORST, WORST_R2),
        )
        if unknown := next((name for name in names if name not in known), None):
            raise UserError(
                f"--metrics: there is no {unknown!r}. {did_you_mean(unknown, known)}", code="unknown-metric"
            )
        return cls(tuple(dict.fromkeys(names)), reference, Selection.parse(selection))

    def metrics_among(self, offered: Collection[str], default: Sequence[str]) -> tuple[str, ...]:
        return tuple(name for name in self.metrics if name in offered) or tuple(default)

    def refuse_unless_offered(self, references: Collection[str], clusters: Collection[bool]) -> None:
        """`clusters` says of each experiment whether it is a clustering."""
        if self.reference and self.reference not in references:
            raise UserError(
                f"--reference: no run is {self.reference!r}. {did_you_mean(self.reference, references)}",
                code="unknown-reference",
            )
        for name in self.metrics:
            if (is_score := METRICS[name].kind == "clustering") not in clusters:
                offered = [*metrics_of("task"), WORST] if is_score else metrics_of("clustering")
                raise UserError(
                    f"--metrics: these runs have no {name!r}. They have {', '.join(offered)}.", code="absent-metric"
                )


@dataclass(eq=False)
class Configuration:
    label: str
    runs: list[Run]
    """One for each seed."""

    @property
    def method(self) -> str:
        return self.runs[0].config.method

    @property
    def settings(self) -> dict[str, Any]:
        return self.runs[0].settings

    @property
    def conditions(self) -> list[object]:
        return [self.settings[key] for key in CONDITIONS]

    @property
    def family(self) -> tuple[object, ...]:
        """Equal for configurations among which one is selected."""
        return self.method, self.settings.get("name"), *self.conditions

    @property
    def aim(self) -> str:
        return self.runs[0].config.eval.aim

    def estimates(self, task: str, metric: str, part: Part = "test", group: str = "") -> list[Estimate]:
        """One for each seed."""
        key = Key(task if METRICS[metric].kind in ("task", "embedding", "group") else "", metric, part, group)
        return [run.results.get(key, NOT_MEASURED) for run in self.runs]

    def mean(self, task: str, metric: str, part: Part = "test", group: str = "") -> Estimate:
        return mean_over_seeds(self.estimates(task, metric, part, group), metric)

    def has(self, task: str, metric: str, part: Part = "test", group: str = "") -> bool:
        return self.estimates(task, metric, part, group)[0] is not NOT_MEASURED

    def constraints(self, task: str) -> dict[str, Any]:
        """The first seed's, as in metrics.json. Empty if there are none."""
        return self.runs[0].metrics["tasks"].get(task, {}).get("budget", {})

    def by_seed(self) -> list["Configuration"]:
        return [Configuration(self.label, [run]) for run in self.runs]

    def is_degenerate(self, task: str) -> bool:
        return any(run.metrics["flags"] or run.metrics["tasks"].get(task, {}).get("flags") for run in self.runs)


class Contrast(NamedTuple):
    ours: Configuration
    reference: Configuration
    seeds: int
    """That both have."""
    differences: dict[str, Difference]


@dataclass(frozen=True)
class Experiment:
    name: str
    configurations: list[Configuration]
    options: ReportOptions

    @property
    def first(self) -> Run:
        return self.configurations[0].runs[0]

    @property
    def tasks(self) -> list[str]:
        return list(self.first.metrics["tasks"])

    @property
    def leakage(self) -> str:
        """The metric of the worst attacker."""
        return WORST_R2 if self.first.config.data.continuous else WORST

    @cached_property
    def varied(self) -> list[str]:
        """The settings, other than the method, in which the configurations differ."""
        return [
            key
            for key in _varied([configuration.settings for configuration in self.configurations])
            if key not in ("method", "name")
        ]

    @property
    def title(self) -> str:
        """The user's own name for the experiment. A preset's says little, so that gives way to the data's."""
        data = self.first.config.data
        if self.name not in (*presets(), "run"):
            return self.name
        is_own = data.source in ("table", "images", "embeddings")
        return data.path.name if is_own and data.path else data.source.rpartition(":")[2]

    @property
    def is_sweep(self) -> bool:
        """Whether some method has several settings."""
        return len({each.family for each in self.configurations}) < len(self.configurations)

    @property
    def folds(self) -> int:
        return len(self.first.folders)

    def selected(self, task: str) -> list[Configuration]:
        """For each method, the configuration that the rule takes on validation rows, or without those the plainest."""
        by_method = grouped(self.configurations, lambda each: each.family)
        if not self.tasks:
            return [
                min(configurations, key=lambda configuration: len(configuration.label)) for configurations in by_method
            ]
        # A constant prediction keeps to any limit on a gap.
        sound = (
            [configuration for configuration in configurations if not configuration.is_degenerate(task)]
            or configurations
            for configurations in by_method
        )
        return [
            configurations[
                self.options.selection.choose([_validation(configuration, task) for configuration in configurations])
            ]
            for configurations in sound
        ]

    def reference(self, task: str, beside: Configuration | None = None) -> Configuration:
        """The one that the user named, or SimCLR, or the first: if it can be, under the conditions of `beside`."""
        selected = self.selected(task)
        selected = [each for each in selected if beside and each.conditions == beside.conditions] or selected
        named = {each.label: each for each in self.configurations} | {each.method: each for each in reversed(selected)}
        return named.get(self.options.reference or REFERENCE) or selected[0]

    def highlighted(self) -> list[Configuration]:
        """The configurations that get a plot of their own."""
        return self.selected(next(iter(self.tasks), CLUSTERING))

    def warnings(self, configuration: Configuration, task: str | None = None) -> list[str]:
        """Those of its seeds, and one if it was selected though it breaks the rule."""
        rule, lines = (
            self.options.selection,
            tally([run_warnings(run.metrics, task) for run in configuration.runs], "seeds"),
        )
        for each in (each for each in self.tasks if rule.limits and task in (None, each)):
            if configuration in self.selected(each) and not rule.is_met_by(_validation(configuration, each)):
                limits = " and ".join(limit.text for limit in rule.limits)
                text = f"No usable setting has {limits} on validation; this one is nearest."
                lines.append(f"{each}: {warning('rule-unmet', text)}")
        return lines

    def harm(self) -> list[str]:
        """Where training has left a pretrained network worse than it was. A report says that before anything else."""
        return [
            f"{each.label}: {line}"
            for each in self.configurations
            for line in tally([run.metrics.get("harm", []) for run in each.runs], "seeds")
        ]

    def all_warnings(self) -> list[str]:
        return [f"{each.label}: {line}" for each in self.configurations for line in self.warnings(each)]

    def contrasts(self, task: str, metrics: Sequence[str]) -> Iterator[Contrast]:
        """Each method's selected configuration against the reference, paired by seed.

        A clustering's other configurations are ablations, and go against their own method's.
        """
        chosen = {each.family: each for each in self.selected(task)}
        pairs = [(each, self.reference(task, each)) for each in chosen.values()]
        pairs += [(each, chosen[each.family]) for each in self.configurations if task == CLUSTERING]
        for ours, reference in pairs:
            sides = [{run.config.seed: run for run in side.runs} for side in (ours, reference)]
            if ours is not reference and (seeds := sorted(sides[0].keys() & sides[1].keys())):
                differences, degenerate = {}, ours.is_degenerate(task) or reference.is_degenerate(task)
                for metric in (
                    metric for metric in metrics if METRICS[metric].kind != "leakage"
                ):  # an attacker's draws are not stored
                    a, b = ([side[seed].resampled[task].get(metric, NOT_MEASURED) for seed in seeds] for side in sides)
                    differences[metric] = difference(metric, a, b, degenerate)
                yield Contrast(ours, reference, len(seeds), differences)


def experiments(folders: Iterable[RunFolder], options: ReportOptions | None = None) -> list[Experiment]:
    everything = []
    for runs in grouped(with_folds_pooled([*map(Run, folders)]), lambda run: run.test_set):
        _tell_apart(runs)
        by_setting = grouped(runs, lambda run: fingerprint(run.settings))
        settings, found = [alike[0].settings for alike in by_setting], []
        for alike in by_setting:
            by_seed = {run.config.seed: run for run in alike}  # a copy of a run is no new evidence
            found.append(
                Configuration(_label(alike[0].settings, settings), [by_seed[seed] for seed in sorted(by_seed)])
            )
        for same in grouped(found, lambda each: each.label):
            for number, each in enumerate(same[1:], start=2):
                each.label += f" ({number})"
        varied = _varied(settings)
        found.sort(
            key=lambda each: (each.method != REFERENCE, each.method, [_order(each.settings.get(key)) for key in varied])
        )
        everything.append(Experiment(runs[0].config.name, found, options or ReportOptions()))
    return everything


def _label(own: Settings, everyone: list[Settings]) -> str:
    """Its name or method, and the settings that tell it apart. What most others share goes without saying."""
    namesakes = [each for each in everyone if each.get("name") == own.get("name")]
    words = [own.get("name") or own["method"]]
    words += [own["method"]] if own.get("name") and "method" in _varied(namesakes) else []
    for key in (key for key in _varied(namesakes) if key in own and key != "method"):
        values = _values(key, namesakes)
        values += [str(_DEFAULTS.get(key))] * (len(namesakes) - len(values))  # a method that ignores it has the default
        if key in CONDITIONS or 2 * values.count(str(own[key])) <= len(values):
            words.append(f"{key}={_FOLDERS.sub('', str(own[key]))}")
    return " ".join(words)


def _varied(settings: list[Settings]) -> list[str]:
    keys = dict.fromkeys(key for each in settings for key in each)
    return [key for key in keys if len(set(_values(key, settings))) > 1]


def _values(key: str, settings: list[Settings]) -> list[str]:
    """Among those that use the key. To lack an added term or an option counts as a value."""
    return [str(each.get(key)) for each in settings if key in each or key.count(".") > 1]


def _tell_apart(runs: list[Run]) -> None:
    """Add to the settings what else differs between runs: the user's name for them, and the content of their files.

    A path is no setting, since files move. Other content under the same settings is one.
    """
    for run in runs if len({run.config.name for run in runs}) > 1 else ():
        run.settings["name"] = None if run.config.name in (*presets(), "run") else run.config.name
    for part, (key, sections) in _CONTENTS.items():
        for alike in grouped(runs, partial(_settings_below, sections)):
            versions = grouped(alike, lambda run: run.folder.status()["fingerprints"].get(part))  # noqa: B023 - used at once
            for number, same in enumerate(versions, start=1) if len(versions) > 1 else ():
                file = f":{Path(same[0].config.data.path or '').name}" * (part == "inputs")
                for run in same:
                    run.settings[key] = f"{number}{file}"


def _settings_below(sections: tuple[str, ...], run: Run) -> str:
    return fingerprint({key: value for key, value in run.settings.items() if key.startswith(sections)})


def _validation(configuration: Configuration, task: str) -> dict[str, Estimate]:
    return {metric: configuration.mean(task, metric, "validation") for metric in metrics_of("task", "embedding")}


def _order(value: Any) -> tuple[float, str]:
    return (value, "") if isinstance(value, int | float) else (np.inf, str(value))
