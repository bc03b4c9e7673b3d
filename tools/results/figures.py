"""An experiment's figures on the test rows, read from its run folders."""

from dataclasses import replace
from functools import cache

import numpy as np

from ccl_dist.evaluation.comparison import Difference, difference, mean_over_seeds
from ccl_dist.evaluation.intervals import Estimate
from ccl_dist.evaluation.metrics import score_predictions
from ccl_dist.reporting.finished import Run
from tools.results.peer import Peer
from tools.results.plan import Experiment

Figures = dict[str, Estimate]


def tasks(experiment: Experiment) -> list[str]:
    return list(experiment.folders()[0].read("data.json")["tasks"])


@cache
def by_seed(source: Experiment | Peer, task: str | None = None, budget: bool = True) -> list[Figures]:
    """Without the `budget`, those of the plain probe on the same encoder. Pooled folds count as one seed."""
    experiment = source.raw if isinstance(source, Peer) else source
    task, parts = task or tasks(experiment)[0], []
    for seed, held in enumerate(Run(folder).held_out for folder in experiment.folders()):
        heads = held.probabilities | ({} if budget else held.unbudgeted)
        predictions = source.predictions(seed) if isinstance(source, Peer) else heads[task].argmax(axis=1)
        parts.append((held.labels[task].codes, predictions, held.groups.codes, held.units))
    if experiment.pooled:
        parts = [tuple(map(np.concatenate, zip(*parts, strict=True)))]
    return [
        score_predictions(replace(held.labels[task], codes=y), guess, replace(held.groups, codes=groups), units).figures
        for y, guess, groups, units in parts
    ]


def mean(source: Experiment | Peer, metric: str, task: str | None = None, budget: bool = True) -> Estimate:
    return mean_over_seeds([each[metric] for each in by_seed(source, task, budget)], metric)


def change(ours: Experiment, theirs: Experiment, metric: str, task: str | None = None) -> Difference:
    """Between the plain probes, paired by seed and row."""
    return difference(metric, *([each[metric] for each in by_seed(side, task, False)] for side in (ours, theirs)))


def recorded(experiment: Experiment, part: str, name: str) -> Estimate:
    """The mean of a figure in metrics.json, under `leakage` or `clustering`."""
    return mean_over_seeds([Estimate(**run.read("metrics.json")[part][name]) for run in experiment.folders()])
