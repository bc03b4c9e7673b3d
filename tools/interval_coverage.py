"""How often the 95% intervals of the gaps hold the truth, and how wide they are beside the percentile bootstrap's.

python tools/interval_coverage.py [--trials 1000]
"""

import argparse
from typing import NamedTuple

import numpy as np

from ccl_dist.core.console import TextTable
from ccl_dist.metrics.classification import score_predictions
from ccl_dist.tables.categories import Categories

GAPS = ("dp", "eo", "eopp")
BASE_RATE = 0.4


class World(NamedTuple):
    """For each group: its units, and its true- and false-positive rates. A unit's rows are copies."""

    sizes: list[int]
    tpr: list[float]
    fpr: list[float]
    rows_per_unit: int = 1
    weights: list[float] | None = None
    """Each group's. A unit's own is that times a log-normal factor with this `spread`."""
    spread: float = 0.0


FIVE = [900, 400, 200, 100, 50]
WORLDS = {
    "two groups, no gap": World([300, 200], [0.7] * 2, [0.2] * 2),
    "two groups, small gap": World([300, 200], [0.7, 0.62], [0.2, 0.15]),
    "two groups, large gap": World([300, 200], [0.85, 0.55], [0.35, 0.1]),
    "two groups, one of 40 rows": World([160, 40], [0.9, 0.8], [0.1, 0.1]),
    "two groups, ids of 5 rows": World([150, 100], [0.8, 0.6], [0.2, 0.2], 5),
    "two groups of 30": World([30, 30], [0.8, 0.6], [0.3, 0.1]),
    "weights by group": World([1000, 100], [0.8, 0.6], [0.3, 0.1], weights=[100, 1]),
    "uneven weights": World([300, 200], [0.8, 0.6], [0.3, 0.1], weights=[1, 5], spread=1),
    "uneven weights, groups of 30": World([30, 30], [0.8, 0.6], [0.3, 0.1], weights=[1, 5], spread=0.7),
    "uneven weights, ids, groups of 30": World([30, 30], [0.8, 0.6], [0.3, 0.1], 3, [1, 5], 0.7),
    "five unequal groups, no gap": World(FIVE, [0.7] * 5, [0.2] * 5),
    "five, the smallest apart": World(FIVE, [0.7] * 4 + [0.5], [0.2] * 4 + [0.1]),
    "five, the largest apart": World(FIVE, [0.9] + [0.6] * 4, [0.4] + [0.15] * 4),
    "five, two large ones apart": World(FIVE, [0.85, 0.55, 0.7, 0.7, 0.7], [0.35, 0.1, 0.2, 0.2, 0.2]),
    "five, evenly spread": World(FIVE, [0.8, 0.75, 0.7, 0.65, 0.6], [0.3, 0.26, 0.22, 0.18, 0.14]),
}


def gaps(cells: np.ndarray) -> np.ndarray:
    """[..., group, label, prediction] counts -> [dp, eo, eopp] in a leading axis."""
    with np.errstate(invalid="ignore"):
        dp = np.ptp(cells[..., 1].sum(-1) / cells.sum((-2, -1)), axis=-1)
        fpr, tpr = np.moveaxis(np.ptp(cells[..., 1] / cells.sum(-1), axis=-2), -1, 0)
    return np.array([dp, tpr + fpr, tpr])


def simulate(world: World, trials: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """For each gap: the share of trials covered, and our mean width over the percentile bootstrap's."""
    rng, rates = np.random.default_rng(seed), np.array([world.fpr, world.tpr]).T
    truth = gaps(np.stack([1 - rates, rates], axis=-1) * np.array([1 - BASE_RATE, BASE_RATE])[:, None])
    group = np.repeat(np.arange(len(world.sizes)), world.sizes)
    names, ids = tuple(map(str, world.sizes)), np.arange(len(group)).repeat(world.rows_per_unit)
    ours, percentile = [], []
    for _ in range(trials):
        label = (rng.random(len(group)) < BASE_RATE).astype(int)
        guess = (rng.random(len(group)) < rates[group, label]).astype(int)
        weights = world.weights and (np.take(world.weights, group) * rng.lognormal(0, world.spread, len(group)))[ids]
        labels, groups = Categories(label[ids], ("0", "1")), Categories(group[ids], names)
        scores = score_predictions(labels, guess[ids], groups, ids, weights=weights)
        ours.append([(scores.metrics[gap].low, scores.metrics[gap].high) for gap in GAPS])
        cells = np.bincount(4 * group + 2 * label + guess, minlength=4 * len(names))
        resampled = rng.multinomial(len(group), cells / len(group), 1000).reshape(1000, -1, 2, 2)
        percentile.append(np.diff(np.nanquantile(gaps(resampled), [0.025, 0.975], axis=1), axis=0)[0])
    low, high = np.moveaxis(np.array(ours), -1, 0)
    return ((low <= truth + 1e-12) & (truth <= high)).mean(axis=0), (high - low).mean(axis=0) / np.mean(
        percentile, axis=0
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    trials, rows = parser.parse_args().trials, []
    for name, world in WORLDS.items():
        coverage, width = simulate(world, trials)
        rows.append([name, *(f"{c:.1%}, {w:.2f}x" for c, w in zip(coverage, width, strict=True))])
    print(TextTable("", ["world", *GAPS], rows))
