"""Grouping finished runs for a report.

A `Configuration` is the runs that differ only in their seed. An `Experiment` is the configurations that were tested on
the same rows, and so can be compared.

- A configuration's "label" is its name in the report, such as `ccl loss.temperature=0.1`.
- Its "conditions" are the settings that make the problem harder or easier, such as `data.skew`: see `labels.py`.
- A "family" is the configurations that share a method, a name and their conditions. They differ in the settings that a
  sweep tunes, and a rule "selects" one of them on the validation rows.
- The "reference" is the configuration that the others are compared with.
- A run is "degenerate" if it has a flag, which is a warning about its results in metrics.json.

A `task` names what is predicted, or is `CLUSTERING` for a clustering's scores. `results.py` defines a `Part`.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ccl_dist.core.errors import UserError, did_you_mean, warning
from ccl_dist.core.methods import REFERENCE
from ccl_dist.core.run_folder import RunFolder
from ccl_dist.core.storage import fingerprint
from ccl_dist.metrics.comparison import Difference, Selection, difference, mean_over_seeds, show_degeneracy
from ccl_dist.metrics.intervals import Estimate
from ccl_dist.metrics.leakage import WORST
from ccl_dist.metrics.registry import METRICS, metrics_of
from ccl_dist.metrics.regressors import WORST_R2
from ccl_dist.metrics.scored import CLUSTERING
from ccl_dist.report.labels import CONDITIONS, is_users_name, label_of, tell_apart, varied_keys
from ccl_dist.report.results import NOT_MEASURED, Key, Part, Run, grouped, run_warnings, tally, with_folds_pooled


@dataclass(frozen=True)
class ReportOptions:
    """What the user asked a report to show."""

    metrics: tuple[str, ...] = ()
    """The columns of the main tables. With none, the tables have their default columns."""
    reference: str | None = None
    """The method, or the label of the configuration, that the others are compared with."""
    selection: Selection = Selection()  # noqa: RUF009 - it is frozen
    """The rule that selects one configuration of each family."""

    @classmethod
    def parse(cls, metrics: str, reference: str | None, selection: str | None = None) -> "ReportOptions":
        """Read the flags `--metrics`, `--reference` and `--select`."""
        names = [name.strip() for name in metrics.split(",") if name.strip()]
        known = [*metrics_of("task", "embedding", "clustering"), WORST, WORST_R2]
        for name in names:
            if name not in known:
                raise UserError(f"--metrics: there is no {name!r}. {did_you_mean(name, known)}", code="unknown-metric")
        return cls(tuple(dict.fromkeys(names)), reference, Selection.parse(selection))

    def metrics_among(self, offered: Collection[str], default: Sequence[str]) -> tuple[str, ...]:
        """Return the user's metrics that are `offered`, or `default` if none is."""
        return tuple(name for name in self.metrics if name in offered) or tuple(default)

    def refuse_unless_offered(self, references: Collection[str], clusters: Collection[bool]) -> None:
        """Refuse a reference that is not among `references`, and a metric that none of the experiments has.

        `references` are the methods and labels that the runs have. `clusters` holds True if any run is a clustering,
        and False if any is not.
        """
        if self.reference and self.reference not in references:
            raise UserError(
                f"--reference: no run is {self.reference!r}. {did_you_mean(self.reference, references)}",
                code="unknown-reference",
            )
        for name in self.metrics:
            needs_clustering = METRICS[name].kind == "clustering"
            if needs_clustering not in clusters:
                offered = [*metrics_of("task"), WORST] if needs_clustering else metrics_of("clustering")
                raise UserError(
                    f"--metrics: these runs have no {name!r}. They have {', '.join(offered)}.", code="absent-metric"
                )


@dataclass(eq=False)
class Configuration:
    """The runs that share all their settings but the seed."""

    label: str
    runs: list[Run]
    """One run for each seed, in the order of the seeds."""

    @property
    def method(self) -> str:
        return self.runs[0].config.method

    @property
    def settings(self) -> dict[str, Any]:
        return self.runs[0].settings

    @property
    def conditions(self) -> list[object]:
        """The values of the `CONDITIONS` settings."""
        return [self.settings[key] for key in CONDITIONS]

    @property
    def family(self) -> tuple[object, ...]:
        """The method, the name and the conditions. A report selects one configuration from each family."""
        return self.method, self.settings.get("name"), *self.conditions

    @property
    def aim(self) -> str:
        """The name of the metric that the heads were chosen to maximise."""
        return self.runs[0].config.eval.aim

    def estimates(self, task: str, metric: str, part: Part = "test", group: str = "") -> list[Estimate]:
        """Return each seed's estimate of a metric, which is `NOT_MEASURED` where a seed lacks it.

        `task` is ignored for leakage and for a clustering's scores. `group` names the group of a rate within one group.
        """
        is_by_task = METRICS[metric].kind in ("task", "embedding", "group")
        key = Key(task if is_by_task else "", metric, part, group)
        return [run.results.get(key, NOT_MEASURED) for run in self.runs]

    def mean(self, task: str, metric: str, part: Part = "test", group: str = "") -> Estimate:
        """Return a metric's mean over the seeds, with its interval."""
        return mean_over_seeds(self.estimates(task, metric, part, group), metric)

    def has(self, task: str, metric: str, part: Part = "test", group: str = "") -> bool:
        """Whether the first seed measured this metric, even if it came out undefined."""
        return self.estimates(task, metric, part, group)[0] is not NOT_MEASURED

    def constraints(self, task: str) -> dict[str, Any]:
        """Return the first seed's record of a task's fairness limits, which is empty without limits.

        That is the task's `budget` in metrics.json, whose keys the docstring of `results.py` lists.
        """
        return self.runs[0].metrics["tasks"].get(task, {}).get("budget", {})

    def by_seed(self) -> list["Configuration"]:
        """Return each seed as a configuration of its own."""
        return [Configuration(self.label, [run]) for run in self.runs]

    def is_degenerate(self, task: str) -> bool:
        """Whether any seed's embedding or clustering has collapsed, or its predictions of this task are constant."""
        return any(
            show_degeneracy([*run.metrics["flags"], *run.metrics["tasks"].get(task, {}).get("flags", ())])
            for run in self.runs
        )


class Contrast(NamedTuple):
    """The paired differences between two configurations, by metric: `ours` minus `reference`."""

    ours: Configuration
    reference: Configuration
    seeds: int
    """The number of seeds that both configurations have."""
    differences: dict[str, Difference]


@dataclass(frozen=True)
class Experiment:
    """The configurations that were tested on the same rows."""

    name: str
    configurations: list[Configuration]
    options: ReportOptions

    @property
    def first(self) -> Run:
        """The first run, which speaks for what all runs share, such as their tasks."""
        return self.configurations[0].runs[0]

    @property
    def tasks(self) -> list[str]:
        return list(self.first.metrics["tasks"])

    @property
    def leakage(self) -> str:
        """The name of the metric that scores the strongest attacker."""
        return WORST_R2 if self.first.config.data.continuous else WORST

    @cached_property
    def varied(self) -> list[str]:
        """The keys, other than the method and the name, in which the configurations differ."""
        keys = varied_keys([configuration.settings for configuration in self.configurations])
        return [key for key in keys if key not in ("method", "name")]

    @property
    def title(self) -> str:
        """The user's own name for the experiment, or else the data's name, since a preset's says little."""
        if is_users_name(self.name):
            return self.name
        data = self.first.config.data
        is_users_data = data.source in ("table", "images", "embeddings")
        if is_users_data and data.path:
            return data.path.name
        return data.source.rpartition(":")[2]

    @property
    def is_sweep(self) -> bool:
        """Whether some family has several configurations to select from."""
        families = {configuration.family for configuration in self.configurations}
        return len(families) < len(self.configurations)

    @property
    def folds(self) -> int:
        """The number of folds that are pooled, which is 1 if none are."""
        return len(self.first.folders)

    def selected(self, task: str) -> list[Configuration]:
        """Return one configuration of each family: the one that the selection rule takes on validation rows.

        Without tasks there are no validation metrics, so the one with the shortest label is taken.
        """
        families = grouped(self.configurations, lambda configuration: configuration.family)
        if not self.tasks:
            return [min(family, key=lambda configuration: len(configuration.label)) for family in families]
        selected = []
        for family in families:
            # A constant prediction keeps to any limit on a gap, so it competes only if there is nothing else.
            sound = [configuration for configuration in family if not configuration.is_degenerate(task)]
            candidates = sound or family
            position = self.options.selection.choose([_validation(candidate, task) for candidate in candidates])
            selected.append(candidates[position])
        return selected

    def reference(self, task: str, beside: Configuration | None = None) -> Configuration:
        """Return the configuration that others are compared with: the one that the user named, SimCLR, or the first.

        A method's name stands for its selected configuration. Where possible, that is one which was run under the same
        conditions as `beside`. A label may name any configuration, selected or not.
        """
        candidates = self.selected(task)
        if beside:
            comparable = [candidate for candidate in candidates if candidate.conditions == beside.conditions]
            candidates = comparable or candidates
        wanted = self.options.reference or REFERENCE
        for candidate in candidates:
            if candidate.method == wanted:
                return candidate
        by_label = {configuration.label: configuration for configuration in self.configurations}
        return by_label.get(wanted, candidates[0])

    def highlighted(self) -> list[Configuration]:
        """Return the configurations that get a plot of their own: those that are selected for the first task."""
        return self.selected(next(iter(self.tasks), CLUSTERING))

    def warnings(self, configuration: Configuration, task: str | None = None) -> list[str]:
        """Return the warnings of a configuration's seeds: their own, and those of one `task` or of all tasks.

        One more is added for each task on which it is selected, though it misses the limits of the selection rule.
        """
        lines = tally([run_warnings(run.metrics, task) for run in configuration.runs], unit="seeds")
        rule = self.options.selection
        if not rule.limits:
            return lines
        for name in self.tasks:
            is_selected = task in (None, name) and configuration in self.selected(name)
            if is_selected and not rule.is_met_by(_validation(configuration, name)):
                limits = " and ".join(limit.text for limit in rule.limits)
                text = f"No usable setting has {limits} on validation; this one is nearest."
                lines.append(f"{name}: {warning('rule-unmet', text)}")
        return lines

    def harm(self) -> list[str]:
        """Return the warnings that training has left a pretrained network worse than it was. A report opens on them."""
        lines = []
        for configuration in self.configurations:
            by_seed = [run.metrics.get("harm", []) for run in configuration.runs]
            lines += [f"{configuration.label}: {line}" for line in tally(by_seed, unit="seeds")]
        return lines

    def all_warnings(self) -> list[str]:
        """Return the warnings of all configurations, each after its configuration's label."""
        lines = []
        for configuration in self.configurations:
            lines += [f"{configuration.label}: {line}" for line in self.warnings(configuration)]
        return lines

    def contrasts(self, task: str, metrics: Sequence[str]) -> Iterator[Contrast]:
        """Compare each selected configuration with the reference, on the seeds that both have.

        In a clustering, each configuration that is not selected is an ablation, and is also compared with its own
        family's selected one.
        """
        selected = {configuration.family: configuration for configuration in self.selected(task)}
        pairs = [(configuration, self.reference(task, beside=configuration)) for configuration in selected.values()]
        if task == CLUSTERING:
            pairs += [(configuration, selected[configuration.family]) for configuration in self.configurations]
        for ours, reference in pairs:
            if ours is reference:
                continue
            contrast = _contrast(ours, reference, task, metrics)
            if contrast:
                yield contrast


def _contrast(ours: Configuration, reference: Configuration, task: str, metrics: Sequence[str]) -> Contrast | None:
    """Pair two configurations' runs by seed, and take the differences in all `metrics` but those of leakage.

    It returns None if they share no seed.
    """
    our_runs = {run.config.seed: run for run in ours.runs}
    their_runs = {run.config.seed: run for run in reference.runs}
    seeds = sorted(our_runs.keys() & their_runs.keys())
    if not seeds:
        return None
    is_degenerate = ours.is_degenerate(task) or reference.is_degenerate(task)
    differences = {}
    for metric in metrics:
        if METRICS[metric].kind == "leakage":  # an attacker's bootstrap draws are not stored
            continue
        our_estimates = [our_runs[seed].resampled[task].get(metric, NOT_MEASURED) for seed in seeds]
        their_estimates = [their_runs[seed].resampled[task].get(metric, NOT_MEASURED) for seed in seeds]
        differences[metric] = difference(metric, our_estimates, their_estimates, degenerate=is_degenerate)
    return Contrast(ours, reference, len(seeds), differences)


def _validation(configuration: Configuration, task: str) -> dict[str, Estimate]:
    """Return what the selection rule reads: each metric's mean over the seeds, on the validation rows."""
    return {metric: configuration.mean(task, metric, "validation") for metric in metrics_of("task", "embedding")}


def experiments(folders: Iterable[RunFolder], options: ReportOptions | None = None) -> list[Experiment]:
    """Read finished runs, pool their folds, and return one experiment for each set of test rows."""
    runs = with_folds_pooled([Run(folder) for folder in folders])
    return [
        Experiment(comparable[0].config.name, _configurations(comparable), options or ReportOptions())
        for comparable in grouped(runs, lambda run: run.test_set)
    ]


def _configurations(runs: list[Run]) -> list[Configuration]:
    """Group one experiment's runs into labelled configurations: SimCLR's first, and then by method and settings."""
    tell_apart(runs)
    by_settings = grouped(runs, lambda run: fingerprint(run.settings))
    all_settings = [alike[0].settings for alike in by_settings]
    configurations = []
    for alike in by_settings:
        by_seed = {run.config.seed: run for run in alike}  # a copy of a run is no new evidence
        label = label_of(alike[0].settings, all_settings)
        configurations.append(Configuration(label, [by_seed[seed] for seed in sorted(by_seed)]))
    # Configurations that would share a label are told apart as "ccl", "ccl (2)" and so on.
    for namesakes in grouped(configurations, lambda configuration: configuration.label):
        for number, configuration in enumerate(namesakes[1:], start=2):
            configuration.label += f" ({number})"

    varied = varied_keys(all_settings)

    def sort_key(configuration: Configuration) -> tuple[Any, ...]:
        values = [_sortable(configuration.settings.get(key)) for key in varied]
        return configuration.method != REFERENCE, configuration.method, values

    return sorted(configurations, key=sort_key)


def _sortable(value: Any) -> tuple[float, str]:
    """Return a key that sorts numbers by their size, and all other values after them as text."""
    return (value, "") if isinstance(value, int | float) else (np.inf, str(value))
