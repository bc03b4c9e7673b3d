"""The report's figures."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patheffects import withStroke

from ccl_dist.data.tables.categories import Categories
from ccl_dist.evaluation.assignments import Assignments
from ccl_dist.evaluation.figures import HEADLINE, title
from ccl_dist.evaluation.leakage import collapse_flags
from ccl_dist.reporting.arm import Arm
from ccl_dist.reporting.finished import Run
from ccl_dist.reporting.study import Study
from ccl_dist.reporting.style import COLOURS, MAX_GROUPS_SHOWN, bars, new_axes, short, styles, with_legend

Point = tuple[Any, Any]
DEGENERATE = "constant or collapsed"


def mark_seeds(axes: Axes, arm: Arm, task: str, point: Callable[[Arm], Point], colour: str) -> dict[str, Any]:
    """A dot for each seed at its `point`, and a cross on those whose small gaps mean nothing. Gives legend entries."""
    entries: dict[str, Any] = {}
    for seed in arm.by_seed():
        if len(arm.runs) > 1:
            axes.plot(*point(seed), ".", ms=4, alpha=0.6, color=colour, zorder=3)
            entries["one seed"] = Line2D([], [], ls="", marker=".", ms=4, color="grey")
        if seed.is_degenerate(task):
            (entries[DEGENERATE],) = axes.plot(*point(seed), "x", ms=11, mew=1.2, color="black", zorder=4)
    return entries


def trade_off(study: Study, task: str, gap: str) -> Figure:
    """Accuracy against a gap, with intervals on both."""

    def point(arm: Arm) -> Point:
        return bars([arm.mean(task, gap)])[0], bars([arm.mean(task, "accuracy")], 100)[0]

    axes = new_axes(f"{title(gap)} (lower is fairer)", "accuracy %")
    series: dict[str, Any] = {}
    marks: dict[str, Any] = {}
    for chosen, style in zip(study.selected(task), styles(), strict=False):
        for arm in (arm for arm in study.arms if arm.method == chosen.method):
            (x, x_error), (y, y_error) = (bars([arm.mean(task, gap)]), bars([arm.mean(task, "accuracy")], 100))
            alpha = 1 if arm is chosen else 0.3
            drawn = axes.errorbar(x, y, y_error, x_error, ls="", elinewidth=1, alpha=alpha, **style)
            marks |= mark_seeds(axes, arm, task, point, style["color"])
            if arm is chosen:
                series[arm.method] = drawn
            else:
                marks["not selected on validation"] = Line2D([], [], marker="o", color="grey", alpha=0.3)
    majority = study.arms[0].mean(task, "majority_accuracy").value or 0
    if 100 * majority > axes.get_ylim()[0] - 8:  # or the line would squash the points
        series["majority class"] = axes.axhline(100 * majority, color="grey", ls=":")
    axes.set_xlim(left=-0.02 * axes.get_xlim()[1])  # a constant model lies at 0
    return with_legend(axes, series | marks)


def gaps(arm: Arm, task: str) -> Figure:
    """One arm's gaps. Under a budget, beside the limits and the gaps that there would be without it."""
    names, budget = HEADLINE[1:], arm.budget(task)
    lines = {"with the budget" if budget else arm.label: [arm.mean(task, name) for name in names]}
    if "without" in budget:
        lines["without it"] = [arm.without_budget(task, name) for name in names]
    axes, series = new_axes("gap between the groups (lower is fairer)", "", height=2.4), {}
    heights = np.arange(len(names)) - 0.12 * (len(lines) - 1)
    for offset, ((label, estimates), style) in enumerate(zip(lines.items(), styles(), strict=False)):
        x, error = bars(estimates)
        series[label] = axes.errorbar(x, heights + 0.24 * offset, xerr=error, ls="", elinewidth=1, **style)
    marks = mark_seeds(
        axes, arm, task, lambda seed: (bars([seed.mean(task, n) for n in names])[0], heights), COLOURS[0]
    )
    for height, name in enumerate(names):
        if name in budget.get("limits", {}):
            marks["limit"] = axes.vlines(budget["limits"][name], height - 0.4, height + 0.4, color="black", ls=":")
    axes.set_yticks(range(len(names)), names)
    axes.set(ylim=(len(names) - 0.5, -0.5), xlim=(-0.02 * axes.get_xlim()[1], None))
    return with_legend(axes, series | marks)


def response(study: Study, task: str, key: str, metric: str) -> Figure | None:
    """A metric along one numeric setting, as in the paper's Figure 3, for each method's longest such line."""
    scale = 100 if metric == "accuracy" else 1

    def point(arm: Arm) -> Point:
        return arm.settings[key], bars([arm.mean(task, metric)], scale)[0]

    axes, series, ticks = new_axes(key, title(metric)), {}, set()
    marks: dict[str, Any] = {}
    others = [other for other in study.varied if other != key]
    for chosen, style in zip(study.selected(task), styles(), strict=False):
        lines: dict[str, list[Arm]] = {}
        for arm in study.arms:
            if arm.method == chosen.method and type(arm.settings[key]) in (int, float):
                lines.setdefault(", ".join(f"{other}={arm.settings[other]}" for other in others), []).append(arm)
        rest, arms = max(lines.items(), key=lambda line: len(line[1]), default=("", []))
        if len(arms) > 1:
            x = [arm.settings[key] for arm in arms]
            y, error = bars([arm.mean(task, metric) for arm in arms], scale)
            series[f"{chosen.method} {rest}"] = axes.errorbar(x, y, error, lw=1, capsize=2, **style)
            ticks |= set(x)
            for arm in arms:
                marks |= mark_seeds(axes, arm, task, point, style["color"])
    if ticks and min(ticks) > 0 and max(ticks) > 50 * min(ticks):
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
    return with_legend(axes, series | marks) if series else None


def group_rates(study: Study, task: str, rate: str) -> Figure:
    def rates(arm: Arm) -> tuple[Any, Any]:
        estimates = arm.group_rates(task)
        return bars([estimates[group, rate] for group in groups], 100 if rate == "accuracy" else 1)

    arms, series = study.selected(task), {}
    marks: dict[str, Any] = {}
    groups = list(arms[0].runs[0].held_out.groups.names)
    axes = new_axes(title(rate), "", height=min(12, max(2.4, 1.4 + 0.16 * len(groups) * (len(arms) + 1))))
    for i, (arm, style) in enumerate(zip(arms, styles(), strict=False)):
        x, error = rates(arm)
        y = np.arange(len(groups)) + (i - (len(arms) - 1) / 2) * 0.6 / len(arms)
        series[arm.method] = axes.errorbar(x, y, xerr=error, ls="", elinewidth=1, **style)
        marks |= mark_seeds(axes, arm, task, lambda seed: (rates(seed)[0], y), style["color"])  # noqa: B023 - used at once
    axes.set_yticks(range(len(groups)), [short(group) for group in groups])
    axes.set_ylim(len(groups) - 0.5, -0.5)
    return with_legend(axes, series | marks)


def embedding_map(arm: Arm) -> Figure | None:
    """t-SNE of the first seed's scored rows, coloured by group, as in the paper's Figure 4."""
    from sklearn.manifold import TSNE

    rows = arm.runs[0].rows
    x, groups = rows.embeddings, rows.groups.take(rows.sample)
    if len(x) < 10 or x.shape[1] < 2 or collapse_flags(x):
        return None
    points = TSNE(perplexity=min(30, len(x) / 4), max_iter=350, random_state=0).fit_transform(x)
    across, up = points.T
    axes, series = new_axes("", ""), {}
    others = ~np.isin(groups.codes, [code for code, _ in largest(groups)])
    axes.scatter(across[others], up[others], s=6, color="lightgrey")
    for (code, name), style in zip(largest(groups), styles(), strict=False):
        own = groups.codes == code
        series[name] = axes.scatter(across[own], up[own], s=10, alpha=0.7, linewidths=0, **style)
    if isinstance(rows, Assignments):
        halo = withStroke(linewidth=3, foreground="white")
        for cluster in np.unique(clusters := rows.clusters[rows.sample]):
            x, y = np.median(points[clusters == cluster], axis=0)
            axes.text(x, y, str(cluster), ha="center", va="center", weight="bold", path_effects=[halo])
    axes.set(xticks=[], yticks=[], title=short(arm.label, 55))
    return with_legend(axes, series)


def loss_curves(arms: Sequence[Arm]) -> Figure | None:
    axes, series = new_axes("step", "training loss"), {}
    for arm, style in zip(arms, styles(), strict=False):
        for steps, losses in filter(None, map(_losses, arm.runs)):
            (series[arm.method],) = axes.plot(steps, losses, lw=1, markevery=0.2, ms=4, **style)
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


def largest(groups: Categories) -> list[tuple[int, str]]:
    """The codes and names of as many groups as a plot can tell apart."""
    sizes = [(groups.codes == code).sum() for code in range(len(groups.names))]
    return [
        (code, groups.names[code]) for code in sorted(np.argsort(np.negative(sizes), kind="stable")[:MAX_GROUPS_SHOWN])
    ]
