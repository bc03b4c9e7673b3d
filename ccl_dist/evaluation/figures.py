"""Figures as short text, for the terminal and for tables."""

from collections.abc import Iterator
from typing import Any

from ccl_dist.console import text_table
from ccl_dist.errors import some

TITLES = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "auc": "AUC",
    "worst_group_accuracy": "worst-group accuracy",
    "majority_accuracy": "majority-class accuracy",
    "dp": "dp",
    "impact_ratio": "impact ratio",
    "eo": "eo",
    "eopp": "eopp",
    "fpr_gap": "false-positive gap",
    "tpr": "true-positive rate",
    "fpr": "false-positive rate",
    "worst_auc": "leakage, worst attacker",
    "linear_auc": "leakage, linear",
    "nonlinear_auc": "leakage, MLP",
    "kernel_auc": "leakage, kernel",
    "trees_auc": "leakage, trees",
    "conf_diff": "conf_diff",
}
HEADLINE = ("accuracy", "dp", "eo", "eopp")
MEANINGS = {
    "dp": "the largest gap between groups in the share of positive predictions (demographic parity)",
    "eo": "the gap in the true-positive rate plus that in the false-positive rate (equalised odds)",
    "eopp": "the gap in the true-positive rate (equal opportunity)",
}
ABOUT_LEAKAGE = (
    "Leakage is the AUC with which attackers recover the attribute; 0.5 is chance. A low one is evidence, not proof: "
    "more rows or another attacker may find more. Hiding costs accuracy, and can widen eo, where the label is tied to "
    "the attribute."
)


def number(metric: str, value: float, signed: bool = False) -> str:
    """Accuracies in per cent, everything else as a fraction."""
    sign = "+" if signed else ""
    return f"{100 * value:{sign}.1f}" if _in_per_cent(metric) else f"{value:{sign}.3f}"


def figure(metric: str, estimate: dict[str, Any], signed: bool = False) -> str:
    if estimate["value"] is None:
        return "undefined"
    value, low, high = (number(metric, estimate[key], signed) for key in ("value", "low", "high"))
    return f"{value} [{low}, {high}]"


def title(metric: str) -> str:
    return TITLES.get(metric, metric.replace("_", " ")) + (" %" if _in_per_cent(metric) else "")


def _in_per_cent(metric: str) -> bool:
    return metric.endswith("accuracy") or metric in ("acc", "nmi")


def caveats(metrics: dict[str, Any]) -> list[str]:
    """What a reader must know before believing a run's figures."""
    lines = list(metrics["flags"])
    for name, task in metrics["tasks"].items():
        lines += [f"{name}: {flag}" for flag in task["flags"]]
        if budget := task.get("budget"):
            lines += [f"{name}: {line}" for line in _budget_caveats(budget)]
        lines += [
            f"{name}: {key} is undefined: {task[key]['reason']}." for key in HEADLINE if task[key]["value"] is None
        ]
    return lines


def describe_limits(limits: dict[str, float]) -> str:
    sides = {name: "least" if name == "impact_ratio" else "most" for name in limits}
    return " and ".join(f"{name} at {sides[name]} {limit:g}" for name, limit in limits.items())


def _budget_caveats(budget: dict[str, Any]) -> Iterator[str]:
    limits, certificate = describe_limits(budget["limits"]), budget.get("certificate", {})
    if budget.get("only_a_constant"):
        yield f"only a constant prediction meets the budget ({limits})."
    held = budget.get("frontier", {}).get("validation")
    if held and any(held[gap][budget["chosen"]] > limit for gap, limit in budget["limits"].items()):
        yield f"the budget ({limits}) is met only with the training rows counted in."
    if not certificate.get("confidence"):
        yield f"the budget ({limits}) has no confidence, and may well be missed on new data. Set eval.confidence=0.95."
    if not budget["met_on_test"]:
        noise = " They are a sample too: see whether their interval reaches the limit." if certificate else ""
        yield f"the budget ({limits}) was missed on the test rows.{noise}"


def certificate_table(certificate: dict[str, Any]) -> tuple[list[str], list[list[str]]]:
    rows = [
        [
            describe_limits({claim["metric"]: claim["limit"]}),
            claim["attribute"],
            f"{claim['estimate']:.3f}",
            f"{claim['bound']:.3f}",
            f"{claim['rows']:,}",
            " over ".join(claim["groups"]),
        ]
        for claim in certificate["claims"]
    ]
    return ["limit", "attribute", "estimate", "bound", "rows", "decided by"], rows


def describe_lean(lean: dict[str, Any]) -> str:
    (before, after), (plain_before, plain_after) = lean["with_budget"], lean["without_budget"]
    return (
        f"{lean['column']}: turning {lean['old']} into {lean['new']} takes those rows' share of {lean['decision']!r} "
        f"from {before:.0%} to {after:.0%} (without the budget, from {plain_before:.0%} to {plain_after:.0%})."
    )


def budget_summary(task: str, budget: dict[str, Any]) -> list[str]:
    lines = []
    if without := budget.get("without"):
        shown = (
            f"{title(key)} {number(key, value)}" for key in HEADLINE if (value := without[key]["value"]) is not None
        )
        lines.append(f"Without the budget, {task} would have {', '.join(shown)}.")
    if certificate := budget.get("certificate"):
        lines += [f"The certificate of {task}", text_table(*certificate_table(certificate)), certificate["statement"]]
    if leans := budget.get("leans_on"):
        lines += [f"The budget of {task} leans most on these inputs:", *(f"  {describe_lean(lean)}" for lean in leans)]
    return lines


def run_summary(metrics: dict[str, Any]) -> str:
    lines = _clustering_summary(metrics) if "clustering" in metrics else _probe_summary(metrics)
    return "\n".join(lines + [f"Caution: {line}" for line in caveats(metrics)])


def _clustering_summary(metrics: dict[str, Any]) -> list[str]:
    rows = [[title(name), figure(name, each)] for name, each in metrics["clustering"].items() if name != "counts"]
    heading = f"{metrics['method']} on the {metrics['rows']['train']:,} rows clustered, with 95% intervals"
    return [heading, text_table(["score", "value"], rows)]


def _probe_summary(metrics: dict[str, Any]) -> list[str]:
    rows = [
        [name, number("accuracy", task["majority_accuracy"]["value"]), *(figure(key, task[key]) for key in HEADLINE)]
        for name, task in metrics["tasks"].items()
    ]
    lines = [f"{metrics['method']} on {metrics['rows']['test']:,} test rows, with 95% intervals"]
    lines += filter(None, [leakage_headline(metrics)])
    lines.append(text_table(["task", "majority %", *map(title, HEADLINE)], rows) if rows else "No label, so no probe.")
    for name, task in metrics["tasks"].items():
        lines += budget_summary(name, task.get("budget", {}))
    if leakage := metrics["leakage"]:
        found = [
            f"{title(key)}: {figure(key, leakage[key])}" for key in TITLES if key in leakage and key != "worst_auc"
        ]
        lines += ["; ".join(found), ABOUT_LEAKAGE]
    return lines


def leakage_headline(figures: dict[str, Any]) -> str | None:
    if "worst_auc" not in figures.get("leakage", {}):
        return None
    line = f"The worst attacker recovers the attribute at AUC {figure('', figures['leakage']['worst_auc'])}"
    if inputs := figures.get("input_leakage"):
        line += f", against {figure('', inputs['worst_auc'])} from the inputs"
        line += f" ({some(figures['input_columns'])})" if "input_columns" in figures else ""
    return line + "."
