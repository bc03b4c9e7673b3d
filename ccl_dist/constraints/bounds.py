"""Limits on gaps as linear comparisons of rates, and upper confidence bounds on those.

A decision is the class that a row is predicted as. A rate is the share of some rows that get one decision, and a `Cell`
is those rows. Every limit is a set of comparisons `coefficients . rates <= most`:

    dp, eopp        rate_i - rate_j <= limit                         for each ordered pair of groups
    eo              (tpr_i - tpr_j) + (fpr_k - fpr_l) <= limit       for each two such pairs
    impact_ratio    limit * rate_i - rate_j <= 0
    worst_recall    -tpr_i <= -limit

A comparison's bound adds the rates' Wilson margins in squares (Newcombe, 1998; Zou and Donner, 2008). The risk is
split evenly over all comparisons, since a search can push each of them to its limit.

Rows that are equal have two readings. They may be copies, of which only the first counts, or different people, who all
count. If there are such rows, every comparison is made under both readings. Only one reading is true, so the two do not
split the risk.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import permutations, product
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ccl_dist.core.arrays import Floats, Ints, Mask
from ccl_dist.core.config import EvalConfig
from ccl_dist.core.errors import UserError
from ccl_dist.metrics.registry import METRICS
from ccl_dist.tables.categories import MISSING, Categories

MAX_COMPARISONS = 20_000
RATIO = "impact_ratio"
RECALL = "worst_recall"
FLOORS = (RATIO, RECALL)
"""The metrics whose limit is a minimum. Every other limit is a maximum."""


@dataclass(frozen=True)
class Constraints:
    """The fairness limits that a classifier must keep to."""

    limits: dict[str, float]
    """By metric: the maximum of dp, eo or eopp, or the minimum of the impact ratio or the worst recall."""
    confidence: float | None
    """The confidence with which all limits hold together. None asks only that they hold on the certification rows."""
    balanced: bool = False
    """Whether to aim at balanced accuracy."""

    @classmethod
    def of(cls, settings: EvalConfig) -> "Constraints":
        return cls(settings.limits, settings.confidence, bool(settings.balanced))

    @property
    def rates(self) -> list[str]:
        """The rates that the limits compare: any of "selection_rate", "tpr" and "fpr"."""
        return list(dict.fromkeys(rate for limit in self.limits for rate in METRICS[limit].rates))


@dataclass(frozen=True)
class Annotations:
    """The rows' labels and sensitive features. A label or a group may be MISSING."""

    labels: Categories
    attributes: dict[str, Categories]
    """The limits hold for each attribute on its own. Intersections are one attribute, whose groups are combinations."""
    ids: Ints
    """[rows]: codes that are equal for one person's rows."""
    weights: Floats | None = None
    """[rows]: the sample weights."""
    is_copy: Mask | None = None
    """[rows]: whether a row equals an earlier one, and may be a copy of it."""
    positive: int | None = None
    """The favourable class. By default it is the second of two classes, and with more classes, each in turn."""

    @property
    def counts(self) -> Mask:
        """[rows]: whether a row counts as evidence under both readings: it has weight, and is no possible copy."""
        return self.aim_weights > 0

    @property
    def has_copies(self) -> bool:
        return self.is_copy is not None and bool(self.is_copy.any())

    @cached_property
    def aim_weights(self) -> Floats:
        """[rows]: the weights for measuring accuracy, which no certificate rests on. A possible copy has weight 0."""
        return self.row_weights if self.is_copy is None else self.row_weights * ~self.is_copy

    @cached_property
    def row_weights(self) -> Floats:
        """[rows]: the sample weights, or ones if there are none."""
        return np.ones(len(self.ids)) if self.weights is None else self.weights

    @property
    def favoured(self) -> list[int]:
        """The positions of the classes whose rates are limited: the favourable class, or else all classes."""
        if self.positive is not None:
            return [self.positive]
        n_classes = len(self.labels.names)
        return [1] if n_classes == 2 else list(range(n_classes))

    def label_totals(self, among: Mask | bool = True) -> Floats:
        """Return the total of `aim_weights` for each label [classes], over the rows that `among` selects."""
        known = among & (self.labels.codes != MISSING)
        return np.bincount(self.labels.codes[known], self.aim_weights[known], len(self.labels.names)).astype(float)

    def take(self, rows: NDArray[Any]) -> "Annotations":
        return Annotations(
            labels=self.labels.take(rows),
            attributes={name: groups.take(rows) for name, groups in self.attributes.items()},
            ids=self.ids[rows],
            weights=None if self.weights is None else self.weights[rows],
            is_copy=None if self.is_copy is None else self.is_copy[rows],
            positive=self.positive,
        )


class Cell(NamedTuple):
    """The rows behind one rate. For a true-positive rate, they are one group's rows whose label is `decision`."""

    attribute: str
    group: int
    """The group's position among the attribute's groups."""
    rate: str
    """One of "selection_rate", "tpr" and "fpr"."""
    decision: int
    """The class whose share among the cell's decisions is the rate."""
    counts_copies: bool = False
    """Whether rows that may be copies are read as different people, and so belong to the cell."""

    def labels(self, n_classes: int) -> list[int]:
        """Return the labels that the cell's rows may have. A selection rate also counts unlabelled rows."""
        if self.rate == "selection_rate":
            return [MISSING, *range(n_classes)]
        if self.rate == "tpr":
            return [self.decision]
        return [label for label in range(n_classes) if label != self.decision]


class Comparison(NamedTuple):
    """One linear inequality on the cells' rates. A limit holds if all of its comparisons do."""

    limit: str
    """The name of the limited metric, such as "dp"."""
    attribute: str
    higher: tuple[int, ...]
    """The positions of the cells whose rates are added."""
    lower: tuple[int, ...]
    """The positions of the cells whose rates are subtracted."""


class Bounds:
    """Fairness constraints as they apply to some rows. Decisions pass if `upper(rates(decisions)) <= most`."""

    def __init__(self, constraints: Constraints, annotations: Annotations) -> None:
        self.constraints = constraints
        self.annotations = annotations
        self.n_classes = len(annotations.labels.names)
        self._decisions = annotations.favoured
        self._readings = [False, True] if annotations.has_copies else [False]  # the values of `Cell.counts_copies`
        self._refuse_too_many_comparisons()

        self.cells = [
            Cell(attribute, group, rate, decision, counts_copies)
            for counts_copies in self._readings
            for attribute, groups in annotations.attributes.items()
            for rate, decision, group in product(constraints.rates, self._decisions, range(len(groups.names)))
        ]
        self.members = [np.flatnonzero(self._is_member(cell)) for cell in self.cells]
        """The positions of each cell's rows."""
        self._weights = [annotations.row_weights[rows] for rows in self.members]
        self.sizes = np.array(
            [_independent_rows(annotations.ids[rows], annotations.row_weights[rows]) for rows in self.members]
        )
        """[cells]: the effective number of independent rows."""

        self.comparisons = list(self._comparisons())
        self.matrix = np.zeros((len(self.comparisons), len(self.cells)))
        """[comparisons, cells]: the coefficients of the rates."""
        for row, comparison in zip(self.matrix, self.comparisons, strict=True):
            row[list(comparison.higher)] = constraints.limits[RATIO] if comparison.limit == RATIO else 1
            row[list(comparison.lower)] = -1
        limit_factors = {RATIO: 0, RECALL: -1}  # as on the right of the table in the module's docstring
        most_by_limit = {name: limit_factors.get(name, 1) * limit for name, limit in constraints.limits.items()}
        self.most = np.array([most_by_limit[comparison.limit] for comparison in self.comparisons])
        """[comparisons]: the right-hand sides."""

    @cached_property
    def z(self) -> float:
        """How many standard errors a bound lies above its estimate."""
        if self.constraints.confidence is None or not self.comparisons:
            return 0.0
        # The risk is split over the comparisons of one reading.
        risk = (1 - self.constraints.confidence) * len(self._readings) / len(self.comparisons)
        return NormalDist().inv_cdf(1 - risk)

    def rates(self, decisions: Ints) -> Floats:
        """Return the rates [cells] of the decisions [rows]. An empty cell has 0.5, and so the widest margins."""
        rates = []
        for cell, rows, weights in zip(self.cells, self.members, self._weights, strict=True):
            hits = decisions[rows] == cell.decision
            rates.append(weights @ hits / weights.sum() if len(rows) else 0.5)
        return np.array(rates)

    def margins(self, rates: Floats) -> tuple[Floats, Floats]:
        """Return how far Wilson's interval reaches below the rates, and how far above. All three are [cells]."""
        z = self.z
        n = self.sizes.clip(1e-9)
        centre = (n * rates + z**2 / 2) / (n + z**2)
        reach = z * np.sqrt(n * rates * (1 - rates) + z**2 / 4) / (n + z**2)
        return rates - (centre - reach), centre + reach - rates

    def upper(self, rates: Floats) -> Floats:
        """Return an upper confidence bound [comparisons] on each comparison's value in the population."""
        below, above = self.margins(rates)
        # At worst, a rate that is added is truly higher, and one that is subtracted is truly lower.
        squared_margins = self.matrix.clip(min=0) ** 2 @ above**2 + self.matrix.clip(max=0) ** 2 @ below**2
        return self.matrix @ rates + np.sqrt(squared_margins)

    def group_name(self, cell: int) -> str:
        """Return the name of the group of the cell at this position."""
        return self.annotations.attributes[self.cells[cell].attribute].names[self.cells[cell].group]

    def _is_member(self, cell: Cell) -> Mask:
        """Return which rows belong to the cell: [rows]."""
        in_group = self.annotations.attributes[cell.attribute].codes == cell.group
        is_evidence = self.annotations.row_weights > 0 if cell.counts_copies else self.annotations.counts
        return in_group & is_evidence & np.isin(self.annotations.labels.codes, cell.labels(self.n_classes))

    def _comparisons(self) -> Iterator[Comparison]:
        """Yield all comparisons. Each is between cells of one reading of equal rows, as copies or as people."""
        for counts_copies in self._readings:
            comparable: dict[tuple[str, str, int], list[int]] = defaultdict(list)
            for position, cell in enumerate(self.cells):
                # Without a confidence, an empty cell claims nothing.
                if cell.counts_copies == counts_copies and (self.sizes[position] or self.constraints.confidence):
                    comparable[cell.attribute, cell.rate, cell.decision].append(position)
            yield from self._comparisons_of(comparable)

    def _comparisons_of(self, comparable: dict[tuple[str, str, int], list[int]]) -> Iterator[Comparison]:
        """Yield one reading's comparisons. `comparable` lists the groups' cells by attribute, rate and decision."""
        claims = product(self.constraints.limits, self.annotations.attributes, self._decisions)
        for limit, attribute, decision in claims:
            if limit == RECALL:
                for cell in comparable[attribute, "tpr", decision]:
                    yield Comparison(limit, attribute, higher=(), lower=(cell,))
                continue
            pairs_by_rate = [permutations(comparable[attribute, rate, decision], 2) for rate in METRICS[limit].rates]
            for pairs in product(*pairs_by_rate):  # a (higher, lower) pair of cells for each rate: eo has two
                higher, lower = zip(*pairs, strict=True)
                yield Comparison(limit, attribute, higher, lower)

    def _refuse_too_many_comparisons(self) -> None:
        group_counts = [len(groups.names) for groups in self.annotations.attributes.values()]
        count = 0
        for n_groups, limit in product(group_counts, self.constraints.limits):
            count += math.perm(n_groups, 2) ** len(METRICS[limit].rates)  # an ordered pair of groups for each rate
        if count * len(self._decisions) > MAX_COMPARISONS:
            raise UserError(
                f"Constraints over {max(group_counts)} groups and {self.n_classes} classes need over "
                f"{MAX_COMPARISONS:,} comparisons. Merge some, or hold each attribute on its own (budget_groups=each).",
                code="too-many-comparisons",
            )


def describe_limits(limits: dict[str, float]) -> str:
    """Put limits into words, as in "dp at most 0.1 and impact_ratio at least 0.8"."""
    phrases = [f"{name} at {'least' if name in FLOORS else 'most'} {limit:g}" for name, limit in limits.items()]
    return " and ".join(phrases)


def is_within(name: str, value: float | None, limits: dict[str, float]) -> bool:
    """Return whether a metric's value keeps to its limit. An undefined metric breaks no limit."""
    if value is None:
        return True
    return value >= limits[name] if name in FLOORS else value <= limits[name]


def _independent_rows(ids: Ints, weights: Floats) -> float:
    """Return Kish's effective number of rows, in the worst case that rows with one id all get the same decision."""
    by_person = np.bincount(ids, weights)
    return float(by_person.sum() ** 2 / (by_person @ by_person)) if len(ids) else 0.0
