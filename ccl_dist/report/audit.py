"""An audit as one self-contained page."""

import datetime
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ccl_dist.core.machine import versions
from ccl_dist.core.storage import sha256, write_text
from ccl_dist.metrics.audit_result import Audit
from ccl_dist.metrics.intervals import Estimate
from ccl_dist.metrics.registry import METRICS
from ccl_dist.report.style import (
    MAX_GROUPS_SHOWN,
    bars,
    house_style,
    inline_png,
    new_axes,
    render_html,
    short,
    styles,
    with_legend,
)

FOUR_FIFTHS = 0.8
MAX_ROWS_DRAWN = 60
MIN_BIN_ROWS = 20


def write_page(
    audit: Audit, checks: list[dict[str, Any]], files: list[Path], settings: dict[str, Any], out: Path
) -> None:
    with house_style():
        figures = {name: inline_png(figure) for name, figure in _figures(audit)}
    page = render_html(
        "audit.html.j2",
        audit=audit,
        checks=checks,
        figures=figures,
        files=[[path.name, _utc(path.stat().st_mtime), sha256(path)] for path in files],
        settings=[
            [key, ", ".join(value) if isinstance(value, list) else value] for key, value in settings.items() if value
        ],
        today=_utc(datetime.datetime.now().timestamp()),
        version=versions().get("ccl-dist", ""),
    )
    write_text(out, page)


def _utc(timestamp: float) -> str:
    return f"{datetime.datetime.fromtimestamp(timestamp, datetime.UTC):%Y-%m-%d %H:%M} UTC"


def _figures(audit: Audit) -> Iterator[tuple[str, Figure]]:
    if leaks := audit.to_dict().get("leakage"):
        series = {"embeddings": leaks, "inputs": audit.to_dict().get("input_leakage")}
        yield (
            "leakage by attacker",
            _dots(
                {
                    name: {METRICS[key].heading: each for key, each in found.items()}
                    for name, found in series.items()
                    if found
                },
                "AUC",
            ),
        )
    if not (models := audit.models):
        return
    has_labels = next(iter(models.values()))["accuracy"]["value"] is not None
    for rate in ("impact_ratio", "selection_rate", *(("tpr", "fpr") if has_labels else ())):
        series = {name: {label: cell[rate] for label, cell in _cells(content)} for name, content in models.items()}
        yield (
            f"{METRICS[rate].heading} by group",
            _dots(series, METRICS[rate].heading, FOUR_FIFTHS if rate == "impact_ratio" else None),
        )
    for name, content in models.items():
        if has_labels and "calibration" in next(iter(content["groups"].values())):
            yield f"calibration of {name}", _calibration(name, content["groups"])


def _cells(content: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each attribute alone, and then the intersections."""
    for part in (*content.get("attributes", {}).values(), content):
        for name, group in part["groups"].items():
            for label, cell in group.get("classes", {"": group}).items():
                yield f"{name}: {label}" if label else name, cell


def _dots(series: dict[str, dict[str, Any]], axis: str, line: float | None = None) -> Figure:
    labels = list(next(iter(series.values())))[:MAX_ROWS_DRAWN]
    axes = new_axes(axis, "", height=max(2.2, 1.2 + 0.13 * len(labels) * (len(series) + 0.5)))
    drawn: dict[str, Any] = {}
    for position, ((name, estimates), style) in enumerate(zip(series.items(), styles(), strict=False)):
        x, error = bars([Estimate(**estimates.get(label, {"value": None})) for label in labels])
        y = np.arange(len(labels)) + (position - (len(series) - 1) / 2) * 0.6 / len(series)
        drawn[name] = axes.errorbar(x, y, xerr=error, ls="", elinewidth=1, ms=4, **style)
    if line:
        drawn["four fifths"] = axes.axvline(line, color="grey", ls=":")
    axes.set_yticks(range(len(labels)), [short(label, 34) for label in labels], fontsize=7)
    axes.set(ylim=(len(labels) - 0.5, -0.5), xlim=(0, min(axes.get_xlim()[1], 3)))
    return with_legend(axes, drawn)


def _calibration(name: str, groups: dict[str, Any]) -> Figure:
    axes, drawn = new_axes("score", "share of positive labels"), {}
    axes.plot([0, 1], [0, 1], color="grey", ls=":")
    largest = sorted(groups, key=lambda group: -groups[group]["rows"])[: MAX_GROUPS_SHOWN // 2]
    for group, style in zip(largest, styles(), strict=False):
        bins = [each for each in groups[group]["calibration"]["bins"] if each["rows"] >= MIN_BIN_ROWS]
        (drawn[group],) = axes.plot(
            [each["score"] for each in bins], [each["outcome"] for each in bins], lw=1, ms=4, **style
        )
    axes.set_title(short(f"calibration of {name}", 55))
    return with_legend(axes, drawn)
