"""Whether a budget held, what it cost, and what else it moved."""

from collections.abc import Iterator

import numpy as np
from matplotlib.figure import Figure

from ccl_dist.evaluation.comparison import difference
from ccl_dist.evaluation.figures import (
    HEADLINE,
    certificate_table,
    describe_lean,
    describe_limits,
    figure,
    number,
    title,
)
from ccl_dist.reporting.arm import Arm
from ccl_dist.reporting.page import Section
from ccl_dist.reporting.sheets import Sheet
from ccl_dist.reporting.study import Study
from ccl_dist.reporting.style import new_axes, short, styles, with_legend


def verdict(arm: Arm, task: str) -> str:
    budgets = [run.metrics["tasks"][task]["budget"] for run in arm.runs]
    limits, met = budgets[0]["limits"], sum(budget["met_on_test"] for budget in budgets)
    confidence = budgets[0].get("certificate", {}).get("confidence")
    promise = f"certified at {100 * confidence:g}% confidence" if confidence else "with no confidence"
    outcome = {0: "missed", len(budgets): "met"}.get(met, f"met by {met} of {len(budgets)} seeds")
    found = ", ".join(f"{metric} {figure(metric, arm.mean(task, metric).to_dict())}" for metric in limits)
    whose = " over the attributes' combinations" * (arm.settings["eval.budget_groups"] == "each")
    lines = [f"{task}: the budget of {arm.label}, {describe_limits(limits)} {promise}, was {outcome} on the test rows"]
    lines[0] += f" ({found}{whose})."
    if any(budget.get("only_a_constant") for budget in budgets):
        lines.append("That took a constant prediction, which is of no use.")
    if "without" in budgets[0]:
        lines += _effects(arm, task)
    return " ".join(lines)


def _effects(arm: Arm, task: str) -> list[str]:
    """Against the plain probe on the same encoder. The aim and the limited gaps always, other gaps if they moved."""
    limits, aim = arm.budget(task)["limits"], _aim(arm)
    ours, plain = [run.figures[task] for run in arm.runs], [run.held_out.without_budget(task) for run in arm.runs]
    intended, others = [], []
    for metric in dict.fromkeys([*limits, aim, *HEADLINE[1:]]):
        before, after = arm.without_budget(task, metric).value, arm.mean(task, metric).value
        if before is None or after is None:
            continue
        unit = "%" * (metric == aim)
        change = f"from {number(metric, before)}{unit} to {number(metric, after)}{unit}"
        if metric in limits or metric == aim:
            intended.append(f"{title(metric).removesuffix(' %')} {change}")
        elif all(plain):
            moved = difference(metric, [each[metric] for each in ours], [each[metric] for each in plain]).verdict
            others += [f"{metric} {'rose' if after > before else 'fell'} {change}"] * (moved in ("better", "worse"))
    lines = [f"It took {' and '.join(intended)}."] if intended else []
    return lines + ([f"Outside the budget, {' and '.join(others)}."] if others else [])


def sections(study: Study, task: str) -> Iterator[Section]:
    for arm in study.selected(task):
        budget, sheets = arm.budget(task), []
        whose = f"{arm.label}, first {'fold' if study.folds > 1 else 'seed'}"
        if certificate := budget.get("certificate"):
            sheets.append(Sheet(f"{whose}: the certificate", *certificate_table(certificate)))
        if leans := budget.get("leans_on"):
            rows = [[describe_lean(lean)] for lean in leans]
            sheets.append(Sheet(f"{whose}: the inputs that the budget leans on most", ["effect"], rows))
        if sheets:
            note = certificate["statement"] if certificate else ""
            yield Section(f"{task}: the budget of {arm.label}", note, {}, sheets)
    frontiers: dict[str, Figure | None] = {
        f"{task} {gap} frontier of {arm.label}": frontier(arm, task, gap)
        for arm in study.selected(task)
        if "frontier" in arm.budget(task)
        for gap in arm.budget(task)["limits"]
    }
    if frontiers:
        note = (
            "Each point is a candidate head, up to the one with the smallest gap on validation rows. Those that "
            "overshoot it are left out. Test rows played no part in the choice."
        )
        yield Section(f"{task}: what a smaller gap costs", note, frontiers)


def frontier(arm: Arm, task: str, gap: str) -> Figure:
    """The candidate heads of the arm's first seed."""
    budget, aim = arm.budget(task), _aim(arm)
    chosen = budget["chosen"]
    # They come from the plain probe to ever stronger corrections, and last of all a constant.
    shown = [*range(1 + int(np.argmin(budget["frontier"]["validation"][gap][:-1]))), chosen]
    axes = new_axes(title(gap), title(aim))
    series: dict[str, object] = {}
    for (rows, figures), style in zip(budget["frontier"].items(), styles(), strict=False):
        x, y = np.array(figures[gap]), 100 * np.array(figures[aim])
        series[rows] = axes.scatter(x[shown], y[shown], s=12, alpha=0.7, **style)
        series["chosen"] = axes.scatter(x[chosen], y[chosen], s=90, fc="none", ec="black")
    series["budget"] = axes.axvline(budget["limits"][gap], color="grey", ls=":")
    axes.set_title(short(arm.label, 55))
    return with_legend(axes, series)


def _aim(arm: Arm) -> str:
    return "balanced_accuracy" if arm.settings["eval.balanced"] else "accuracy"
