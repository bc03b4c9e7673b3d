"""An audit's result: as tables for a terminal or a page, and as rules that it must pass."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ccl_dist.core.console import TextTable
from ccl_dist.metrics.audit_groups import COMPARED
from ccl_dist.metrics.comparison import Requirement
from ccl_dist.metrics.leakage import ABOUT_LEAKAGE, WORST, describe_leakage
from ccl_dist.metrics.registry import METRICS, metrics_of

RATES = ("selection_rate", "impact_ratio", "tpr", "fpr", "precision")
NO_VERDICT = "These are measurements, not a legal verdict."


@dataclass(frozen=True, repr=False)
class Audit:
    """Prints as tables. `to_dict()` is one task's object of metrics.json, with the audit's further metrics."""

    _content: dict[str, Any]

    def to_dict(self) -> dict[str, Any]:
        return self._content

    @property
    def models(self) -> dict[str, dict[str, Any]]:
        """The metrics of each prediction."""
        if "groups" in self._content:
            return {self._content.get("prediction", "the probe"): self._content}
        return self._content.get("predictions", {})  # embeddings without a label have none

    def check(self, requirement: Requirement) -> list[dict[str, Any]]:
        """For each prediction, its value and whether that passes. What is undefined does not."""
        found = []
        for name, content in (self.models or {"the embeddings": self._content}).items():
            value = (content | content.get("leakage", {})).get(requirement.metric, {}).get(requirement.end)
            found.append(
                {"rule": requirement.text, "prediction": name, "value": value, "met": requirement.is_met_by(value)}
            )
        return found

    def headline(self) -> list[str]:
        content, lines = self._content, []
        if "leakage" in content:
            worst = content["leakage"][WORST], content.get("input_leakage", {}).get(WORST)
            lines.append(f"{describe_leakage(*worst, content.get('input_columns', ()))} {ABOUT_LEAKAGE}")
        if not self.models:
            return lines
        classes = (content := next(iter(self.models.values())))["classes"]
        kind = f"positive class {classes[1]!r}" if len(classes) == 2 else f"the worst of {len(classes)} classes"
        weighted = ", weighted" if content.get("weighted") else ""
        lines.append(f"{content['rows']:,} rows{weighted}, {kind}, 95% intervals. {NO_VERDICT}")
        return lines + [line for name, each in self.models.items() for line in _lowest_ratio(name, each)]

    def tables(self) -> Iterator[TextTable]:
        if leaks := self._content.get("leakage"):
            inputs = self._content.get("input_leakage", {})
            rows = [
                [
                    METRICS[key].heading,
                    METRICS[key].interval(each),
                    METRICS[key].interval(inputs[key]) if key in inputs else "",
                ]
                for key, each in leaks.items()
            ]
            yield TextTable("The attackers' AUC", ["attacker", "embeddings", "inputs" if inputs else ""], rows)
        for name, content in self.models.items():
            yield from _tables(f"{name}, by {content['by']}", content)
            for attribute, alone in content.get("attributes", {}).items():
                yield from _tables(f"{name}, by {attribute} alone", alone, gaps_only=True)
        if differences := self._content.get("differences"):
            rows = [
                [pair, METRICS[metric].heading, METRICS[metric].interval(each, signed=True), each["verdict"]]
                for pair, by_metric in differences.items()
                for metric, each in by_metric.items()
                if each["value"] is not None
            ]
            yield TextTable("Paired differences", ["comparison", "metric", "difference", "verdict"], rows)
        if any((unknown := next(iter(self.models.values()), self._content)["unknown"]).values()):
            yield TextTable(
                "Unknown values", ["column", "rows"], [[name, f"{count:,}"] for name, count in unknown.items()]
            )

    def warnings(self) -> list[str]:
        lines = [] if self.models else list(self._content["flags"])
        for name, content in self.models.items():
            prefix = f"{name}: " if len(self.models) > 1 else ""
            lines += [prefix + flag for flag in content["flags"]]
            lines += [
                f"{prefix}by {by} alone, {flag}"
                for by, alone in content.get("attributes", {}).items()
                for flag in alone["flags"]
                if flag not in content["flags"]
            ]
        return lines

    def __repr__(self) -> str:
        warnings = (f"Warning: {line}" for line in self.warnings())
        return "\n\n".join(["\n".join(self.headline()), *map(str, self.tables()), *warnings])


def _lowest_ratio(name: str, content: dict[str, Any]) -> list[str]:
    if "impact_ratio" not in content["worst_pairs"]:
        return []
    highest, lowest = content["worst_pairs"]["impact_ratio"]["selection_rate"]
    ratio = METRICS["impact_ratio"].interval(content["impact_ratio"])
    return [f"{name}: the lowest impact ratio is {ratio}, of {lowest} against {highest}."]


def _tables(caption: str, content: dict[str, Any], gaps_only: bool = False) -> Iterator[TextTable]:
    has_labels = content["accuracy"]["value"] is not None
    shown = [key for key in metrics_of("task") if (has_labels or key in ("dp", "impact_ratio"))]
    shown = [key for key in shown if not gaps_only or key in COMPARED[1:]]
    rows = [[METRICS[key].heading, METRICS[key].interval(content[key]), _remark(key, content)] for key in shown]
    yield TextTable(f"{caption}. eo is eopp plus the false-positive gap.", ["metric", "value", ""], rows)

    rates = RATES if has_labels else RATES[:2]
    has_calibration = has_labels and any("calibration" in group for group in content["groups"].values())
    rows = []
    for name, group in content["groups"].items():
        for label, cell in group.get("classes", {"": group}).items():
            row = [f"{name}: {label}" if label else name, f"{group['rows']:,}"]
            row += [
                METRICS[rate].interval(cell[rate]) + ("*" if _rate_of(rate) in group["tiny"] else "") for rate in rates
            ]
            row += [METRICS["accuracy"].interval(group["accuracy"])] if has_labels else []
            rows.append(
                row
                + (
                    [METRICS["selection_rate"].interval(group["calibration"]["excess"], signed=True)]
                    if has_calibration
                    else []
                )
            )
    header = [
        "group",
        "rows",
        *(METRICS[rate].heading for rate in rates),
        *["accuracy %"] * has_labels,
        *["score less outcome"] * has_calibration,
    ]
    against = content["reference"] if content["reference"] in content["groups"] else "the highest rate"
    starred = " A star marks a tiny cell." if any(group["tiny"] for group in content["groups"].values()) else ""
    yield TextTable(f"Its groups. Impact ratios are against {against}.{starred}", header, rows)


def _rate_of(column: str) -> str:
    return "selection_rate" if column in ("impact_ratio", "precision") else column


def _remark(metric: str, content: dict[str, Any]) -> str:
    pairs = content["worst_pairs"].get(metric, {}).values()
    remarks = [content[metric].get("reason", "")] + [
        f"{highest} over {lowest}" for highest, lowest in dict.fromkeys(map(tuple, pairs))
    ]
    if without := content["without_tiny"].get(metric):
        remarks.append(f"without tiny cells {METRICS[metric].interval(without)}")
    return "; ".join(filter(None, remarks))
