"""docs/results.csv: every experiment's figures, with the command that gives them."""

from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from ccl_dist.core.storage import write_text
from ccl_dist.metrics.leakage import WORST
from ccl_dist.metrics.scored import CLUSTERING
from ccl_dist.report.experiment import Configuration
from ccl_dist.report.results import run_warnings, tally
from tools.results import figures
from tools.results.plan import STUDIES, Experiment

OF_A_TASK = ("accuracy", "majority_accuracy", "balanced_accuracy", "dp", "eo", "eopp", "impact_ratio", WORST)
OF_A_TASK += ("robustness_index", "tied_accuracy")
OF_A_CLUSTERING = ("acc", "nmi", "balance", "mnce", "di", "conf_diff", "eod")


def update(path: Path, study: str) -> None:
    """Replace the rows of one study."""
    fresh = pd.DataFrame({"table": study} | row for experiment in STUDIES[study] for row in _rows(experiment))
    others = [pd.read_csv(path).query("table != @study")] if path.exists() else []
    whole = pd.concat([*others, fresh]).sort_values("table", kind="stable")
    write_text(path, whole.to_csv(index=False, float_format="%.4f"))


def _rows(experiment: Experiment) -> Iterator[dict[str, object]]:
    configuration = Configuration(experiment.method, figures.runs(experiment))
    clusters = experiment.config(0).clusters
    tasks = [CLUSTERING] if clusters else figures.tasks(experiment)
    metrics = OF_A_CLUSTERING if clusters else OF_A_TASK
    for task in tasks:
        warnings = tally([run_warnings(run.metrics, task) for run in configuration.runs], "seeds")
        about = {"command": experiment.command, "task": task, "caution": " ".join(warnings)}
        for metric in metrics:
            mean = configuration.mean(task, metric)
            if mean.value is not None:
                about |= {metric: mean.value, f"{metric}_low": mean.low, f"{metric}_high": mean.high}
        yield about
