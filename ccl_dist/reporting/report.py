"""Put tables and figures together: one self-contained page, and files for a paper beside it."""

import io
from collections.abc import Iterator, Sequence
from pathlib import Path

from ccl_dist.config import dump_config
from ccl_dist.data.summary import details, short_form
from ccl_dist.evaluation.assignments import Assignments
from ccl_dist.reporting import clusters, latex, paper, plots, probes, tables
from ccl_dist.reporting.choices import Choices
from ccl_dist.reporting.page import Presenter, Section, render_html
from ccl_dist.reporting.sheets import markdown_text
from ccl_dist.reporting.study import Study, studies
from ccl_dist.reporting.style import house_style, inline_png
from ccl_dist.runs import RunFolder
from ccl_dist.storage import slug, write_bytes, write_csv, write_text

CSV_HEADER = ("study", "task", "method", "group", "metric", "seeds", "value", "low", "high", "seed", "caution")


def write_report(
    folders: Sequence[RunFolder], out: Path, *, extras: bool = True, unfinished: int = 0, choices: Choices | None = None
) -> list[Study]:
    """Write `out`/report.html and, with `extras`, results.md, results.csv, results.tex and figures/*.pdf."""
    found = studies(folders, choices)
    arms = [arm for study in found for arm in study.arms]
    names = dict.fromkeys(name for arm in arms for name in (arm.method, arm.label))
    found[0].choices.refuse_unless_offered(names, {arm.runs[0].config.clusters for arm in arms})
    notices = [f"{unfinished} run(s) are not finished and are left out."] if unfinished else []
    with house_style():
        content = [(study, list(_sections(study))) for study in found]
        page = render_html(
            "report.html.j2",
            content=content,
            notices=notices,
            verdicts=_verdicts,
            provenance=tables.provenance,
            details=details,
            inline_png=inline_png,
            dump_config=dump_config,
            short_form=short_form,
        )
        write_text(out / "report.html", page)
        if extras:
            _write_extras(content, notices, out)
    return found


def answer(study: Study) -> str:
    """The tables and the verdict, for a terminal."""
    sheets = _presenter(study).headline(study)
    cautions = [f"Caution: {line}" for line in study.all_cautions()]
    return "\n\n".join([*(sheet.text() for sheet in sheets if sheet.rows), "\n".join(_verdicts(study) + cautions)])


def _verdicts(study: Study) -> list[str]:
    lines = _presenter(study).verdicts(study)
    if study.folds > 1:
        lines.append(f"{study.folds} folds are pooled, so every row is tested once. A seed is one run on each fold.")
    if study.is_sweep and study.tasks:
        rule = study.choices.selection.describe()
        lines.append(f"Each method's setting is selected on validation rows: {rule}. --select states another rule.")
    return lines


def _sections(study: Study) -> Iterator[Section]:
    yield from _presenter(study).sections(study)
    if curves := plots.loss_curves(study.highlighted()):
        note = "Losses do not compare across methods: CCL has fewer negatives, so its loss is lower."
        yield Section("Training", note, {"training loss": curves})


def _presenter(study: Study) -> Presenter:
    return clusters if isinstance(study.arms[0].runs[0].rows, Assignments) else probes


def csv_rows(study: Study) -> Iterator[list[object]]:
    """Each arm's means, which have no `seed`, and then each seed's own figures. One seed needs no mean."""
    for arm in study.arms:
        for part in [arm, *arm.by_seed()] if len(arm.runs) > 1 else [arm]:
            seed = part.runs[0].config.seed if len(part.runs) == 1 else None
            cautions = {task: " ".join(study.cautions(part, task)) for task in ("", *study.tasks)}
            for (task, group, metric), each in _presenter(study).estimates(study, part).items():
                figures = [each.value, each.low, each.high, seed, cautions[task]]
                yield [study.name, task, arm.label, group, metric, len(arm.runs), *figures]


def _write_extras(content: list[tuple[Study, list[Section]]], notices: list[str], out: Path) -> None:
    markdown, tex = [], [latex.PREAMBLE]
    for number, (study, sections) in enumerate(content, start=1):
        sheets = [sheet for section in sections for sheet in section.sheets if sheet.rows]
        findings = _verdicts(study) + notices + study.all_cautions()
        markdown += [f"# {markdown_text(study.title)}", *map(markdown_text, findings)]
        markdown += [sheet.markdown() for sheet in sheets]
        tex += paper.tables(study, str(number) if len(content) > 1 else "", notices)
        for name, figure in (item for section in sections for item in section.figures.items()):
            if figure:
                figure.savefig(buffer := io.BytesIO(), format="pdf")
                write_bytes(out / "figures" / f"{number}-{slug(name.replace(' ', '-'))}.pdf", buffer.getvalue())
    write_text(out / "results.md", "\n\n".join(markdown) + "\n")
    write_text(out / "results.tex", "\n\n".join(tex) + "\n")
    write_csv(out / "results.csv", CSV_HEADER, (row for study, _ in content for row in csv_rows(study)))
