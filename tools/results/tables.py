"""The tables of the page, as Markdown."""

from collections.abc import Callable
from functools import partial

from ccl_dist import load
from ccl_dist.constraints.bounds import describe_limits
from ccl_dist.core.console import TextTable
from ccl_dist.metrics.comparison import difference
from ccl_dist.metrics.intervals import Estimate
from ccl_dist.metrics.registry import METRICS
from ccl_dist.model.heads import Codes
from ccl_dist.model.model import Model
from ccl_dist.report import evidence
from ccl_dist.report.experiment import Configuration
from tools.results import claims, figures
from tools.results.peer import Peer
from tools.results.plan import PAPER, STUDIES, Experiment

Table = tuple[list[str], list[list[str]]]
SHORT = {"worst_group_accuracy": "worst cell", "robustness_index": "index", "tied_accuracy": "tied heads"}
NAMES = {"raw": "the inputs", "random": "untrained"}


def markdown(study: str) -> str:
    made = [run.status()["provenance"] for each in STUDIES[study] for run in each.folders()]
    kinds = sorted({f"{each['hardware']}, {each['precision']}, torch {each['versions']['torch']}" for each in made})
    return TextTable(f"{len(made)} runs on {'; '.join(kinds)}", *TABLES[study](STUDIES[study])).markdown()


def hiding(experiments: list[Experiment]) -> Table:
    rows = []
    for each in experiments:
        name = "LEACE" if each.config(0).eval.erase else NAMES.get(each.method, each.method)
        worst = _cell("worst_auc", figures.recorded(each, "worst_auc"))
        by_task = [_by_task(each, metric, interval=metric == "accuracy") for metric in ("accuracy", "dp", "eo")]
        rows.append([_titled(each), name, worst, *by_task])
    return ["data", "embedding", "worst attacker", "accuracy %", "dp", "eo"], rows


def hiding_tables(experiments: list[Experiment]) -> Table:
    """With the size that each seed chose, and the share of the inputs' gain over the majority class that is kept."""
    header, rows = hiding(experiments)
    inputs = {each.title: each for each in experiments if each.method == "raw" and not each.config(0).eval.erase}
    for each, row in zip(experiments, rows, strict=True):
        ours, theirs = (figures.mean(one, "accuracy").value or 0 for one in (each, inputs[each.title]))
        majority = figures.mean(each, "majority_accuracy").value or 0
        sizes = [_size_of(load(run.path)) for run in each.folders()] if each.method == "hide" else []
        row += [f"{100 * (ours - majority) / (theirs - majority):.0f}", ", ".join(sizes)]
    return [*header, "gain kept %", "outputs / codes"], rows


def _size_of(model: Model) -> str:
    codes = model.find(Codes)
    return f"{model.dim} / {len(codes.codebook.values)}" if codes else str(model.dim)


def certified(experiments: list[Experiment]) -> Table:
    rows = []
    for each in experiments:
        found = [run.read("metrics.json").get("certificate") for run in each.folders()]
        name = NAMES.get(each.method) or ("with labels" if each.config(0).may_see_labels else "no labels")
        by_seed = [", ".join(f"{one[key]:.3g}" for one in found if one) for key in ("bound", "codes")]
        rows.append([_titled(each), name, *by_seed, _by_task(each, "accuracy"), _by_task(each, "dp", interval=False)])
    return ["data", "embedding", "bound on every dp", "codes", "accuracy %", "the probe's dp"], rows


def scratch(experiments: list[Experiment]) -> Table:
    names = NAMES | {"raw": "pixels"}
    rows = [[_titled(each), names.get(each.method, each.method), _by_task(each, "accuracy")] for each in experiments]
    return ["data", "encoder", "accuracy %"], rows


def pretraining(experiments: list[Experiment]) -> Table:
    """Each is set against the first, if they have the same seeds."""
    rows, first, metrics = [], experiments[0], ("accuracy", "worst_group_accuracy", "dp", "eo")
    worst = "worst_r2" if first.config(0).data.continuous else "worst_auc"
    for each in experiments:
        leak, changes = figures.recorded(each, worst), []
        for task in figures.tasks(first) if each is not first and each.seeds == first.seeds else ():
            verdicts = {metric: figures.change(each, first, metric, task).verdict for metric in metrics}
            changes.append(_detected(verdicts))
        cells = [_by_task(each, metric, interval=metric != "dp") for metric in metrics]
        rows.append([each.title, *cells, "" if leak.value is None else _cell(worst, leak), "; ".join(changes)])
    majority = ["majority class", _by_task(first, "majority_accuracy"), *[""] * 5]
    header = ["method", "accuracy %", "worst cell %", "dp", "eo", "worst attacker", f"against {first.title}"]
    return header, [*rows, majority]


def beside_baselines(metrics: tuple[str, ...], experiments: list[Experiment]) -> Table:
    """The first task of each. The last column names what differs detectably from LEACE with the same kind of head."""
    rows = []
    for each in experiments:
        configuration, task = Configuration(each.method, figures.runs(each)), figures.tasks(each)[0]
        against_leace = {
            pair.ours: pair.differences for pair in evidence.pairings(configuration, task) if pair.against == "LEACE"
        }
        for position, part in enumerate(("untouched", "leace", "leace_old_heads", evidence.OWN, "old_heads")):
            cells = [evidence.cell(configuration, task, metric, part) for metric in metrics]
            verdicts = {name: found.verdict for name, found in against_leace.get(part, {}).items() if name in metrics}
            about = "" if position else f"{each.title}: {task}"
            rows.append([about, evidence.title_of(part, configuration), *cells, _detected(verdicts)])
    return ["data", "features and head", *(METRICS[name].heading for name in metrics), "against LEACE"], rows


def backbone(experiments: list[Experiment]) -> Table:
    """They come in pairs of SimCLR and CCL."""
    rows, metrics = [], ("accuracy", "eo", "robustness_index", "tied_accuracy")
    for simclr, ccl in zip(experiments[::2], experiments[1::2], strict=True):
        task = figures.tasks(ccl)[0]
        theirs, ours = (Configuration(each.method, figures.runs(each)) for each in (simclr, ccl))
        verdicts = {
            name: difference(
                name, *([run.resampled[task][name] for run in side.runs] for side in (ours, theirs))
            ).verdict
            for name in metrics
        }
        lines = [
            ("untouched", ours, "untouched", ""),
            (simclr.title, theirs, evidence.OWN, ""),
            (ccl.title, ours, evidence.OWN, _detected(verdicts)),
        ]
        rows += [
            [title, *(evidence.cell(each, task, name, part) for name in metrics), last]
            for title, each, part, last in lines
        ]
    return ["network", *(METRICS[name].heading for name in metrics), "against simclr"], rows


def _detected(verdicts: dict[str, str]) -> str:
    found = [
        f"{verdict} {SHORT.get(name, name)}" for name, verdict in verdicts.items() if verdict in ("better", "worse")
    ]
    return ", ".join(found) or ("none" if verdicts else "")


def budgets(experiments: list[Experiment]) -> Table:
    rows = []
    for each in experiments:
        settings = each.config(0).eval
        aim = settings.aim
        cells = [
            " / ".join(
                METRICS[metric].number(figures.mean(source, metric, constrained=constrained).value)
                for metric in (aim, "dp")
            )
            if source
            else ""
            for source, constrained in ((each, False), (Peer(each) if each.has_peer else None, True))
        ]
        ours = [_cell(metric, figures.mean(each, metric)) for metric in (aim, "dp")]
        ours.append(METRICS["eo"].number(figures.mean(each, "eo").value))
        rows.append([each.title + ", balanced" * settings.balanced, describe_limits(settings.limits), *ours, *cells])
    return ["data", "limits", "accuracy %", "dp", "eo", "unconstrained", "fairlearn"], rows


def paper(_: list[Experiment]) -> Table:
    rows, metrics = [], ("accuracy", "dp", "eo")
    for claim in claims.CCL_PAPER:
        simclr, ccl = PAPER[claim.study]
        ours = (
            " / ".join(METRICS[m].number(figures.mean(e, m, claim.task).value) for m in metrics) for e in (simclr, ccl)
        )
        verdicts = {m: figures.change(ccl, simclr, m, claim.task).verdict for m in metrics}
        found = ", ".join(f"{verdict} {m}" for m, verdict in verdicts.items() if verdict in ("better", "worse"))
        name = " ".join(filter(None, claim[:2]))
        rows.append([name, *ours, found or "none", claim.simclr, claim.ccl, claim.baselines])
    return ["data", "our SimCLR", "our CCL", "detectable change", "their SimCLR", "their CCL", "their baselines"], rows


def clustering(experiments: list[Experiment]) -> Table:
    scores, rows = ("acc", "nmi", "balance", "conf_diff"), []
    for each in experiments:
        cells = [_cell(name, figures.recorded(each, name)) for name in scores]
        is_ours = each.method == "cluster"
        rows.append(
            [each.preset, "ours" if is_ours else "k-means", *cells, claims.BEST_CLUSTERING[each.preset] * is_ours]
        )
    return ["preset", "method", *(METRICS[name].heading for name in scores), "best published acc / nmi"], rows


def _titled(experiment: Experiment) -> str:
    """Only on a dataset's first row, with its tasks and their majority classes."""
    if experiment.method in NAMES:
        return ""
    majorities = (
        f"{task} {METRICS['accuracy'].number(figures.mean(experiment, 'majority_accuracy', task).value)}"
        for task in figures.tasks(experiment)
    )
    return f"{experiment.title} (majority: {', '.join(majorities)})"


def _by_task(experiment: Experiment, metric: str, interval: bool = True) -> str:
    means = [figures.mean(experiment, metric, task) for task in figures.tasks(experiment)]
    return "; ".join(_cell(metric, each) if interval or each.value is None else f"{each.value:.2f}" for each in means)


def _cell(metric: str, estimate: Estimate) -> str:
    return METRICS[metric].interval(estimate)


TABLES: dict[str, Callable[[list[Experiment]], Table]] = {
    **dict.fromkeys(["distill", "skewed", "colour", "celeba-distill", "norm-groups"], pretraining),
    **dict.fromkeys(
        ["adapt-sites", "adapt-elsewhere", "adapt-unseen"],
        partial(beside_baselines, ("accuracy", "robustness_index", "tied_accuracy")),
    ),
    "adapt-faces": partial(beside_baselines, ("accuracy", "worst_group_accuracy", "eo")),
    **dict.fromkeys(["backbone-sites", "backbone-faces"], backbone),
    "hiding": hiding,
    "hiding-tables": hiding_tables,
    "certified": certified,
    "budgets": budgets,
    "scratch": scratch,
    "paper": paper,
    **dict.fromkeys(["clustering", "mtfl", "clustering-chosen"], clustering),
}
