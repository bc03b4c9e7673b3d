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
    """Add to `hiding` the share that is kept of the inputs' gain over the majority class, and each seed's size."""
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
    """Tabulate each experiment, and set it against the first if they have the same seeds."""
    first = experiments[0]
    metrics = ("accuracy", "worst_group_accuracy", "dp", "eo")
    worst = "worst_r2" if first.config(0).data.continuous else "worst_auc"
    rows = []
    for each in experiments:
        leak = figures.recorded(each, worst)
        changes = []
        if each is not first and each.seeds == first.seeds:
            for task in figures.tasks(first):
                verdicts = {metric: figures.change(each, first, metric, task).verdict for metric in metrics}
                changes.append(_detected(verdicts))
        cells = [_by_task(each, metric, interval=metric != "dp") for metric in metrics]
        rows.append([each.title, *cells, "" if leak.value is None else _cell(worst, leak), "; ".join(changes)])
    majority = ["majority class", _by_task(first, "majority_accuracy"), *[""] * 5]
    header = ["method", "accuracy %", "worst cell %", "dp", "eo", "worst attacker", f"against {first.title}"]
    return header, [*rows, majority]


def beside_baselines(metrics: tuple[str, ...], experiments: list[Experiment]) -> Table:
    """Tabulate each first task. The last column names what differs detectably from LEACE with the same kind of head."""
    rows = []
    for each in experiments:
        configuration = Configuration(each.method, figures.runs(each))
        task = figures.tasks(each)[0]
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
    """Tabulate experiments that come in pairs of SimCLR and CCL, beside the untouched network."""
    metrics = ("accuracy", "eo", "robustness_index", "tied_accuracy")
    rows = []
    for simclr, ccl in zip(experiments[::2], experiments[1::2], strict=True):
        task = figures.tasks(ccl)[0]
        theirs, ours = (Configuration(each.method, figures.runs(each)) for each in (simclr, ccl))
        verdicts = {}
        for name in metrics:
            our_estimates = [run.resampled[task][name] for run in ours.runs]
            their_estimates = [run.resampled[task][name] for run in theirs.runs]
            verdicts[name] = difference(name, our_estimates, their_estimates).verdict
        lines = [
            ("untouched", ours, "untouched", ""),
            (simclr.title, theirs, evidence.OWN, ""),
            (ccl.title, ours, evidence.OWN, _detected(verdicts)),
        ]
        for title, configuration, part, detected in lines:
            cells = [evidence.cell(configuration, task, name, part) for name in metrics]
            rows.append([title, *cells, detected])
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
        metrics = (settings.aim, "dp")
        unconstrained = _means(each, metrics, constrained=False)
        fairlearn = _means(Peer(each), metrics) if each.has_peer else ""
        ours = [_cell(metric, figures.mean(each, metric)) for metric in metrics]
        ours.append(METRICS["eo"].number(figures.mean(each, "eo").value))
        title = f"{each.title}, balanced" if settings.balanced else each.title
        rows.append([title, describe_limits(settings.limits), *ours, unconstrained, fairlearn])
    return ["data", "limits", "accuracy %", "dp", "eo", "unconstrained", "fairlearn"], rows


def _means(
    source: Experiment | Peer, metrics: tuple[str, ...], task: str | None = None, constrained: bool = True
) -> str:
    """Write the means of several metrics in one cell, without intervals."""
    return " / ".join(METRICS[name].number(figures.mean(source, name, task, constrained).value) for name in metrics)


def paper(_: list[Experiment]) -> Table:
    metrics = ("accuracy", "dp", "eo")
    rows = []
    for claim in claims.CCL_PAPER:
        simclr, ccl = PAPER[claim.study]
        ours = [_means(simclr, metrics, claim.task), _means(ccl, metrics, claim.task)]
        verdicts = {metric: figures.change(ccl, simclr, metric, claim.task).verdict for metric in metrics}
        name = f"{claim.study} {claim.task}" if claim.task else claim.study
        rows.append([name, *ours, _detected(verdicts), claim.simclr, claim.ccl, claim.baselines])
    return ["data", "our SimCLR", "our CCL", "detectable change", "their SimCLR", "their CCL", "their baselines"], rows


def clustering(experiments: list[Experiment]) -> Table:
    scores = ("acc", "nmi", "balance", "conf_diff")
    rows = []
    for each in experiments:
        cells = [_cell(name, figures.recorded(each, name)) for name in scores]
        if each.method == "cluster":
            rows.append([each.preset, "ours", *cells, claims.BEST_CLUSTERING[each.preset]])
        else:
            rows.append([each.preset, "k-means", *cells, ""])
    return ["preset", "method", *(METRICS[name].heading for name in scores), "best published acc / nmi"], rows


def _titled(experiment: Experiment) -> str:
    """Return a dataset's title with each task's majority accuracy. It is blank on all but the dataset's first row."""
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
