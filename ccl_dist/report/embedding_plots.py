"""Plots of the first seed's own rows: its embedding, and its clusters."""

import numpy as np
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.patheffects import withStroke

from ccl_dist.metrics.leakage import collapse_warnings
from ccl_dist.metrics.scored import Assignments
from ccl_dist.report.experiment import Configuration
from ccl_dist.report.style import MAX_GROUPS_SHOWN, new_axes, short, styles, with_legend
from ccl_dist.tables.categories import Categories


def embedding_map(configuration: Configuration) -> Figure | None:
    """t-SNE of the first seed's scored rows, coloured by group, as in the paper's Figure 4."""
    from sklearn.manifold import TSNE

    rows = configuration.runs[0].rows
    x, groups = rows.embeddings, rows.groups.take(rows.sample)
    if len(x) < 10 or x.shape[1] < 2 or collapse_warnings(x):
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
    axes.set(xticks=[], yticks=[], title=short(configuration.label, 55))
    return with_legend(axes, series)


def largest(groups: Categories) -> list[tuple[int, str]]:
    """The codes and names of as many groups as a plot can tell apart."""
    sizes = [(groups.codes == code).sum() for code in range(len(groups.names))]
    return [
        (code, groups.names[code]) for code in sorted(np.argsort(np.negative(sizes), kind="stable")[:MAX_GROUPS_SHOWN])
    ]


def cluster_shares(configuration: Configuration) -> Figure:
    """In a fair clustering, every group spreads over the clusters alike."""
    assignments = configuration.runs[0].assignments
    axes, series, by_group = new_axes("cluster", "share of the group, %"), {}, assignments.counts().T
    for (code, name), style in zip(largest(assignments.groups), styles(), strict=False):
        series[name] = axes.scatter(range(assignments.k), 100 * by_group[code] / by_group[code].sum(), s=24, **style)
    axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    axes.set(ylim=(0, 1.1 * axes.get_ylim()[1]), title=short(configuration.label, 55))
    return with_legend(axes, series)


def confidences(configuration: Configuration) -> Figure:
    assignments = configuration.runs[0].assignments
    axes = new_axes("confidence", "share of the group, %")
    series: dict[str, Artist] = {}
    edges = np.linspace(min(0.5, assignments.confidence.min()), 1, 26)
    for (code, name), style in zip(largest(assignments.groups), styles(), strict=False):
        own = assignments.confidence[assignments.groups.codes == code]
        heights = np.histogram(own, edges)[0] * 100 / len(own)
        series[f"{short(name)} (mean {own.mean():.3f})"] = axes.stairs(
            heights, edges, color=style["color"], ls="-" if len(series) % 2 == 0 else "--", lw=1.5
        )
    axes.set(yscale="log", title=short(configuration.label, 55))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter("")
    return with_legend(axes, series)


def members(configuration: Configuration) -> Figure | None:
    """A line of images for each cluster."""
    k, columns, side = (thumbnails := configuration.runs[0].assignments.thumbnails).shape[:3]
    if not k:
        return None
    axes = new_axes("", "cluster", height=0.6 + 0.31 * k)
    axes.imshow(thumbnails.swapaxes(1, 2).reshape(k * side, columns * side, 3), extent=(0, columns, k - 0.5, -0.5))
    axes.set(xticks=[], yticks=range(k), title=short(configuration.label, 55))
    axes.grid(False)
    return axes.get_figure(root=True)
