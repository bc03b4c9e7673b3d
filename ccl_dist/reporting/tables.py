"""The report's tables."""

from ccl_dist.evaluation.comparison import NO_DIFFERENCE, Difference
from ccl_dist.evaluation.figures import HEADLINE, figure, number, title
from ccl_dist.evaluation.selection import METRICS
from ccl_dist.reporting.arm import Arm
from ccl_dist.reporting.sheets import Sheet
from ccl_dist.reporting.study import Study


def results(study: Study, task: str, metrics: tuple[str, ...]) -> Sheet:
    """Each arm's mean over seeds, beside the majority class."""
    is_sweep, selected = study.is_sweep, study.selected(task)
    rule, rows = study.choices.selection, []
    judged = dict.fromkeys(["accuracy", rule.aim or "dp", *(limit.metric for limit in rule.limits)])
    for arm in study.arms:
        row = [arm.label, str(len(arm.runs)), *(figure(m, arm.mean(task, m).to_dict()) for m in metrics)]
        validation = " / ".join(number(m, arm.mean(task, m, "validation").value or 0) for m in judged)
        rows.append(row + [validation + " (selected)" * (arm in selected)] * is_sweep)
        if "without" in arm.budget(task):
            free = (figure(m, arm.without_budget(task, m).to_dict()) for m in metrics)
            rows.append([f"{arm.label}, without the budget", row[1], *free] + [""] * is_sweep)
    header = ["method", "seeds", *map(title, metrics)] + [f"validation {' / '.join(map(title, judged))}"] * is_sweep
    if metrics[0] == "accuracy":
        majority = figure("accuracy", study.arms[0].mean(task, "majority_accuracy").to_dict())
        rows.append(["majority class", "", majority, *[""] * (len(header) - 3)])
    return Sheet(f"{study.title}, {task}: test rows, mean over seeds with 95% intervals", header, rows)


def main_metrics(study: Study) -> tuple[str, ...]:
    return study.choices.metrics_among(METRICS, HEADLINE)


def further_metrics(study: Study, task: str) -> tuple[str, ...]:
    """Whatever else the runs recorded, so that a new metric reaches the report by itself."""
    recorded = study.arms[0].runs[0].metrics["validation"][task]
    shown = (*main_metrics(study), "majority_accuracy", "tpr_gap", "groups")  # tpr_gap is eopp
    return tuple(name for name, each in recorded.items() if isinstance(each, dict) and name not in shown)


def differences(study: Study, task: str, metrics: tuple[str, ...]) -> Sheet:
    rows = [
        [
            f"{arm.label} minus {reference.label}",
            title(metric),
            figure(metric, each.estimate.to_dict(), True),
            each.verdict,
        ]
        for arm, reference, _, by_metric in study.differences(task, metrics)
        for metric, each in by_metric.items()
    ]
    return Sheet(f"{study.title}, {task}: paired differences", ["comparison", "metric", "difference", "verdict"], rows)


def verdict(arm: Arm, reference: Arm, seeds: int, by_metric: dict[str, Difference]) -> str:
    findings = []
    for finding in ("better", "worse", NO_DIFFERENCE, "not meaningful", "undefined"):
        if metrics := [metric for metric, each in by_metric.items() if each.verdict == finding]:
            findings.append(f"{finding} {'in' if finding == NO_DIFFERENCE else 'on'} {', '.join(metrics)}")
    scope = f"{seeds} seeds" if seeds > 1 else "one seed, so the luck of the seed is not covered"
    return f"{arm.label} against {reference.label}: {'; '.join(findings)} ({scope})."


def group_rates(study: Study, task: str) -> Sheet:
    rows, rates = [], []
    for arm in study.selected(task):
        estimates = arm.group_rates(task)
        rates = list(dict.fromkeys(rate for _, rate in estimates))
        for group, counts in arm.runs[0].metrics["tasks"][task]["groups"].items():
            figures = (figure(rate, estimates[group, rate].to_dict()) for rate in rates)
            rows.append([arm.label, group, f"{counts['rows']:,}", *figures])
    return Sheet(f"{study.title}, {task}: rates by group", ["method", "group", "rows", *map(title, rates)], rows)


def provenance(study: Study) -> Sheet:
    keys = ("hardware", "world_size", "threads", "precision", "loader", "started")
    rows, software = [], set()
    for folder in (folder for arm in study.arms for run in arm.runs for folder in run.folders):
        made = (status := folder.status())["provenance"]
        software.add(", ".join(f"{name} {version}" for name, version in made["versions"].items()))
        rows.append([folder.path.name, f"{status['step']:,}", *(str(made[key]) for key in keys)])
    return Sheet("; ".join(sorted(software)), ["run", "steps", *map(title, keys)], rows)
