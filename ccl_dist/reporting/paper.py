"""A study's tables as a paper wants them: mean and sd, the best in bold, and every caution as a footnote."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ccl_dist.evaluation.assignments import CLUSTERING
from ccl_dist.evaluation.cluster_scores import SCORES
from ccl_dist.evaluation.comparison import LOWER_IS_BETTER
from ccl_dist.evaluation.figures import HEADLINE, MEANINGS, number, title
from ccl_dist.evaluation.intervals import Estimate
from ccl_dist.evaluation.leakage import WORST
from ccl_dist.evaluation.selection import METRICS
from ccl_dist.reporting import latex
from ccl_dist.reporting.arm import Arm
from ccl_dist.reporting.study import Study

MARKS = {"better": r"^{\ast}", "worse": r"^{\dagger}"}
CLUSTER_HEADLINE = ("acc", "nmi", "balance", "conf_diff")


def tables(study: Study, label: str, notices: Sequence[str] = ()) -> Iterator[str]:
    """For each task: each method's selected setting, all settings of a sweep, and the rates by group."""
    for task in [CLUSTERING] if study.arms[0].runs[0].config.clusters else study.tasks:
        maker = _Tables(study, task, notices)
        own = re.sub(r"[^a-z0-9]+", "-", f"{label} {study.title} {task}".lower()).strip("-")
        own += f"-{study.tasks.index(task) + 1}" if len(study.tasks) > 1 else ""  # two names may shrink to one
        yield maker.results(study.selected(task), own, "")
        if study.is_sweep:
            yield maker.results(study.arms, f"{own}-all", ", every setting")
        if task != CLUSTERING:
            yield maker.by_group(f"{own}-groups")


@dataclass(frozen=True)
class _Tables:
    study: Study
    task: str
    notices: Sequence[str]

    def results(self, arms: Sequence[Arm], label: str, scope: str) -> str:
        study, task, metrics = self.study, self.task, self._metrics
        paired = [metric for metric in metrics if metric != WORST]  # an attacker's draws are not stored
        reference = study.reference(task)
        contrasts = {arm: found for arm, other, _, found in study.differences(task, paired) if other is reference}
        arms = [reference, *(arm for arm in arms if arm is not reference)]
        best = {metric: self._best(arms, metric) for metric in metrics}
        rows = []
        for arm in arms:
            cells = []
            for metric in metrics:
                found = contrasts.get(arm, {}).get(metric)
                seeds = [seed.figure(task, metric) for seed in arm.by_seed()]
                cells.append(_cell(metric, seeds, arm in best[metric], MARKS.get(found.verdict, "") if found else ""))
            rows.append(latex.Row(arm.label, cells, study.cautions(arm, task)))
        if task != CLUSTERING and "accuracy" in metrics:
            majority = _cell("accuracy", [reference.mean(task, "majority_accuracy")])
            rows.append(latex.Row("majority class", [majority * (metric == "accuracy") for metric in metrics]))

        legend = [latex.text(self._scope(arms))]
        if any(best.values()):
            legend.append("Bold is the best mean, apart from constant or collapsed models.")
        if contrasts:
            legend.append(
                rf"${MARKS['better']}$ is better and ${MARKS['worse']}$ worse than {latex.text(reference.label)}"
            )
            legend.append(r"by a paired 95\% interval over rows and seeds.")
        legend += [latex.text(f"{metric} is {MEANINGS[metric]}.") for metric in metrics if metric in MEANINGS]
        header = ["method", *(_heading(metric, arrow=True) for metric in metrics)]
        return latex.table(f"{study.title}, {task}{scope}", label, header, rows, " ".join(legend))

    def by_group(self, label: str) -> str:
        study, task, rows = self.study, self.task, []
        for arm in (arms := study.selected(task)):
            by_seed = [seed.group_rates(task) for seed in arm.by_seed()]
            rates = list(dict.fromkeys(rate for _, rate in by_seed[0]))
            for group, counts in arm.runs[0].metrics["tasks"][task]["groups"].items():
                cells = [_cell(rate, [seed[group, rate] for seed in by_seed]) for rate in rates]
                name = f"{arm.label}: {group} ({counts['rows']:,})"
                rows.append(latex.Row(name, cells, study.cautions(arm, task)))
        short = {"tpr": "TPR", "fpr": "FPR"}
        header = ["method: group (rows)", *(short.get(rate) or _heading(rate) for rate in rates)]
        return latex.table(f"{study.title}, {task}, by group", label, header, rows, latex.text(self._scope(arms)))

    @property
    def _metrics(self) -> tuple[str, ...]:
        study = self.study
        if self.task == CLUSTERING:
            defined = [name for name in CLUSTER_HEADLINE if study.arms[0].clustering(name).value is not None]
            return study.choices.metrics_among(SCORES, defined)
        return study.choices.metrics_among((*METRICS, WORST), HEADLINE)

    def _best(self, arms: Sequence[Arm], metric: str) -> list[Arm]:
        """Those that tie as printed. Among fewer than two, there is no best."""
        sign = -1 if _is_lower_better(metric) else 1
        means = {arm: arm.figure(self.task, metric).value for arm in arms if not arm.is_degenerate(self.task)}
        shown = {arm: sign * float(number(metric, mean)) for arm, mean in means.items() if mean is not None}
        return [arm for arm, value in shown.items() if value == max(shown.values()) and len(shown) > 1]

    def _scope(self, arms: Sequence[Arm]) -> str:
        study, counts = self.study, sorted({len(arm.runs) for arm in arms})
        rows = "All clustered rows" if self.task == CLUSTERING else "Test rows"
        rows += f" of {study.folds} folds, pooled" * (study.folds > 1)
        seeds = "one seed" if counts == [1] else f"mean ± sd over {' or '.join(map(str, counts))} seeds"
        lines = [f"{rows}; {seeds}.", *self.notices]
        if study.is_sweep and study.tasks:
            lines.append(
                f"Each method's setting was selected on validation rows: {study.choices.selection.describe()}."
            )
        return " ".join(lines)


def _cell(metric: str, by_seed: Sequence[Estimate], is_best: bool = False, mark: str = "") -> str:
    values = [each.value for each in by_seed if each.value is not None]
    if len(values) < len(by_seed):
        return "undefined"
    mean = number(metric, float(np.mean(values)))
    spread = rf" \pm {number(metric, float(np.std(values, ddof=1)))}" if len(values) > 1 else ""
    return rf"$\mathbf{{{mean}}}{spread}{mark}$" if is_best else f"${mean}{spread}{mark}$"


def _heading(metric: str, arrow: bool = False) -> str:
    direction = r" $\downarrow$" if _is_lower_better(metric) else r" $\uparrow$"
    return latex.text("leakage" if metric == WORST else title(metric)) + direction * arrow


def _is_lower_better(metric: str) -> bool:
    return metric in (*LOWER_IS_BETTER, WORST)
