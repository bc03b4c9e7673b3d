"""Writing a report: as an HTML page, as text for the terminal, and as tables and figures for a paper.

A report shows each experiment in turn, which is the runs that share their test rows. Within it, a configuration is the
runs that differ only in their seed: see `experiment.py`. The "verdicts" are the sentences that sum the results up.
"""

import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from ccl_dist.core import migrations
from ccl_dist.core.config import Config
from ccl_dist.core.config_files import dump_config
from ccl_dist.core.console import markdown_text
from ccl_dist.core.outputs import refuse_overwriting, starts_with
from ccl_dist.core.run_folder import RunFolder
from ccl_dist.core.storage import slug, write_bytes, write_csv, write_text
from ccl_dist.metrics.scored import BASELINES
from ccl_dist.report import latex
from ccl_dist.report.data import details, short_form
from ccl_dist.report.experiment import Configuration, Experiment, ReportOptions, experiments
from ccl_dist.report.results import Key
from ccl_dist.report.sections import Section, sections
from ccl_dist.report.style import house_style, is_our_page, render_html
from ccl_dist.report.tables import paper_tables, provenance
from ccl_dist.report.verdicts import verdicts

MARK = "<!-- Written by ccl-dist, and replaced by the next report. -->"
"""The first line of results.md."""
CSV_HEADER = ("study", "task", "method", "group", "metric", "seeds", "value", "low", "high", "seed", "caution", "run")

DrawnSection = tuple[Section, dict[str, Figure]]
"""A section, and its figures by their descriptions."""


def write_report(
    folders: Sequence[RunFolder],
    out: Path,
    options: ReportOptions | None = None,
    unfinished: int = 0,
    extras: bool = True,
) -> list[Experiment]:
    """Write the report of the finished runs in `folders` to `out`/report.html, and return their experiments.

    With `extras`, also write results.md, results.csv, results.tex and figures/*.pdf. `unfinished` is the number of runs
    that were left out, which the report mentions.
    """
    refuse_foreign_files(out, [folder.config() for folder in folders], extras=extras)
    reported = experiments(folders, options)
    _refuse_unfit_options(reported)
    notices = [f"{unfinished} run(s) are not finished and are left out."] if unfinished else []
    with house_style():
        content = [(experiment, _draw(experiment)) for experiment in reported]
        page = render_html(
            "report.html.j2",
            content=content,
            notices=notices,
            verdicts=verdicts,
            provenance=provenance,
            details=details,
            short_form=short_form,
            dump_config=dump_config,
        )
        write_text(out / "report.html", page)
        if extras:
            _write_extras(content, notices, out)
    return reported


def refuse_foreign_files(out: Path, configs: Iterable[Config], extras: bool = True) -> None:
    """Refuse a report in `out` that would replace an input of these runs, or a file that no report of ours wrote.

    With `extras`, it checks results.md, results.csv and results.tex as well as report.html. Each of those three is
    known by how it starts.
    """
    guards: dict[str, Callable[[Path], bool]] = {"report.html": is_our_page}
    if extras:
        starts = {
            "results.csv": ",".join(CSV_HEADER).encode(),
            "results.tex": latex.PREAMBLE.encode(),
            "results.md": MARK.encode(),
        }
        starts |= migrations.old_report_starts(out)
        guards |= {name: starts_with(start) for name, start in starts.items()}
    inputs = {path for config in configs for path in (config.data.path, *config.data.sheet)}
    for name, is_ours in guards.items():
        refuse_overwriting(out / name, is_ours, inputs)


def _refuse_unfit_options(reported: list[Experiment]) -> None:
    """Refuse a `--reference` or `--metrics` that fits none of the experiments, which all share their options."""
    references = []
    for experiment in reported:
        for configuration in experiment.configurations:
            references += [configuration.method, configuration.label]
    clusters = {experiment.first.config.clusters for experiment in reported}
    reported[0].options.refuse_unless_offered(references, clusters)


def _draw(experiment: Experiment) -> list[DrawnSection]:
    """Draw the experiment's plots, and return the sections that have something to show."""
    drawn = []
    for section in sections(experiment):
        figures = {}
        for description, plot in section.plots.items():
            figure = plot()
            if figure:
                figures[description] = figure
        if figures or any(table.rows for table in section.tables):
            drawn.append((section, figures))
    return drawn


def terminal_text(experiment: Experiment) -> str:
    """Return the short form of the report: the main tables, the verdicts and the warnings."""
    blocks = [f"Warning: {line}" for line in experiment.harm()]
    for section in sections(experiment):
        blocks += [str(table) for table in section.tables[: section.in_terminal] if table.rows]
    warnings = [f"Warning: {line}" for line in experiment.all_warnings()]
    blocks.append("\n".join(verdicts(experiment) + warnings))
    return "\n\n".join(blocks)


def csv_rows(experiment: Experiment) -> Iterator[list[object]]:
    """Yield the rows of results.csv: each configuration's means, and then each of its seeds' own results.

    A row of means has no `seed` and no `run`. A configuration with one seed has only that seed's rows.
    """
    for configuration in experiment.configurations:
        yield from _csv_rows_of(experiment, configuration)
        if len(configuration.runs) > 1:
            for seed in configuration.by_seed():
                yield from _csv_rows_of(experiment, seed)


def _csv_rows_of(experiment: Experiment, configuration: Configuration) -> Iterator[list[object]]:
    """Yield a row for each of the configuration's test metrics, as the mean over its seeds.

    A baseline's metrics, and the leakage of the inputs, get a prefix on their names. Validation metrics, and all
    others of the inputs or of a head without limits, are left out.
    """
    run = configuration.runs[0]
    is_one_seed = len(configuration.runs) == 1
    # Leakage and a clustering's scores have the task "", which gets only the warnings about the whole run.
    warnings = {task: " ".join(experiment.warnings(configuration, task)) for task in ("", *experiment.tasks)}
    for key in run.results:
        if key.part == "test":
            metric = key.metric
        elif key.part in BASELINES:
            metric = f"{key.part}_{key.metric}"
        elif key == Key("", experiment.leakage, "inputs"):
            metric = f"input_{key.metric}"
        else:
            continue
        mean = configuration.mean(key.task, key.metric, key.part, key.group)
        row: dict[str, object] = {
            "study": experiment.name,
            "task": key.task,
            "method": configuration.label,
            "group": key.group,
            "metric": metric,
            "seeds": len(configuration.runs),
            "value": mean.value,
            "low": mean.low,
            "high": mean.high,
            "seed": run.config.seed if is_one_seed else None,
            "caution": warnings[key.task],
            "run": run.folder.path.name if is_one_seed else None,
        }
        yield [row[column] for column in CSV_HEADER]


def _write_extras(content: list[tuple[Experiment, list[DrawnSection]]], notices: list[str], out: Path) -> None:
    """Write results.md, results.tex, results.csv and the figures as PDF files."""
    markdown = [MARK]
    tex = [latex.PREAMBLE]
    for number, (experiment, drawn) in enumerate(content, start=1):
        findings = experiment.harm() + verdicts(experiment) + notices + experiment.all_warnings()
        markdown.append(f"# {markdown_text(experiment.title)}")
        markdown += map(markdown_text, findings)
        label = str(number) if len(content) > 1 else ""
        tex += paper_tables(experiment, label, notices)
        for section, figures in drawn:
            markdown += [table.markdown() for table in section.tables if table.rows]
            for description, figure in figures.items():
                name = slug(description.replace(" ", "-"))
                _write_pdf(out / "figures" / f"{number}-{name}.pdf", figure)
    write_text(out / "results.md", "\n\n".join(markdown) + "\n")
    write_text(out / "results.tex", "\n\n".join(tex) + "\n")
    write_csv(out / "results.csv", CSV_HEADER, (row for experiment, _ in content for row in csv_rows(experiment)))


def _write_pdf(path: Path, figure: Figure) -> None:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="pdf")
    write_bytes(path, buffer.getvalue())
