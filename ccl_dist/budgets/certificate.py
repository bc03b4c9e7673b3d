"""What a budgeted model has been shown to keep to, or else why that could not be shown."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from ccl_dist.budgets.limits import RATIO, Comparison, Limits
from ccl_dist.console import text_table
from ccl_dist.errors import UserError
from ccl_dist.evaluation.figures import certificate_table, describe_limits
from ccl_dist.evaluation.intervals import Floats

ASSUMPTION = "It assumes that new rows come from the population that these came from."
USABLE_SHARE = 0.6  # of a limit, that the margin may take before the rows count as too few


@dataclass(frozen=True)
class Claim:
    metric: str
    attribute: str
    limit: float
    estimate: float
    bound: float
    """The most that the metric is in the population, or for the impact ratio the least."""
    rows: int
    groups: list[str]
    """The pair that decides the bound: the one with the higher rate, and the one with the lower."""


@dataclass(frozen=True, repr=False)
class Certificate:
    """Prints as a table."""

    confidence: float | None
    claims: list[Claim]
    rows: int
    cross_fitted: bool
    """Whether the rows took turns at being held out. If not, no model has seen them."""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"assumption": ASSUMPTION, "statement": self.statement}

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> "Certificate":
        claims = [Claim(**claim) for claim in content["claims"]]
        return cls(content["confidence"], claims, content["rows"], content["cross_fitted"])

    @property
    def statement(self) -> str:
        how = "each scored by models that had not seen it" if self.cross_fitted else "which no model has seen"
        if self.confidence is None:
            return f"The limits are met on {self.rows:,} rows, {how}. That is no bound: on new rows they may be missed."
        chance = f"{100 * self.confidence:g}% confidence"
        return f"The limits hold together at {chance}, by {self.rows:,} rows, {how}. {ASSUMPTION}"

    def __repr__(self) -> str:
        if not self.claims:
            return "No limit was set, so none is claimed."
        return f"{text_table(*certificate_table(self.to_dict()))}\n{self.statement}"


def certify(limits: Limits, rates: Floats, cross_fitted: bool) -> Certificate:
    """For decisions whose `rates` pass all of the bounds."""
    estimates, bounds, claims = limits.matrix @ rates, limits.bounds(rates), []
    for metric, attribute in dict.fromkeys((each.limit, each.attribute) for each in limits.comparisons):
        own = [i for i, each in enumerate(limits.comparisons) if (each.limit, each.attribute) == (metric, attribute)]
        comparisons = [limits.comparisons[i] for i in own]
        if metric == RATIO:
            ratios, least = _ratios(limits, comparisons, rates)
            estimate, bound, worst = ratios.min(), least.min(), comparisons[least.argmin()]
        else:
            estimate, bound, worst = estimates[own].max(), bounds[own].max(), comparisons[bounds[own].argmax()]
        cells = {cell for each in comparisons for cell in each.higher}
        rows = len(np.unique(np.concatenate([limits.members[cell] for cell in cells])))
        groups = [limits.group_name(worst.higher[0]), limits.group_name(worst.lower[0])]
        limit = limits.budget.limits[metric]
        claims.append(Claim(metric, attribute, limit, float(estimate), float(bound), rows, groups))
    return Certificate(limits.budget.confidence, claims, len(limits.people.units), cross_fitted)


def _ratios(limits: Limits, comparisons: list[Comparison], rates: Floats) -> tuple[Floats, Floats]:
    """Each pair's ratio, and the greatest limit whose bound it would pass."""
    higher, lower = [each.higher[0] for each in comparisons], [each.lower[0] for each in comparisons]
    below, above = limits.margins(rates)
    tried = np.append(np.linspace(0, 1, 1001), limits.budget.limits[RATIO])[:, None]
    passes = tried * rates[higher] - rates[lower] + np.hypot(tried * above[higher], below[lower]) <= 1e-12
    return (rates[lower] / rates[higher].clip(1e-12)).clip(max=1), (tried * passes).max(axis=0)


def shortage(limits: Limits, typical: Floats, remedy: str, tolerated: float = USABLE_SHARE) -> UserError | None:
    """The error for too few rows, if at `typical` rates [cells] a margin exceeds that share of its limit."""
    variances = limits.matrix**2 * (typical * (1 - typical)).clip(1e-3) / limits.sizes.clip(0.5)
    room = (limits.most - limits.matrix @ typical).clip(1e-4)
    taken = limits.z * np.sqrt(variances.sum(axis=1)) / room
    if not limits.z or taken.max() <= tolerated:
        return None
    worst = int(taken.argmax())
    position, limit = int(variances[worst].argmax()), limits.comparisons[worst].limit
    cell, present = limits.cells[position], len(limits.members[position])
    more = max(present, 0.5) * ((taken[worst] / USABLE_SHARE) ** 2 - 1)
    more = float(f"{max(more, 1):.2g}")  # two digits
    label = limits.people.labels.names[cell.decision]
    which = {"selection": "", "tpr": f" with the label {label!r}", "fpr": f" with a label other than {label!r}"}
    return UserError(
        f"There are too few rows to show {describe_limits({limit: limits.budget.limits[limit]})} at confidence "
        f"{limits.budget.confidence:g}. The group {limits.group_name(position)!r} has {present:,} rows"
        f"{which[cell.rate]} to judge by, and needs about {more:,.0f} more, as other groups grow alike. {remedy}"
    )
