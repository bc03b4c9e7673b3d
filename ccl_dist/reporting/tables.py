"""The report's tables, and the formats that they are written in. Users' text stays text in each."""

import re
from dataclasses import dataclass

from ccl_dist.console import text_table
from ccl_dist.evaluation.cluster_scores import SCORES
from ccl_dist.evaluation.comparison import NO_DIFFERENCE, Difference
from ccl_dist.evaluation.figures import HEADLINE, figure, number, title
from ccl_dist.evaluation.leakage import PROBES
from ccl_dist.reporting.study import Arm, Study

_LATEX = {
    **{symbol: "\\" + symbol for symbol in "&%$#_{}"},
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "\\": r"\textbackslash{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
}


@dataclass(frozen=True)
class Sheet:
    caption: str
    header: list[str]
    rows: list[list[str]]

    def text(self) -> str:
        return f"{self.caption}\n{text_table(self.header, self.rows)}"

    def markdown(self) -> str:
        rows = [[*map(markdown_text, row)] for row in (self.header, *self.rows)]
        rows.insert(1, ["---"] * len(self.header))
        return f"{markdown_text(self.caption)}\n\n" + "\n".join(f"| {' | '.join(row)} |" for row in rows)

    def latex(self) -> str:
        header, *rows = (" & ".join(map(latex_text, row)) + r" \\" for row in (self.header, *self.rows))
        return "\n".join(
            [
                r"\begin{table}",
                r"\centering\footnotesize",
                rf"\caption{{{latex_text(self.caption)}}}",
                rf"\begin{{tabular}}{{l{'r' * (len(self.header) - 1)}}}",
                *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
                r"\end{tabular}",
                r"\end{table}",
            ]
        )


def markdown_text(text: str) -> str:
    text = " ".join(text.split()).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"([\\`*_|$~#]|(?<=\])[(\[:])", r"\\\1", text)


def latex_text(text: str) -> str:
    return "".join(_LATEX.get(symbol, symbol) for symbol in " ".join(text.split()))


def results(study: Study, task: str, metrics: tuple[str, ...] = HEADLINE) -> Sheet:
    """Each arm's mean over seeds, beside the majority class."""
    is_sweep, selected = len(study.selected(task)) < len(study.arms), study.selected(task)
    rows = []
    for arm in study.arms:
        row = [arm.label, str(len(arm.runs)), *(figure(m, arm.mean(task, m).to_dict()) for m in metrics)]
        validation = number("accuracy", arm.mean(task, "accuracy", "validation").value or 0)
        rows.append(row + [validation + " (selected)" * (arm in selected)] * is_sweep)
        if "without" in arm.runs[0].metrics["tasks"][task].get("budget", {}):
            free = (figure(m, arm.without_budget(task, m).to_dict()) for m in metrics)
            rows.append([f"{arm.label}, without the budget", row[1], *free] + [""] * is_sweep)
    header = ["method", "seeds", *map(title, metrics)] + ["validation accuracy %"] * is_sweep
    if metrics[0] == "accuracy":
        majority = figure("accuracy", study.arms[0].mean(task, "majority_accuracy").to_dict())
        rows.append(["majority class", "", majority, *[""] * (len(header) - 3)])
    return Sheet(f"{study.name}, {task}: test rows, mean over seeds with 95% intervals", header, rows)


def further_metrics(study: Study, task: str) -> tuple[str, ...]:
    """Whatever else the runs recorded, so that a new metric reaches the report by itself."""
    recorded = study.arms[0].runs[0].metrics["validation"][task]
    shown = (*HEADLINE, "majority_accuracy", "tpr_gap", "groups")  # tpr_gap is eopp
    return tuple(name for name, each in recorded.items() if isinstance(each, dict) and name not in shown)


def differences(study: Study, task: str, metrics: tuple[str, ...] = HEADLINE) -> Sheet:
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
    return Sheet(f"{study.name}, {task}: paired differences", ["comparison", "metric", "difference", "verdict"], rows)


def leakage(study: Study) -> Sheet:
    rows = [[arm.label, *(figure(m, arm.leakage(m).to_dict()) for m in PROBES)] for arm in study.arms]
    caption = f"{study.name}: AUC with which a probe recovers the sensitive attribute (0.5 is chance)"
    return Sheet(caption, ["method", *map(title, PROBES)], rows)


def verdicts(study: Study) -> list[str]:
    """The answer to "did it help?", in a sentence for each task and method."""
    lines = []
    for task in study.tasks:
        lines += [f"{task}: {verdict(*contrast)}" for contrast in study.differences(task, HEADLINE)]
        if not study.contrasts(task):
            lines.append(_alone(study, task))
    return lines or [
        "No label was given, so no predictions were scored. Add one with `ccl eval RUN data.label=COLUMN`."
    ]


def verdict(arm: Arm, reference: Arm, seeds: int, by_metric: dict[str, Difference]) -> str:
    findings = []
    for finding in ("better", "worse", NO_DIFFERENCE, "not meaningful", "undefined"):
        if metrics := [metric for metric, each in by_metric.items() if each.verdict == finding]:
            findings.append(f"{finding} {'in' if finding == NO_DIFFERENCE else 'on'} {', '.join(metrics)}")
    scope = f"{seeds} seeds" if seeds > 1 else "one seed, so the luck of the seed is not covered"
    return f"{arm.label} against {reference.label}: {'; '.join(findings)} ({scope})."


def _alone(study: Study, task: str) -> str:
    arm = study.selected(task)[0]
    accuracy, majority = arm.mean(task, "accuracy"), arm.mean(task, "majority_accuracy").value or 0
    beats = "beats" if (accuracy.low or 0) > majority else "does not clearly beat"
    gaps = [metric for metric in HEADLINE[1:] if arm.mean(task, metric).low]
    finding = (
        f"The groups differ detectably in {', '.join(gaps)}." if gaps else "No gap between the groups is detectable."
    )
    if arm.is_degenerate(task) or any(arm.mean(task, metric).value is None for metric in HEADLINE):
        finding = "Its gaps cannot be trusted; see the cautions."
    return (
        f"{task}: {arm.label} is {number('accuracy', accuracy.value or 0)}% accurate, which {beats} the majority class "
        f"({number('accuracy', majority)}%). {finding} To learn whether the method helped, use `ccl compare`."
    )


def long_rows(study: Study) -> list[list[object]]:
    """Every figure as numbers: study, task, method, group, metric, seeds, value, low, high."""
    rows: list[list[object]] = []
    for arm in study.arms:
        names, mean = (SCORES, arm.clustering) if study.clusters else (tuple(PROBES), arm.leakage)
        estimates = {("", "", metric): mean(metric) for metric in names}
        for task in study.tasks:
            metrics = (*HEADLINE, *further_metrics(study, task), "majority_accuracy")
            estimates |= {(task, "", metric): arm.mean(task, metric) for metric in metrics}
            estimates |= {(task, group, rate): each for (group, rate), each in arm.group_rates(task).items()}
        for (task, group, metric), each in estimates.items():
            rows.append([study.name, task, arm.label, group, metric, len(arm.runs), each.value, each.low, each.high])
    return rows


def group_rates(study: Study, task: str) -> Sheet:
    rows, rates = [], []
    for arm in study.selected(task):
        estimates = arm.group_rates(task)
        rates = list(dict.fromkeys(rate for _, rate in estimates))
        for group, counts in arm.runs[0].metrics["tasks"][task]["groups"].items():
            figures = (figure(rate, estimates[group, rate].to_dict()) for rate in rates)
            rows.append([arm.label, group, f"{counts['rows']:,}", *figures])
    return Sheet(f"{study.name}, {task}: rates by group", ["method", "group", "rows", *map(title, rates)], rows)


def provenance(study: Study) -> Sheet:
    keys = ("hardware", "world_size", "threads", "precision", "loader", "started")
    rows, software = [], set()
    for run in (run for arm in study.arms for run in arm.runs):
        made = run.folder.status()["provenance"]
        software.add(", ".join(f"{name} {version}" for name, version in made["versions"].items()))
        rows.append([run.folder.path.name, f"{run.metrics['steps']:,}", *(str(made[key]) for key in keys)])
    return Sheet("; ".join(sorted(software)), ["run", "steps", *map(title, keys)], rows)
