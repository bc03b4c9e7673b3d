"""Tables and plots that set a run beside its baselines: the untouched network, LEACE, and old or stored heads.

A configuration is the runs that differ only in their seed. A "part" of a run's results is one set of predictions for
its test rows. It is either `OWN`, from a new head on the run's own features, or one of `BASELINES`:

- `plain_heads`: the same without fairness limits, if the run has any.
- `old_heads`: a head that was fitted on the untouched network's features, applied to the run's.
- `stored_heads`: the head that the run stored, applied to a second dataset by `ccl eval`.
- `untouched`: a head on the untouched network's features.
- `leace`, `leace_old_heads`: a new head, and the old one, on the untouched features after LEACE.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from ccl_dist.core.console import TextTable
from ccl_dist.metrics.comparison import Difference, difference
from ccl_dist.metrics.registry import METRICS
from ccl_dist.metrics.scored import BASELINES
from ccl_dist.report.experiment import Configuration
from ccl_dist.report.run_text import BESIDE_BASELINES
from ccl_dist.report.style import SIZE, bars, styles
from ccl_dist.report.tables import DIFFERENCES_HEADER, difference_rows

OWN = "test"
PAIRS = [
    (OWN, "untouched", "the untouched network"),
    (OWN, "leace", "LEACE"),
    ("old_heads", "untouched", "the untouched network"),
    ("old_heads", "leace_old_heads", "the old head after LEACE"),
    ("stored_heads", OWN, "a new head"),
]
"""Each comparison's first part, its second part, and what a report calls the second."""
ABOUT_STORED_HEADS = "A stored head was fitted on the dataset that the encoder was trained on."


class Pairing(NamedTuple):
    """One part of a run's results, compared with another."""

    ours: str
    """The first part, from whose metrics those of the second are subtracted."""
    against: str
    """What a report calls the second part."""
    differences: dict[str, Difference]
    """The difference and its verdict, by metric."""


def parts_of(configuration: Configuration, task: str) -> list[str]:
    """Return `OWN` and the baselines that all seeds have. Without such baselines, the list is empty."""
    by_seed = [run.metrics.get("baselines", {}) for run in configuration.runs]
    baselines = [name for name in BASELINES if all(task in stored.get(name, {}) for stored in by_seed)]
    return [OWN, *baselines] if baselines else []


def title_of(part: str, configuration: Configuration) -> str:
    """Return what a report calls this part of the configuration's results."""
    if part == OWN:
        return f"{configuration.label}, new head"
    is_on_our_features = part in ("plain_heads", "old_heads", "stored_heads")
    return f"{configuration.label}, {BASELINES[part]}" if is_on_our_features else BASELINES[part]


def pairings(configuration: Configuration, task: str) -> Iterator[Pairing]:
    """Yield those comparisons in `PAIRS` for which the configuration has both parts.

    Each seed is compared with its own baselines, on the same bootstrap draws.
    """
    parts = parts_of(configuration, task)
    is_degenerate = configuration.is_degenerate(task)
    for ours, theirs, name in PAIRS:
        if ours == OWN and "plain_heads" in parts:  # the baselines have no fairness limits, so ours must have none
            ours = "plain_heads"
        if ours not in parts or theirs not in parts:
            continue
        # For each seed, the estimates by metric.
        our_seeds = [run.resampled_part(ours)[task] for run in configuration.runs]
        their_seeds = [run.resampled_part(theirs)[task] for run in configuration.runs]
        differences = {}
        for metric in BESIDE_BASELINES:
            if metric in our_seeds[0] and metric in their_seeds[0]:
                our_estimates = [seed[metric] for seed in our_seeds]
                their_estimates = [seed[metric] for seed in their_seeds]
                differences[metric] = difference(metric, our_estimates, their_estimates, degenerate=is_degenerate)
        yield Pairing(ours, name, differences)


def results_table(configuration: Configuration, task: str, metrics: Sequence[str]) -> TextTable:
    """Tabulate `metrics`, with a row for each part."""
    metrics = _measured(configuration, task, metrics)
    rows = []
    for part in _parts_with(configuration, task, metrics):
        cells = [cell(configuration, task, metric, part) for metric in metrics]
        rows.append([title_of(part, configuration), *cells])
    caption = f"{task}: test rows, mean over {len(configuration.runs)} seed(s) with 95% intervals"
    return TextTable(caption, ["features and head", *(METRICS[metric].heading for metric in metrics)], rows)


def differences_table(configuration: Configuration, task: str) -> TextTable:
    """Tabulate the paired differences between the parts, with their verdicts."""
    rows = []
    for pairing in pairings(configuration, task):
        comparison = f"{title_of(pairing.ours, configuration)} minus {pairing.against}"
        rows += difference_rows(comparison, pairing.differences)
    return TextTable(f"{task}: paired differences", DIFFERENCES_HEADER, rows)


def plot(configuration: Configuration, task: str, metrics: Sequence[str]) -> Figure | None:
    """Plot a panel for each metric, with each part's mean and interval. It returns None if no metric is defined."""
    metrics = _measured(configuration, task, metrics)
    parts = _parts_with(configuration, task, metrics)
    # Styles go by all parts, so that a part looks the same in every plot.
    style_of = dict(zip(parts_of(configuration, task), styles(), strict=False))
    if not metrics:
        return None
    figure = Figure(figsize=(1.2 * SIZE[0], 2.8), layout="constrained")
    panels: Any = figure.subplots(1, len(metrics), sharey=True, squeeze=False)[0]
    for axes, metric in zip(panels, metrics, strict=True):
        scale = 100 if METRICS[metric].in_per_cent else 1
        for height, part in enumerate(parts):
            x, error = bars([configuration.mean(task, metric, part)], scale)
            axes.errorbar(x, [height], xerr=error, ls="", elinewidth=1, **style_of[part])
        hint = " (lower is fairer)" if METRICS[metric].lower_is_better else ""
        axes.set_xlabel(METRICS[metric].heading + hint)
    panels[0].set_yticks(range(len(parts)), [title_of(part, configuration)[-28:] for part in parts])
    panels[0].set_ylim(len(parts) - 0.5, -0.5)
    return figure


def _measured(configuration: Configuration, task: str, metrics: Sequence[str]) -> list[str]:
    """Return those of `metrics` that are defined for the part `OWN`."""
    return [metric for metric in metrics if configuration.mean(task, metric).value is not None]


def _parts_with(configuration: Configuration, task: str, metrics: Sequence[str]) -> list[str]:
    """Return the parts that have any of `metrics`."""
    parts = parts_of(configuration, task)
    return [part for part in parts if any(configuration.has(task, metric, part) for metric in metrics)]


def cell(configuration: Configuration, task: str, metric: str, part: str) -> str:
    """Return a table's cell: a metric's mean with its interval, or nothing where this part has no such metric."""
    is_there = configuration.has(task, metric, part)
    return METRICS[metric].interval(configuration.mean(task, metric, part)) if is_there else ""
