"""The verdicts and sections of a study whose runs end in probes."""

from collections.abc import Iterator

from matplotlib.figure import Figure

from ccl_dist.config.methods import METHODS
from ccl_dist.evaluation.figures import HEADLINE, MEANINGS, number, title
from ccl_dist.evaluation.leakage import FIGURES, WORST
from ccl_dist.reporting import budget, hiding, plots, tables
from ccl_dist.reporting.arm import Arm
from ccl_dist.reporting.page import Estimates, Section
from ccl_dist.reporting.sheets import Sheet
from ccl_dist.reporting.study import Study


def verdicts(study: Study) -> list[str]:
    """The answer to "did it help?", in a sentence for each task and method."""
    lines = []
    for task in study.tasks:
        lines += [budget.verdict(arm, task) for arm in study.selected(task) if arm.budget(task)]
        contrasts = study.differences(task, tables.main_metrics(study))
        lines += [f"{task}: {tables.verdict(*contrast)}" for contrast in contrasts]
        if not contrasts:
            lines.append(_alone(study, task))
    if not lines:
        lines.append(
            "No label was given, so no predictions were scored. Add one with `ccl eval RUN data.label=COLUMN`."
        )
    leaks = hiding.verdicts(study)
    return leaks + lines if any(METHODS[arm.method].hides for arm in study.arms) else lines + leaks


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


def headline(study: Study) -> list[Sheet]:
    return [*(sheet for task in study.tasks for sheet in _main_sheets(study, task)), hiding.sheet(study)]


def estimates(study: Study, arm: Arm) -> Estimates:
    found = {("", "", metric): arm.leakage(metric) for metric in FIGURES}
    found["", "", "input_worst_auc"] = arm.leakage(WORST, of_inputs=True)
    for task in study.tasks:
        metrics = (*tables.main_metrics(study), *tables.further_metrics(study, task), "majority_accuracy")
        found |= {(task, "", metric): arm.mean(task, metric) for metric in metrics}
        found |= {(task, group, rate): each for (group, rate), each in arm.group_rates(task).items()}
    return found


def sections(study: Study) -> Iterator[Section]:
    """If hiding is what was tried, how well that went comes first."""
    tried_hiding = any(METHODS[arm.method].hides for arm in study.arms)
    by_task = list(_task_sections(study))
    yield from [hiding.section(study), *by_task] if tried_hiding else [*by_task, hiding.section(study)]


def _task_sections(study: Study) -> Iterator[Section]:
    for task in study.tasks:
        classes = study.arms[0].runs[0].metrics["tasks"][task]["classes"]
        binary, further = len(classes) == 2, tables.results(study, task, tables.further_metrics(study, task))
        rates = ["selection_rate", "tpr", "fpr"] if binary else ["accuracy"]
        first: dict[str, Figure | None]
        if len(study.arms) > 1:
            first = {f"{task} accuracy against {gap}": plots.trade_off(study, task, gap) for gap in ("dp", "eo")}
        else:  # accuracy against a gap would be one point
            first = {f"{task} gaps": plots.gaps(study.arms[0], task)} | _by_group(study, task, [rates.pop(0)])
        note = f"The positive class is {classes[1]}. " if binary else "Gaps are those of the worst class. "
        note += " ".join(f"{metric} is {meaning}." for metric, meaning in MEANINGS.items())
        yield Section(f"{task}: accuracy and the gaps", note, first, [*_main_sheets(study, task), further])
        yield from budget.sections(study, task)
        responses = {
            f"{task} {metric} by {key}": plots.response(study, task, key, metric)
            for metric in ("accuracy", "dp")
            for key in study.varied
        }
        if any(responses.values()):
            yield Section(f"{task}: the effect of each setting", figures=responses)
        yield Section(f"{task}: rates by group", "", _by_group(study, task, rates), [tables.group_rates(study, task)])


def _main_sheets(study: Study, task: str) -> list[Sheet]:
    metrics = tables.main_metrics(study)
    return [tables.results(study, task, metrics), tables.differences(study, task, metrics)]


def _by_group(study: Study, task: str, rates: list[str]) -> dict[str, Figure | None]:
    return {f"{task} {title(rate)} by group": plots.group_rates(study, task, rate) for rate in rates}
