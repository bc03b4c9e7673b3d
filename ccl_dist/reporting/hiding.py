"""How well each arm hides the attribute, and what that costs."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ccl_dist.evaluation.attackers import ATTACKERS
from ccl_dist.evaluation.figures import ABOUT_LEAKAGE, figure, leakage_headline, title
from ccl_dist.evaluation.leakage import OWN_ROWS, UNSEEN_ROWS, WORST
from ccl_dist.reporting import plots
from ccl_dist.reporting.arm import Arm
from ccl_dist.reporting.page import Section
from ccl_dist.reporting.sheets import Sheet
from ccl_dist.reporting.study import Study
from ccl_dist.reporting.style import SIZE, bars, house_style, png, short, styles, with_legend
from ccl_dist.storage import write_bytes

DIAL = "hide.strength"


def measured(study: Study) -> list[Arm]:
    return [arm for arm in study.arms if arm.leakage(WORST).value is not None]


def verdicts(study: Study) -> list[str]:
    """For each method's selected arm."""
    lines = []
    for arm in (arm for arm in study.highlighted() if arm in measured(study) and DIAL not in study.varied):
        figures = {"leakage": {WORST: arm.leakage(WORST).to_dict()}}
        if (inputs := arm.leakage(WORST, of_inputs=True)).value is not None:
            figures["input_leakage"] = {WORST: inputs.to_dict()}
        lines.append(f"{arm.label}: {leakage_headline(figures)}")
    return lines


def section(study: Study) -> Section:
    figures: dict[str, Figure | None] = {}
    if len(measured(study)) > 1:
        figures |= {f"{task} accuracy against leakage": picture(study, [task]) for task in study.tasks}
    figures |= {f"t-SNE of {arm.label}": plots.embedding_map(arm) for arm in study.highlighted()}
    note = f"{ABOUT_LEAKAGE} The t-SNE of test rows, coloured by group, is only a sketch."
    return Section("The attribute in the embedding", note, figures, [sheet(study)])


def sheet(study: Study) -> Sheet:
    def row(label: str, arm: Arm, of_inputs: bool) -> list[str]:
        cells = [label, figure(WORST, arm.leakage(WORST, of_inputs).to_dict())]
        for kind in ATTACKERS:
            areas = (arm.leakage(names[kind], of_inputs).value for names in (OWN_ROWS, UNSEEN_ROWS))
            cells.append(" / ".join("-" if area is None else f"{area:.2f}" for area in areas))
        return cells

    rows = [row(arm.label, arm, of_inputs=False) for arm in study.arms if arm.runs[0].metrics["leakage"]]
    with_inputs = [arm for arm in study.arms if "input_leakage" in arm.runs[0].metrics]
    rows += [row("the inputs", arm, of_inputs=True) for arm in with_inputs[:1]]
    header = ["method", "worst attacker", *(title(OWN_ROWS[kind]).removeprefix("leakage, ") for kind in ATTACKERS)]
    return Sheet(
        f"{study.title}: test AUC of attackers that learnt on the encoder's own rows / on other rows", header, rows
    )


def picture(study: Study, tasks: list[str]) -> Figure:
    """A panel for each task. Arms that differ only in the dial are joined, and each point names its strength."""
    whole = Figure(figsize=(SIZE[0] * len(tasks), SIZE[1] + 0.3), layout="constrained")
    for position, task in enumerate(tasks, start=1):
        axes = whole.add_subplot(1, len(tasks), position, xlabel="worst attacker's AUC (0.5 is chance)")
        axes.set(ylabel=f"{short(task)}: accuracy %")
        series = _draw(axes, study, task)
    return with_legend(axes, series)


def write_pictures(study: Study, path: Path) -> Path:
    with house_style():
        write_bytes(path, png(picture(study, study.tasks)))
    return path


def _draw(axes: Axes, study: Study, task: str) -> dict[str, object]:
    def point(arm: Arm) -> plots.Point:
        return bars([arm.leakage(WORST)])[0], bars([arm.mean(task, "accuracy")], 100)[0]

    lines: dict[str, list[Arm]] = {}
    marks: dict[str, object] = {}
    for arm in sorted(measured(study), key=lambda arm: arm.settings[DIAL]):
        lines.setdefault(_line_of(arm), []).append(arm)
    series: dict[str, object] = {}
    for name, style in zip(sorted(lines, key=lambda name: name != "hide"), styles(), strict=False):
        arms = lines[name]
        x, x_error = bars([arm.leakage(WORST) for arm in arms])
        y, y_error = bars([arm.mean(task, "accuracy") for arm in arms], 100)
        axes.errorbar(x, y, y_error, x_error, ls="", elinewidth=0.8, alpha=0.3, color=style["color"])
        (series[name],) = axes.plot(x, y, lw=1.2, ls="-" if len(arms) > 1 else "", **style)
        for arm in arms:
            marks |= plots.mark_seeds(axes, arm, task, point, style["color"])
        for arm, place in zip(arms, zip(x, y, strict=True), strict=True) if len(arms) > 1 else ():
            offset, text = (4, 4 if name == "hide" else -10), f"{arm.settings[DIAL]:g}"
            axes.annotate(text, place, offset, textcoords="offset points", fontsize=7, color=style["color"])
    majority = 100 * (study.arms[0].mean(task, "majority_accuracy").value or 0)
    if majority > axes.get_ylim()[0] - 8:  # or the line would squash the points
        series["majority class"] = axes.axhline(majority, color="grey", ls=":")
    axes.set_xlim(0.5, 1.01)
    return series | marks


def _line_of(arm: Arm) -> str:
    name = " ".join(word for word in arm.label.split(" ") if not word.startswith(f"{DIAL}="))
    return {"raw": "the inputs", "raw eval.erase=True": "LEACE"}.get(name, name)
