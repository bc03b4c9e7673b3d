"""An audit's result: as tables for a terminal or a page, and checked against requirements such as `dp<=0.1`.

Here `content` is the dict of one prediction's metrics, as `audit_groups.by_groups` makes it. Each metric in it is an
estimate: a dict of `value`, `low` and `high`, with a `reason` if the value is None. Its further keys include:

    groups        each group's rows and rates
    worst_pairs   for each gap, and each rate that the gap compares, the groups with the highest and the lowest rate
    without_tiny  for each gap that a tiny cell decides, its estimate without the groups that have such a cell
    attributes    if there are several attributes, a content for each of them alone
    flags         the warnings

A tiny cell is the rows behind one group's rate, if they are under 30 (`TINY_ROWS`), so that the rate is mostly noise.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ccl_dist.core.console import TextTable
from ccl_dist.metrics.audit_groups import GAPS
from ccl_dist.metrics.comparison import Requirement
from ccl_dist.metrics.leakage import ABOUT_LEAKAGE, WORST, describe_leakage
from ccl_dist.metrics.registry import METRICS, metrics_of

RATES_WITHOUT_LABELS = ("selection_rate", "impact_ratio")
RATES = (*RATES_WITHOUT_LABELS, "tpr", "fpr", "precision")
NO_VERDICT = "These are measurements, not a legal verdict."


@dataclass(frozen=True, repr=False)
class Audit:
    """The result of `audit`. It prints as tables."""

    _content: dict[str, Any]
    """One prediction's content, or several under "predictions". An audit of embeddings also has "leakage"."""

    def to_dict(self) -> dict[str, Any]:
        """Return the metrics in the form of one task's object of metrics.json, with the audit's further metrics."""
        return self._content

    @property
    def models(self) -> dict[str, dict[str, Any]]:
        """The metrics of each prediction, by its name."""
        if "groups" in self._content:  # a single prediction, or the linear probe that was fitted on embeddings
            return {self._content.get("prediction", "the probe"): self._content}
        return self._content.get("predictions", {})  # embeddings without a label have none

    def check(self, requirement: Requirement) -> list[dict[str, Any]]:
        """Return, for each prediction, the required metric's value and whether it passes. An undefined one fails."""
        checks = []
        for name, content in (self.models or {"the embeddings": self._content}).items():
            metrics = content | content.get("leakage", {})
            value = metrics.get(requirement.metric, {}).get(requirement.end)
            is_met = requirement.is_met_by(value)
            checks.append({"rule": requirement.text, "prediction": name, "value": value, "met": is_met})
        return checks

    def headline(self) -> list[str]:
        """Return the lines above the tables: the worst leakage, what was measured, and the lowest impact ratios."""
        lines = []
        if "leakage" in self._content:
            sentence = describe_leakage(
                self._content["leakage"][WORST],
                of_inputs=self._content.get("input_leakage", {}).get(WORST),
                columns=self._content.get("input_columns", ()),
            )
            lines.append(f"{sentence} {ABOUT_LEAKAGE}")
        if not self.models:
            return lines
        first = next(iter(self.models.values()))
        classes = first["classes"]
        kind = f"positive class {classes[1]!r}" if len(classes) == 2 else f"the worst of {len(classes)} classes"
        weighted = ", weighted" if first.get("weighted") else ""
        lines.append(f"{first['rows']:,} rows{weighted}, {kind}, 95% intervals. {NO_VERDICT}")
        for name, content in self.models.items():
            if "impact_ratio" in content["worst_pairs"]:
                lines.append(_lowest_ratio(name, content))
        return lines

    def tables(self) -> Iterator[TextTable]:
        """Yield the tables: leakage, each prediction's metrics and groups, differences, and unknown values."""
        if self._content.get("leakage"):
            yield _leakage_table(self._content["leakage"], self._content.get("input_leakage", {}))
        for name, content in self.models.items():
            yield _metrics_table(f"{name}, by {content['by']}", content)
            yield _groups_table(content)
            for attribute, alone in content.get("attributes", {}).items():
                yield _metrics_table(f"{name}, by {attribute} alone", alone, gaps_only=True)
                yield _groups_table(alone)
        if self._content.get("differences"):
            yield _differences_table(self._content["differences"])
        unknown = next(iter(self.models.values()), self._content)["unknown"]
        if any(unknown.values()):
            rows = [[name, f"{count:,}"] for name, count in unknown.items()]
            yield TextTable("Unknown values", ["column", "rows"], rows)

    def warnings(self) -> list[str]:
        """Return all warnings. If there are several predictions, each warning starts with its prediction's name."""
        if not self.models:
            return list(self._content["flags"])
        lines = []
        for name, content in self.models.items():
            prefix = f"{name}: " if len(self.models) > 1 else ""
            lines += [prefix + flag for flag in content["flags"]]
            for attribute, alone in content.get("attributes", {}).items():
                further = [flag for flag in alone["flags"] if flag not in content["flags"]]
                lines += [f"{prefix}by {attribute} alone, {flag}" for flag in further]
        return lines

    def __repr__(self) -> str:
        warnings = (f"Warning: {line}" for line in self.warnings())
        return "\n\n".join(["\n".join(self.headline()), *map(str, self.tables()), *warnings])


def _lowest_ratio(name: str, content: dict[str, Any]) -> str:
    """Return a sentence with the impact ratio of the prediction `name`, and the two groups that it compares."""
    highest, lowest = content["worst_pairs"]["impact_ratio"]["selection_rate"]
    ratio = METRICS["impact_ratio"].interval(content["impact_ratio"])
    return f"{name}: the lowest impact ratio is {ratio}, of {lowest} against {highest}."


def _leakage_table(of_embeddings: dict[str, Any], of_inputs: dict[str, Any]) -> TextTable:
    """Tabulate each attacker's estimate on the embeddings, beside any on the inputs that those were made from."""
    rows = []
    for key, estimate in of_embeddings.items():
        metric = METRICS[key]
        in_inputs = metric.interval(of_inputs[key]) if key in of_inputs else ""
        rows.append([metric.heading, metric.interval(estimate), in_inputs])
    return TextTable("The attackers' AUC", ["attacker", "embeddings", "inputs" if of_inputs else ""], rows)


def _differences_table(differences: dict[str, Any]) -> TextTable:
    """Tabulate the defined `differences`, which are keyed by a pair of predictions, "b minus a", and then by metric."""
    rows = []
    for pair, by_metric in differences.items():
        for key, change in by_metric.items():
            if change["value"] is not None:
                rows.append([pair, METRICS[key].heading, METRICS[key].interval(change, signed=True), change["verdict"]])
    return TextTable("Paired differences", ["comparison", "metric", "difference", "verdict"], rows)


def _has_labels(content: dict[str, Any]) -> bool:
    return content["accuracy"]["value"] is not None


def _metrics_table(caption: str, content: dict[str, Any], gaps_only: bool = False) -> TextTable:
    shown = metrics_of("task") if _has_labels(content) else ["dp", "impact_ratio"]
    if gaps_only:
        shown = [key for key in shown if key in GAPS]
    rows = [[METRICS[key].heading, METRICS[key].interval(content[key]), _remark(key, content)] for key in shown]
    return TextTable(f"{caption}. eo is eopp plus the false-positive gap.", ["metric", "value", ""], rows)


def _groups_table(content: dict[str, Any]) -> TextTable:
    """Return the table of rates, with a row for each group, or with more than two classes for each group and class."""
    groups = content["groups"]
    has_labels = _has_labels(content)
    has_calibration = has_labels and any("calibration" in group for group in groups.values())
    rates = RATES if has_labels else RATES_WITHOUT_LABELS
    header = ["group", "rows", *(METRICS[rate].heading for rate in rates)]
    if has_labels:
        header.append("accuracy %")
    if has_calibration:
        header.append("score less outcome")

    rows = []
    for name, group in groups.items():
        rates_by_class = group.get("classes", {"": group})  # with two classes, the group holds its rates itself
        for label, class_rates in rates_by_class.items():
            row = [f"{name}: {label}" if label else name, f"{group['rows']:,}"]
            row += [METRICS[rate].interval(class_rates[rate]) + _star(rate, group) for rate in rates]
            if has_labels:
                row.append(METRICS["accuracy"].interval(group["accuracy"]))
            if has_calibration:  # the mean score less the share of positive labels, which is printed as a rate is
                row.append(METRICS["selection_rate"].interval(group["calibration"]["excess"], signed=True))
            rows.append(row)

    against = content["reference"] if content["reference"] in groups else "the highest rate"
    starred = " A star marks a tiny cell." if any(group["tiny"] for group in groups.values()) else ""
    return TextTable(f"Its groups. Impact ratios are against {against}.{starred}", header, rows)


def _star(column: str, group: dict[str, Any]) -> str:
    """Return "*" if the group's rate in this column rests on a tiny cell, and otherwise "".

    group["tiny"] may list the selection rate, tpr and fpr. The two other columns go by the selection rate's rows.
    """
    rate = "selection_rate" if column in ("impact_ratio", "precision") else column
    return "*" if rate in group["tiny"] else ""


def _remark(metric: str, content: dict[str, Any]) -> str:
    """Return the note that is printed beside a metric, or "" if there is nothing to say.

    It says why the metric is undefined, which groups lie furthest apart in it, and what it is without tiny cells, as
    in "men over women; without tiny cells 0.050 [0.010, 0.090]".
    """
    remarks = []
    if content[metric].get("reason"):
        remarks.append(content[metric]["reason"])
    # A gap has one pair of groups for each rate that it compares. So eo has two, for tpr and fpr, which may be equal.
    pair_by_rate = content["worst_pairs"].get(metric, {})
    distinct_pairs = dict.fromkeys(map(tuple, pair_by_rate.values()))
    remarks += [f"{highest} over {lowest}" for highest, lowest in distinct_pairs]
    without_tiny = content["without_tiny"].get(metric)
    if without_tiny:
        remarks.append(f"without tiny cells {METRICS[metric].interval(without_tiny)}")
    return "; ".join(remarks)
