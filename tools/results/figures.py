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
    """Return one run for each seed. Pooled folds count as one run."""
    single_runs = [Run(folder) for folder in experiment.folders()]
    return [Pooled(single_runs)] if experiment.pooled else single_runs


@cache
def by_seed(source: Experiment | Peer, task: str | None = None, constrained: bool = True) -> list[Figures]:
    """Return each seed's figures. Unless `constrained`, they are those of the plain probe on the same encoder."""
    experiment = source.raw if isinstance(source, Peer) else source
    task = task or tasks(experiment)[0]
    tested = [run.held_out for run in runs(experiment)]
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
    """Return the difference between two experiments' plain probes, paired by seed and row."""
    our_estimates = [figures[metric] for figures in by_seed(ours, task, False)]
    their_estimates = [figures[metric] for figures in by_seed(theirs, task, False)]
    return difference(metric, our_estimates, their_estimates)


def recorded(experiment: Experiment, metric: str) -> Estimate:
    """Return the mean of a metric that belongs to no task: an attacker's AUC, or a clustering's score."""
    return Configuration(experiment.method, runs(experiment)).mean("", metric)
