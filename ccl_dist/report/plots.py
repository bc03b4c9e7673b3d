"""Plots of the long table."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ccl_dist.metrics.leakage import WORST
from ccl_dist.metrics.registry import HEADLINE, METRICS
from ccl_dist.report.experiment import Configuration, Experiment
from ccl_dist.report.results import Run
from ccl_dist.report.style import COLOURS, SIZE, bars, new_axes, short, styles, with_legend
from ccl_dist.report.verdicts import DIAL

Point = tuple[Any, Any]
DEGENERATE = "constant or collapsed"


def mark_seeds(
    axes: Axes, configuration: Configuration, task: str, point: Callable[[Configuration], Point], colour: str
) -> dict[str, Any]:
    """A dot for each seed at its `point`, and a cross on those whose small gaps mean nothing. Gives legend entries."""
    entries: dict[str, Any] = {}
    for seed in configuration.by_seed():
        if len(configuration.runs) > 1:
            axes.plot(*point(seed), ".", ms=4, alpha=0.6, color=colour, zorder=3)
            entries["one seed"] = Line2D([], [], ls="", marker=".", ms=4, color="grey")
        if seed.is_degenerate(task):
            (entries[DEGENERATE],) = axes.plot(*point(seed), "x", ms=11, mew=1.2, color="black", zorder=4)
    return entries


def trade_off(experiment: Experiment, task: str, gap: str) -> Figure:
    """Accuracy against a gap, with intervals on both."""

    def point(configuration: Configuration) -> Point:
        return bars([configuration.mean(task, gap)])[0], bars([configuration.mean(task, "accuracy")], 100)[0]

    axes = new_axes(f"{METRICS[gap].heading} (lower is fairer)", "accuracy %")
    series: dict[str, Any] = {}
    marks: dict[str, Any] = {}
    for chosen, style in zip(experiment.selected(task), styles(), strict=False):
        for configuration in (
            configuration for configuration in experiment.configurations if configuration.family == chosen.family
        ):
            (x, x_error), (y, y_error) = (
                bars([configuration.mean(task, gap)]),
                bars([configuration.mean(task, "accuracy")], 100),
            )
            alpha = 1 if configuration is chosen else 0.3
            drawn = axes.errorbar(x, y, y_error, x_error, ls="", elinewidth=1, alpha=alpha, **style)
            marks |= mark_seeds(axes, configuration, task, point, style["color"])
            if configuration is chosen:
                series[configuration.label] = drawn
            else:
                marks["not selected on validation"] = Line2D([], [], marker="o", color="grey", alpha=0.3)
    majority = experiment.configurations[0].mean(task, "majority_accuracy").value or 0
    if 100 * majority > axes.get_ylim()[0] - 8:  # or the line would squash the points
        series["majority class"] = axes.axhline(100 * majority, color="grey", ls=":")
    axes.set_xlim(left=-0.02 * axes.get_xlim()[1])  # a constant model lies at 0
    return with_legend(axes, series | marks)


def gaps(configuration: Configuration, task: str) -> Figure:
    """One configuration's gaps. Under constraints, beside the limits and the plain probe's gaps."""
    names, constraints = HEADLINE[1:], configuration.constraints(task)
    lines = {"constrained" if constraints else configuration.label: [configuration.mean(task, name) for name in names]}
    if "without" in constraints:
        lines["unconstrained"] = [configuration.mean(task, name, "unconstrained") for name in names]
    axes, series = new_axes("gap between the groups (lower is fairer)", "", height=2.4), {}
    heights = np.arange(len(names)) - 0.12 * (len(lines) - 1)
    for offset, ((label, estimates), style) in enumerate(zip(lines.items(), styles(), strict=False)):
        x, error = bars(estimates)
        series[label] = axes.errorbar(x, heights + 0.24 * offset, xerr=error, ls="", elinewidth=1, **style)
    marks = mark_seeds(
        axes, configuration, task, lambda seed: (bars([seed.mean(task, n) for n in names])[0], heights), COLOURS[0]
    )
    for height, name in enumerate(names):
        if name in constraints.get("limits", {}):
            marks["limit"] = axes.vlines(constraints["limits"][name], height - 0.4, height + 0.4, color="black", ls=":")
    axes.set_yticks(range(len(names)), names)
    axes.set(ylim=(len(names) - 0.5, -0.5), xlim=(-0.02 * axes.get_xlim()[1], None))
    return with_legend(axes, series | marks)


def response(experiment: Experiment, task: str, key: str, metric: str) -> Figure | None:
    """A metric along one numeric setting, as in the paper's Figure 3, for each method's longest such line."""
    scale = 100 if metric == "accuracy" else 1

    def point(configuration: Configuration) -> Point:
        return configuration.settings[key], bars([configuration.mean(task, metric)], scale)[0]

    axes, series, ticks = new_axes(key, METRICS[metric].heading), {}, set()
    marks: dict[str, Any] = {}
    others = [other for other in experiment.varied if other != key]
    by_method = {each.method: each for each in experiment.selected(task)}
    for chosen, style in zip(by_method.values(), styles(), strict=False):
        lines: dict[str, list[Configuration]] = {}
        for configuration in experiment.configurations:
            if configuration.method == chosen.method and type(configuration.settings.get(key)) in (int, float):
                lines.setdefault(
                    ", ".join(
                        f"{other}={configuration.settings[other]}"
                        for other in others
                        if other in configuration.settings
                    ),
                    [],
                ).append(configuration)
        rest, configurations = max(lines.items(), key=lambda line: len(line[1]), default=("", []))
        if len(configurations) > 1:
            x = [configuration.settings[key] for configuration in configurations]
            y, error = bars([configuration.mean(task, metric) for configuration in configurations], scale)
            series[f"{chosen.method} {rest}"] = axes.errorbar(x, y, error, lw=1, capsize=2, **style)
            ticks |= set(x)
            for configuration in configurations:
                marks |= mark_seeds(axes, configuration, task, point, style["color"])
    if ticks and min(ticks) > 0 and max(ticks) > 50 * min(ticks):
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
    return with_legend(axes, series | marks) if series else None


def group_rates(experiment: Experiment, task: str, rate: str) -> Figure:
    def rates(configuration: Configuration) -> tuple[Any, Any]:
        return bars([configuration.mean(task, rate, group=group) for group in groups], 100 if rate == "accuracy" else 1)

    configurations, series = experiment.selected(task), {}
    marks: dict[str, Any] = {}
    groups = list(configurations[0].runs[0].held_out.groups.names)
    axes = new_axes(
        METRICS[rate].heading, "", height=min(12, max(2.4, 1.4 + 0.16 * len(groups) * (len(configurations) + 1)))
    )
    for i, (configuration, style) in enumerate(zip(configurations, styles(), strict=False)):
        x, error = rates(configuration)
        y = np.arange(len(groups)) + (i - (len(configurations) - 1) / 2) * 0.6 / len(configurations)
        series[configuration.label] = axes.errorbar(x, y, xerr=error, ls="", elinewidth=1, **style)
        marks |= mark_seeds(axes, configuration, task, lambda seed: (rates(seed)[0], y), style["color"])  # noqa: B023 - used at once
    axes.set_yticks(range(len(groups)), [short(group) for group in groups])
    axes.set_ylim(len(groups) - 0.5, -0.5)
    return with_legend(axes, series | marks)


def loss_curves(configurations: Sequence[Configuration]) -> Figure | None:
    axes, series = new_axes("step", "training loss"), {}
    for configuration, style in zip(configurations, styles(), strict=False):
        for steps, losses in filter(None, map(_losses, configuration.runs)):
            (series[configuration.label],) = axes.plot(steps, losses, lw=1, markevery=0.2, ms=4, **style)
    return with_legend(axes, series) if series else None


def _losses(run: Run) -> tuple[list[int], list[float]] | None:
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    if not (path := run.folder.path / "tensorboard").is_dir():
        return None
    events = EventAccumulator(str(path), size_guidance={"scalars": 500}).Reload()
    if "train/loss" not in events.Tags()["scalars"]:
        return None
    points = events.Scalars("train/loss")
    return [point.step for point in points], [point.value for point in points]


def frontier(configuration: Configuration, task: str, gap: str) -> Figure:
    """The heads under other limits, of the configuration's first seed."""
    constraints, aim = configuration.constraints(task), configuration.aim
    chosen = constraints["chosen"]
    axes = new_axes(METRICS[gap].heading, METRICS[aim].heading)
    series: dict[str, object] = {}
    for (rows, metrics), style in zip(constraints["frontier"].items(), styles(), strict=False):
        x, y = np.array(metrics[gap]), 100 * np.array(metrics[aim])
        series[rows] = axes.scatter(x, y, s=12, alpha=0.7, **style)
        series["chosen"] = axes.scatter(x[chosen], y[chosen], s=90, fc="none", ec="black")
    series["limit"] = axes.axvline(constraints["limits"][gap], color="grey", ls=":")
    axes.set_title(short(configuration.label, 55))
    return with_legend(axes, series)


def cost_of_hiding(experiment: Experiment, tasks: list[str]) -> Figure:
    """A panel for each task. Points that differ only in the dial are joined, and each names its strength.

    Below each, any certified encoders stand against their limits.
    """
    unit = "AUC (0.5 is chance)" if experiment.leakage == WORST else "R2"
    certified = sorted(filter(_limit, experiment.configurations), key=_limit)
    rows = 2 if certified else 1
    whole = Figure(figsize=(SIZE[0] * len(tasks), rows * SIZE[1] + 0.3), layout="constrained")
    for position, task in enumerate(tasks, start=1):
        axes = whole.add_subplot(rows, len(tasks), position, xlabel=f"worst attacker's {unit}")
        axes.set(ylabel=f"{short(task)}: accuracy %")
        series = _draw(axes, experiment, task)
        if certified:
            below = whole.add_subplot(rows, len(tasks), len(tasks) + position, ylabel=axes.get_ylabel())
            y, error = bars([each.mean(task, "accuracy") for each in certified], 100)
            series["hide, certified"] = below.errorbar(
                [*map(_limit, certified)], y, error, color="black", marker="o", lw=1
            )
            series["majority class"] = below.axhline(_majority(experiment, task), color="grey", ls=":")
            below.set(xlabel="certified limit on every classifier's dp", xlim=(0, 1.1 * _limit(certified[-1])))
    return with_legend(axes, series)


def _limit(configuration: Configuration) -> float:
    return configuration.runs[0].metrics.get("certificate", {}).get("limit", 0)


def _majority(experiment: Experiment, task: str) -> float:
    return 100 * (experiment.configurations[0].mean(task, "majority_accuracy").value or 0)


def _draw(axes: Axes, experiment: Experiment, task: str) -> dict[str, object]:
    def point(configuration: Configuration) -> Point:
        return bars([configuration.mean("", experiment.leakage)])[0], bars([configuration.mean(task, "accuracy")], 100)[
            0
        ]

    measured = [
        configuration
        for configuration in experiment.configurations
        if configuration.mean("", experiment.leakage).value is not None and not _limit(configuration)
    ]
    lines: dict[str, list[Configuration]] = {}
    marks: dict[str, object] = {}
    for configuration in sorted(measured, key=lambda configuration: configuration.settings.get(DIAL, 0)):
        lines.setdefault(_line_of(configuration), []).append(configuration)
    series: dict[str, object] = {}
    for name, style in zip(sorted(lines, key=lambda name: name != "hide"), styles(), strict=False):
        configurations = lines[name]
        x, x_error = bars([configuration.mean("", experiment.leakage) for configuration in configurations])
        y, y_error = bars([configuration.mean(task, "accuracy") for configuration in configurations], 100)
        axes.errorbar(x, y, y_error, x_error, ls="", elinewidth=0.8, alpha=0.3, color=style["color"])
        (series[name],) = axes.plot(x, y, lw=1.2, ls="-" if len(configurations) > 1 else "", **style)
        for configuration in configurations:
            marks |= mark_seeds(axes, configuration, task, point, style["color"])
        for configuration, place in (
            zip(configurations, zip(x, y, strict=True), strict=True) if len(configurations) > 1 else ()
        ):
            offset, text = (4, 4 if name == "hide" else -10), f"{configuration.settings[DIAL]:g}"
            axes.annotate(text, place, offset, textcoords="offset points", fontsize=7, color=style["color"])
    if (majority := _majority(experiment, task)) > axes.get_ylim()[0] - 8:  # or the line would squash the points
        series["majority class"] = axes.axhline(majority, color="grey", ls=":")
    axes.set_xlim(0.5 if experiment.leakage == WORST else 0, 1.01)
    return series | marks


def _line_of(configuration: Configuration) -> str:
    name = " ".join(word for word in configuration.label.split(" ") if not word.startswith(f"{DIAL}="))
    return {"raw": "the inputs", "raw eval.erase=True": "LEACE"}.get(name, name)
