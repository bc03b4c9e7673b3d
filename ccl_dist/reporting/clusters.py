"""The tables, verdicts and figures of a study whose runs end in clusters."""

from collections.abc import Callable, Iterator

import numpy as np
from matplotlib.artist import Artist
from matplotlib.figure import Figure

from ccl_dist.evaluation.assignments import CLUSTERING
from ccl_dist.evaluation.cluster_scores import SCORES
from ccl_dist.evaluation.figures import figure, number, title
from ccl_dist.reporting import plots, tables
from ccl_dist.reporting.arm import Arm
from ccl_dist.reporting.page import Estimates, Section
from ccl_dist.reporting.sheets import Sheet
from ccl_dist.reporting.study import Study
from ccl_dist.reporting.style import new_axes, short, styles, with_legend

EXPLANATION = (
    "acc and nmi compare the clusters with the label, which training never saw. balance is the least ratio of two "
    "groups' counts in a cluster, and mnce the least share of the groups' entropy that a cluster keeps: higher is "
    "fairer. di, conf_diff and eod are the largest differences between groups in a cluster's share, in the mean "
    "confidence and, averaged over classes, in recall: lower is fairer."
)


def sections(study: Study) -> Iterator[Section]:
    arms = study.highlighted()

    def each(what: str, plot: Callable[[Arm], Figure | None]) -> dict[str, Figure | None]:
        return {f"{what} of {arm.label}": plot(arm) for arm in arms}

    yield Section("Scores", EXPLANATION, sheets=headline(study))
    note = "Fair clusters take the same share of every group. This and the plots below show the first seed."
    yield Section("Clusters by group", note, each("shares", shares), [counts(arm) for arm in arms])
    note = "The top probability of each row's soft assignment."
    yield Section("Confidence by group", note, each("confidence", confidences))
    note = "t-SNE of a sample of rows, coloured by group, with each cluster's number at its middle."
    yield Section("The space that was clustered", note, each("t-SNE", plots.embedding_map))
    if any((images := each("members", members)).values()):
        yield Section("Members of each cluster", "Drawn at random, and evenly from the groups that it holds.", images)


def headline(study: Study) -> list[Sheet]:
    return [scores(study), differences(study)]


def estimates(study: Study, arm: Arm) -> Estimates:
    return {("", "", score): arm.clustering(score) for score in SCORES}


def scores(study: Study) -> Sheet:
    rows = [
        [arm.label, str(len(arm.runs)), *(figure(name, arm.clustering(name).to_dict()) for name in SCORES)]
        for arm in study.arms
    ]
    caption = f"{study.title}: all clustered rows, mean over seeds with 95% intervals"
    return Sheet(caption, ["method", "seeds", *map(title, SCORES)], rows)


def differences(study: Study) -> Sheet:
    return tables.differences(study, CLUSTERING, _defined(study))


def verdicts(study: Study) -> list[str]:
    if lines := [tables.verdict(*contrast) for contrast in study.differences(CLUSTERING, _defined(study))]:
        return lines
    arm = study.arms[0]
    values = {name: arm.clustering(name).value for name in ("acc", "balance", "conf_diff")}
    shown = {name: number(name, value) for name, value in values.items() if value is not None}
    named = ", ".join(f"{name} {text}{'%' * title(name).endswith('%')}" for name, text in shown.items())
    return [f"{arm.label}, with k = {arm.runs[0].assignments.k}: {named}. For baselines, use `ccl compare`."]


def counts(arm: Arm) -> Sheet:
    assignments = arm.runs[0].assignments
    rows = [[str(k), *(f"{count:,}" for count in row)] for k, row in enumerate(assignments.counts())]
    return Sheet(f"{arm.label}, first seed: rows by cluster and group", ["cluster", *assignments.groups.names], rows)


def shares(arm: Arm) -> Figure:
    """In a fair clustering, every group spreads over the clusters alike."""
    assignments = arm.runs[0].assignments
    axes, series, by_group = new_axes("cluster", "share of the group, %"), {}, assignments.counts().T
    for (code, name), style in zip(plots.largest(assignments.groups), styles(), strict=False):
        series[name] = axes.scatter(range(assignments.k), 100 * by_group[code] / by_group[code].sum(), s=24, **style)
    axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    axes.set(ylim=(0, 1.1 * axes.get_ylim()[1]), title=short(arm.label, 55))
    return with_legend(axes, series)


def confidences(arm: Arm) -> Figure:
    assignments = arm.runs[0].assignments
    axes = new_axes("confidence", "share of the group, %")
    series: dict[str, Artist] = {}
    edges = np.linspace(min(0.5, assignments.confidence.min()), 1, 26)
    for (code, name), style in zip(plots.largest(assignments.groups), styles(), strict=False):
        own = assignments.confidence[assignments.groups.codes == code]
        heights = np.histogram(own, edges)[0] * 100 / len(own)
        series[f"{short(name)} (mean {own.mean():.3f})"] = axes.stairs(
            heights, edges, color=style["color"], ls="-" if len(series) % 2 == 0 else "--", lw=1.5
        )
    axes.set(yscale="log", title=short(arm.label, 55))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter("")
    return with_legend(axes, series)


def members(arm: Arm) -> Figure | None:
    """A line of images for each cluster."""
    k, columns, side = (thumbnails := arm.runs[0].assignments.thumbnails).shape[:3]
    if not k:
        return None
    axes = new_axes("", "cluster", height=0.6 + 0.31 * k)
    axes.imshow(thumbnails.swapaxes(1, 2).reshape(k * side, columns * side, 3), extent=(0, columns, k - 0.5, -0.5))
    axes.set(xticks=[], yticks=range(k), title=short(arm.label, 55))
    axes.grid(False)
    return axes.get_figure(root=True)


def _defined(study: Study) -> tuple[str, ...]:
    chosen = study.choices.metrics_among(SCORES, SCORES)
    return tuple(name for name in chosen if study.arms[0].clustering(name).value is not None)
