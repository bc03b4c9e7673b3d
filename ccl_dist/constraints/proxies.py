"""The proxy features of a constrained head. It is not given the attribute, but it still guesses it from those."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from itertools import permutations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ccl_dist.core.arrays import Ints, Matrix
from ccl_dist.tables.features import Category, Feature, Number, Preprocessing

COLUMNS = 3
VALUES = 6  # the commonest of a column, between which changes are tried
MIN_ROWS = 20

Decisions = Callable[[Matrix], Ints]
"""Encoded rows [n, features] -> [2, n]: the decisions with the constraints, and without them."""


@dataclass(frozen=True)
class ProxyEffect:
    column: str
    old: str
    new: str
    rows: int
    """That have the old value."""
    decision: str
    with_budget: tuple[float, float]
    """The share of those rows that get the decision: as they are, and with the new value."""
    without_budget: tuple[float, float]

    @property
    def size(self) -> float:
        """How much of the change is the constraints' doing."""
        return abs(np.diff(self.with_budget) - np.diff(self.without_budget)).item()


def proxy_effects(
    x: Matrix, preprocessing: Preprocessing, decide: Decisions, classes: tuple[str, ...]
) -> list[dict[str, Any]]:
    """For the columns whose shuffling most alters what the constraints do, the change with the largest effect."""
    decided, shuffled = decide(x), np.random.default_rng(0).permutation(x)

    def reliance(span: slice) -> float:
        again = decide(_with(x, span, shuffled[:, span]))
        return float((np.diff(again, axis=0) != np.diff(decided, axis=0)).mean())

    columns = [(feature, span) for feature, span in preprocessing.spans() if isinstance(feature, Number | Category)]
    found = []
    for feature, span in sorted(columns, key=lambda column: -reliance(column[1]))[: 2 * COLUMNS]:
        effects = []
        for old, new, rows, values in _changes(feature, x[:, span]):
            before, after = decided[:, rows], decide(_with(x[rows], span, values))
            for code in range(1 if len(classes) == 2 else 0, len(classes)):
                constrained, plain = zip(
                    (before == code).mean(axis=1).tolist(), (after == code).mean(axis=1).tolist(), strict=True
                )
                effects.append(
                    ProxyEffect(feature.column, old, new, int(rows.sum()), classes[code], constrained, plain)
                )
        found += sorted(effects, key=lambda effect: -effect.size)[:1]
    return [asdict(effect) for effect in sorted(found, key=lambda effect: -effect.size)[:COLUMNS] if effect.size]


def _changes(feature: Feature, x: Matrix) -> Iterator[tuple[str, str, NDArray[np.bool_], Matrix]]:
    """For one column's features x [n, width]: (old value, new value, the rows that have the old, the new features)."""
    if isinstance(feature, Category):
        counts = x[:, : len(feature.values)].sum(axis=0)
        common = [value for value in np.argsort(-counts)[:VALUES] if counts[value] >= MIN_ROWS]
        for old, new in permutations(common, 2):
            yield (
                repr(feature.values[old]),
                repr(feature.values[new]),
                x[:, old] == 1,
                np.eye(x.shape[1], dtype=x.dtype)[new],
            )
    elif isinstance(feature, Number):
        low, high = x[np.argsort(x[:, 0])[[len(x) // 10, -1 - len(x) // 10]]]
        for old, new, rows, side in ((low, high, x[:, 0] <= low[0], "up to"), (high, low, x[:, 0] >= high[0], "from")):
            if low[0] < high[0] and rows.sum() >= MIN_ROWS:
                yield f"values {side} {_spelt(feature, old[0])}", _spelt(feature, new[0]), rows, new


def _spelt(feature: Number, standardised: float) -> str:
    value = feature.mean + feature.scale * float(standardised)
    if feature.kind == "date":
        return str(np.datetime64(round(value), "D"))
    return (
        f"{float(f'{value:.3g}'):,.12g}" if abs(value) > 1e-5 * feature.scale else "0"
    )  # the rest is float32's rounding


def _with(x: Matrix, span: slice, values: Matrix) -> Matrix:
    changed = x.copy()
    changed[:, span] = values
    return changed


def describe_effect(effect: dict[str, Any]) -> str:
    (before, after), (plain_before, plain_after) = effect["with_budget"], effect["without_budget"]
    return (
        f"{effect['column']}: turning {effect['old']} into {effect['new']} takes those rows' share of "
        f"{effect['decision']!r} from {before:.0%} to {after:.0%} (unconstrained, from {plain_before:.0%} to "
        f"{plain_after:.0%})."
    )
