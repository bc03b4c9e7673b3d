"""Plots of an experiment's metrics. Each point is a mean over seeds, and its bars are the interval.

A configuration is the runs that differ only in their seed, and an experiment is the configurations that share their
test rows. Of each family of them, such as one method under several settings, one is selected on the validation rows.
A degenerate run has a warning about its results, such as a constant prediction. `experiment.py` has the details.

In each plot, `series` maps the legend's entries to the artists of the means, and `marks` does so for other symbols.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ccl_dist.metrics.leakage import WORST
from ccl_dist.metrics.registry import METRICS
from ccl_dist.report.experiment import Configuration, Experiment
from ccl_dist.report.results import Run
from ccl_dist.report.style import COLOURS, SIZE, bars, dodged_heights, new_axes, short, styles, with_legend
from ccl_dist.report.verdicts import HEADLINE_GAPS, STRENGTH

Point = tuple[Any, Any]
"""The x and y at which a configuration is drawn. Each is a number or an array."""
DEGENERATE = "constant or collapsed"


def mark_seeds(
    axes: Axes, configuration: Configuration, task: str, point: Callable[[Configuration], Point], colour: str
) -> dict[str, Any]:
    """Draw a dot for each seed at its `point`, and a cross on each degenerate one, whose small gaps mean nothing.

    `point` is called with a configuration of that seed alone. A lone seed gets no dot, since its mean is drawn there.
    Returns the legend's entries for those marks.
    """
    entries: dict[str, Any] = {}
    for seed in configuration.by_seed():
        x, y = point(seed)
        if len(configuration.runs) > 1:
            axes.plot(x, y, ".", ms=4, alpha=0.6, color=colour, zorder=3)
            entries["one seed"] = Line2D([], [], ls="", marker=".", ms=4, color="grey")
        if seed.is_degenerate(task):
            (entries[DEGENERATE],) = axes.plot(x, y, "x", ms=11, mew=1.2, color="black", zorder=4)
    return entries


def _accuracy_against(metric: str, task: str, configuration: Configuration) -> Point:
    """Return the point whose x is `metric`, and whose y is the accuracy in per cent."""
    x, _ = bars([configuration.mean(task, metric)])
    y, _ = bars([configuration.mean(task, "accuracy")], 100)
    return x, y


def _majority(experiment: Experiment, task: str) -> float:
    """Return the accuracy of always predicting the majority class, in per cent."""
    return 100 * (experiment.configurations[0].mean(task, "majority_accuracy").value or 0)


def _mark_majority(axes: Axes, experiment: Experiment, task: str) -> dict[str, Any]:
    """Draw a line at the majority class's accuracy, and return its entry for the legend.

    The line is left out if it lies so low that it would squash the points.
    """
    majority = _majority(experiment, task)
    bottom, _ = axes.get_ylim()
    if majority > bottom - 8:  # percentage points
        return {"majority class": axes.axhline(majority, color="grey", ls=":")}
    return {}


def trade_off(experiment: Experiment, task: str, gap: str) -> Figure:
    """Plot accuracy against a gap, with intervals on both. The configurations that were not selected are faint."""
    axes = new_axes(f"{METRICS[gap].heading} (lower is fairer)", "accuracy %")
    point = partial(_accuracy_against, gap, task)
    series: dict[str, Any] = {}
    marks: dict[str, Any] = {}
    for chosen, style in zip(experiment.selected(task), styles(), strict=False):
        for configuration in experiment.configurations:
            if configuration.family != chosen.family:
                continue
            x, x_error = bars([configuration.mean(task, gap)])
            y, y_error = bars([configuration.mean(task, "accuracy")], 100)
            alpha = 1 if configuration is chosen else 0.3
            drawn = axes.errorbar(x, y, yerr=y_error, xerr=x_error, ls="", elinewidth=1, alpha=alpha, **style)
            marks |= mark_seeds(axes, configuration, task, point, style["color"])
            if configuration is chosen:
                series[configuration.label] = drawn
            else:
                marks["not selected on validation"] = Line2D([], [], marker="o", color="grey", alpha=0.3)
    series |= _mark_majority(axes, experiment, task)
    axes.set_xlim(left=-0.02 * axes.get_xlim()[1])  # a constant model lies at 0
    return with_legend(axes, series | marks)


def gaps(configuration: Configuration, task: str) -> Figure:
    """Plot one configuration's gaps. Under fairness limits, the limits and an unconstrained head's gaps show too."""
    names = HEADLINE_GAPS
    constraints = configuration.constraints(task)
    own_label = "constrained" if constraints else configuration.label
    means = {own_label: [configuration.mean(task, name) for name in names]}
    if "without" in constraints:  # the run has stored the metrics of a head without limits
        means["unconstrained"] = [configuration.mean(task, name, "unconstrained") for name in names]
    # The y of the first series, for each gap. A second series lies 0.24 further, and the pair is centred on the tick.
    heights = np.arange(len(names)) - 0.12 * (len(means) - 1)

    def point(seed: Configuration) -> Point:
        x, _ = bars([seed.mean(task, name) for name in names])
        return x, heights

    axes = new_axes("gap between the groups (lower is fairer)", "", height=2.4)
    series = {}
    for position, (label, style) in enumerate(zip(means, styles(), strict=False)):
        x, error = bars(means[label])
        series[label] = axes.errorbar(x, heights + 0.24 * position, xerr=error, ls="", elinewidth=1, **style)
    marks = mark_seeds(axes, configuration, task, point, COLOURS[0])
    limits = constraints.get("limits", {})
    for height, name in enumerate(names):
        if name in limits:
            marks["limit"] = axes.vlines(limits[name], height - 0.4, height + 0.4, color="black", ls=":")
    axes.set_yticks(range(len(names)), names)
    axes.set(ylim=(len(names) - 0.5, -0.5), xlim=(-0.02 * axes.get_xlim()[1], None))
    return with_legend(axes, series | marks)


def response(experiment: Experiment, task: str, key: str, metric: str) -> Figure | None:
    """Plot a metric against the numeric setting `key`, with a line for each method, as in the paper's Figure 3.

    It returns None if no method was run at two numbers for `key`, with its other settings equal.
    """
    scale = 100 if metric == "accuracy" else 1

    def point(configuration: Configuration) -> Point:
        y, _ = bars([configuration.mean(task, metric)], scale)
        return configuration.settings[key], y

    axes = new_axes(key, METRICS[metric].heading)
    series = {}
    marks: dict[str, Any] = {}
    x_values = set()
    methods = dict.fromkeys(configuration.method for configuration in experiment.selected(task))
    for method, style in zip(methods, styles(), strict=False):
        shared_settings, configurations = _longest_line(experiment, method, key)
        if len(configurations) < 2:
            continue
        x = [configuration.settings[key] for configuration in configurations]
        y, error = bars([configuration.mean(task, metric) for configuration in configurations], scale)
        series[f"{method} {shared_settings}"] = axes.errorbar(x, y, yerr=error, lw=1, capsize=2, **style)
        x_values |= set(x)
        for configuration in configurations:
            marks |= mark_seeds(axes, configuration, task, point, style["color"])
    if x_values and min(x_values) > 0 and max(x_values) > 50 * min(x_values):
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
    return with_legend(axes, series | marks) if series else None


def _longest_line(experiment: Experiment, method: str, key: str) -> tuple[str, list[Configuration]]:
    """Find the most configurations of `method` that differ only in the number under `key`.

    Returns the other varied settings that they share, as text, and those configurations.
    """
    others = [other for other in experiment.varied if other != key]
    lines: dict[str, list[Configuration]] = {}
    for configuration in experiment.configurations:
        settings = configuration.settings
        is_number = type(settings.get(key)) in (int, float)  # not isinstance, which would let a bool through
        if configuration.method == method and is_number:
            shared_settings = ", ".join(f"{other}={settings[other]}" for other in others if other in settings)
            lines.setdefault(shared_settings, []).append(configuration)
    return max(lines.items(), key=lambda line: len(line[1]), default=("", []))


def group_rates(experiment: Experiment, task: str, rate: str) -> Figure:
    """Plot the metric named `rate`, such as `tpr` or `accuracy`, in each group and for each selected configuration."""
    configurations = experiment.selected(task)
    groups = list(configurations[0].runs[0].held_out.groups.names)
    scale = 100 if rate == "accuracy" else 1

    def rates(configuration: Configuration) -> tuple[Any, Any]:
        return bars([configuration.mean(task, rate, group=group) for group in groups], scale)

    def point(heights: Any, seed: Configuration) -> Point:
        x, _ = rates(seed)
        return x, heights

    inches = 1.4 + 0.16 * len(groups) * (len(configurations) + 1)
    axes = new_axes(METRICS[rate].heading, "", height=min(12, max(2.4, inches)))
    series = {}
    marks: dict[str, Any] = {}
    for position, (configuration, style) in enumerate(zip(configurations, styles(), strict=False)):
        x, error = rates(configuration)
        heights = dodged_heights(len(groups), position, len(configurations))
        series[configuration.label] = axes.errorbar(x, heights, xerr=error, ls="", elinewidth=1, **style)
        marks |= mark_seeds(axes, configuration, task, partial(point, heights), style["color"])
    axes.set_yticks(range(len(groups)), [short(group) for group in groups])
    axes.set_ylim(len(groups) - 0.5, -0.5)
    return with_legend(axes, series | marks)


def loss_curves(configurations: Sequence[Configuration]) -> Figure | None:
    """Plot each run's training loss, if any run logged one."""
    axes = new_axes("step", "training loss")
    series = {}
    for configuration, style in zip(configurations, styles(), strict=False):
        for run in configuration.runs:
            curve = _losses(run)
            if curve:
                steps, losses = curve
                (series[configuration.label],) = axes.plot(steps, losses, lw=1, markevery=0.2, ms=4, **style)
    return with_legend(axes, series) if series else None


def _losses(run: Run) -> tuple[list[int], list[float]] | None:
    """Read the steps and the losses of up to 500 points from the run's TensorBoard log."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    path = run.folder.path / "tensorboard"
    if not path.is_dir():
        return None
    events = EventAccumulator(str(path), size_guidance={"scalars": 500}).Reload()
    if "train/loss" not in events.Tags()["scalars"]:
        return None
    points = events.Scalars("train/loss")
    return [point.step for point in points], [point.value for point in points]


def frontier(configuration: Configuration, task: str, gap: str) -> Figure:
    """Plot accuracy against a gap for the heads that other limits would give, in the configuration's first seed.

    The run has stored these heads' metrics as its "frontier": by split and metric, a list with a value for each head.
    The head that the run took is ringed. If the heads aimed at balanced accuracy, that is plotted instead.
    """
    constraints = configuration.constraints(task)
    aim = configuration.aim
    chosen = constraints["chosen"]  # the position of the run's own head in those lists
    axes = new_axes(METRICS[gap].heading, METRICS[aim].heading)
    series: dict[str, object] = {}
    for (split, metrics), style in zip(constraints["frontier"].items(), styles(), strict=False):
        x = np.array(metrics[gap])
        y = 100 * np.array(metrics[aim])
        series[split] = axes.scatter(x, y, s=12, alpha=0.7, **style)
        series["chosen"] = axes.scatter(x[chosen], y[chosen], s=90, fc="none", ec="black")
    series["limit"] = axes.axvline(constraints["limits"][gap], color="grey", ls=":")
    axes.set_title(short(configuration.label, 55))
    return with_legend(axes, series)


def cost_of_hiding(experiment: Experiment, tasks: list[str]) -> Figure:
    """Plot accuracy against leakage, in a panel for each task.

    If any encoders are certified to keep every classifier's dp under `hide.max_dp`, a second row of panels plots their
    accuracy against those limits.
    """
    unit = "AUC (0.5 is chance)" if experiment.leakage == WORST else "R2"
    certified = sorted(filter(_certified_limit, experiment.configurations), key=_certified_limit)
    limits = [_certified_limit(configuration) for configuration in certified]
    rows = 2 if certified else 1
    figure = Figure(figsize=(SIZE[0] * len(tasks), rows * SIZE[1] + 0.3), layout="constrained")
    for position, task in enumerate(tasks, start=1):
        axes = figure.add_subplot(rows, len(tasks), position, xlabel=f"worst attacker's {unit}")
        axes.set(ylabel=f"{short(task)}: accuracy %")
        series = _draw_against_leakage(axes, experiment, task)
        if certified:
            below = figure.add_subplot(rows, len(tasks), len(tasks) + position, ylabel=axes.get_ylabel())
            y, error = bars([configuration.mean(task, "accuracy") for configuration in certified], 100)
            series["hide, certified"] = below.errorbar(limits, y, yerr=error, color="black", marker="o", lw=1)
            series["majority class"] = below.axhline(_majority(experiment, task), color="grey", ls=":")
            below.set(xlabel="certified limit on every classifier's dp", xlim=(0, 1.1 * limits[-1]))
    return with_legend(axes, series)


def _certified_limit(configuration: Configuration) -> float:
    """Return the limit on dp that the encoder is certified for, or 0 if it has no certificate."""
    return configuration.runs[0].metrics.get("certificate", {}).get("limit", 0)


def _draw_against_leakage(axes: Axes, experiment: Experiment, task: str) -> dict[str, object]:
    """Draw the encoders that have no certificate, and return the legend's entries.

    Points that differ only in `hide.strength` are joined, and each is marked with its strength.
    """
    leakage = experiment.leakage
    measured = [
        configuration
        for configuration in experiment.configurations
        if configuration.mean(task, leakage).value is not None and not _certified_limit(configuration)
    ]
    lines: dict[str, list[Configuration]] = {}
    for configuration in sorted(measured, key=lambda configuration: configuration.settings.get(STRENGTH, 0)):
        lines.setdefault(_line_name(configuration), []).append(configuration)

    point = partial(_accuracy_against, leakage, task)
    series: dict[str, object] = {}
    marks: dict[str, object] = {}
    hide_first = sorted(lines, key=lambda name: name != "hide")  # so that the method `hide` always has the first style
    for name, style in zip(hide_first, styles(), strict=False):
        configurations = lines[name]
        is_joined = len(configurations) > 1
        x, x_error = bars([configuration.mean(task, leakage) for configuration in configurations])
        y, y_error = bars([configuration.mean(task, "accuracy") for configuration in configurations], 100)
        axes.errorbar(x, y, yerr=y_error, xerr=x_error, ls="", elinewidth=0.8, alpha=0.3, color=style["color"])
        (series[name],) = axes.plot(x, y, lw=1.2, ls="-" if is_joined else "", **style)
        for configuration in configurations:
            marks |= mark_seeds(axes, configuration, task, point, style["color"])
        if is_joined:
            offset = (4, 4) if name == "hide" else (4, -10)
            for i, configuration in enumerate(configurations):
                text = f"{configuration.settings[STRENGTH]:g}"
                axes.annotate(text, (x[i], y[i]), offset, textcoords="offset points", fontsize=7, color=style["color"])
    series |= _mark_majority(axes, experiment, task)
    chance = 0.5 if leakage == WORST else 0  # as an AUC, or as the R2 of a continuous attribute
    axes.set_xlim(chance, 1.01)
    return series | marks


def _line_name(configuration: Configuration) -> str:
    """Return the configuration's label without its `hide.strength`.

    The baseline `raw`, whose embedding is the inputs themselves, gets plainer names with and without erasure.
    """
    name = " ".join(word for word in configuration.label.split(" ") if not word.startswith(f"{STRENGTH}="))
    return {"raw": "the inputs", "raw eval.erase=True": "LEACE"}.get(name, name)
