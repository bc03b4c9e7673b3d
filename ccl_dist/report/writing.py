"""The one builder of reports: what they show, in order, and that as a page, as text and as files for a paper."""

import io
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from pathlib import Path

from matplotlib.figure import Figure

from ccl_dist.core import migrations
from ccl_dist.core.config import Config
from ccl_dist.core.config_files import dump_config
from ccl_dist.core.console import TextTable, markdown_text
from ccl_dist.core.outputs import refuse_overwriting, starts_with
from ccl_dist.core.run_folder import RunFolder
from ccl_dist.core.storage import slug, write_bytes, write_csv, write_text
from ccl_dist.metrics.leakage import ABOUT_LEAKAGE
from ccl_dist.metrics.registry import ABOUT_CLUSTERS, ABOUT_GAPS, ABOUT_ROBUSTNESS, METRICS, metrics_of
from ccl_dist.metrics.scored import BASELINES, CLUSTERING
from ccl_dist.report import embedding_plots, evidence, latex, plots, tables
from ccl_dist.report.data import details, short_form
from ccl_dist.report.experiment import Configuration, Experiment, ReportOptions, experiments
from ccl_dist.report.results import OF_FEATURES, OF_HEADS, Key, constraint_tables
from ccl_dist.report.style import house_style, is_our_page, render_html
from ccl_dist.report.tables import paper_tables, provenance
from ccl_dist.report.verdicts import tried_hiding, verdicts

Plot = Callable[[], Figure | None]
MARK = "<!-- Written by ccl-dist, and replaced by the next report. -->"
CSV_HEADER = ("study", "task", "method", "group", "metric", "seeds", "value", "low", "high", "seed", "caution", "run")


@dataclass(frozen=True)
class Section:
    heading: str
    note: str = ""
    plots: Mapping[str, Plot] = field(default_factory=dict)
    """By description, which also names the file."""
    tables: Sequence[TextTable] = ()
    in_terminal: int = 0
    """How many of the tables."""


def sections(experiment: Experiment) -> Iterator[Section]:
    if experiment.first.config.clusters:
        yield from _of_clusters(experiment)
    else:
        by_task = [section for task in experiment.tasks for section in _of_task(experiment, task)]
        yield from (
            [_of_leakage(experiment), *by_task] if tried_hiding(experiment) else [*by_task, _of_leakage(experiment)]
        )
    if any(each.runs[0].config.recipe.trains for each in experiment.configurations):
        note = "Losses do not compare across methods: CCL has fewer negatives, so its loss is lower."
        yield Section("Training", note, {"training loss": partial(plots.loss_curves, experiment.highlighted())})


def _of_task(experiment: Experiment, task: str) -> Iterator[Section]:
    classes, first = experiment.first.metrics["tasks"][task]["classes"], experiment.configurations[0]
    rates = ["selection_rate", "tpr", "fpr"] if len(classes) == 2 else ["accuracy"]
    by_group = {
        f"{task} {METRICS[rate].heading} by group": partial(plots.group_rates, experiment, task, rate) for rate in rates
    }
    drawn = {f"{task} accuracy against {gap}": partial(plots.trade_off, experiment, task, gap) for gap in ("dp", "eo")}
    if len(experiment.configurations) == 1:  # accuracy against a gap would be one point
        name = next(iter(by_group))
        drawn = {f"{task} gaps": partial(plots.gaps, first, task), name: by_group.pop(name)}
    shown = (*tables.main_metrics(experiment, task), "majority_accuracy")
    further = [name for name in metrics_of("task", "embedding") if name not in shown and first.has(task, name)]
    listed = [*_main_tables(experiment, task), tables.results(experiment, task, further).text()]
    note = f"The positive class is {classes[1]}." if len(classes) == 2 else "Gaps are those of the worst class."
    yield from _of_baselines(experiment, task)
    yield Section(f"{task}: accuracy and the gaps", f"{note} {ABOUT_GAPS}", drawn, listed, in_terminal=2)
    yield from _of_constraints(experiment, task)
    responses = {
        f"{task} {metric} by {key}": partial(plots.response, experiment, task, key, metric)
        for metric, key in product(("accuracy", "dp"), experiment.varied)
    }
    yield Section(f"{task}: the effect of each setting", plots=responses)
    yield Section(f"{task}: rates by group", "", by_group, [tables.by_group(experiment, task).text()])


def _of_baselines(experiment: Experiment, task: str) -> Iterator[Section]:
    for each in experiment.selected(task):
        parts = evidence.parts_of(each, task)
        if not parts:
            continue
        notes = [evidence.ABOUT_HEADS] if "untouched" in parts else []
        notes += [evidence.ABOUT_STORED_HEADS] if "stored_heads" in parts else []
        drawn = {
            f"{task} {' and '.join(metrics)} of {each.label} and its baselines": partial(
                evidence.plot, each, task, metrics
            )
            for metrics in (("accuracy", "eo"), OF_FEATURES)
        }
        listed = [evidence.results_table(each, task, metrics) for metrics in (OF_HEADS, OF_FEATURES)]
        listed.append(evidence.differences_table(each, task))
        note = " ".join([*notes, ABOUT_ROBUSTNESS])
        yield Section(f"{task}: {each.label} beside its baselines", note, drawn, listed, in_terminal=2)


def _of_constraints(experiment: Experiment, task: str) -> Iterator[Section]:
    for each in experiment.selected(task):
        constraints, whose = each.constraints(task), f"{each.label}, first {'fold' if experiment.folds > 1 else 'seed'}"
        listed, note = constraint_tables(whose, constraints)
        limits = constraints["limits"] if "frontier" in constraints else ()
        frontiers = {
            f"{task} {name} frontier of {each.label}": partial(plots.frontier, each, task, name) for name in limits
        }
        note += " Each point is a head under other limits. Test rows played no part in the choice." * bool(limits)
        yield Section(f"{task}: the fairness constraints of {each.label}", note, frontiers, listed)


def _of_leakage(experiment: Experiment) -> Section:
    drawn: dict[str, Plot] = {}
    if sum(each.has("", experiment.leakage) for each in experiment.configurations) > 1:
        for task in experiment.tasks:
            drawn[f"{task} accuracy against leakage"] = partial(plots.cost_of_hiding, experiment, [task])
    drawn |= _for_each(experiment, "t-SNE", embedding_plots.embedding_map)
    note = f"{ABOUT_LEAKAGE} The t-SNE of test rows, coloured by group, is only a sketch."
    return Section("The attribute in the embedding", note, drawn, [tables.attackers(experiment)], in_terminal=1)


def _of_clusters(experiment: Experiment) -> Iterator[Section]:
    yield Section("Scores", ABOUT_CLUSTERS, tables=_main_tables(experiment, CLUSTERING), in_terminal=2)
    counts = []
    for each in experiment.highlighted():
        assigned = each.runs[0].assignments
        rows = [[k, *(f"{count:,}" for count in row)] for k, row in enumerate(assigned.counts())]
        caption = f"{each.label}, first seed: rows by cluster and group"
        counts.append(TextTable(caption, ["cluster", *assigned.groups.names], rows))
    note = "Fair clusters take the same share of every group. This and the plots below show the first seed."
    yield Section("Clusters by group", note, _for_each(experiment, "shares", embedding_plots.cluster_shares), counts)
    note = "The top probability of each row's soft assignment."
    yield Section("Confidence by group", note, _for_each(experiment, "confidence", embedding_plots.confidences))
    note = "t-SNE of a sample of rows, coloured by group, with each cluster's number at its middle."
    yield Section("The space that was clustered", note, _for_each(experiment, "t-SNE", embedding_plots.embedding_map))
    note = "Drawn at random, and evenly from the groups that it holds."
    yield Section("Members of each cluster", note, _for_each(experiment, "members", embedding_plots.members))


def _main_tables(experiment: Experiment, task: str) -> list[TextTable]:
    metrics = tables.main_metrics(experiment, task)
    return [tables.results(experiment, task, metrics).text(), tables.differences(experiment, task, metrics)]


def _for_each(experiment: Experiment, what: str, plot: Callable[[Configuration], Figure | None]) -> dict[str, Plot]:
    return {f"{what} of {each.label}": partial(plot, each) for each in experiment.highlighted()}


def write_report(
    folders: Sequence[RunFolder],
    out: Path,
    options: ReportOptions | None = None,
    unfinished: int = 0,
    extras: bool = True,
) -> list[Experiment]:
    """Write `out`/report.html and, with `extras`, results.md, results.csv, results.tex and figures/*.pdf."""
    refuse_foreign_files(out, [folder.config() for folder in folders], extras)
    found = experiments(folders, options)
    names = {name: None for each in found for one in each.configurations for name in (one.method, one.label)}
    found[0].options.refuse_unless_offered(names, {each.first.config.clusters for each in found})
    notices = [f"{unfinished} run(s) are not finished and are left out."] if unfinished else []
    with house_style():
        content = [(experiment, list(_drawn(experiment))) for experiment in found]
        helpers = {each.__name__: each for each in (verdicts, provenance, details, short_form, dump_config)}
        write_text(out / "report.html", render_html("report.html.j2", content=content, notices=notices, **helpers))
        if extras:
            _write_extras(content, notices, out)
    return found


def refuse_foreign_files(out: Path, configs: Iterable[Config], extras: bool = True) -> None:
    """Where the report of these runs would go."""
    sheet = out / "results.csv"
    is_unmarked = sheet.is_file() and starts_with(migrations.OLD_CSV_HEADER)(sheet)
    files = {
        "report.html": is_our_page,
        "results.csv": starts_with(",".join(CSV_HEADER).encode(), migrations.OLD_CSV_HEADER),
        "results.tex": starts_with(latex.PREAMBLE.encode()),
        "results.md": starts_with(b"# " if is_unmarked else MARK.encode()),
    }
    inputs = {path for config in configs for path in (config.data.path, *config.data.sheet)}
    for name in files if extras else ["report.html"]:
        refuse_overwriting(out / name, files[name], inputs)


def terminal_text(experiment: Experiment) -> str:
    shown = [str(table) for each in sections(experiment) for table in each.tables[: each.in_terminal] if table.rows]
    warnings = [f"Warning: {line}" for line in experiment.all_warnings()]
    harm = [f"Warning: {line}" for line in experiment.harm()]
    return "\n\n".join([*harm, *shown, "\n".join(verdicts(experiment) + warnings)])


def csv_rows(experiment: Experiment) -> Iterator[list[object]]:
    """Each configuration's means, which have no `seed` and no `run`, and then each seed's own. One needs no mean."""
    for whole in experiment.configurations:
        for each in [whole, *whole.by_seed()] if len(whole.runs) > 1 else [whole]:
            run, is_one = each.runs[0], len(each.runs) == 1
            seed, name = (run.config.seed, run.folder.path.name) if is_one else (None, None)
            warnings = {task: " ".join(experiment.warnings(each, task)) for task in ("", *experiment.tasks)}
            for key in run.results:
                if key.part not in ("test", *BASELINES) and key != Key("", experiment.leakage, "inputs"):
                    continue
                prefix = {"test": "", "inputs": "input_"}.get(key.part, f"{key.part}_")
                mean, metric = each.mean(*key), prefix + key.metric
                where = experiment.name, key.task, each.label, key.group, metric, len(each.runs)
                yield [*where, mean.value, mean.low, mean.high, seed, warnings[key.task], name]


def _drawn(experiment: Experiment) -> Iterator[tuple[Section, dict[str, Figure]]]:
    """The sections that have something to show."""
    for section in sections(experiment):
        figures = {name: figure for name, plot in section.plots.items() if (figure := plot())}
        if figures or any(table.rows for table in section.tables):
            yield section, figures


def _write_extras(
    content: list[tuple[Experiment, list[tuple[Section, dict[str, Figure]]]]], notices: list[str], out: Path
) -> None:
    markdown, tex = [MARK], [latex.PREAMBLE]
    for number, (experiment, drawn) in enumerate(content, start=1):
        findings = experiment.harm() + verdicts(experiment) + notices + experiment.all_warnings()
        markdown += [f"# {markdown_text(experiment.title)}", *map(markdown_text, findings)]
        markdown += [table.markdown() for section, _ in drawn for table in section.tables if table.rows]
        tex += paper_tables(experiment, str(number) if len(content) > 1 else "", notices)
        for name, figure in (item for _, figures in drawn for item in figures.items()):
            figure.savefig(buffer := io.BytesIO(), format="pdf")
            write_bytes(out / "figures" / f"{number}-{slug(name.replace(' ', '-'))}.pdf", buffer.getvalue())
    write_text(out / "results.md", "\n\n".join(markdown) + "\n")
    write_text(out / "results.tex", "\n\n".join(tex) + "\n")
    write_csv(out / "results.csv", CSV_HEADER, (row for experiment, _ in content for row in csv_rows(experiment)))
