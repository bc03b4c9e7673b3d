"""A run's answers beside its baselines': the untouched network, LEACE on that, and old or stored heads."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from ccl_dist.core.console import TextTable
from ccl_dist.metrics.comparison import Difference, difference
from ccl_dist.metrics.registry import METRICS
from ccl_dist.metrics.scored import BASELINES
from ccl_dist.report.experiment import Configuration
from ccl_dist.report.results import BESIDE_BASELINES
from ccl_dist.report.style import SIZE, bars, styles

OWN = "test"
PAIRS = [
    (OWN, "untouched", "the untouched network"),
    (OWN, "leace", "LEACE"),
    ("old_heads", "untouched", "the untouched network"),
    ("old_heads", "leace_old_heads", "LEACE"),
    ("stored_heads", OWN, "a new head"),
]
"""What is compared with what, and the name of the second."""
ABOUT_HEADS = (
    "A new head is fitted on the features that it is asked about. An old head was fitted on the untouched network, and "
    "is applied unchanged. LEACE is a linear map after the untouched network. It gives one mean to all groups "
    "of the rows that the encoder was trained on."
)
ABOUT_STORED_HEADS = "A stored head was fitted on the dataset that the encoder was trained on."


class Pairing(NamedTuple):
    ours: str
    """A part of the results: `OWN`, or one of `BASELINES`."""
    against: str
    differences: dict[str, Difference]


def parts_of(configuration: Configuration, task: str) -> list[str]:
    """Its own answers and then the baselines that all its seeds have. It is empty if there are none of those."""
    baselines = [
        name
        for name in BASELINES
        if all(task in run.metrics.get("baselines", {}).get(name, {}) for run in configuration.runs)
    ]
    return [OWN, *baselines] if baselines else []


def title_of(part: str, configuration: Configuration) -> str:
    if part == OWN:
        return f"{configuration.label}, new head"
    is_ours = part in ("plain_heads", "old_heads", "stored_heads")
    return f"{configuration.label}, {BASELINES[part]}" if is_ours else BASELINES[part]


def pairings(configuration: Configuration, task: str) -> Iterator[Pairing]:
    """Each seed's answers against its own baselines, on the same bootstrap draws."""
    parts, is_degenerate = parts_of(configuration, task), configuration.is_degenerate(task)
    for ours, theirs, name in PAIRS:
        if ours == OWN and "plain_heads" in parts:  # the baselines are under no limit either
            ours = "plain_heads"
        if ours not in parts or theirs not in parts:
            continue
        first, second = ([run.resampled_part(part)[task] for run in configuration.runs] for part in (ours, theirs))
        differences = {
            metric: difference(
                metric, [each[metric] for each in first], [each[metric] for each in second], is_degenerate
            )
            for metric in BESIDE_BASELINES
            if metric in first[0] and metric in second[0]
        }
        yield Pairing(ours, name, differences)


def results_table(configuration: Configuration, task: str, metrics: Sequence[str]) -> TextTable:
    metrics = _measured(configuration, task, metrics)
    rows = [
        [title_of(part, configuration), *(cell(configuration, task, metric, part) for metric in metrics)]
        for part in _parts_with(configuration, task, metrics)
    ]
    caption = f"{task}: test rows, mean over {len(configuration.runs)} seed(s) with 95% intervals"
    return TextTable(caption, ["features and head", *(METRICS[metric].heading for metric in metrics)], rows)


def differences_table(configuration: Configuration, task: str) -> TextTable:
    rows = [
        [
            f"{title_of(pairing.ours, configuration)} minus {pairing.against}",
            METRICS[metric].heading,
            METRICS[metric].interval(each.estimate, signed=True),
            each.verdict,
        ]
        for pairing in pairings(configuration, task)
        for metric, each in pairing.differences.items()
    ]
    return TextTable(f"{task}: paired differences", ["comparison", "metric", "difference", "verdict"], rows)


def plot(configuration: Configuration, task: str, metrics: Sequence[str]) -> Figure | None:
    """A panel for each metric, with a line for each kind of features and head."""
    metrics = _measured(configuration, task, metrics)
    parts = _parts_with(configuration, task, metrics)
    style_of = dict(zip(parts_of(configuration, task), styles(), strict=False))
    if not metrics:
        return None
    figure = Figure(figsize=(1.2 * SIZE[0], 2.8), layout="constrained")
    panels: Any = figure.subplots(1, len(metrics), sharey=True, squeeze=False)[0]
    for axes, metric in zip(panels, metrics, strict=True):
        for height, part in enumerate(parts):
            x, error = bars([configuration.mean(task, metric, part)], 100 if METRICS[metric].in_per_cent else 1)
            axes.errorbar(x, [height], xerr=error, ls="", elinewidth=1, **style_of[part])
        axes.set_xlabel(METRICS[metric].heading + " (lower is fairer)" * METRICS[metric].lower_is_better)
    panels[0].set_yticks(range(len(parts)), [title_of(part, configuration)[-28:] for part in parts])
    panels[0].set_ylim(len(parts) - 0.5, -0.5)
    return figure


def _measured(configuration: Configuration, task: str, metrics: Sequence[str]) -> list[str]:
    return [metric for metric in metrics if configuration.mean(task, metric).value is not None]


def _parts_with(configuration: Configuration, task: str, metrics: Sequence[str]) -> list[str]:
    parts = parts_of(configuration, task)
    return [part for part in parts if any(configuration.has(task, metric, part) for metric in metrics)]


def cell(configuration: Configuration, task: str, metric: str, part: str) -> str:
    """A mean with its interval, or nothing where this part has no such metric."""
    is_there = configuration.has(task, metric, part)
    return METRICS[metric].interval(configuration.mean(task, metric, part)) if is_there else ""
