"""Find the proxies: the input columns from which a constrained head guesses the attribute that it is not given.

Each column of the table is encoded as a span of one or more features. A category's are one-hot, and a number's first
feature is its standardised value.
"""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np

from ccl_dist.core.arrays import Ints, Mask, Matrix
from ccl_dist.tables.features import Category, Feature, Number, Preprocessing

REPORTED_COLUMNS = 3
COMMON_VALUES = 6  # changes are tried between this many of a column's commonest values
MIN_ROWS = 20  # that must have a value for a change of it to be tried

Decisions = Callable[[Matrix], Ints]
"""Maps encoded rows [n, features] to decisions [2, n]: first with the constraints, and then without them."""


@dataclass(frozen=True)
class ProxyEffect:
    """What changing a column from an old value to a new one does to the share of one decision."""

    column: str
    old: str
    new: str
    rows: int
    """How many rows have the old value."""
    decision: str
    with_budget: tuple[float, float]
    """The share of those rows that the constrained head gives the decision, before and after the change."""
    without_budget: tuple[float, float]
    """The same two shares for the unconstrained head."""

    @property
    def size(self) -> float:
        """How much of the change in the share is due to the constraints."""
        return abs(np.diff(self.with_budget) - np.diff(self.without_budget)).item()


class _Change(NamedTuple):
    """One change of a column's value to try. `old` and `new` are worded for the report."""

    old: str
    new: str
    rows: Mask
    """[n]: whether a row has the old value."""
    features: Matrix
    """[width]: the column's encoded features for the new value."""


def proxy_effects(
    x: Matrix, preprocessing: Preprocessing, decide: Decisions, classes: tuple[str, ...]
) -> list[dict[str, Any]]:
    """Return the largest `ProxyEffect` of each of a few columns of the encoded rows x [n, features], as dicts.

    The columns tried are those whose shuffling most alters what the constraints do to the decisions.
    """
    decisions = decide(x)
    shuffled = np.random.default_rng(0).permutation(x)

    def reliance(span: slice) -> float:
        """Return the share of rows for which shuffling these features alters what the constraints do."""
        after = decide(_with(x, span, shuffled[:, span]))
        # Along axis 0, the difference is between the decisions with and without the constraints.
        return float((np.diff(after, axis=0) != np.diff(decisions, axis=0)).mean())

    columns = [(feature, span) for feature, span in preprocessing.spans() if isinstance(feature, Number | Category)]
    columns.sort(key=lambda column: -reliance(column[1]))
    largest = []
    for feature, span in columns[: 2 * REPORTED_COLUMNS]:
        effects: list[ProxyEffect] = []
        for change in _changes(feature, x[:, span]):
            after = decide(_with(x[change.rows], span, change.features))
            effects += _effects(feature.column, change, decisions[:, change.rows], after, classes)
        if effects:
            largest.append(max(effects, key=lambda effect: effect.size))
    largest.sort(key=lambda effect: -effect.size)
    return [asdict(effect) for effect in largest[:REPORTED_COLUMNS] if effect.size]


def _effects(
    column: str, change: _Change, before: Ints, after: Ints, classes: tuple[str, ...]
) -> Iterator[ProxyEffect]:
    """Yield a change's effect on each class, or on the second of two. `before` and `after` are decisions [2, rows]."""
    first_reported = 1 if len(classes) == 2 else 0
    for code in range(first_reported, len(classes)):
        constrained_before, plain_before = (before == code).mean(axis=1).tolist()
        constrained_after, plain_after = (after == code).mean(axis=1).tolist()
        yield ProxyEffect(
            column=column,
            old=change.old,
            new=change.new,
            rows=int(change.rows.sum()),
            decision=classes[code],
            with_budget=(constrained_before, constrained_after),
            without_budget=(plain_before, plain_after),
        )


def _changes(feature: Feature, x: Matrix) -> Iterator[_Change]:
    """Yield the changes to try on a column with the features x [n, width].

    A category changes between its common values, and a number between its lowest and its highest tenth.
    """
    if isinstance(feature, Category):
        counts = x[:, : len(feature.values)].sum(axis=0)
        common = [value for value in np.argsort(-counts)[:COMMON_VALUES] if counts[value] >= MIN_ROWS]
        for old, new in permutations(common, 2):
            one_hot = np.eye(x.shape[1], dtype=x.dtype)[new]
            yield _Change(repr(feature.values[old]), repr(feature.values[new]), x[:, old] == 1, one_hot)
    elif isinstance(feature, Number):
        order = np.argsort(x[:, 0])
        # Both are [width]: the features of the rows at the 10th and the 90th percentile. [0] is the number itself.
        low = x[order[len(x) // 10]]
        high = x[order[-1 - len(x) // 10]]
        if not low[0] < high[0]:
            return
        is_low = x[:, 0] <= low[0]
        if is_low.sum() >= MIN_ROWS:
            yield _Change(f"values up to {_spelt(feature, low[0])}", _spelt(feature, high[0]), is_low, high)
        is_high = x[:, 0] >= high[0]
        if is_high.sum() >= MIN_ROWS:
            yield _Change(f"values from {_spelt(feature, high[0])}", _spelt(feature, low[0]), is_high, low)


def _spelt(feature: Number, standardised: float) -> str:
    """Write a standardised value in the column's own unit, to three digits."""
    value = feature.mean + feature.scale * float(standardised)
    if feature.kind == "date":
        return str(np.datetime64(round(value), "D"))
    if abs(value) <= 1e-5 * feature.scale:  # this is only float32's rounding
        return "0"
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.12g}"


def _with(x: Matrix, span: slice, values: Matrix) -> Matrix:
    """Return a copy of x with `values` in the columns of `span`."""
    changed = x.copy()
    changed[:, span] = values
    return changed


def describe_effect(effect: dict[str, Any]) -> str:
    """Put one of `proxy_effects` into a sentence."""
    before, after = effect["with_budget"]
    plain_before, plain_after = effect["without_budget"]
    return (
        f"Where {effect['column']} has {effect['old']}, {before:.0%} of the rows get {effect['decision']!r}. With "
        f"{effect['new']} in its place, {after:.0%} would (without limits: {plain_before:.0%} and {plain_after:.0%})."
    )
