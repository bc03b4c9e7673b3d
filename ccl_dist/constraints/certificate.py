"""The certificate of the limits that a model keeps to, and the error for rows that are too few to give one.

bounds.py turns each limit into comparisons `matrix @ rates <= most`, where each rate belongs to a cell, the rows of one
group that are behind it. A comparison's margin is how far its confidence bound lies above its measured value. A limit's
room is what it leaves for that margin if all groups have the same rates. A floor is a limit that is a minimum.
"""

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

ASSUMPTION = "That assumes that new rows come from the same population as those rows."
USABLE_SHARE = 0.6  # the share of a limit that the margin may take before the rows count as too few
MIN_ROOM = 1e-4


@dataclass(frozen=True)
class Claim:
    """One line of a certificate: the bound on one metric, over the groups of one attribute."""

    metric: str
    attribute: str
    limit: float
    estimate: float
    """The metric's value on the certification rows."""
    bound: float
    """The most that the metric is in the population, or for a floor the least."""
    rows: int
    """How many certification rows the estimate rests on."""
    groups: list[str]
    """The pair that decides the bound, with the group of the higher rate first. A recall names only one group."""


@dataclass(frozen=True, repr=False)
class Certificate:
    """The limits that a classifier keeps to, at a confidence. It prints as a table."""

    confidence: float | None
    claims: list[Claim]
    rows: int
    """The number of certification rows."""
    positive: str | None = None
    """The favourable class. None stands for each class against the rest."""
    proviso: str = ""
    """Further sentences that qualify the statement."""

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
        """The certificate's meaning and its assumptions, in a few sentences."""
        rows = f"{self.rows:,} rows that were held out of fitting"
        if self.confidence is None:
            lines = [f"The limits are met on {rows}. That is no bound: on new rows they may be missed."]
        else:
            lines = [
                f"The limits hold together at {100 * self.confidence:g}% confidence, as measured on {rows}.",
                ASSUMPTION,
            ]
        if self.positive is not None:
            lines.append(f"The favourable class is {self.positive!r}.")
        return " ".join([*lines, self.proviso]).strip()

    def table(self, caption: str = "") -> TextTable:
        rows = []
        for claim in self.claims:
            numbers = [f"{claim.estimate:.3f}", f"{claim.bound:.3f}", f"{claim.rows:,}"]
            limit = describe_limits({claim.metric: claim.limit})
            rows.append([limit, claim.attribute, *numbers, " over ".join(claim.groups)])
        return TextTable(caption, ["limit", "attribute", "estimate", "bound", "rows", "decided by"], rows)

    def __repr__(self) -> str:
        if not self.claims:
            return "No limit was set, so none is claimed."
        return f"{self.table()}\n{self.statement}"


def certify(bounds: Bounds, rates: Floats) -> Certificate:
    """Write the certificate for decisions with these `rates` [cells]. The caller checks that they pass the bounds."""
    claimed = dict.fromkeys((comparison.limit, comparison.attribute) for comparison in bounds.comparisons)
    claims = [_claim(bounds, rates, metric, attribute) for metric, attribute in claimed]

    annotations = bounds.annotations
    positive = None
    provisos = []
    if len(annotations.favoured) == 1:
        positive = annotations.labels.names[annotations.favoured[0]]
    else:
        provisos.append("They hold for each class against the rest.")
    if annotations.has_copies:
        provisos.append("They hold whether rows that are equal are copies or different people.")
    return Certificate(
        confidence=bounds.constraints.confidence,
        claims=claims,
        rows=int(annotations.counts.sum()),
        positive=positive,
        proviso=" ".join(provisos),
    )


def _claim(bounds: Bounds, rates: Floats, metric: str, attribute: str) -> Claim:
    """Return the claim for one metric and attribute, from the worst of their comparisons at these `rates` [cells]."""
    positions = [
        position
        for position, comparison in enumerate(bounds.comparisons)
        if comparison.limit == metric and comparison.attribute == attribute
    ]
    comparisons = [bounds.comparisons[position] for position in positions]
    if metric == RATIO:
        ratios, lower_bounds = _ratios(bounds, comparisons, rates)
        estimate = ratios.min()
        bound = lower_bounds.min()
        worst = comparisons[lower_bounds.argmin()]
    else:
        sign = -1 if metric == RECALL else 1  # a recall's comparisons hold its negative
        upper_bounds = bounds.upper(rates)[positions]
        estimate = sign * (bounds.matrix @ rates)[positions].max()
        bound = sign * upper_bounds.max()
        worst = comparisons[upper_bounds.argmax()]

    cells = {cell for comparison in comparisons for cell in comparison.lower}  # each is the lower one in some pair
    rows = np.unique(np.concatenate([bounds.members[cell] for cell in cells]))
    deciding_cells = worst.higher[:1] + worst.lower[:1]  # of eo's two pairs, that of the tpr; a recall has no higher
    return Claim(
        metric=metric,
        attribute=attribute,
        limit=bounds.constraints.limits[metric],
        estimate=float(estimate),
        bound=float(bound),
        rows=len(rows),
        groups=[bounds.group_name(cell) for cell in deciding_cells],
    )


def _ratios(bounds: Bounds, comparisons: list[Comparison], rates: Floats) -> tuple[Floats, Floats]:
    """Return the impact ratio of each comparison's pair of cells, and a lower bound on it. Both are [comparisons].

    The bound is the greatest limit, on a grid, under which the comparison would pass.
    """
    higher = [comparison.higher[0] for comparison in comparisons]
    lower = [comparison.lower[0] for comparison in comparisons]
    ratios = (rates[lower] / rates[higher].clip(1e-12)).clip(max=1)

    below, above = bounds.margins(rates)
    limits = np.append(np.linspace(0, 1, 1001), bounds.constraints.limits[RATIO])[:, None]  # [grid, 1]
    # [grid, comparisons]: what `Bounds.upper` would give for `limit * higher - lower`, which must be at most 0.
    upper_bounds = limits * rates[higher] - rates[lower] + np.hypot(limits * above[higher], below[lower])
    passes = upper_bounds <= 1e-12
    return ratios, (limits * passes).max(axis=0)


def margin_shares(bounds: Bounds, typical: Floats) -> Floats:
    """Return each comparison's margin as a share of its limit's room: [comparisons].

    `typical` [cells] are assumed rates, which are the same for all groups.
    """
    is_recall = np.array([comparison.limit == RECALL for comparison in bounds.comparisons], bool)
    # A recall's `most` is minus its floor, and its room lies between that floor and 1.
    room = np.where(is_recall, 1 + bounds.most, bounds.most - bounds.matrix @ typical).clip(MIN_ROOM)
    return bounds.z * np.sqrt(_variances(bounds, typical).sum(axis=1)) / room


def _variances(bounds: Bounds, typical: Floats) -> Floats:
    """Return what each cell adds to the variance of each comparison: [comparisons, cells]."""
    return bounds.matrix**2 * (typical * (1 - typical)).clip(1e-3) / bounds.sizes.clip(0.5)


def shortage(bounds: Bounds, typical: Floats, remedy: str, tolerated: float = USABLE_SHARE) -> UserError | None:
    """Return the error for too few rows, or None if the rows are enough.

    They are too few if, at `typical` rates [cells], some margin takes more than the `tolerated` share of its room.
    `remedy` ends the error's message.
    """
    shares = margin_shares(bounds, typical)
    if not bounds.z or shares.max() <= tolerated:  # z is 0 without a confidence, and then so is every margin
        return None
    worst = int(shares.argmax())
    metric = bounds.comparisons[worst].limit
    noisiest = int(_variances(bounds, typical)[worst].argmax())
    cell = bounds.cells[noisiest]

    n_rows = len(bounds.members[noisiest])
    more = max(n_rows, 0.5) * ((shares[worst] / USABLE_SHARE) ** 2 - 1)  # a margin falls with the root of the rows
    more = float(f"{max(more, 1):.2g}")  # two digits
    label = bounds.annotations.labels.names[cell.decision]
    which = {"selection_rate": "", "tpr": f" with the label {label!r}", "fpr": f" with a label other than {label!r}"}
    return UserError(
        f"There are too few rows to show {describe_limits({metric: bounds.constraints.limits[metric]})} at confidence "
        f"{bounds.constraints.confidence:g}. The group {bounds.group_name(noisiest)!r} has {n_rows:,} "
        f"certification rows{which[cell.rate]}, and needs about {more:,.0f} more. That takes about "
        f"{round(1 + more / max(n_rows, 0.5), 1):,g} times as many rows in all. "
        f"{_within_reach(bounds, shares)}{remedy}",
        code="too-few-to-certify",
    )


def _within_reach(bounds: Bounds, shares: Floats) -> str:
    """Return a sentence with limits that would leave room for the margins, or "" if they would limit nothing.

    `shares` [comparisons] are the `margin_shares` of the present limits.
    """
    limits = {}
    for metric, limit in bounds.constraints.limits.items():
        is_of_metric = [comparison.limit == metric for comparison in bounds.comparisons]
        widening = max(1, shares[is_of_metric].max() / USABLE_SHARE)
        room = max(1 - limit if metric in FLOORS else limit, MIN_ROOM)
        needed_room = math.ceil(round(100 * widening * room, 6)) / 100  # rounded up to two decimals
        if needed_room >= METRICS[metric].greatest:
            return ""
        limits[metric] = round(1 - needed_room, 2) if metric in FLOORS else needed_room
    return f"These rows can certify about {describe_limits(limits)}. "
