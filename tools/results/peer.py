"""The supervised peer: fairlearn's ExponentiatedGradient over logistic regression, on an experiment's own inputs."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from fairlearn.reductions import DemographicParity, ErrorRate, ExponentiatedGradient
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

from ccl_dist.core.config import Config
from ccl_dist.core.storage import atomic
from ccl_dist.data.sources import load_dataset
from ccl_dist.metrics.probes import PENALTIES, with_penalty
from ccl_dist.tables.splits import Split
from tools.results.plan import Experiment


@dataclass(frozen=True)
class Peer:
    raw: Experiment
    """The experiment that gives the rows, the inputs and the limit."""

    def path(self, seed: int) -> Path:
        # On one split the fit is the same for every seed, which only draws its random predictions.
        config = self.raw.config(seed if self.raw.pooled else 0)
        suffix = "-balanced" if config.eval.balanced else ""
        return config.folder / f"fairlearn-{config.eval.max_dp:g}{suffix}.npy"

    def run(self, seed: int) -> None:
        path = self.path(seed)
        if not path.exists():
            with threadpool_limits(1), atomic(path) as scratch, scratch.open("wb") as file:
                np.save(file, chances(self.raw.config(seed)))

    def predictions(self, seed: int) -> np.ndarray:
        chance = np.load(self.path(seed))
        return (np.random.default_rng(seed).random(len(chance)) < chance).astype(np.int64)


def chances(config: Config) -> np.ndarray:
    """Fit the peer, and return the chance [test rows] that its randomised classifier says yes."""
    dataset = load_dataset(config.data)
    x = dataset.inputs.matrix
    y = next(iter(dataset.tasks.values())).codes
    groups = dataset.groups.codes
    train, val, test = (dataset.rows(split) for split in Split)
    everything = np.concatenate([train, val])
    deviation = x[train].std(axis=0)
    x = (x - x[train].mean(axis=0)) / np.maximum(deviation, 0.01 * deviation.mean())  # as our probes have it

    def validation_score(model: LogisticRegression) -> float:
        probabilities = model.fit(x[train], y[train]).predict_proba(x[val])
        return np.log(probabilities[np.arange(len(val)), y[val]] + 1e-12).mean()

    best = max((with_penalty(LogisticRegression(solver="newton-cholesky"), c) for c in PENALTIES), key=validation_score)
    # fairlearn bounds each group's distance from the overall rate, which for the smaller group is this part of dp.
    bound = config.eval.max_dp * np.bincount(groups[everything]).max() / len(everything)
    positives = y[train].mean() if config.eval.balanced else 0.5
    error = ErrorRate(costs={"fp": 2 * positives, "fn": 2 * (1 - positives)})
    model = ExponentiatedGradient(best, DemographicParity(difference_bound=bound), objective=error)
    model.fit(x[everything], y[everything], sensitive_features=groups[everything])
    return sum(weight * model.predictors_[i].predict(x[test]) for i, weight in model.weights_.items() if weight > 0)
