"""Put tables and figures together: one self-contained page, and files for a paper beside it."""

import base64
import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from ccl_dist.config import dump_config
from ccl_dist.data.summary import details, short_form
from ccl_dist.evaluation.figures import title
from ccl_dist.reporting import clusters, plots, tables
from ccl_dist.reporting.study import Arm, Study, studies
from ccl_dist.reporting.tables import Sheet
from ccl_dist.runs import RunFolder
from ccl_dist.storage import slug, write_bytes, write_csv, write_text

CSV_HEADER = ("study", "task", "method", "group", "metric", "seeds", "value", "low", "high")


@dataclass(frozen=True)
class Section:
    heading: str
    note: str = ""
    figures: dict[str, Figure | None] = field(default_factory=dict)
    """By description, which also names the file."""
    sheets: list[Sheet] = field(default_factory=list)


def write_report(folders: Sequence[RunFolder], out: Path, *, extras: bool = True, unfinished: int = 0) -> list[Study]:
    """Write `out`/report.html and, with `extras`, results.md, results.csv, results.tex and figures/*.pdf."""
    found = studies(folders)
    notices = [f"{unfinished} run(s) are not finished and are left out."] if unfinished else []
    with plots.house_style():
        content = [(study, list(_sections(study))) for study in found]
        environment = Environment(
            loader=PackageLoader("ccl_dist.reporting", "."), autoescape=True, undefined=StrictUndefined
        )
        page = environment.get_template("report.html.j2").render(
            content=content,
            notices=notices,
            verdicts=_verdicts,
            provenance=tables.provenance,
            details=details,
            png=_png,
            dump_config=dump_config,
            short_form=short_form,
        )
        write_text(out / "report.html", page)
        if extras:
            _write_extras(content, out)
    return found


def answer(study: Study) -> str:
    """The tables and the verdict, for a terminal."""
    sheets = [sheet for task in study.tasks for sheet in (tables.results(study, task), tables.differences(study, task))]
    sheets += [clusters.scores(study), clusters.differences(study)] if study.clusters else []
    cautions = [f"Caution: {line}" for arm in study.arms for line in arm.caveats()]
    return "\n\n".join([*(sheet.text() for sheet in sheets if sheet.rows), "\n".join(_verdicts(study) + cautions)])


def _verdicts(study: Study) -> list[str]:
    return (clusters if study.clusters else tables).verdicts(study)


def _sections(study: Study) -> Iterator[Section]:
    yield from _cluster_sections(study) if study.clusters else _probe_sections(study)
    if curves := plots.loss_curves(study.highlighted()):
        note = "Losses do not compare across methods: CCL has fewer negatives, so its loss is lower."
        yield Section("Training", note, {"training loss": curves})


def _cluster_sections(study: Study) -> Iterator[Section]:
    arms = study.highlighted()

    def each(what: str, plot: Callable[[Arm], Figure | None]) -> dict[str, Figure | None]:
        return {f"{what} of {arm.label}": plot(arm) for arm in arms}

    yield Section("Scores", clusters.EXPLANATION, sheets=[clusters.scores(study), clusters.differences(study)])
    note = "Fair clusters take the same share of every group. This and the plots below show the first seed."
    yield Section("Clusters by group", note, each("shares", clusters.shares), [clusters.counts(arm) for arm in arms])
    note = "The top probability of each row's soft assignment."
    yield Section("Confidence by group", note, each("confidence", clusters.confidences))
    note = "t-SNE of a sample of rows, coloured by group, with each cluster's number at its middle."
    yield Section("The space that was clustered", note, each("t-SNE", plots.embedding_map))
    if any((images := each("members", clusters.members)).values()):
        yield Section("Members of each cluster", "Drawn at random, and evenly from the groups that it holds.", images)


def _probe_sections(study: Study) -> Iterator[Section]:
    for task in study.tasks:
        classes = study.arms[0].runs[0].metrics["tasks"][task]["classes"]
        binary, further = len(classes) == 2, tables.results(study, task, tables.further_metrics(study, task))
        yield Section(
            f"{task}: accuracy against the gaps",
            (f"The positive class is {classes[1]}. " if binary else "Gaps are those of the worst class. ")
            + "dp is the largest difference between groups in the share of positive predictions, and eopp that in the "
            "true-positive rate. eo is eopp plus the false-positive gap, from 0 to 2.",
            {f"{task} accuracy against {gap}": plots.trade_off(study, task, gap) for gap in ("dp", "eo")},
            [tables.results(study, task), tables.differences(study, task), further],
        )
        frontiers: dict[str, Figure | None] = {
            f"{task} {gap} frontier of {arm.label}": plots.frontier(arm, task, gap)
            for arm in study.selected(task)
            for gap in arm.runs[0].config.eval.budget
        }
        if frontiers:
            note = "Each point is a candidate head. Test rows played no part in the choice."
            yield Section(f"{task}: what a smaller gap costs", note, frontiers)
        responses = {
            f"{task} {metric} by {key}": plots.response(study, task, key, metric)
            for metric in ("accuracy", "dp")
            for key in study.varied
        }
        if any(responses.values()):
            yield Section(f"{task}: the effect of each setting", figures=responses)
        rates = ("selection_rate", "tpr", "fpr") if binary else ("accuracy",)
        figures: dict[str, Figure | None] = {
            f"{task} {title(rate)} by group": plots.group_rates(study, task, rate) for rate in rates
        }
        yield Section(f"{task}: rates by group", figures=figures, sheets=[tables.group_rates(study, task)])
    yield Section(
        "The attribute in the embedding",
        "t-SNE of test rows, coloured by group. It is a sketch; the probes below are the measurement.",
        {f"t-SNE of {arm.label}": plots.embedding_map(arm) for arm in study.highlighted()},
        [tables.leakage(study)],
    )


def _png(figure: Figure) -> str:
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=160)
    return base64.b64encode(buffer.getvalue()).decode()


def _write_extras(content: list[tuple[Study, list[Section]]], out: Path) -> None:
    markdown, latex = [], [r"% Needs \usepackage{booktabs}."]
    for number, (study, sections) in enumerate(content, start=1):
        sheets = [sheet for section in sections for sheet in section.sheets if sheet.rows]
        findings = _verdicts(study) + [line for arm in study.arms for line in arm.caveats()]
        markdown += [f"# {tables.markdown_text(study.name)}", *map(tables.markdown_text, findings)]
        markdown += [sheet.markdown() for sheet in sheets]
        latex += [sheet.latex() for sheet in sheets]
        for name, figure in (item for section in sections for item in section.figures.items()):
            if figure:
                figure.savefig(buffer := io.BytesIO(), format="pdf")
                write_bytes(out / "figures" / f"{number}-{slug(name.replace(' ', '-'))}.pdf", buffer.getvalue())
    write_text(out / "results.md", "\n\n".join(markdown) + "\n")
    write_text(out / "results.tex", "\n\n".join(latex) + "\n")
    write_csv(out / "results.csv", CSV_HEADER, (row for study, _ in content for row in tables.long_rows(study)))
