"""The tables of an experiment. A table of results is built once, and then set as text or as LaTeX.

A configuration is the runs that differ only in their seed, and an experiment is the configurations that share their
test rows. `experiment.py` defines these, and a configuration's label and conditions, which of them are "selected",
which is the "reference", and what is "degenerate". `notices` are sentences about the whole report, such as that some
runs are unfinished.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ccl_dist.core.console import TextTable
from ccl_dist.core.errors import without_code
from ccl_dist.metrics.comparison import Difference, mean_over_seeds
from ccl_dist.metrics.intervals import Estimate
from ccl_dist.metrics.leakage import ATTACKERS, OWN_ROWS, WORST
from ccl_dist.metrics.registry import HEADLINE, METRICS, metrics_of
from ccl_dist.metrics.regressors import WORST_R2
from ccl_dist.metrics.scored import CLUSTERING
from ccl_dist.report import latex
from ccl_dist.report.experiment import Configuration, Experiment
from ccl_dist.report.labels import CONDITIONS
from ccl_dist.report.results import Key, Part

MARKS = {"better": r"^{\ast}", "worse": r"^{\dagger}"}
"""The LaTeX superscript on a figure that is detectably better or worse than the reference's."""
SHORT_HEADINGS = {WORST: "leakage", WORST_R2: "leakage", "tpr": "TPR", "fpr": "FPR"}
DIFFERENCES_HEADER = ("comparison", "metric", "difference", "verdict")


class Line(NamedTuple):
    """One row of a `ResultTable`."""

    name: str
    cells: dict[str, list[Estimate]]
    """For each metric, an estimate for each seed. An absent metric leaves its cell empty."""
    configuration: Configuration | None = None
    """The configuration whose own results these are. A line without one, such as the majority class, is never best."""
    remark: str = ""
    """The cell in the last column of the text form."""


@dataclass(frozen=True)
class ResultTable:
    """One task's metrics, with a line for each configuration, or for each configuration and group."""

    experiment: Experiment
    task: str
    scope: str
    """The end of the caption, such as ", by group"."""
    metrics: Sequence[str]
    """The names of the metrics, one for each column."""
    lines: list[Line]
    remark: str = ""
    """The heading over the lines' remarks. If it is empty, that column is left out."""
    is_by_group: bool = False

    def text(self) -> TextTable:
        """Set the table as text, with the means over seeds and their intervals."""
        header = [self._first_heading, "seeds", *(METRICS[metric].heading for metric in self.metrics)]
        if self.remark:
            header.append(self.remark)
        rows = []
        for line in self.lines:
            seeds = len(line.configuration.runs) if line.configuration else ""
            row = [line.name, seeds, *(_text_cell(metric, line.cells.get(metric)) for metric in self.metrics)]
            if self.remark:
                row.append(line.remark)
            rows.append(row)
        caption = f"{self._caption}: {self._scored_rows.lower()}, mean over seeds with 95% intervals"
        return TextTable(caption, header, rows)

    def latex(self, label: str, notices: Sequence[str]) -> str:
        """Set the table as LaTeX, with means and standard deviations, the best in bold, and warnings as footnotes.

        `label` is the key for LaTeX's references to the table, and the `notices` go below it.
        """
        differences = self._differences()
        best = {metric: self._best(metric) for metric in self.metrics}
        rows = []
        for line in self.lines:
            marks = {}
            warnings = []
            if line.configuration:
                changes = differences.get(line.configuration, {})
                marks = {metric: MARKS.get(change.verdict, "") for metric, change in changes.items()}
                warnings = self.experiment.warnings(line.configuration, self.task)
            cells = [
                _latex_cell(metric, line.cells.get(metric), is_best=line.name in winners, mark=marks.get(metric, ""))
                for metric, winners in best.items()
            ]
            rows.append(latex.Row(line.name, cells, [without_code(warning) for warning in warnings]))
        header = [self._first_heading, *map(self._latex_heading, best)]
        legend = self._legend(notices, has_bold=any(best.values()), has_marks=bool(differences))
        return latex.table(self._caption, label, header, rows, legend)

    @property
    def _caption(self) -> str:
        return f"{self.experiment.title}, {self.task}{self.scope}"

    @property
    def _first_heading(self) -> str:
        return "method: group (rows)" if self.is_by_group else "method"

    @property
    def _scored_rows(self) -> str:
        rows = "All clustered rows" if self.task == CLUSTERING else "Test rows"
        folds = self.experiment.folds
        return f"{rows} of {folds} folds, pooled" if folds > 1 else rows

    def _latex_heading(self, metric: str) -> str:
        heading = latex.text(SHORT_HEADINGS.get(metric, METRICS[metric].heading))
        if self.is_by_group:
            return heading
        arrow = r"$\downarrow$" if METRICS[metric].lower_is_better else r"$\uparrow$"
        return f"{heading} {arrow}"

    def _legend(self, notices: Sequence[str], has_bold: bool, has_marks: bool) -> str:
        """Return the LaTeX below the table, which says how the figures were made and what the marks mean."""
        experiment = self.experiment
        seed_counts = sorted({len(line.configuration.runs) for line in self.lines if line.configuration})
        seeds = "one seed" if seed_counts == [1] else f"mean ± sd over {' or '.join(map(str, seed_counts))} seeds"
        how_measured = [f"{self._scored_rows}; {seeds}.", *notices, *selection_note(experiment)]
        legend = [latex.text(" ".join(how_measured))]
        if has_bold:
            legend.append("Bold is the best mean, apart from constant or collapsed models.")
        if has_marks:
            reference = experiment.reference(self.task)
            varies_conditions = any(key in experiment.varied for key in CONDITIONS)
            against = f"{reference.method} under the same conditions" if varies_conditions else reference.label
            legend.append(rf"${MARKS['better']}$ is better and ${MARKS['worse']}$ worse than {latex.text(against)}")
            legend.append(r"by a paired 95\% interval over rows and seeds.")
        legend += [latex.text(f"{name} is {METRICS[name].meaning}.") for name in self.metrics if METRICS[name].meaning]
        return " ".join(legend)

    def _differences(self) -> dict[Configuration, dict[str, Difference]]:
        """Return each selected configuration's differences from the reference, by metric.

        A clustering also compares the settings of one method with each other. Those differences are left out, since
        the legend names only the reference.
        """
        if self.is_by_group:
            return {}
        return {
            contrast.ours: contrast.differences
            for contrast in self.experiment.contrasts(self.task, self.metrics)
            if contrast.reference is self.experiment.reference(self.task, beside=contrast.ours)
        }

    def _best(self, metric: str) -> list[str]:
        """Return the names of the lines with the best mean as it is printed, under each set of conditions.

        A degenerate model does not compete, and a line that has no rival is not best.
        """
        if self.is_by_group:
            return []
        sign = -1 if METRICS[metric].lower_is_better else 1
        by_conditions: dict[str, dict[str, float]] = defaultdict(dict)  # each line's score, of which higher is better
        for line in self.lines:
            if not line.configuration or line.configuration.is_degenerate(self.task):
                continue
            mean = mean_over_seeds(line.cells[metric], metric).value
            if mean is not None:
                printed = float(METRICS[metric].number(mean))
                by_conditions[str(line.configuration.conditions)][line.name] = sign * printed
        best = []
        for scores in by_conditions.values():
            if len(scores) > 1:
                best += [name for name, score in scores.items() if score == max(scores.values())]
        return best


def _text_cell(metric: str, by_seed: Sequence[Estimate] | None) -> str:
    return "" if by_seed is None else METRICS[metric].interval(mean_over_seeds(by_seed, metric))


def _latex_cell(metric: str, by_seed: Sequence[Estimate] | None, is_best: bool, mark: str) -> str:
    """Set the seeds' mean and standard deviation as LaTeX. `mark` is one of the `MARKS`, or empty."""
    if not by_seed:
        return ""
    values = [estimate.value for estimate in by_seed if estimate.value is not None]
    if len(values) < len(by_seed):
        return "undefined"
    number = METRICS[metric].number
    mean = number(float(np.mean(values)))
    spread = rf" \pm {number(float(np.std(values, ddof=1)))}" if len(values) > 1 else ""
    return rf"$\mathbf{{{mean}}}{spread}{mark}$" if is_best else f"${mean}{spread}{mark}$"


def selection_note(experiment: Experiment) -> list[str]:
    """Return the sentence that states the selection rule, or no sentence if the rule had nothing to select."""
    note = f"Each method's setting is selected on validation rows: {experiment.options.selection.describe()}."
    return [note] if experiment.is_sweep and experiment.tasks else []


def main_metrics(experiment: Experiment, task: str, default: Sequence[str] = ()) -> tuple[str, ...]:
    """Return the columns of the main tables: the metrics that the user chose, or else the headline ones.

    For a clustering, the fallback is the scores in `default` that are defined, or without `default` all that are.
    Any other task ignores `default`.
    """
    if task != CLUSTERING:
        return experiment.options.metrics_among([*metrics_of("task", "embedding"), experiment.leakage], HEADLINE)
    defined = [name for name in metrics_of("clustering") if experiment.first.results[Key("", name)].value is not None]
    fallback = [name for name in default if name in defined] if default else defined
    return experiment.options.metrics_among(defined, fallback)


def results(experiment: Experiment, task: str, metrics: Sequence[str], only_selected: bool = False) -> ResultTable:
    """Build the table of the configurations, their unconstrained probes and the majority class.

    An unconstrained probe is a head under no fairness limits, which only a run with limits has beside its own. With
    `only_selected`, the table has just the reference and the selected configurations. In a sweep, each line's remark
    gives the validation metrics that the selection rule reads.
    """
    rule = experiment.options.selection
    # The default rule has no `aim`, and seeks a small dp.
    rule_metrics = dict.fromkeys(["accuracy", rule.aim or "dp", *(limit.metric for limit in rule.limits)])
    selected = experiment.selected(task)
    shown = experiment.configurations
    if only_selected:
        shown = list(dict.fromkeys([experiment.reference(task), *selected]))

    lines = []
    for configuration in shown:
        validation = {name: configuration.mean(task, name, "validation").value or 0 for name in rule_metrics}
        remark = " / ".join(METRICS[name].number(value) for name, value in validation.items())
        if configuration in selected:
            remark += " (selected)"
        cells = {name: configuration.estimates(task, name) for name in metrics}
        lines.append(Line(configuration.label, cells, configuration, remark))
        unconstrained = [name for name in metrics if configuration.has(task, name, "unconstrained")]
        if unconstrained:
            cells = {name: configuration.estimates(task, name, "unconstrained") for name in unconstrained}
            lines.append(Line(f"{configuration.label}, unconstrained", cells))
    if "accuracy" in metrics:  # the majority's accuracy depends only on the test rows, so one seed gives it
        lines.append(Line("majority class", {"accuracy": selected[0].estimates(task, "majority_accuracy")[:1]}))

    remark_heading = ""
    if selection_note(experiment):
        remark_heading = "validation " + " / ".join(METRICS[name].heading for name in rule_metrics)
    scope = ", every setting" if experiment.is_sweep and not only_selected else ""
    return ResultTable(experiment, task, scope, metrics, lines, remark=remark_heading)


def by_group(experiment: Experiment, task: str) -> ResultTable:
    """Build the table of each selected configuration's rates in each group.

    With more than two classes it holds only the accuracy, since no other rate is then a single number.
    """
    tested = experiment.first.metrics["tasks"][task]
    rates = ["accuracy"]
    if len(tested["classes"]) == 2:
        rates += ["selection_rate", "tpr", "fpr"]
    lines = []
    for configuration in experiment.selected(task):
        for group, stored in tested["groups"].items():
            cells = {rate: configuration.estimates(task, rate, group=group) for rate in rates}
            lines.append(Line(f"{configuration.label}: {group} ({stored['rows']:,})", cells, configuration))
    return ResultTable(experiment, task, ", by group", rates, lines, is_by_group=True)


def paper_tables(experiment: Experiment, label: str, notices: Sequence[str]) -> Iterator[str]:
    """Yield each task's LaTeX tables: the selected configurations, all those of a sweep, and the rates by group.

    `label` starts the tables' LaTeX labels, to tell the experiments of one report apart. It may be empty.
    """
    tasks = [CLUSTERING] if experiment.first.config.clusters else experiment.tasks
    for number, task in enumerate(tasks, start=1):
        task_label = re.sub(r"[^a-z0-9]+", "-", f"{label} {experiment.title} {task}".lower()).strip("-")
        if len(experiment.tasks) > 1:
            task_label += f"-{number}"  # or tasks whose names differ only in symbols would share a label
        metrics = main_metrics(experiment, task, default=("acc", "nmi", "balance", "conf_diff"))
        yield results(experiment, task, metrics, only_selected=True).latex(task_label, notices)
        if experiment.is_sweep:
            yield results(experiment, task, metrics).latex(f"{task_label}-all", notices)
        if task != CLUSTERING:
            yield by_group(experiment, task).latex(f"{task_label}-groups", notices)


def differences(experiment: Experiment, task: str, metrics: Sequence[str]) -> TextTable:
    """Tabulate the paired differences between the configurations, with their verdicts."""
    rows = []
    for contrast in experiment.contrasts(task, metrics):
        rows += difference_rows(f"{contrast.ours.label} minus {contrast.reference.label}", contrast.differences)
    return TextTable(f"{experiment.title}, {task}: paired differences", DIFFERENCES_HEADER, rows)


def difference_rows(comparison: str, by_metric: dict[str, Difference]) -> list[list[str]]:
    """Return one comparison's rows for a table with the `DIFFERENCES_HEADER`."""
    return [
        [comparison, METRICS[name].heading, METRICS[name].interval(change.estimate, signed=True), change.verdict]
        for name, change in by_metric.items()
    ]


def attackers(experiment: Experiment) -> TextTable:
    """Tabulate how well each attacker recovers the attribute from each embedding, and from the inputs.

    Each kind of attacker has two scores: after learning on the encoder's own training rows, and on unseen rows.
    """
    worst = experiment.leakage
    unit = worst.removeprefix("worst_")  # "auc", or "r2" for a continuous attribute

    def row(label: str, configuration: Configuration, part: Part) -> list[str]:
        cells = [label, METRICS[worst].interval(configuration.mean(task="", metric=worst, part=part))]
        for attacker in ATTACKERS:
            names = [f"{attacker}_{unit}", f"{attacker}_unseen_{unit}"]
            scores = [configuration.mean(task="", metric=name, part=part).value for name in names]
            cells.append(" / ".join("-" if score is None else f"{score:.2f}" for score in scores))
        return cells

    attacked = [
        configuration for configuration in experiment.configurations if configuration.runs[0].metrics["leakage"]
    ]
    rows = [row(configuration.label, configuration, "test") for configuration in attacked]
    with_inputs = [
        configuration
        for configuration in experiment.configurations
        if configuration.has(task="", metric=worst, part="inputs")
    ]
    if with_inputs:
        rows.append(row("the inputs", with_inputs[0], "inputs"))
    titles = [METRICS[name].title.removeprefix("leakage, ") for name in OWN_ROWS.values()]
    caption = (
        f"{experiment.title}: {unit.upper()} of attackers that learnt on the encoder's training rows / held-out rows"
    )
    return TextTable(caption, ["method", "worst attacker", *titles], rows)


def cluster_counts(configuration: Configuration) -> TextTable:
    """Tabulate how many rows of each group lie in each of the first seed's clusters."""
    assignments = configuration.runs[0].assignments
    rows = []
    for cluster, counts in enumerate(assignments.counts()):  # [clusters, groups]
        rows.append([cluster, *(f"{count:,}" for count in counts)])
    caption = f"{configuration.label}, first seed: rows by cluster and group"
    return TextTable(caption, ["cluster", *assignments.groups.names], rows)


def provenance(experiment: Experiment) -> TextTable:
    """Tabulate where and how each run was made. The caption gives the software's versions."""
    keys = ("hardware", "world_size", "threads", "precision", "loader", "started")
    runs = [run for configuration in experiment.configurations for run in configuration.runs]
    folders = [folder for run in runs for folder in run.folders]
    rows = []
    software = set()
    for folder in folders:
        status = folder.status()
        made = status["provenance"]
        software.add(", ".join(f"{name} {version}" for name, version in made["versions"].items()))
        rows.append([folder.path.name, f"{status['step']:,}", *(str(made[key]) for key in keys)])
    header = ["run", "steps", *(key.replace("_", " ") for key in keys)]
    return TextTable("; ".join(sorted(software)), header, rows)
