"""What a constrained model has been shown to keep to, or else why that could not be shown."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from ccl_dist.constraints.bounds import FLOORS, RATIO, RECALL, Bounds, Comparison, describe_limits
from ccl_dist.core import migrations
from ccl_dist.core.arrays import Floats
from ccl_dist.core.console import TextTable
from ccl_dist.core.errors import UserError
from ccl_dist.metrics.registry import METRICS

ASSUMPTION = "It assumes that new rows come from the population that these came from."
USABLE_SHARE = 0.6  # of a limit, that the margin may take before the rows count as too few
MIN_ROOM = 1e-4


@dataclass(frozen=True)
class Claim:
    metric: str
    attribute: str
    limit: float
    estimate: float
    bound: float
    """The most that the metric is in the population, or for a floor the least."""
    rows: int
    groups: list[str]
    """The pair that decides the bound: the one with the higher rate, and the one with the lower. A recall has one."""


@dataclass(frozen=True, repr=False)
class Certificate:
    """Prints as a table."""

    confidence: float | None
    claims: list[Claim]
    rows: int
    positive: str | None = None
    """The favourable class. None stands for each class against the rest."""
    proviso: str = ""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"assumption": ASSUMPTION, "statement": self.statement}

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> "Certificate":
        content = migrations.certificate(content)
        claims = [Claim(**claim) for claim in content["claims"]]
        return cls(content["confidence"], claims, content["rows"], content["positive"], content["proviso"])

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(migrations.certificate(state))

    @property
    def statement(self) -> str:
        rows = f"{self.rows:,} rows that were held out of fitting"
        if self.confidence is None:
            lines = [f"The limits are met on {rows}. That is no bound: on new rows they may be missed."]
        else:
            lines = [f"The limits hold together at {100 * self.confidence:g}% confidence, by {rows}. {ASSUMPTION}"]
        lines += [f"The favourable class is {self.positive!r}."] if self.positive is not None else []
        return " ".join([*lines, self.proviso]).strip()

    def table(self, caption: str = "") -> TextTable:
        rows = []
        for claim in self.claims:
            numbers = f"{claim.estimate:.3f}", f"{claim.bound:.3f}", f"{claim.rows:,}"
            limit = describe_limits({claim.metric: claim.limit})
            rows.append([limit, claim.attribute, *numbers, " over ".join(claim.groups)])
        return TextTable(caption, ["limit", "attribute", "estimate", "bound", "rows", "decided by"], rows)

    def __repr__(self) -> str:
        if not self.claims:
            return "No limit was set, so none is claimed."
        return f"{self.table()}\n{self.statement}"


def certify(bounds: Bounds, rates: Floats) -> Certificate:
    """For decisions whose `rates` pass all of the bounds."""
    estimates, upper, claims = bounds.matrix @ rates, bounds.upper(rates), []
    for metric, attribute in dict.fromkeys((each.limit, each.attribute) for each in bounds.comparisons):
        own = [i for i, each in enumerate(bounds.comparisons) if (each.limit, each.attribute) == (metric, attribute)]
        comparisons, sign = [bounds.comparisons[i] for i in own], -1 if metric == RECALL else 1
        estimate, bound, worst = sign * estimates[own].max(), sign * upper[own].max(), comparisons[upper[own].argmax()]
        if metric == RATIO:
            ratios, least = _ratios(bounds, comparisons, rates)
            estimate, bound, worst = ratios.min(), least.min(), comparisons[least.argmin()]
        cells = {cell for each in comparisons for cell in each.lower}
        rows = len(np.unique(np.concatenate([bounds.members[cell] for cell in cells])))
        groups = [bounds.group_name(cell) for cell in (*worst.higher[:1], worst.lower[0])]
        limit = bounds.constraints.limits[metric]
        claims.append(Claim(metric, attribute, limit, float(estimate), float(bound), rows, groups))
    (first, *others), classes = bounds.annotations.favoured, bounds.annotations.labels.names
    positive, proviso = (None, "They hold for each class against the rest.") if others else (classes[first], "")
    if bounds.annotations.has_copies:
        proviso = f"{proviso} They hold whether rows that are equal are copies or different people.".strip()
    return Certificate(bounds.constraints.confidence, claims, int(bounds.annotations.counts.sum()), positive, proviso)


def _ratios(bounds: Bounds, comparisons: list[Comparison], rates: Floats) -> tuple[Floats, Floats]:
    """Each pair's ratio, and the greatest limit whose bound it would pass."""
    higher, lower = [each.higher[0] for each in comparisons], [each.lower[0] for each in comparisons]
    below, above = bounds.margins(rates)
    tried = np.append(np.linspace(0, 1, 1001), bounds.constraints.limits[RATIO])[:, None]
    passes = tried * rates[higher] - rates[lower] + np.hypot(tried * above[higher], below[lower]) <= 1e-12
    return (rates[lower] / rates[higher].clip(1e-12)).clip(max=1), (tried * passes).max(axis=0)


def margin_shares(bounds: Bounds, typical: Floats) -> Floats:
    """[comparisons]: how much of the room within each limit its margin takes, at `typical` rates [cells]."""
    is_recall = np.array([each.limit == RECALL for each in bounds.comparisons], bool)
    room = np.where(is_recall, 1 + bounds.most, bounds.most - bounds.matrix @ typical).clip(MIN_ROOM)
    return bounds.z * np.sqrt(_variances(bounds, typical).sum(axis=1)) / room


def _variances(bounds: Bounds, typical: Floats) -> Floats:
    return bounds.matrix**2 * (typical * (1 - typical)).clip(1e-3) / bounds.sizes.clip(0.5)


def shortage(bounds: Bounds, typical: Floats, remedy: str, tolerated: float = USABLE_SHARE) -> UserError | None:
    """The error for too few rows, if at `typical` rates [cells] a margin exceeds that share of its limit."""
    taken = margin_shares(bounds, typical)
    if not bounds.z or taken.max() <= tolerated:
        return None
    worst = int(taken.argmax())
    position, limit = int(_variances(bounds, typical)[worst].argmax()), bounds.comparisons[worst].limit
    cell, present = bounds.cells[position], len(bounds.members[position])
    more = max(present, 0.5) * ((taken[worst] / USABLE_SHARE) ** 2 - 1)
    more = float(f"{max(more, 1):.2g}")  # two digits
    label = bounds.annotations.labels.names[cell.decision]
    which = {"selection_rate": "", "tpr": f" with the label {label!r}", "fpr": f" with a label other than {label!r}"}
    return UserError(
        f"There are too few rows to show {describe_limits({limit: bounds.constraints.limits[limit]})} at confidence "
        f"{bounds.constraints.confidence:g}. The group {bounds.group_name(position)!r} has {present:,} rows"
        f"{which[cell.rate]} to judge by, and needs about {more:,.0f} more, as all rows grow alike. "
        f"{_within_reach(bounds, taken)}{remedy}",
        code="too-few-to-certify",
    )


def _within_reach(bounds: Bounds, taken: Floats) -> str:
    """The limits that would leave room for the margins. `taken` [comparisons] is the share that those take now."""
    limits = {}
    for metric, limit in bounds.constraints.limits.items():
        factor = max(1, taken[[each.limit == metric for each in bounds.comparisons]].max() / USABLE_SHARE)
        room = math.ceil(round(100 * factor * max(1 - limit if metric in FLOORS else limit, MIN_ROOM), 6)) / 100
        if room >= METRICS[metric].greatest:
            return ""
        limits[metric] = round(1 - room, 2) if metric in FLOORS else room
    return f"These rows can certify about {describe_limits(limits)}. "
