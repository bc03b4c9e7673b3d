"""The tables of the page, as Markdown."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from ccl_dist.evaluation.cluster_scores import SCORES
from ccl_dist.evaluation.figures import figure, number, title
from ccl_dist.evaluation.intervals import Estimate
from ccl_dist.reporting.tables import Sheet
from tools.results import claims, figures, targets
from tools.results.peer import Peer
from tools.results.plan import CLUSTERED, PROBED, TABLES, WITHOUT_ATTRIBUTE, Experiment, as_published, find


def probed(study: str) -> str:
    return "\n\n".join(_task(study, task) for task in figures.tasks(PROBED[study][0]))


def _task(study: str, task: str) -> str:
    fair, is_table = find(study, "ccl-align"), study in TABLES
    settings = fair.config(0).eval
    metrics = ("balanced_accuracy" if settings.balanced else "accuracy", "dp", "eo")

    def cells(source: Experiment | Peer, budget: bool) -> list[str]:
        return [_cell(metric, figures.mean(source, metric, task, budget)) for metric in metrics]

    rows, blank = [], [""] * len(metrics)
    for each in PROBED[study]:
        name = _name(each) + ", the paper's recipe" * (each.preset != fair.preset)
        budgeted = cells(each, True) if each.config(0).eval.budget else blank
        leakage = " / ".join(
            f"{figures.recorded(each, 'leakage', probe).value:.2f}" for probe in ("linear_auc", "nonlinear_auc")
        )
        rows.append([name, "yes" if each.has_attribute else "no", *cells(each, False), *budgeted, leakage])
        if is_table and each.method == "raw":
            rows.append([name.replace("raw", "fairlearn"), rows[-1][1], *blank, *cells(Peer(each), True), ""])
    majority = "50.0" if settings.balanced else _cell("accuracy", figures.mean(fair, "majority_accuracy", task))
    rows.append(["majority class", "", majority, *[""] * 6])
    header = [
        "method",
        "attribute an input",
        *map(title, metrics),
        *(f"budgeted: {title(m)}" for m in metrics),
        "leakage",
    ]
    kept = [i for i, name in enumerate(header) if (is_table or i != 1) and (settings.budget or "budgeted" not in name)]
    header, *rows = ([row[i] for i in kept] for row in (header, *rows))
    budget = "".join(f", budget {gap} {limit:g}" for gap, limit in settings.budget.items())
    return Sheet(f"{fair.preset}: {task}{budget}", header, rows).markdown()


def reproduction() -> str:
    rows = []
    for claim in claims.CCL_PAPER:
        simclr, ccl = (as_published(claim.study, method) for method in ("simclr", "ccl"))
        metrics = ("accuracy", "dp", "eo")
        ours = (" / ".join(number(m, targets.value(e, m, claim.task, False)) for m in metrics) for e in (simclr, ccl))
        verdicts = {m: figures.change(ccl, simclr, m, claim.task).verdict for m in metrics}
        found = ", ".join(f"{verdict} {m}" for m, verdict in verdicts.items() if verdict in ("better", "worse"))
        name = " ".join(filter(None, claim[:2]))
        rows.append([name, *ours, found or "none", claim.simclr, claim.ccl, claim.baselines])
    header = ["data", "our SimCLR", "our CCL", "detectable change", "their SimCLR", "their CCL", "their baselines"]
    return Sheet("Accuracy % / dp / eo", header, rows).markdown()


def clustered(study: str) -> str:
    rows = []
    for each in CLUSTERED[study]:
        flagged = any(run.read("metrics.json")["flags"] for run in each.folders())
        scores = (_cell(name, figures.recorded(each, "clustering", name)) for name in SCORES)
        rows.append([_name(each) + " (empty or collapsed clusters)" * flagged, str(each.seeds), *scores])
    caption = f"{study}. The best published acc / nmi: {claims.BEST_CLUSTERING[study]}."
    return Sheet(caption, ["method", "seeds", *map(title, SCORES)], rows).markdown()


def goals(caption: str, found: Iterable[targets.Target]) -> str:
    def describe(check: targets.Check) -> str:
        side, limit = ("at least", check.low) if np.isfinite(check.low) else ("at most", check.high)
        side = f"above {check.note}:" if check.note else side
        return f"{title(check.what)} {number(check.what, check.value)} ({side} {number(check.what, limit)})"

    rows = []
    for name, checks in found:
        missed = ", ".join(
            check.what.replace("_acc", " acc") + f" over {check.note}" * bool(check.note)
            for check in checks
            if not check.is_met
        )
        rows.append([name, "; ".join(map(describe, checks)), f"MISSED: {missed}" if missed else "met"])
    return Sheet(caption, ["goal", "measured (limit)", ""], rows).markdown()


def setting() -> str:
    runs = (run for study in (PROBED | CLUSTERED).values() for each in study for run in each.folders())
    made = [run.status()["provenance"] for run in runs]
    kinds = Counter(f"{m['hardware']}, {m['precision']}, torch {m['versions']['torch']}" for m in made)
    return "; ".join(f"{count} runs on {kind}" for kind, count in kinds.items())


def _name(experiment: Experiment) -> str:
    return " ".join([experiment.method, *(change for change in experiment.changes if change != WITHOUT_ATTRIBUTE)])


def _cell(metric: str, estimate: Estimate) -> str:
    return figure(metric, estimate.to_dict())
