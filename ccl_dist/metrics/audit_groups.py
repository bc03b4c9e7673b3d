"""The metrics of one model's predictions, and the differences between two models'."""

import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ccl_dist.core.arrays import Floats, Ints
from ccl_dist.core.errors import UserError, did_you_mean, some, warning
from ccl_dist.metrics.classification import Scores, score_predictions
from ccl_dist.metrics.comparison import difference
from ccl_dist.metrics.intervals import Bootstrap, Estimate, Resampled
from ccl_dist.metrics.registry import METRICS
from ccl_dist.tables.categories import MISSING, TINY_ROWS, Categories, truth_key

COMPARED = ("accuracy", "dp", "impact_ratio", "eo", "eopp")
CALIBRATION_BINS = 10


@dataclass(frozen=True)
class Predicted:
    """All arrays are [n]."""

    labels: Categories
    predictions: Ints
    ids: Ints
    scores: Floats | None = None
    weights: Floats | None = None

    def take(self, rows: Any) -> "Predicted":
        scores, weights = (None if each is None else each[rows] for each in (self.scores, self.weights))
        return Predicted(self.labels.take(rows), self.predictions[rows], self.ids[rows], scores, weights)

    def scored(self, groups: Categories) -> Scores:
        by_class = None if self.scores is None else np.stack([-self.scores, self.scores], axis=1)
        return score_predictions(self.labels, self.predictions, groups, self.ids, by_class, self.weights)


def by_groups(predicted: Predicted, groups: Categories, reference: str | None) -> dict[str, Any]:
    """One task's object of metrics.json, with what a reviewer asks for besides. Every row has a group."""
    scores = predicted.scored(groups)
    content: dict[str, Any] = scores.to_dict() | {"rows": len(groups.codes)}
    for name, ratios in zip(groups.names, _impact_ratios(scores, groups, reference), strict=True):
        for cell, ratio in zip(_cells(content["groups"][name]), ratios, strict=True):
            cell["impact_ratio"] = ratio.to_dict()
    if predicted.scores is not None and ((predicted.scores >= 0) & (predicted.scores <= 1)).all():
        for name, calibration in zip(groups.names, _calibration(predicted, groups), strict=True):
            content["groups"][name]["calibration"] = calibration

    tiny = _tiny_groups(predicted.labels, groups)
    for code, name in enumerate(groups.names):
        content["groups"][name]["tiny"] = [rate for rate, codes in tiny.items() if code in codes]
    content |= {"reference": reference, "worst_pairs": {}, "without_tiny": {}}
    for metric in (
        metric for metric in COMPARED[1:] if scores.metrics[metric].value is not None or metric in ("eo", "eopp")
    ):
        _explain_gap(content, metric, predicted, groups, scores, tiny)
    if shaky := content["without_tiny"]:
        names = some([*map(repr, dict.fromkeys(name for each in shaky.values() for name in each["left_out"]))])
        text = f"Cells of under {TINY_ROWS} rows decide {', '.join(shaky)}, so read also the metrics without {names}."
        content["flags"] = [*content["flags"], warning("tiny-cells", text)]
    return content


def find_reference(name: str, candidates: list[Categories]) -> str:
    """The group's own name, however a cell or the user spelt it."""

    def key(text: str) -> list[str]:
        return [truth_key(part) for part in re.split("[=&]", text)]

    names = [each for groups in candidates for each in groups.names]
    if found := [name] * (name in names) or [each for each in names if key(each) == key(name)]:
        return found[0]
    raise UserError(
        f"There is no group {name!r} to serve as the reference. {did_you_mean(name, names)}", code="unknown-group"
    )


def paired(ours: Predicted, theirs: Predicted, groups: Categories) -> dict[str, Any]:
    """Ours minus theirs, on the same rows and the same bootstrap draws."""
    first, second = ours.scored(groups), theirs.scored(groups)
    is_degenerate = bool(first.warnings or second.warnings)
    found = {
        metric: difference(metric, [first.metrics[metric]], [second.metrics[metric]], is_degenerate)
        for metric in COMPARED
    }
    return {metric: each.estimate.to_dict() | {"verdict": each.verdict} for metric, each in found.items()}


def _cells(group: dict[str, Any]) -> list[dict[str, Any]]:
    return list(group["classes"].values()) if "classes" in group else [group]


def _impact_ratios(scores: Scores, groups: Categories, reference: str | None) -> list[list[Estimate]]:
    """[groups][classes]: each selection rate over that of the reference, or else of the group with the highest."""
    rates, ratios = scores.rates.by_group["selection_rate"], list[list[Estimate]]()
    best = np.nan_to_num(rates.value).argmax(axis=0)
    references = best if reference not in groups.names else np.full_like(best, groups.names.index(reference))
    for group in range(len(groups.names)):
        ratios.append([_ratio(rates[group, c], rates[other, c]) for c, other in enumerate(references)])
    return ratios


def _ratio(rate: Resampled, reference: Resampled) -> Estimate:
    if not reference.value > 0 or np.isnan(rate.value):
        return Estimate(None, reason="the reference group has no selected row")
    value, (low, high) = float(rate.value / reference.value), np.quantile(rate.draws / reference.draws, [0.025, 0.975])
    return Estimate(value, min(float(low), value), max(float(high), value))


def _calibration(predicted: Predicted, groups: Categories) -> list[dict[str, Any]]:
    """For each group: its mean score and its share of positive labels, over all labelled rows and in bins of score."""
    assert predicted.scores is not None
    known, shape = predicted.labels.codes != MISSING, (len(groups.names), CALIBRATION_BINS)
    cells = groups.codes * CALIBRATION_BINS + (predicted.scores * CALIBRATION_BINS).astype(int).clip(
        max=CALIBRATION_BINS - 1
    )
    bootstrap = Bootstrap(predicted.ids, weights=predicted.weights)
    amounts = (known, known * predicted.scores, predicted.labels.codes == 1)
    rows, scores, positives = (bootstrap.totals(cells, shape, amount) for amount in amounts)
    counts = np.bincount(cells[known], minlength=np.prod(shape)).reshape(shape)

    found: list[dict[str, Any]] = []
    for group in range(len(groups.names)):
        size, excess = (each[group, :].map(lambda x: x.sum(axis=-1)) for each in (rows, scores - positives))
        if not size.value:
            found.append({"excess": Estimate(None, reason="no rows with a label").to_dict(), "bins": []})
            continue
        value, (low, high) = float(excess.value / size.value), np.quantile(excess.draws / size.draws, [0.025, 0.975])
        bins = [
            {"rows": int(count), "score": score / weight, "outcome": positive / weight}
            for count, weight, score, positive in zip(
                counts[group], rows.value[group], scores.value[group], positives.value[group], strict=True
            )
            if weight
        ]
        found.append({"excess": Estimate(value, float(low), float(high)).to_dict(), "bins": bins})
    return found


def _tiny_groups(labels: Categories, groups: Categories) -> dict[str, set[int]]:
    """For each rate, the groups that have too few rows behind it."""
    counts = np.stack([labels.take(groups.codes == code).sizes() for code in range(len(groups.names))])
    scored = slice(1 if len(labels.names) == 2 else 0, None)
    behind = {"selection_rate": groups.sizes()}
    if counts.any():
        behind |= {
            "tpr": counts[:, scored].min(axis=1),
            "fpr": (counts.sum(axis=1, keepdims=True) - counts)[:, scored].min(axis=1),
        }
    return {rate: set(np.flatnonzero(sizes < TINY_ROWS).tolist()) for rate, sizes in behind.items()}


def _explain_gap(
    content: dict[str, Any],
    metric: str,
    predicted: Predicted,
    groups: Categories,
    scores: Scores,
    tiny: dict[str, set[int]],
) -> None:
    """Name the pair behind a gap. If it rests on a tiny cell, give it without such groups too."""
    if not set(METRICS[metric].rates) <= tiny.keys():
        return
    small = set().union(*(tiny[rate] for rate in METRICS[metric].rates))
    involved = small
    if scores.metrics[metric].value is not None:
        pairs = _extreme_pairs(metric, scores)
        content["worst_pairs"][metric] = {rate: [groups.names[code] for code in pair] for rate, pair in pairs.items()}
        involved = {code for rate, pair in pairs.items() for code in pair if code in tiny[rate]}
    if not involved:
        return
    rest = ~np.isin(groups.codes, list(small))
    without = Estimate(None, reason="fewer than two groups are left")
    if len((kept := groups.keep(rest)).names) > 1:
        without = replace(predicted.take(rest), scores=None).scored(kept).metrics[metric]
    content["without_tiny"][metric] = without.to_dict() | {"left_out": [groups.names[code] for code in sorted(small)]}


def _extreme_pairs(metric: str, scores: Scores) -> dict[str, tuple[int, int]]:
    """For each of a metric's rates, the groups with the highest and the lowest, in the worst class."""
    values = [scores.rates.by_group[rate].value for rate in METRICS[metric].rates]
    spread = sum(np.ptp(each, axis=0) for each in values)
    worst = np.argmax(spread / values[0].max(axis=0).clip(1e-12) if metric == "impact_ratio" else spread)
    return {
        rate: (int(each[:, worst].argmax()), int(each[:, worst].argmin()))
        for rate, each in zip(METRICS[metric].rates, values, strict=True)
    }
