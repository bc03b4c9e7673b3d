"""Limits on gaps as linear comparisons of rates, and upper confidence bounds on those.

A rate is the share of a cell's rows that get one decision. Every limit is a set of comparisons `c . rates <= most`:

    dp, eopp        rate_i - rate_j <= limit                         for each ordered pair of groups
    eo              (tpr_i - tpr_j) + (fpr_k - fpr_l) <= limit       for each two such pairs
    impact_ratio    limit * rate_i - rate_j <= 0
    worst_recall    -tpr_i <= -limit

A comparison's bound adds the rates' Wilson margins in squares (Newcombe, 1998; Zou and Donner, 2008). The risk is
split evenly over all comparisons, since a search can push each of them to its limit.

Where equal rows may be copies or different people, every comparison is made under both readings. Only one of them is
true, so they do not split the risk.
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
RATIO, RECALL = FLOORS = "impact_ratio", "worst_recall"


@dataclass(frozen=True)
class Constraints:
    limits: dict[str, float]
    """The most that dp, eo or eopp may be, and the least that the impact ratio and the worst recall may."""
    confidence: float | None
    balanced: bool = False
    """Whether to aim at balanced accuracy."""

    @classmethod
    def of(cls, settings: EvalConfig) -> "Constraints":
        return cls(settings.limits, settings.confidence, bool(settings.balanced))

    @property
    def rates(self) -> list[str]:
        return list(dict.fromkeys(rate for limit in self.limits for rate in METRICS[limit].rates))


@dataclass(frozen=True)
class Annotations:
    """The rows' labels and sensitive features. A label or a group may be MISSING."""

    labels: Categories
    attributes: dict[str, Categories]
    """The limits hold for each on its own. For intersections there is one, whose groups are the combinations."""
    ids: Ints
    """Equal for one person's rows."""
    weights: Floats | None = None
    is_copy: Mask | None = None
    """Whether a row equals an earlier one, and may be a copy of it."""
    positive: int | None = None
    """The favourable class. By default the second of two, and of more each in turn."""

    @property
    def counts(self) -> Mask:
        """Whether a row is evidence under either reading."""
        return self.aim_weights > 0

    @property
    def has_copies(self) -> bool:
        return self.is_copy is not None and bool(self.is_copy.any())

    @cached_property
    def aim_weights(self) -> Floats:
        """Those by which the accuracy is judged, which no certificate rests on. A possible copy has none."""
        return self.row_weights if self.is_copy is None else self.row_weights * ~self.is_copy

    @cached_property
    def row_weights(self) -> Floats:
        return np.ones(len(self.ids)) if self.weights is None else self.weights

    @property
    def favoured(self) -> list[int]:
        """The decisions whose rates are limited."""
        n_classes = len(self.labels.names)
        return [self.positive] if self.positive is not None else [1] if n_classes == 2 else list(range(n_classes))

    def label_totals(self, among: Mask | bool = True) -> Floats:
        """[classes]: the weight of the rows that have each."""
        known = among & (self.labels.codes != MISSING)
        return np.bincount(self.labels.codes[known], self.aim_weights[known], len(self.labels.names)).astype(float)

    def take(self, rows: NDArray[Any]) -> "Annotations":
        attributes = {name: groups.take(rows) for name, groups in self.attributes.items()}
        weights, is_copy = (None if each is None else each[rows] for each in (self.weights, self.is_copy))
        return Annotations(self.labels.take(rows), attributes, self.ids[rows], weights, is_copy, self.positive)


class Cell(NamedTuple):
    """The rows behind one rate."""

    attribute: str
    group: int
    rate: str
    decision: int
    counts_copies: bool = False

    def labels(self, n_classes: int) -> list[int]:
        """Those that its rows may have. A selection rate also counts the rows that have none."""
        if self.rate == "selection_rate":
            return [MISSING, *range(n_classes)]
        return [label for label in range(n_classes) if (label == self.decision) == (self.rate == "tpr")]


class Comparison(NamedTuple):
    limit: str
    attribute: str
    higher: tuple[int, ...]
    """The cells that are added, and below, those that are taken away."""
    lower: tuple[int, ...]


class Bounds:
    """Fairness constraints, as they apply to some rows."""

    def __init__(self, constraints: Constraints, annotations: Annotations) -> None:
        self.constraints, self.annotations, self.n_classes = constraints, annotations, len(annotations.labels.names)
        self._decisions = annotations.favoured
        self._readings = [False, True] if annotations.has_copies else [False]
        self._refuse_too_many_comparisons()
        self.cells = [
            Cell(attribute, group, rate, decision, counts_copies)
            for counts_copies in self._readings
            for attribute, groups in annotations.attributes.items()
            for rate, decision, group in product(constraints.rates, self._decisions, range(len(groups.names)))
        ]
        self.members = [np.flatnonzero(self._holds(cell)) for cell in self.cells]
        self._weights = [annotations.row_weights[rows] for rows in self.members]
        self.sizes = np.array(
            [*map(_independent_rows, (annotations.ids[rows] for rows in self.members), self._weights)]
        )
        self.comparisons = list(self._comparisons())
        self.matrix = np.zeros((len(self.comparisons), len(self.cells)))
        """[comparisons, cells]."""
        for row, each in zip(self.matrix, self.comparisons, strict=True):
            row[list(each.higher)] = constraints.limits[RATIO] if each.limit == RATIO else 1
            row[list(each.lower)] = -1
        signs = {RATIO: 0, RECALL: -1}
        self.most = np.array([signs.get(each.limit, 1) * constraints.limits[each.limit] for each in self.comparisons])

    @cached_property
    def z(self) -> float:
        """How many standard errors a bound lies above its estimate."""
        if self.constraints.confidence is None or not self.comparisons:
            return 0.0
        return NormalDist().inv_cdf(1 - (1 - self.constraints.confidence) * len(self._readings) / len(self.comparisons))

    def rates(self, decisions: Ints) -> Floats:
        """[cells], for decisions [rows]. An empty cell has 0.5, and the widest margins."""
        hits = (decisions[rows] == cell.decision for cell, rows in zip(self.cells, self.members, strict=True))
        return np.array([w @ hit / w.sum() if len(w) else 0.5 for hit, w in zip(hits, self._weights, strict=True)])

    def margins(self, rates: Floats) -> tuple[Floats, Floats]:
        """[cells] each: how far Wilson's interval reaches below and above the rates."""
        z, n = self.z, self.sizes.clip(1e-9)
        centre = (n * rates + z**2 / 2) / (n + z**2)
        reach = z * np.sqrt(n * rates * (1 - rates) + z**2 / 4) / (n + z**2)
        return rates - (centre - reach), centre + reach - rates

    def upper(self, rates: Floats) -> Floats:
        """[comparisons]: the most that each may be in the population."""
        below, above = self.margins(rates)
        squares = self.matrix.clip(min=0) ** 2 @ above**2 + self.matrix.clip(max=0) ** 2 @ below**2
        return self.matrix @ rates + np.sqrt(squares)

    def group_name(self, cell: int) -> str:
        return self.annotations.attributes[self.cells[cell].attribute].names[self.cells[cell].group]

    def _holds(self, cell: Cell) -> NDArray[np.bool_]:
        in_group = self.annotations.attributes[cell.attribute].codes == cell.group
        is_evidence = self.annotations.row_weights > 0 if cell.counts_copies else self.annotations.counts
        return in_group & is_evidence & np.isin(self.annotations.labels.codes, cell.labels(self.n_classes))

    def _comparisons(self) -> Iterator[Comparison]:
        for counts_copies in self._readings:
            alike: dict[tuple[str, str, int], list[int]] = defaultdict(list)
            for position, cell in enumerate(self.cells):
                # Without a confidence, an empty cell claims nothing.
                if cell.counts_copies == counts_copies and (self.sizes[position] or self.constraints.confidence):
                    alike[cell.attribute, cell.rate, cell.decision].append(position)
            yield from self._comparisons_of(alike)

    def _comparisons_of(self, alike: dict[tuple[str, str, int], list[int]]) -> Iterator[Comparison]:
        """`alike` has the groups' cells, by their attribute, rate and decision."""
        for limit, attribute, decision in product(
            self.constraints.limits, self.annotations.attributes, self._decisions
        ):
            if limit == RECALL:
                yield from (Comparison(limit, attribute, (), (i,)) for i in alike[attribute, "tpr", decision])
                continue
            pairs = (permutations(alike[attribute, rate, decision], 2) for rate in METRICS[limit].rates)
            for chosen in product(*pairs):
                yield Comparison(limit, attribute, *zip(*chosen, strict=True))

    def _refuse_too_many_comparisons(self) -> None:
        sizes = [len(groups.names) for groups in self.annotations.attributes.values()]
        count = sum(
            math.perm(size, 2) ** len(METRICS[limit].rates) for size in sizes for limit in self.constraints.limits
        )
        if count * len(self._decisions) > MAX_COMPARISONS:
            raise UserError(
                f"Constraints over {max(sizes)} groups and {self.n_classes} classes need over {MAX_COMPARISONS:,} "
                "comparisons. Merge some, or hold each attribute on its own (budget_groups=each).",
                code="too-many-comparisons",
            )


def describe_limits(limits: dict[str, float]) -> str:
    return " and ".join(
        f"{name} at {'least' if name in FLOORS else 'most'} {limit:g}" for name, limit in limits.items()
    )


def is_within(name: str, value: float | None, limits: dict[str, float]) -> bool:
    """An undefined metric breaks no limit."""
    return value is None or (value >= limits[name] if name in FLOORS else value <= limits[name])


def _independent_rows(ids: Ints, weights: Floats) -> float:
    """Kish's effective number of rows, if those that share an id were all decided alike. That is the worst case."""
    totals = np.bincount(ids, weights)
    return float(totals.sum() ** 2 / (totals @ totals)) if len(ids) else 0.0
