"""An experiment's figures on the test rows, read from its run folders."""

from functools import cache

import numpy as np

from ccl_dist.metrics.classification import score_predictions
from ccl_dist.metrics.comparison import Difference, difference, mean_over_seeds
from ccl_dist.metrics.intervals import Estimate
from ccl_dist.report.experiment import Configuration
from ccl_dist.report.results import Pooled, Run
from tools.results.peer import Peer
from tools.results.plan import Experiment

Figures = dict[str, Estimate]


def tasks(experiment: Experiment) -> list[str]:
    return list(experiment.folders()[0].read("data.json")["tasks"])


def runs(experiment: Experiment) -> list[Run]:
    """One for each seed. Pooled folds count as one."""
    each = [Run(folder) for folder in experiment.folders()]
    return [Pooled(each)] if experiment.pooled else each


@cache
def by_seed(source: Experiment | Peer, task: str | None = None, constrained: bool = True) -> list[Figures]:
    """Unless `constrained`, those of the plain probe on the same encoder."""
    experiment = source.raw if isinstance(source, Peer) else source
    task, tested = task or tasks(experiment)[0], [run.held_out for run in runs(experiment)]
    if not isinstance(source, Peer):
        return [held.scores(task, not constrained and task in held.unconstrained).metrics for held in tested]
    predictions = [source.predictions(number) for number in range(experiment.seeds)]
    if experiment.pooled:
        predictions = [np.concatenate(predictions)]
    return [
        score_predictions(held.labels[task], guess, held.groups, held.ids).metrics
        for held, guess in zip(tested, predictions, strict=True)
    ]


def mean(source: Experiment | Peer, metric: str, task: str | None = None, constrained: bool = True) -> Estimate:
    return mean_over_seeds([each[metric] for each in by_seed(source, task, constrained)], metric)


def change(ours: Experiment, theirs: Experiment, metric: str, task: str | None = None) -> Difference:
    """Between the plain probes, paired by seed and row."""
    return difference(metric, *([each[metric] for each in by_seed(side, task, False)] for side in (ours, theirs)))


def recorded(experiment: Experiment, metric: str) -> Estimate:
    """The mean of an attacker's AUC, or of a clustering's score."""
    return Configuration(experiment.method, runs(experiment)).mean("", metric)
