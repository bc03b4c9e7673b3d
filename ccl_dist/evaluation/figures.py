"""Figures as short text, for the terminal and for tables."""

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
            limits = " and ".join(f"{gap} at most {limit:g}" for gap, limit in budget["limits"].items())
            lines += [f"{name}: only a constant prediction meets the budget ({limits})."] * budget["only_a_constant"]
            held = budget["frontier"]["validation"]
            if any(held[gap][budget["chosen"]] > limit for gap, limit in budget["limits"].items()):
                lines.append(f"{name}: the budget ({limits}) is met only with the training rows counted in.")
            lines += [f"{name}: the budget ({limits}) was missed on the test rows."] * (not budget["met_on_test"])
        lines += [
            f"{name}: {key} is undefined: {task[key]['reason']}." for key in HEADLINE if task[key]["value"] is None
        ]
    return lines


def group_table(task: dict[str, Any]) -> tuple[list[str], list[list[str]]]:
    """The header and rows of a task's rates by group, and by class where there are more than two."""
    rates, binary = ("selection_rate", "tpr", "fpr"), len(task["classes"]) == 2
    rows = [
        [
            *([name] if binary else [name, label]),
            *(f"{count:,}" for count in (group["rows"], cell["positives"])),
            figure("accuracy", group["accuracy"]),
            *(figure(rate, cell[rate]) for rate in rates),
        ]
        for name, group in task["groups"].items()
        for label, cell in group.get("classes", {"": group}).items()
    ]
    header = ["group", *([] if binary else ["class"]), "rows", "positives", "accuracy %"]
    return [*header, *map(title, rates)], rows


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
