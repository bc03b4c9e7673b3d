"""One setting over seeds."""

from dataclasses import dataclass
from typing import Any

from ccl_dist.evaluation.assignments import CLUSTERING
from ccl_dist.evaluation.figures import caveats
from ccl_dist.evaluation.intervals import Estimate
from ccl_dist.evaluation.leakage import FIGURES
from ccl_dist.reporting.finished import Run, mean_of, tally


@dataclass(frozen=True, eq=False)
class Arm:
    label: str
    runs: list[Run]
    """One for each seed."""

    @property
    def method(self) -> str:
        return self.runs[0].config.method

    @property
    def settings(self) -> dict[str, Any]:
        return self.runs[0].settings

    def mean(self, task: str, metric: str, part: str = "tasks") -> Estimate:
        """Over seeds, on the test rows or, with `part="validation"`, on those."""
        return mean_of((run.metrics[part][task] for run in self.runs), metric)

    def figure(self, task: str, metric: str) -> Estimate:
        """`mean`, `leakage` or `clustering`, whichever the metric belongs to."""
        if metric in FIGURES:
            return self.leakage(metric)
        return self.clustering(metric) if task == CLUSTERING else self.mean(task, metric)

    def by_seed(self) -> list["Arm"]:
        return [Arm(self.label, [run]) for run in self.runs]

    def budget(self, task: str) -> dict[str, Any]:
        """The first seed's, as in metrics.json. Empty if there is none."""
        return self.runs[0].metrics["tasks"][task].get("budget", {})

    def without_budget(self, task: str, metric: str) -> Estimate:
        """What the plain probe would have scored, had the run no budget."""
        return mean_of((run.metrics["tasks"][task]["budget"]["without"] for run in self.runs), metric)

    def clustering(self, score: str) -> Estimate:
        return mean_of((run.metrics["clustering"] for run in self.runs), score)

    def paired_with(self, other: "Arm") -> list[tuple[Run, Run]]:
        """The runs of the seeds that both arms have."""
        theirs = {run.config.seed: run for run in other.runs}
        return [(run, theirs[run.config.seed]) for run in self.runs if run.config.seed in theirs]

    def leakage(self, metric: str, of_inputs: bool = False) -> Estimate:
        return mean_of((run.metrics.get("input_leakage" if of_inputs else "leakage", {}) for run in self.runs), metric)

    def group_rates(self, task: str) -> dict[tuple[str, str], Estimate]:
        """By group and rate, over seeds. With more than two classes, only the accuracy is a single figure."""
        by_run = [run.metrics["tasks"][task]["groups"] for run in self.runs]
        return {
            (group, rate): mean_of((each[group] for each in by_run), rate)
            for group, rates in by_run[0].items()
            for rate in ("accuracy", "selection_rate", "tpr", "fpr")
            if rate in rates
        }

    def is_degenerate(self, task: str) -> bool:
        return any(run.metrics["flags"] or run.metrics["tasks"].get(task, {}).get("flags") for run in self.runs)

    def cautions(self, task: str | None = None) -> list[str]:
        """Those about one `task` and the whole run, or all. One that only some seeds have says how many."""
        by_run = []
        for run in self.runs:
            tasks = {name: each for name, each in run.metrics["tasks"].items() if task in (None, name)}
            by_run.append(caveats(run.metrics | {"tasks": tasks}))
        return tally(by_run, "seeds")
