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
COLLAPSED = 0.95  # of the rows, in one cluster


def score_clusters(
    clusters: Ints, confidence: Floats, k: int, groups: Categories, labels: Categories | None, ids: Ints
) -> dict[str, Estimate]:
    """Compute the metrics above for rows in `k` clusters. All arrays are [n]; `confidence` is the top probability.

    Rows with equal `ids` are one person's, and are resampled together. A row without a group is left out of the
    fairness metrics, and a row without a label is left out of acc, nmi and eod.
    """
    bootstrap = Bootstrap(ids)
    n_groups = len(groups.names)
    group_codes = _with_missing_last(groups)
    flat_index = group_codes * k + clusters  # [n]: each row's place in [groups + 1, k]
    # [groups, k]: the rows of each group in each cluster. The slice drops the rows that have no group.
    counts = bootstrap.totals(flat_index, (n_groups + 1, k))[:-1, :]
    sizes = counts.sum(-1)  # [groups, 1]
    total_confidence = bootstrap.totals(group_codes, (n_groups + 1, 1), amounts=confidence)[:-1, :]
    scores = {
        "balance": counts.map(_balance).estimate(),
        "mnce": counts.map(_mnce).estimate(),
        "di": gap(bootstrap.rate(counts, sizes)),
        "conf_diff": gap(bootstrap.rate(total_confidence, sizes)),
    }
    if labels is None:
        scores |= dict.fromkeys(("acc", "nmi", "eod"), Estimate(None, reason="no label was given"))
    else:
        scores |= _against_labels(clusters, k, groups, labels, bootstrap)
    return {name: scores[name] for name in metrics_of("clustering")}


def cluster_warnings(clusters: Ints, k: int) -> Iterator[str]:
    """Yield warnings of empty and collapsed clusters, under which the gaps are small for no good reason."""
    sizes = np.bincount(clusters, minlength=k)
    if sizes.max() >= COLLAPSED * len(clusters):
        yield warning(
            "one-cluster",
            f"The clustering has collapsed: cluster {sizes.argmax()} holds {sizes.max() / len(clusters):.0%} of the "
            "rows, so small gaps say nothing about fairness. Lower cluster.regulariser_weight.",
        )
    kinds = {"empty": sizes == 0, "nearly empty": (sizes > 0) & (sizes < NEARLY_EMPTY * sizes.mean())}
    for kind, is_of_kind in kinds.items():
        if is_of_kind.any():
            text = f"{is_of_kind.sum()} of {k} clusters are {kind}: {np.flatnonzero(is_of_kind)[:20].tolist()}."
            yield warning(kind.replace(" ", "-"), text)


def _with_missing_last(categories: Categories) -> Ints:
    """Return the codes with MISSING as a further, last category, which can be counted and then cut off."""
    return np.where(categories.codes == MISSING, len(categories.names), categories.codes)


def _against_labels(
    clusters: Ints, k: int, groups: Categories, labels: Categories, bootstrap: Bootstrap
) -> dict[str, Estimate]:
    """Compute acc, nmi and eod, which compare the rows' `clusters` [n] with their labels."""
    n_classes = len(labels.names)
    label_codes = _with_missing_last(labels)
    cluster_and_label = clusters * (n_classes + 1) + label_codes  # [n]: each row's place in [k, classes + 1]
    # [k, classes]: the rows of each class in each cluster. The slice drops the rows that have no label.
    table = bootstrap.totals(cluster_and_label, (k, n_classes + 1))[:, :-1]
    matched_clusters, matched_classes = linear_sum_assignment(table.value, maximize=True)
    class_of_cluster = np.full(k, MISSING)
    class_of_cluster[matched_clusters] = matched_classes

    shape = (len(groups.names) + 1, n_classes + 1)
    group_and_label = _with_missing_last(groups) * (n_classes + 1) + label_codes  # [n]: each row's place in `shape`
    # Both are [groups + 1, classes]. The last group, the rows that have none, counts for acc and not for eod.
    actual = bootstrap.totals(group_and_label, shape)[:, :-1]
    hits = bootstrap.totals(group_and_label, shape, amounts=class_of_cluster[clusters] == label_codes)[:, :-1]
    accuracy = bootstrap.rate(hits.map(_total), actual.map(_total))
    nmi = table.map(_nmi)
    # Resampling adds its own chance agreement on top of the data's, which would lift the whole interval.
    nmi = Resampled(nmi.value, nmi.draws - nmi.draws.mean() + nmi.value)
    scores = {"acc": accuracy.estimate(), "nmi": nmi.estimate()}

    empty_cells = np.argwhere(actual.value[:-1] == 0)
    if len(empty_cells):
        group, label = empty_cells[0]
        return scores | {"eod": Estimate(None, reason=f"group {groups.names[group]!r} has no {labels.names[label]!r}")}
    recall = bootstrap.rate(hits[:-1, :], actual[:-1, :])  # [groups, classes]
    # `gap` sums over its arguments, so each class's recalls [groups, 1] are an argument of their own.
    summed_gaps = gap(*(recall[:, label : label + 1] for label in range(n_classes)))
    mean = {part: getattr(summed_gaps, part) / n_classes for part in ("value", "low", "high", "draws")}
    return scores | {"eod": replace(summed_gaps, **mean)}


def _total(counts: Floats) -> Floats:
    return counts.sum(axis=(-2, -1))


def _entropy(counts: Floats, axis: int | tuple[int, int]) -> Floats:
    """Return the entropy of the shares that the counts have along `axis`."""
    return entr(counts / counts.sum(axis=axis, keepdims=True).clip(1e-300)).sum(axis=axis)


def _nmi(table: Floats) -> Floats:
    """Return the normalised mutual information [...] of a table of counts [..., k, classes]."""
    summed_entropies = _entropy(table.sum(axis=-1), axis=-1) + _entropy(table.sum(axis=-2), axis=-1)
    mutual_information = summed_entropies - _entropy(table, axis=(-2, -1))
    return (2 * mutual_information / summed_entropies.clip(1e-300)).clip(0)


def _balance(counts: Floats) -> Floats:
    """Return the balance [...] of counts [..., groups, k]. An empty cluster has a balance of 0."""
    return (counts.min(axis=-2) / counts.max(axis=-2).clip(1e-300)).min(axis=-1)


def _mnce(counts: Floats) -> Floats:
    """Return the minimal normalised conditional entropy [...] of counts [..., groups, k]."""
    within_clusters = _entropy(counts, axis=-2)
    overall = _entropy(counts.sum(axis=-1), axis=-1)
    return (within_clusters.min(axis=-1) / overall).clip(max=1)
