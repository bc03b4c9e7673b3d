"""Views of the long table. Each is built once, and then set as text or as LaTeX."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from ccl_dist.core.console import TextTable
from ccl_dist.core.errors import without_code
from ccl_dist.metrics.comparison import mean_over_seeds
from ccl_dist.metrics.intervals import Estimate
from ccl_dist.metrics.leakage import ATTACKERS, OWN_ROWS, WORST
from ccl_dist.metrics.registry import HEADLINE, METRICS, metrics_of
from ccl_dist.metrics.regressors import WORST_R2
from ccl_dist.metrics.scored import CLUSTERING
from ccl_dist.report import latex
from ccl_dist.report.experiment import CONDITIONS, Configuration, Experiment
from ccl_dist.report.results import Key, Part

MARKS = {"better": r"^{\ast}", "worse": r"^{\dagger}"}
SHORT_HEADINGS = {WORST: "leakage", WORST_R2: "leakage", "tpr": "TPR", "fpr": "FPR"}


class Line(NamedTuple):
    name: str
    cells: dict[str, list[Estimate]]
    """By metric, an estimate for each seed. An absent metric leaves its cell empty."""
    configuration: Configuration | None = None
    """If the line stands for its own results, which then compete for the best."""
    remark: str = ""


@dataclass(frozen=True)
class ResultTable:
    experiment: Experiment
    task: str
    scope: str
    """Ends the caption."""
    metrics: Sequence[str]
    lines: list[Line]
    remark: str = ""
    is_by_group: bool = False

    def text(self) -> TextTable:
        """Means over seeds, with their intervals."""
        rows = []
        for name, cells, configuration, remark in self.lines:
            means = {metric: METRICS[metric].interval(mean_over_seeds(each, metric)) for metric, each in cells.items()}
            seeds = len(configuration.runs) if configuration else ""
            rows.append([name, seeds, *(means.get(metric, "") for metric in self.metrics), remark])
        header = [self._first_heading, "seeds", *(METRICS[metric].heading for metric in self.metrics), self.remark]
        width = len(header) - (not self.remark)
        caption = f"{self._caption}: {self._rows.lower()}, mean over seeds with 95% intervals"
        return TextTable(caption, header[:width], [row[:width] for row in rows])

    def latex(self, label: str, notices: Sequence[str]) -> str:
        """Mean and sd, the best in bold, and every warning as a footnote."""
        experiment, reference = self.experiment, self.experiment.reference(self.task)
        contrasts = () if self.is_by_group else experiment.contrasts(self.task, self.metrics)
        differences = {
            each.ours: each.differences
            for each in contrasts
            if each.reference is experiment.reference(self.task, each.ours)
        }
        best, rows = {metric: self._best(metric) for metric in self.metrics}, []
        for line in self.lines:
            found = differences.get(line.configuration, {}) if line.configuration else {}
            marks = {metric: MARKS.get(each.verdict, "") for metric, each in found.items()}
            cells = [_cell(name, line.cells.get(name), line.name in best[name], marks.get(name, "")) for name in best]
            warnings = experiment.warnings(line.configuration, self.task) if line.configuration else []
            rows.append(latex.Row(line.name, cells, [*map(without_code, warnings)]))
        legend = [latex.text(" ".join(self._method(notices)))]
        if any(best.values()):
            legend.append("Bold is the best mean, apart from constant or collapsed models.")
        if differences:
            is_conditional = set(CONDITIONS) & set(experiment.varied)
            against = f"{reference.method} under the same conditions" if is_conditional else reference.label
            legend.append(rf"${MARKS['better']}$ is better and ${MARKS['worse']}$ worse than {latex.text(against)}")
            legend.append(r"by a paired 95\% interval over rows and seeds.")
        legend += [latex.text(f"{name} is {METRICS[name].meaning}.") for name in self.metrics if METRICS[name].meaning]
        return latex.table(
            self._caption, label, [self._first_heading, *map(self._heading, best)], rows, " ".join(legend)
        )

    @property
    def _caption(self) -> str:
        return f"{self.experiment.title}, {self.task}{self.scope}"

    @property
    def _first_heading(self) -> str:
        return "method: group (rows)" if self.is_by_group else "method"

    @property
    def _rows(self) -> str:
        pooled = f" of {self.experiment.folds} folds, pooled" * (self.experiment.folds > 1)
        return ("All clustered rows" if self.task == CLUSTERING else "Test rows") + pooled

    def _heading(self, metric: str) -> str:
        arrow = r" $\downarrow$" if METRICS[metric].lower_is_better else r" $\uparrow$"
        return latex.text(SHORT_HEADINGS.get(metric, METRICS[metric].heading)) + arrow * (not self.is_by_group)

    def _method(self, notices: Sequence[str]) -> list[str]:
        counts = sorted({len(line.configuration.runs) for line in self.lines if line.configuration})
        seeds = "one seed" if counts == [1] else f"mean ± sd over {' or '.join(map(str, counts))} seeds"
        return [f"{self._rows}; {seeds}.", *notices, *selection_note(self.experiment)]

    def _best(self, metric: str) -> list[str]:
        """The names of the lines that tie as printed, under each of the conditions. A lone one is not best."""
        sign, shown = -1 if METRICS[metric].lower_is_better else 1, defaultdict[str, dict[str, float]](dict)
        for name, cells, configuration, _ in [] if self.is_by_group else self.lines:
            mean = mean_over_seeds(cells[metric], metric).value if configuration else None
            if configuration and mean is not None and not configuration.is_degenerate(self.task):
                shown[str(configuration.conditions)][name] = sign * float(METRICS[metric].number(mean))
        rivals = (each for each in shown.values() if len(each) > 1)
        return [name for each in rivals for name, value in each.items() if value == max(each.values())]


def _cell(metric: str, by_seed: Sequence[Estimate] | None, is_best: bool, mark: str) -> str:
    values, number = [each.value for each in by_seed or () if each.value is not None], METRICS[metric].number
    if not by_seed or len(values) < len(by_seed):
        return "undefined" if by_seed else ""
    mean = number(float(np.mean(values)))
    spread = rf" \pm {number(float(np.std(values, ddof=1)))}" if len(values) > 1 else ""
    return rf"$\mathbf{{{mean}}}{spread}{mark}$" if is_best else f"${mean}{spread}{mark}$"


def selection_note(experiment: Experiment) -> list[str]:
    note = f"Each method's setting is selected on validation rows: {experiment.options.selection.describe()}."
    return [note] if experiment.is_sweep and experiment.tasks else []


def main_metrics(experiment: Experiment, task: str, default: Sequence[str] = ()) -> tuple[str, ...]:
    """Those that the user chose, or else the headline ones."""
    if task != CLUSTERING:
        return experiment.options.metrics_among([*metrics_of("task", "embedding"), experiment.leakage], HEADLINE)
    defined = [name for name in metrics_of("clustering") if experiment.first.results[Key("", name)].value is not None]
    return experiment.options.metrics_among(defined, [name for name in default or defined if name in defined])


def results(experiment: Experiment, task: str, metrics: Sequence[str], only_selected: bool = False) -> ResultTable:
    """Each configuration, beside the majority class."""
    rule, selected, lines = experiment.options.selection, experiment.selected(task), []
    judged = dict.fromkeys(["accuracy", rule.aim or "dp", *(limit.metric for limit in rule.limits)])
    reference, shown = experiment.reference(task), selected if only_selected else experiment.configurations
    for each in dict.fromkeys([reference, *shown] if only_selected else shown):
        remark = " / ".join(METRICS[name].number(each.mean(task, name, "validation").value or 0) for name in judged)
        remark += " (selected)" * (each in selected)
        lines.append(Line(each.label, {name: each.estimates(task, name) for name in metrics}, each, remark))
        if plain := [name for name in metrics if each.has(task, name, "unconstrained")]:
            cells = {name: each.estimates(task, name, "unconstrained") for name in plain}
            lines.append(Line(f"{each.label}, unconstrained", cells))
    if "accuracy" in metrics:
        lines.append(Line("majority class", {"accuracy": selected[0].estimates(task, "majority_accuracy")[:1]}))
    remark = f"validation {' / '.join(METRICS[name].heading for name in judged)}" if selection_note(experiment) else ""
    return ResultTable(
        experiment, task, ", every setting" * (experiment.is_sweep and not only_selected), metrics, lines, remark
    )


def by_group(experiment: Experiment, task: str) -> ResultTable:
    """With more than two classes, only the accuracy is a single number."""
    tested, lines = experiment.first.metrics["tasks"][task], []
    rates = ["accuracy", *(["selection_rate", "tpr", "fpr"] if len(tested["classes"]) == 2 else [])]
    for each, (group, counts) in product(experiment.selected(task), tested["groups"].items()):
        cells = {rate: each.estimates(task, rate, group=group) for rate in rates}
        lines.append(Line(f"{each.label}: {group} ({counts['rows']:,})", cells, each))
    return ResultTable(experiment, task, ", by group", rates, lines, is_by_group=True)


def paper_tables(experiment: Experiment, label: str, notices: Sequence[str]) -> Iterator[str]:
    """For each task: each method's selected setting, all settings of a sweep, and the rates by group."""
    for number, task in enumerate([CLUSTERING] if experiment.first.config.clusters else experiment.tasks, start=1):
        own = re.sub(r"[^a-z0-9]+", "-", f"{label} {experiment.title} {task}".lower()).strip("-")
        own += f"-{number}" if len(experiment.tasks) > 1 else ""  # two names may shrink to one
        metrics = main_metrics(experiment, task, ("acc", "nmi", "balance", "conf_diff"))
        yield results(experiment, task, metrics, only_selected=True).latex(own, notices)
        if experiment.is_sweep:
            yield results(experiment, task, metrics).latex(f"{own}-all", notices)
        if task != CLUSTERING:
            yield by_group(experiment, task).latex(f"{own}-groups", notices)


def differences(experiment: Experiment, task: str, metrics: Sequence[str]) -> TextTable:
    rows = [
        [
            f"{ours.label} minus {reference.label}",
            METRICS[name].heading,
            METRICS[name].interval(each.estimate, True),
            each.verdict,
        ]
        for ours, reference, _, by_metric in experiment.contrasts(task, metrics)
        for name, each in by_metric.items()
    ]
    header = ["comparison", "metric", "difference", "verdict"]
    return TextTable(f"{experiment.title}, {task}: paired differences", header, rows)


def attackers(experiment: Experiment) -> TextTable:
    unit = (worst := experiment.leakage).removeprefix("worst_")

    def row(label: str, configuration: Configuration, part: Part) -> list[str]:
        cells = [label, METRICS[worst].interval(configuration.mean("", worst, part))]
        for kind in ATTACKERS:
            areas = (configuration.mean("", f"{kind}{rows}_{unit}", part).value for rows in ("", "_unseen"))
            cells.append(" / ".join("-" if area is None else f"{area:.2f}" for area in areas))
        return cells

    rows = [row(each.label, each, "test") for each in experiment.configurations if each.runs[0].metrics["leakage"]]
    rows += [row("the inputs", each, "inputs") for each in experiment.configurations if each.has("", worst, "inputs")][
        :1
    ]
    header = [
        "method",
        "worst attacker",
        *(METRICS[name].title.removeprefix("leakage, ") for name in OWN_ROWS.values()),
    ]
    caption = (
        f"{experiment.title}: test {unit.upper()} of attackers that learnt on the encoder's own rows / on other rows"
    )
    return TextTable(caption, header, rows)


def provenance(experiment: Experiment) -> TextTable:
    keys = ("hardware", "world_size", "threads", "precision", "loader", "started")
    rows, software = [], set()
    for folder in (folder for each in experiment.configurations for run in each.runs for folder in run.folders):
        made = (status := folder.status())["provenance"]
        software.add(", ".join(f"{name} {version}" for name, version in made["versions"].items()))
        rows.append([folder.path.name, f"{status['step']:,}", *(str(made[key]) for key in keys)])
    return TextTable("; ".join(sorted(software)), ["run", "steps", *(key.replace("_", " ") for key in keys)], rows)
