"""How good and how fair a clustering is, with intervals. A gap is the largest difference between two groups.

acc        accuracy, after clusters are matched one to one with classes (Hungarian)
nmi        mutual information with the classes, over the arithmetic mean of the two entropies
balance    the least, over clusters, of the smallest group's count over the largest's
mnce       the least, over clusters, of the entropy of the groups within it, over that among all rows
di         the gap in P(cluster = k), for the worst k
conf_diff  the gap in the mean top probability
eod        the gap in each class's recall after the matching, averaged over classes
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.special import entr

from ccl_dist.core.arrays import Floats, Ints
from ccl_dist.core.errors import warning
from ccl_dist.metrics.intervals import Bootstrap, Estimate, Resampled, gap
from ccl_dist.metrics.registry import metrics_of
from ccl_dist.tables.categories import MISSING, Categories

NEARLY_EMPTY = 0.05  # of an equal share
COLLAPSED = 0.95


def score_clusters(
    clusters: Ints, confidence: Floats, k: int, groups: Categories, labels: Categories | None, ids: Ints
) -> dict[str, Estimate]:
    """All arrays are [n]. A row without a group counts in no gap, and one without a label in no accuracy."""
    bootstrap, n_groups = Bootstrap(ids), len(groups.names)
    g = np.where(groups.codes == MISSING, n_groups, groups.codes)
    counts = bootstrap.totals(g * k + clusters, (n_groups + 1, k))[:-1, :]
    size = counts.map(lambda x: x.sum(axis=-1, keepdims=True))
    scores = {
        "balance": counts.map(_balance).estimate(),
        "mnce": counts.map(_mnce).estimate(),
        "di": gap(bootstrap.rate(counts, size)),
        "conf_diff": gap(bootstrap.rate(bootstrap.totals(g, (n_groups + 1, 1), confidence)[:-1, :], size)),
    }
    if labels is None:
        scores |= dict.fromkeys(("acc", "nmi", "eod"), Estimate(None, reason="no label was given"))
    else:
        scores |= _against_labels(clusters, k, g, groups.names, labels, bootstrap)
    return {name: scores[name] for name in metrics_of("clustering")}


def cluster_warnings(clusters: Ints, k: int) -> Iterator[str]:
    """Empty and collapsed clusters, under which the gaps are small for no good reason."""
    sizes = np.bincount(clusters, minlength=k)
    if sizes.max() >= COLLAPSED * len(clusters):
        yield warning(
            "one-cluster",
            f"The clustering has collapsed: cluster {sizes.argmax()} holds {sizes.max() / len(clusters):.0%} of the "
            "rows, so small gaps say nothing about fairness. Lower cluster.regulariser_weight.",
        )
    for kind, found in (("empty", sizes == 0), ("nearly empty", (sizes > 0) & (sizes < NEARLY_EMPTY * sizes.mean()))):
        if found.any():
            text = f"{found.sum()} of {k} clusters are {kind}: {np.flatnonzero(found)[:20].tolist()}."
            yield warning(kind.replace(" ", "-"), text)


def _against_labels(
    clusters: Ints, k: int, g: Ints, groups: tuple[str, ...], labels: Categories, bootstrap: Bootstrap
) -> dict[str, Estimate]:
    n_classes = len(labels.names)
    y = np.where(labels.codes == MISSING, n_classes, labels.codes)
    table = bootstrap.totals(clusters * (n_classes + 1) + y, (k, n_classes + 1))[:, :-1]
    matched, classes = linear_sum_assignment(table.value, maximize=True)
    class_of = np.full(k, MISSING)
    class_of[matched] = classes

    cells, shape = g * (n_classes + 1) + y, (len(groups) + 1, n_classes + 1)
    actual, hits = (bootstrap.totals(cells, shape, amounts)[:, :-1] for amounts in (None, class_of[clusters] == y))
    accuracy = bootstrap.rate(*(part.map(lambda x: x.sum(axis=(-2, -1))) for part in (hits, actual)))
    nmi = table.map(_nmi)
    # Resampling adds its own chance agreement on top of the data's, which would lift the whole interval.
    nmi = Resampled(nmi.value, nmi.draws - nmi.draws.mean() + nmi.value)
    scores = {"acc": accuracy.estimate(), "nmi": nmi.estimate()}
    for group, label in np.argwhere(actual.value[:-1] == 0):
        return scores | {"eod": Estimate(None, reason=f"group {groups[group]!r} has no {labels.names[label]!r}")}
    recall = bootstrap.rate(hits[:-1, :], actual[:-1, :])
    total = gap(*(recall[:, c : c + 1] for c in range(n_classes)))
    mean = {part: getattr(total, part) / n_classes for part in ("value", "low", "high", "draws")}
    return scores | {"eod": replace(total, **mean)}


def _entropy(counts: Floats, axis: int | tuple[int, int]) -> Floats:
    return entr(counts / counts.sum(axis=axis, keepdims=True).clip(1e-300)).sum(axis=axis)


def _nmi(table: Floats) -> Floats:
    """table [..., k, classes] -> [...]."""
    separate = _entropy(table.sum(axis=-1), -1) + _entropy(table.sum(axis=-2), -1)
    return (2 * (separate - _entropy(table, (-2, -1))) / separate.clip(1e-300)).clip(0)


def _balance(counts: Floats) -> Floats:
    """counts [..., groups, k] -> [...]. An empty cluster has no balance."""
    return (counts.min(axis=-2) / counts.max(axis=-2).clip(1e-300)).min(axis=-1)


def _mnce(counts: Floats) -> Floats:
    return (_entropy(counts, -2).min(axis=-1) / _entropy(counts.sum(axis=-1), -1)).clip(max=1)
