"""Writing an audit as one self-contained HTML page.

A "model" is the metrics of one column of predictions, as a dict from `Audit.models`. Its key `groups` has each group's
rates, and its key `attributes` has the same for each attribute alone, if there are several. Each metric or rate is an
estimate: a dict of `value`, and of its interval's `low` and `high`.
"""

import datetime
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from ccl_dist.constraints.bounds import describe_limits, is_within
from ccl_dist.constraints.certificate import Certificate
from ccl_dist.core.errors import UserError
from ccl_dist.core.machine import versions
from ccl_dist.core.outputs import refuse_overwriting
from ccl_dist.core.storage import sha256, write_text
from ccl_dist.metrics.audit_result import Audit
from ccl_dist.metrics.intervals import Estimate
from ccl_dist.metrics.registry import METRICS
from ccl_dist.report.style import (
    MAX_GROUPS_SHOWN,
    bars,
    dodged_heights,
    house_style,
    inline_png,
    is_our_page,
    new_axes,
    render_html,
    short,
    styles,
    with_legend,
)
from ccl_dist.tables.categories import truth_key

FOUR_FIFTHS = 0.8
"""The least impact ratio that the four-fifths rule accepts."""
MAX_CATEGORIES_DRAWN = 60
MIN_BIN_ROWS = 20  # a bin of scores with fewer rows is left out of a calibration plot


def write_audit(result: Audit, path: str | Path, certificate: Certificate | None = None) -> None:
    """Write an audit as one self-contained HTML page, for a reviewer.

    Args:
        result: What `audit` returned.
        path: The file to write. If it exists, it must be a page that ccl-dist has written.
        certificate: The `certificate_` of the `FairClassifier` that was audited, to show on the page. Its
            favourable class must be the audit's positive class.

    Example:
        >>> from ccl_dist import audit, write_audit
        >>> result = audit(label=[1, 0, 1, 0], prediction=[1, 0, 0, 0], group=["a", "a", "b", "b"])
        >>> write_audit(result, "audit.html")
    """
    refuse_overwriting(Path(path), is_our_page)
    if certificate:
        _refuse_other_positive(result, certificate)
    write_page(result, checks=[], files=[], settings={}, out=Path(path), certificate=certificate)


def write_page(
    audit: Audit,
    checks: list[dict[str, Any]],
    files: list[Path],
    settings: dict[str, Any],
    out: Path,
    certificate: Certificate | None = None,
) -> None:
    """Write the page to `out`.

    `checks` are the outcomes of the `--require` rules, as `Audit.check` gives them. The page also lists the audited
    `files` with their hashes, and those `settings` that are set.
    """
    with house_style():
        figures = {name: inline_png(figure) for name, figure in _figures(audit)}
    setting_rows = []
    for key, value in settings.items():
        if value:
            setting_rows.append([key, ", ".join(value) if isinstance(value, list) else value])
    page = render_html(
        "audit.html.j2",
        audit=audit,
        checks=checks,
        certificate=certificate,
        about_limits=list(_about_limits(audit, certificate)) if certificate else [],
        figures=figures,
        files=[[path.name, _utc(path.stat().st_mtime), sha256(path)] for path in files],
        settings=setting_rows,
        today=_utc(datetime.datetime.now().timestamp()),
        version=versions().get("ccl-dist", ""),
    )
    write_text(out, page)


def _refuse_other_positive(audit: Audit, certificate: Certificate) -> None:
    """Refuse an audit whose positive class is not the favourable one. It would name the wrong group as worse off."""
    for model in audit.models.values():
        audited = model["classes"][-1]
        if (
            certificate.positive
            and len(model["classes"]) == 2
            and truth_key(audited) != truth_key(certificate.positive)
        ):
            raise UserError(
                f"The audit's positive class is {audited!r}, and the certificate's favourable class is "
                f"{certificate.positive!r}. Give `audit(positive=...)` and `pos_label` the same class.",
                code="other-positive",
            )


def _about_limits(audit: Audit, certificate: Certificate) -> Iterator[str]:
    """Say for each limit and each audited prediction whether the audited rows bear the limit out."""
    limits = {claim.metric: claim.limit for claim in certificate.claims}
    for name, model in audit.models.items():
        for metric, limit in limits.items():
            estimate = model.get(metric, {})
            if estimate.get("value") is None:
                continue
            if is_within(metric, estimate["value"], limits):
                outcome = "keeps to it"
            elif is_within(metric, estimate["low"], limits) or is_within(metric, estimate["high"], limits):
                outcome = "misses it, but by no more than the luck of these rows can explain"
            else:
                outcome = "detectably misses it"
            measured = f"On the audited rows and groups, {name} has {METRICS[metric].interval(estimate)}"
            yield f"The limit is {describe_limits({metric: limit})}. {measured}, which {outcome}."


def _utc(timestamp: float) -> str:
    return f"{datetime.datetime.fromtimestamp(timestamp, datetime.UTC):%Y-%m-%d %H:%M} UTC"


def _figures(audit: Audit) -> Iterator[tuple[str, Figure]]:
    """Yield each of the page's figures, with its description."""
    if audit.to_dict().get("leakage"):
        yield "leakage by attacker", _leakage(audit.to_dict())
    models = audit.models
    if not models:
        return
    first_model = next(iter(models.values()))
    has_labels = first_model["accuracy"]["value"] is not None
    rates = ["impact_ratio", "selection_rate"]
    if has_labels:
        rates += ["tpr", "fpr"]
    for rate in rates:
        heading = METRICS[rate].heading
        series = {name: _rate_by_group(model, rate) for name, model in models.items()}
        threshold = FOUR_FIFTHS if rate == "impact_ratio" else None
        yield f"{heading} by group", _dots(series, heading, threshold=threshold)
    for name, model in models.items():
        # The groups have a calibration only if the model's scores were given.
        if has_labels and "calibration" in next(iter(model["groups"].values())):
            yield f"calibration of {name}", _calibration(name, model["groups"])


def _leakage(content: dict[str, Any]) -> Figure:
    """Plot each attacker's AUC on the embeddings, and on any attacked inputs. `content` is `Audit.to_dict()`."""
    series = {}
    for name, key in (("embeddings", "leakage"), ("inputs", "input_leakage")):
        if content.get(key):
            series[name] = {METRICS[metric].heading: estimate for metric, estimate in content[key].items()}
    return _dots(series, "AUC")


def _rate_by_group(model: dict[str, Any], rate: str) -> dict[str, Any]:
    """Return one rate for the groups of each attribute alone, and then for their intersections.

    The keys are the groups' names. With more than two classes, there is an estimate for each "GROUP: CLASS".
    """
    estimates = {}
    for grouping in (*model.get("attributes", {}).values(), model):
        for name, group in grouping["groups"].items():
            by_class = group.get("classes", {"": group})  # with two classes, the rates lie in the group's own dict
            for class_name, rates in by_class.items():
                label = f"{name}: {class_name}" if class_name else name
                estimates[label] = rates[rate]
    return estimates


def _dots(series: dict[str, dict[str, Any]], x_label: str, threshold: float | None = None) -> Figure:
    """Plot estimates as dots with intervals, with the categories (groups or attackers) down the y axis.

    `series` has the estimates by the legend's entry, such as a model's name, and then by category. A `threshold` is
    drawn as a vertical line, which the legend calls "four fifths".
    """
    first_series = next(iter(series.values()))
    categories = list(first_series)[:MAX_CATEGORIES_DRAWN]
    inches = 1.2 + 0.13 * len(categories) * (len(series) + 0.5)
    axes = new_axes(x_label, "", height=max(2.2, inches))
    drawn: dict[str, Any] = {}
    for position, (name, style) in enumerate(zip(series, styles(), strict=False)):
        x, error = bars([Estimate(**series[name].get(category, {"value": None})) for category in categories])
        y = dodged_heights(len(categories), position, len(series))
        drawn[name] = axes.errorbar(x, y, xerr=error, ls="", elinewidth=1, ms=4, **style)
    if threshold:
        drawn["four fifths"] = axes.axvline(threshold, color="grey", ls=":")
    axes.set_yticks(range(len(categories)), [short(category, 34) for category in categories], fontsize=7)
    axes.set(ylim=(len(categories) - 0.5, -0.5), xlim=(0, min(axes.get_xlim()[1], 3)))
    return with_legend(axes, drawn)


def _calibration(name: str, groups: dict[str, Any]) -> Figure:
    """Plot the share of positive labels against the score, for the largest `groups` of the model called `name`.

    Each point is a bin of scores, with its mean `score`, and its share of positive labels as `outcome`.
    """
    axes = new_axes("score", "share of positive labels")
    drawn = {}
    axes.plot([0, 1], [0, 1], color="grey", ls=":")
    largest = sorted(groups, key=lambda group: -groups[group]["rows"])[: MAX_GROUPS_SHOWN // 2]
    for group, style in zip(largest, styles(), strict=False):
        bins = groups[group]["calibration"]["bins"]
        bins = [score_bin for score_bin in bins if score_bin["rows"] >= MIN_BIN_ROWS]
        scores = [score_bin["score"] for score_bin in bins]
        outcomes = [score_bin["outcome"] for score_bin in bins]
        (drawn[group],) = axes.plot(scores, outcomes, lw=1, ms=4, **style)
    axes.set_title(short(f"calibration of {name}", 55))
    return with_legend(axes, drawn)
