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
    """A simulated population. The lists give each group's number of units, and its true- and false-positive rates."""

    sizes: list[int]
    tpr: list[float]
    fpr: list[float]
    rows_per_unit: int = 1
    """A unit's rows are copies of each other, and share an id."""
    weights: list[float] | None = None
    """Each group's weight. A unit's weight is its group's, times a log-normal factor with the sigma `spread`."""
    spread: float = 0.0


FIVE = [900, 400, 200, 100, 50]
WORLDS = {
    "two groups, no gap": World([300, 200], [0.7] * 2, [0.2] * 2),
    "two groups, small gap": World([300, 200], [0.7, 0.62], [0.2, 0.15]),
    "two groups, large gap": World([300, 200], [0.85, 0.55], [0.35, 0.1]),
    "two groups, one of 40 rows": World([160, 40], [0.9, 0.8], [0.1, 0.1]),
    "two groups, ids of 5 rows": World([150, 100], [0.8, 0.6], [0.2, 0.2], rows_per_unit=5),
    "two groups of 30": World([30, 30], [0.8, 0.6], [0.3, 0.1]),
    "weights by group": World([1000, 100], [0.8, 0.6], [0.3, 0.1], weights=[100, 1]),
    "uneven weights": World([300, 200], [0.8, 0.6], [0.3, 0.1], weights=[1, 5], spread=1),
    "uneven weights, groups of 30": World([30, 30], [0.8, 0.6], [0.3, 0.1], weights=[1, 5], spread=0.7),
    "uneven weights, ids, groups of 30": World(
        [30, 30], [0.8, 0.6], [0.3, 0.1], rows_per_unit=3, weights=[1, 5], spread=0.7
    ),
    "five unequal groups, no gap": World(FIVE, [0.7] * 5, [0.2] * 5),
    "five, the smallest apart": World(FIVE, [0.7] * 4 + [0.5], [0.2] * 4 + [0.1]),
    "five, the largest apart": World(FIVE, [0.9] + [0.6] * 4, [0.4] + [0.15] * 4),
    "five, two large ones apart": World(FIVE, [0.85, 0.55, 0.7, 0.7, 0.7], [0.35, 0.1, 0.2, 0.2, 0.2]),
    "five, evenly spread": World(FIVE, [0.8, 0.75, 0.7, 0.65, 0.6], [0.3, 0.26, 0.22, 0.18, 0.14]),
}


def gaps(cells: np.ndarray) -> np.ndarray:
    """Return dp, eo and eopp [3, ...] of counts [..., group, label, prediction]."""
    with np.errstate(invalid="ignore"):
        dp = np.ptp(cells[..., 1].sum(-1) / cells.sum((-2, -1)), axis=-1)
        fpr, tpr = np.moveaxis(np.ptp(cells[..., 1] / cells.sum(-1), axis=-2), -1, 0)
    return np.array([dp, tpr + fpr, tpr])


def simulate(world: World, trials: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Return how often each gap's interval holds the truth, and its mean width over the percentile bootstrap's."""
    rng = np.random.default_rng(seed)
    rates = np.array([world.fpr, world.tpr]).T  # [group, label]
    truth = gaps(np.stack([1 - rates, rates], axis=-1) * np.array([1 - BASE_RATE, BASE_RATE])[:, None])
    group = np.repeat(np.arange(len(world.sizes)), world.sizes)
    ids = np.arange(len(group)).repeat(world.rows_per_unit)
    groups = Categories(group[ids], tuple(map(str, world.sizes)))

    intervals = []
    percentile_widths = []
    for _ in range(trials):
        label = (rng.random(len(group)) < BASE_RATE).astype(int)
        guess = (rng.random(len(group)) < rates[group, label]).astype(int)
        weights = None
        if world.weights:
            weights = (np.take(world.weights, group) * rng.lognormal(0, world.spread, len(group)))[ids]
        scores = score_predictions(Categories(label[ids], ("0", "1")), guess[ids], groups, ids, weights=weights)
        intervals.append([(scores.metrics[gap].low, scores.metrics[gap].high) for gap in GAPS])
        cells = np.bincount(4 * group + 2 * label + guess, minlength=4 * len(world.sizes))
        percentile_widths.append(percentile_width(cells, rng))

    low, high = np.moveaxis(np.array(intervals), -1, 0)
    is_covered = (low <= truth + 1e-12) & (truth <= high)
    return is_covered.mean(axis=0), (high - low).mean(axis=0) / np.mean(percentile_widths, axis=0)


def percentile_width(cells: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the widths [3] of a plain bootstrap's intervals, for flat counts by group, label and prediction."""
    resampled = rng.multinomial(cells.sum(), cells / cells.sum(), 1000).reshape(1000, -1, 2, 2)
    low, high = np.nanquantile(gaps(resampled), [0.025, 0.975], axis=1)
    return high - low


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    trials = parser.parse_args().trials
    rows = []
    for name, world in WORLDS.items():
        coverages, widths = simulate(world, trials)
        cells = [f"{coverage:.1%}, {width:.2f}x" for coverage, width in zip(coverages, widths, strict=True)]
        rows.append([name, *cells])
    print(TextTable("", ["world", *GAPS], rows))
