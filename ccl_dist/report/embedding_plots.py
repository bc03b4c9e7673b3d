"""Plots of single rows, from a configuration's first seed: their embeddings and their clusters.

A configuration is the runs that differ only in their seed. The rows are those that a run is scored on: its test rows,
or all rows of a clustering (`Assignments`). A group's "code" is its position in the list of the groups' names.
"""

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
    """Plot a t-SNE of a sample of the scored rows, coloured by group, as in the paper's Figure 4.

    Small groups are grey, and any clusters get their numbers. It returns None for too few rows or dimensions, and for
    an embedding that has collapsed to a point or a line.
    """
    from sklearn.manifold import TSNE

    rows = configuration.runs[0].rows
    embeddings = rows.embeddings  # [sample, dim]: a run stores them only for the rows at the positions `rows.sample`
    groups = rows.groups.take(rows.sample)
    if len(embeddings) < 10 or embeddings.shape[1] < 2 or collapse_warnings(embeddings):
        return None
    tsne = TSNE(perplexity=min(30, len(embeddings) / 4), max_iter=350, random_state=0)
    points = tsne.fit_transform(embeddings)
    across, up = points.T

    axes = new_axes("", "")
    series = {}
    shown = largest(groups)
    is_other = ~np.isin(groups.codes, [code for code, _ in shown])
    axes.scatter(across[is_other], up[is_other], s=6, color="lightgrey")
    for (code, name), style in zip(shown, styles(), strict=False):
        is_member = groups.codes == code
        series[name] = axes.scatter(across[is_member], up[is_member], s=10, alpha=0.7, linewidths=0, **style)
    if isinstance(rows, Assignments):
        halo = withStroke(linewidth=3, foreground="white")
        clusters = rows.clusters[rows.sample]
        for cluster in np.unique(clusters):
            x, y = np.median(points[clusters == cluster], axis=0)
            axes.text(x, y, str(cluster), ha="center", va="center", weight="bold", path_effects=[halo])
    axes.set(xticks=[], yticks=[], title=short(configuration.label, 55))
    return with_legend(axes, series)


def largest(groups: Categories) -> list[tuple[int, str]]:
    """Return the codes and names of the largest groups, as many as a plot can tell apart, in the codes' order."""
    sizes = [(groups.codes == code).sum() for code in range(len(groups.names))]
    by_size = np.argsort(np.negative(sizes), kind="stable")
    return [(code, groups.names[code]) for code in sorted(by_size[:MAX_GROUPS_SHOWN])]


def cluster_shares(configuration: Configuration) -> Figure:
    """Plot the share of each group that lies in each cluster. In a fair clustering, all groups spread alike."""
    assignments = configuration.runs[0].assignments
    counts = assignments.counts().T  # [groups, clusters]
    axes = new_axes("cluster", "share of the group, %")
    series = {}
    for (code, name), style in zip(largest(assignments.groups), styles(), strict=False):
        shares = 100 * counts[code] / counts[code].sum()
        series[name] = axes.scatter(range(assignments.k), shares, s=24, **style)
    axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    axes.set(ylim=(0, 1.1 * axes.get_ylim()[1]), title=short(configuration.label, 55))
    return with_legend(axes, series)


def confidences(configuration: Configuration) -> Figure:
    """Plot each group's histogram of its rows' confidence, which is the probability of a row's own cluster."""
    assignments = configuration.runs[0].assignments
    axes = new_axes("confidence", "share of the group, %")
    series: dict[str, Artist] = {}
    edges = np.linspace(min(0.5, assignments.confidence.min()), 1, 26)
    for (code, name), style in zip(largest(assignments.groups), styles(), strict=False):
        confidence = assignments.confidence[assignments.groups.codes == code]
        counts, _ = np.histogram(confidence, edges)
        shares = counts * 100 / len(confidence)
        label = f"{short(name)} (mean {confidence.mean():.3f})"
        dashes = "-" if len(series) % 2 == 0 else "--"
        series[label] = axes.stairs(shares, edges, color=style["color"], ls=dashes, lw=1.5)
    axes.set(yscale="log", title=short(configuration.label, 55))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter("")
    return with_legend(axes, series)


def members(configuration: Configuration) -> Figure | None:
    """Show a line of images for each cluster, or return None if the run stored no images."""
    thumbnails = configuration.runs[0].assignments.thumbnails  # [clusters, columns, side, side, 3]
    clusters, columns, side = thumbnails.shape[:3]
    if not clusters:
        return None
    mosaic = thumbnails.swapaxes(1, 2).reshape(clusters * side, columns * side, 3)  # one picture: [height, width, 3]
    axes = new_axes("", "cluster", height=0.6 + 0.31 * clusters)
    axes.imshow(mosaic, extent=(0, columns, clusters - 0.5, -0.5))  # each line is centred on its cluster's number
    axes.set(xticks=[], yticks=range(clusters), title=short(configuration.label, 55))
    axes.grid(False)
    return axes.get_figure(root=True)
