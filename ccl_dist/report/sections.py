"""What a report shows, and in which order: its sections, each with its plots and tables.

A configuration is the runs that differ only in their seed, and an experiment is the configurations that share their
test rows. Where a method was run under several settings, one is "selected" for each task on the validation rows. Those
of the first task are "highlighted". `experiment.py` has the details.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import product

from matplotlib.figure import Figure

from ccl_dist.core.console import TextTable
from ccl_dist.metrics.leakage import ABOUT_LEAKAGE
from ccl_dist.metrics.registry import ABOUT_CLUSTERS, ABOUT_GAPS, ABOUT_ROBUSTNESS, METRICS, metrics_of
from ccl_dist.metrics.scored import CLUSTERING
from ccl_dist.report import embedding_plots, evidence, plots, tables
from ccl_dist.report.experiment import Configuration, Experiment
from ccl_dist.report.run_text import ABOUT_HEADS, OF_FEATURES, OF_HEADS, constraint_tables
from ccl_dist.report.verdicts import tried_hiding

Plot = Callable[[], Figure | None]
"""A plot that is drawn only when it is called. It returns None if it has nothing to show."""


@dataclass(frozen=True)
class Section:
    """One section of a report. A section that turns out to have no plot and no table is left out."""

    heading: str
    note: str = ""
    plots: Mapping[str, Plot] = field(default_factory=dict)
    """The plots by their descriptions, which also name their files."""
    tables: Sequence[TextTable] = ()
    in_terminal: int = 0
    """How many of the tables, from the first, are also printed in the terminal."""


def sections(experiment: Experiment) -> Iterator[Section]:
    """Yield the sections of an experiment's report, in their order."""
    if experiment.first.config.clusters:
        yield from _of_clusters(experiment)
    else:
        by_task = [section for task in experiment.tasks for section in _of_task(experiment, task)]
        leakage = _of_leakage(experiment)
        yield from [leakage, *by_task] if tried_hiding(experiment) else [*by_task, leakage]
    if any(configuration.runs[0].config.recipe.trains for configuration in experiment.configurations):
        note = "Losses do not compare across methods: CCL has fewer negatives, so its loss is lower."
        yield Section("Training", note, {"training loss": partial(plots.loss_curves, experiment.highlighted())})


def _of_task(experiment: Experiment, task: str) -> Iterator[Section]:
    """Yield a task's sections: its baselines, main results, fairness limits, varied settings and rates by group."""
    classes = experiment.first.metrics["tasks"][task]["classes"]
    is_binary = len(classes) == 2
    first = experiment.configurations[0]

    rates = ["selection_rate", "tpr", "fpr"] if is_binary else ["accuracy"]
    group_plots: dict[str, Plot] = {}
    for rate in rates:
        group_plots[f"{task} {METRICS[rate].heading} by group"] = partial(plots.group_rates, experiment, task, rate)
    main_plots: dict[str, Plot] = {}
    if len(experiment.configurations) == 1:
        # Accuracy against a gap would be one point, so the gaps and the first plot by group take its place.
        main_plots[f"{task} gaps"] = partial(plots.gaps, first, task)
        name = next(iter(group_plots))
        main_plots[name] = group_plots.pop(name)
    else:
        for gap in ("dp", "eo"):
            main_plots[f"{task} accuracy against {gap}"] = partial(plots.trade_off, experiment, task, gap)
    response_plots = {
        f"{task} {metric} by {key}": partial(plots.response, experiment, task, key, metric)
        for metric, key in product(("accuracy", "dp"), experiment.varied)
    }

    shown = (*tables.main_metrics(experiment, task), "majority_accuracy")
    # A last table has the metrics that the main ones leave out.
    further = [name for name in metrics_of("task", "embedding") if name not in shown and first.has(task, name)]
    main_tables = [*_main_tables(experiment, task), tables.results(experiment, task, further).text()]
    note = f"The positive class is {classes[1]}." if is_binary else "Gaps are those of the worst class."

    yield from _of_baselines(experiment, task)
    yield Section(f"{task}: accuracy and the gaps", f"{note} {ABOUT_GAPS}", main_plots, main_tables, in_terminal=2)
    yield from _of_constraints(experiment, task)
    yield Section(f"{task}: the effect of each setting", plots=response_plots)
    yield Section(f"{task}: rates by group", plots=group_plots, tables=[tables.by_group(experiment, task).text()])


def _of_baselines(experiment: Experiment, task: str) -> Iterator[Section]:
    """Yield a section for each selected configuration that has baselines, such as the untouched network and LEACE."""
    for configuration in experiment.selected(task):
        parts = evidence.parts_of(configuration, task)
        if not parts:
            continue
        notes = []
        if "untouched" in parts:
            notes.append(ABOUT_HEADS)
        if "stored_heads" in parts:
            notes.append(evidence.ABOUT_STORED_HEADS)
        notes.append(ABOUT_ROBUSTNESS)
        own_plots: dict[str, Plot] = {}
        for metrics in (("accuracy", "eo"), OF_FEATURES):
            description = f"{task} {' and '.join(metrics)} of {configuration.label} and its baselines"
            own_plots[description] = partial(evidence.plot, configuration, task, metrics)
        own_tables = [
            evidence.results_table(configuration, task, OF_HEADS),
            evidence.results_table(configuration, task, OF_FEATURES),
            evidence.differences_table(configuration, task),
        ]
        heading = f"{task}: {configuration.label} beside its baselines"
        yield Section(heading, " ".join(notes), own_plots, own_tables, in_terminal=2)


def _of_constraints(experiment: Experiment, task: str) -> Iterator[Section]:
    """Yield a section on each selected configuration's fairness limits. Without limits, the section is empty.

    It has the certificate, and plots of the "frontier": the accuracy and the gap of heads under other limits.
    """
    unit = "fold" if experiment.folds > 1 else "seed"
    for configuration in experiment.selected(task):
        label = configuration.label
        constraints = configuration.constraints(task)
        own_tables, note = constraint_tables(f"{label}, first {unit}", constraints)
        frontiers: dict[str, Plot] = {}
        if "frontier" in constraints:
            for gap in constraints["limits"]:
                frontiers[f"{task} {gap} frontier of {label}"] = partial(plots.frontier, configuration, task, gap)
        if frontiers:
            note += " Each point is a head under other limits. Test rows played no part in the choice."
        yield Section(f"{task}: the fairness constraints of {label}", note, frontiers, own_tables)


def _of_leakage(experiment: Experiment) -> Section:
    """Return the section on how well attackers recover the attribute from the embeddings."""
    own_plots: dict[str, Plot] = {}
    n_attacked = sum(
        configuration.has(task="", metric=experiment.leakage) for configuration in experiment.configurations
    )
    if n_attacked > 1:
        for task in experiment.tasks:
            own_plots[f"{task} accuracy against leakage"] = partial(plots.cost_of_hiding, experiment, [task])
    own_plots |= _for_each(experiment, "t-SNE", embedding_plots.embedding_map)
    note = f"{ABOUT_LEAKAGE} The t-SNE of test rows, coloured by group, is only a sketch."
    return Section("The attribute in the embedding", note, own_plots, [tables.attackers(experiment)], in_terminal=1)


def _of_clusters(experiment: Experiment) -> Iterator[Section]:
    yield Section("Scores", ABOUT_CLUSTERS, tables=_main_tables(experiment, CLUSTERING), in_terminal=2)
    yield Section(
        "Clusters by group",
        note="Fair clusters take the same share of every group. This and the plots below show the first seed.",
        plots=_for_each(experiment, "shares", embedding_plots.cluster_shares),
        tables=[tables.cluster_counts(configuration) for configuration in experiment.highlighted()],
    )
    yield Section(
        "Confidence by group",
        note="The top probability of each row's soft assignment.",
        plots=_for_each(experiment, "confidence", embedding_plots.confidences),
    )
    yield Section(
        "The space that was clustered",
        note="t-SNE of a sample of rows, coloured by group, with each cluster's number at its middle.",
        plots=_for_each(experiment, "t-SNE", embedding_plots.embedding_map),
    )
    yield Section(
        "Members of each cluster",
        note="Drawn at random, and evenly from the groups that it holds.",
        plots=_for_each(experiment, "members", embedding_plots.members),
    )


def _main_tables(experiment: Experiment, task: str) -> list[TextTable]:
    """Return the tables of the main metrics, and of the paired differences in them."""
    metrics = tables.main_metrics(experiment, task)
    return [tables.results(experiment, task, metrics).text(), tables.differences(experiment, task, metrics)]


def _for_each(experiment: Experiment, what: str, plot: Callable[[Configuration], Figure | None]) -> dict[str, Plot]:
    """Return a `Plot` of each highlighted configuration, by a description such as "t-SNE of ccl" for `what` "t-SNE"."""
    highlighted = experiment.highlighted()
    return {f"{what} of {configuration.label}": partial(plot, configuration) for configuration in highlighted}
