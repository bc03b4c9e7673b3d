"""The metrics of one model's predictions, and the differences between two models'.

A group is tiny for a rate if under `TINY_ROWS` of its rows are behind that rate, such as its positive rows for the
true-positive rate. Those rows are a tiny cell. Rates are kept for the scored classes: of two classes the positive one
alone, and of more, each against the rest. A code is a group's or a class's position among the names.
"""

import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ccl_dist.core.arrays import Floats, Ints
from ccl_dist.core.errors import UserError, did_you_mean, some, warning
from ccl_dist.metrics.classification import Scores, score_predictions
from ccl_dist.metrics.comparison import difference, show_degeneracy
from ccl_dist.metrics.intervals import Bootstrap, Estimate, Resampled
from ccl_dist.metrics.registry import METRICS
from ccl_dist.tables.categories import MISSING, TINY_ROWS, Categories, truth_key

COMPARED = ("accuracy", "dp", "impact_ratio", "eo", "eopp")
"""The metrics in which two models are compared."""
GAPS = COMPARED[1:]
"""Those of them that compare groups: all but the accuracy."""
CALIBRATION_BINS = 10

TinyGroups = dict[str, set[int]]
"""For each rate, the codes of the groups that have too few rows behind it."""


@dataclass(frozen=True)
class Predicted:
    """One model's predictions, with what is needed to score them. All arrays are [n]."""

    labels: Categories
    predictions: Ints
    """The codes of the predicted classes."""
    ids: Ints
    """Codes that are equal for one person's rows, which are resampled together."""
    scores: Floats | None = None
    """The scores of the positive class."""
    weights: Floats | None = None

    def take(self, rows: Any) -> "Predicted":
        return Predicted(
            labels=self.labels.take(rows),
            predictions=self.predictions[rows],
            ids=self.ids[rows],
            scores=None if self.scores is None else self.scores[rows],
            weights=None if self.weights is None else self.weights[rows],
        )

    def scored(self, groups: Categories) -> Scores:
        """Compute every metric of these predictions, for rows in these `groups`."""
        # [n, 2]. They need not be probabilities, since they serve only to rank the rows for the AUC.
        by_class = None if self.scores is None else np.stack([-self.scores, self.scores], axis=1)
        return score_predictions(
            self.labels, self.predictions, groups, self.ids, probabilities=by_class, weights=self.weights
        )


def by_groups(predicted: Predicted, groups: Categories, reference: str | None) -> dict[str, Any]:
    """Return the metrics as a run's metrics.json holds them for one task, with additions. Every row must have a group.

    Each group gains its impact ratio against the `reference` group, the rates for which it is tiny and, if the scores
    are probabilities, its calibration. Each gap gains the pairs of groups behind it and, if a tiny cell decides the
    gap, a warning and its value without the tiny groups.
    """
    scores = predicted.scored(groups)
    content: dict[str, Any] = scores.to_dict() | {"rows": len(groups.codes)}
    for name, ratios in zip(groups.names, _impact_ratios(scores, groups, reference), strict=True):
        for class_rates, ratio in zip(_rates_by_class(content["groups"][name]), ratios, strict=True):
            class_rates["impact_ratio"] = ratio.to_dict()
    if predicted.scores is not None and ((predicted.scores >= 0) & (predicted.scores <= 1)).all():
        for name, calibration in zip(groups.names, _calibration(predicted, groups), strict=True):
            content["groups"][name]["calibration"] = calibration

    tiny = _tiny_groups(predicted.labels, groups)
    for code, name in enumerate(groups.names):
        content["groups"][name]["tiny"] = [rate for rate, codes in tiny.items() if code in codes]
    worst_pairs, without_tiny = _explain_gaps(predicted, groups, scores, tiny)
    content |= {"reference": reference, "worst_pairs": worst_pairs, "without_tiny": without_tiny}
    if without_tiny:
        left_out = dict.fromkeys(name for estimate in without_tiny.values() for name in estimate["left_out"])
        names = some([repr(name) for name in left_out])
        gaps = ", ".join(without_tiny)
        text = f"Cells of under {TINY_ROWS} rows decide {gaps}, so read also the metrics without {names}."
        content["flags"] = [*content["flags"], warning("tiny-cells", text)]
    return content


def find_reference(name: str, candidates: list[Categories]) -> str:
    """Return the exact name of the group that the user calls `name`, among the groups of any of the `candidates`."""

    def key(text: str) -> list[str]:
        """Cut a name such as "sex=F & smokes=True" into its parts, each in a form that all its spellings share."""
        return [truth_key(part) for part in re.split("[=&]", text)]

    names = [group for groups in candidates for group in groups.names]
    if name in names:
        return name
    for group in names:
        if key(group) == key(name):
            return group
    raise UserError(
        f"There is no group {name!r} to serve as the reference. {did_you_mean(name, names)}", code="unknown-group"
    )


def paired(ours: Predicted, theirs: Predicted, groups: Categories) -> dict[str, Any]:
    """Return each compared metric of `ours` minus that of `theirs`, on the same rows and the same bootstrap draws."""
    our_scores = ours.scored(groups)
    their_scores = theirs.scored(groups)
    is_degenerate = show_degeneracy(our_scores.warnings + their_scores.warnings)
    differences = {}
    for metric in COMPARED:
        our_estimate = our_scores.metrics[metric]
        their_estimate = their_scores.metrics[metric]
        change = difference(metric, [our_estimate], [their_estimate], degenerate=is_degenerate)
        differences[metric] = change.estimate.to_dict() | {"verdict": change.verdict}
    return differences


def _rates_by_class(group: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the dict of a group's rates for each scored class. With two classes, that is the group's own dict."""
    return list(group["classes"].values()) if "classes" in group else [group]


def _impact_ratios(scores: Scores, groups: Categories, reference: str | None) -> list[list[Estimate]]:
    """Return each selection rate over the reference group's, or else over the highest: [groups][scored classes]."""
    rates = scores.rates.by_group["selection_rate"]  # [groups, scored classes]
    references = np.nan_to_num(rates.value).argmax(axis=0)  # [scored classes]: the code of the group to divide by
    if reference in groups.names:
        references[:] = groups.names.index(reference)
    ratios = []
    for group in range(len(groups.names)):
        ratios.append([_ratio(rates[group, label], rates[other, label]) for label, other in enumerate(references)])
    return ratios


def _ratio(rate: Resampled, reference: Resampled) -> Estimate:
    """Return one rate over another, with a 95% interval that is widened, if need be, to hold the value."""
    if not reference.value > 0 or np.isnan(rate.value):
        return Estimate(None, reason="the reference group has no selected row")
    value = float(rate.value / reference.value)
    low, high = np.quantile(rate.draws / reference.draws, [0.025, 0.975])
    return Estimate(value, min(float(low), value), max(float(high), value))


def _calibration(predicted: Predicted, groups: Categories) -> list[dict[str, Any]]:
    """Compare each group's mean score with its share of positive labels, over its labelled rows.

    Each group gets a dict. Its "excess" is the score less that share, and its "bins" give both by bin of the scores.
    """
    assert predicted.scores is not None
    known = predicted.labels.codes != MISSING
    bin_of_row = (predicted.scores * CALIBRATION_BINS).astype(int).clip(max=CALIBRATION_BINS - 1)
    shape = (len(groups.names), CALIBRATION_BINS)  # of the four totals below
    flat_index = groups.codes * CALIBRATION_BINS + bin_of_row  # [n]: each row's place in that shape
    counts = np.bincount(flat_index[known], minlength=np.prod(shape)).reshape(shape)
    bootstrap = Bootstrap(predicted.ids, weights=predicted.weights)
    weights = bootstrap.totals(flat_index, shape, amounts=known)
    scores = bootstrap.totals(flat_index, shape, amounts=known * predicted.scores)
    positives = bootstrap.totals(flat_index, shape, amounts=predicted.labels.codes == 1)

    by_group = []
    for group in range(len(groups.names)):
        bins = []
        for number in np.flatnonzero(weights.value[group]):
            weight = weights.value[group, number]
            mean_score = scores.value[group, number] / weight
            outcome = positives.value[group, number] / weight
            bins.append({"rows": int(counts[group, number]), "score": mean_score, "outcome": outcome})
        excess = _mean_over_bins(scores[group, :] - positives[group, :], weights[group, :])
        by_group.append({"excess": excess.to_dict(), "bins": bins})
    return by_group


def _mean_over_bins(totals: Resampled, weights: Resampled) -> Estimate:
    """Return a quantity's mean over the rows of all bins, from its `totals` [bins] and the rows' `weights` [bins]."""
    total = totals.map(lambda x: x.sum(axis=-1))
    weight = weights.map(lambda x: x.sum(axis=-1))
    if not weight.value:
        return Estimate(None, reason="no rows with a label")
    low, high = np.quantile(total.draws / weight.draws, [0.025, 0.975])
    return Estimate(float(total.value / weight.value), float(low), float(high))


def _tiny_groups(labels: Categories, groups: Categories) -> TinyGroups:
    """Find the groups that are tiny for each rate, in any scored class.

    If no row has a label, the only rate is the selection rate.
    """
    # [groups, classes]: each group's rows with each label.
    counts = np.stack([labels.take(groups.codes == code).sizes() for code in range(len(groups.names))])
    scored_classes = slice(1 if len(labels.names) == 2 else 0, None)
    rows_behind = {"selection_rate": groups.sizes()}
    if counts.any():
        other_labels = counts.sum(axis=1, keepdims=True) - counts
        rows_behind["tpr"] = counts[:, scored_classes].min(axis=1)
        rows_behind["fpr"] = other_labels[:, scored_classes].min(axis=1)
    return {rate: set(np.flatnonzero(sizes < TINY_ROWS).tolist()) for rate, sizes in rows_behind.items()}


def _explain_gaps(
    predicted: Predicted, groups: Categories, scores: Scores, tiny: TinyGroups
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return `worst_pairs` and `without_tiny`, both keyed by the gap's name.

    The first gives, for each rate that a gap compares, the names of the groups with the highest and the lowest rate.
    The second has only the gaps that a tiny cell decides, each measured again without the groups that are tiny for it.
    """
    worst_pairs = {}
    without_tiny = {}
    for metric in GAPS:
        rates = METRICS[metric].rates
        if not set(rates) <= tiny.keys():  # the gap needs labels, and no row has one
            continue
        tiny_codes = set().union(*(tiny[rate] for rate in rates))
        if scores.metrics[metric].value is None:
            # A tiny group that lacks one of the labels may be why these two are undefined.
            rests_on_tiny = metric in ("eo", "eopp") and bool(tiny_codes)
        else:
            pairs = _extreme_pairs(metric, scores)
            worst_pairs[metric] = {rate: [groups.names[code] for code in pair] for rate, pair in pairs.items()}
            rests_on_tiny = any(tiny[rate].intersection(pair) for rate, pair in pairs.items())
        if rests_on_tiny:
            without_tiny[metric] = _without_groups(metric, predicted, groups, left_out=sorted(tiny_codes))
    return worst_pairs, without_tiny


def _without_groups(metric: str, predicted: Predicted, groups: Categories, left_out: list[int]) -> dict[str, Any]:
    """Measure a gap again without the groups that have these codes."""
    is_kept = ~np.isin(groups.codes, left_out)
    kept_groups = groups.keep(is_kept)
    if len(kept_groups.names) > 1:
        estimate = replace(predicted.take(is_kept), scores=None).scored(kept_groups).metrics[metric]
    else:
        estimate = Estimate(None, reason="fewer than two groups are left")
    return estimate.to_dict() | {"left_out": [groups.names[code] for code in left_out]}


def _extreme_pairs(metric: str, scores: Scores) -> dict[str, tuple[int, int]]:
    """For each of a metric's rates, return the codes of the groups with the highest and the lowest rate.

    The rates are those of the scored class in which the metric is worst.
    """
    rates = {name: scores.rates.by_group[name].value for name in METRICS[metric].rates}  # each [groups, classes]
    gap_by_class = sum(np.ptp(values, axis=0) for values in rates.values())
    if metric == "impact_ratio":  # the gap over the highest rate is 1 less the impact ratio
        gap_by_class = gap_by_class / rates["selection_rate"].max(axis=0).clip(1e-12)
    worst = np.argmax(gap_by_class)
    return {name: (int(values[:, worst].argmax()), int(values[:, worst].argmin())) for name, values in rates.items()}
