"""A bound on the dp of every classifier on an embedding that has few distinct values.

With shares p and q of those codes in two groups, no classifier has a dp above their total variation, half the sum of
|p_k - q_k|. On the certification rows, its measured value is too high on average, and one person moves it by at most
their share of their group. So by McDiarmid's inequality, with probability 1 - delta,

    true <= measured + sqrt(ln(1 / delta) * (the sum of those shares' squares) / 2)

The risk is split over the pairs of groups. The chosen codebook gets half of it. If that one misses the limit, the first
fallback gets a quarter, and so on, so all their bounds hold together.

The root above is the margin. A codebook is the set of distinct values, and `codes` [rows] are positions in it. It is
fitted on training rows, chosen on selection rows and certified on certification rows, by training/quantising.py.
"""

import math
from dataclasses import asdict, dataclass
from itertools import combinations
from typing import Any

import numpy as np
from scipy import sparse

from ccl_dist.core.arrays import Floats, Ints, Mask
from ccl_dist.core.errors import UserError
from ccl_dist.tables.categories import MISSING, Categories

FEWEST_CODES = 2
NOT_COVERED = (
    "It does not cover eo or any other gap, rows from another population, or a model that also sees other columns."
)


class Uncertifiable(UserError):
    """The rows cannot show the limit."""


@dataclass(frozen=True, repr=False)
class EncoderCertificate:
    """A bound on the demographic parity gap of every classifier on an embedding. It prints as a sentence."""

    limit: float
    confidence: float
    estimate: float
    """The total variation on the certification rows."""
    bound: float
    codes: int
    rows: int
    groups: list[str]
    """The pair that decides the bound."""
    attribute: str

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"statement": repr(self)}

    def __repr__(self) -> str:
        return (
            f"At {100 * self.confidence:g}% confidence, no classifier on these embeddings has a dp above "
            f"{math.ceil(1000 * self.bound) / 1000:g} by {self.attribute} (the limit is {self.limit:g}). They take "
            f"{self.codes} distinct values. The bound is from {self.rows:,} rows that played no part in training or "
            f"in choosing those values. {NOT_COVERED}"
        )


class GroupSample:
    """Some rows of known groups, from which the total variation between each two groups is estimated.

    If any row may be a copy, each group counts a second time without those rows, so that a bound holds either way.
    """

    def __init__(
        self, attribute: str, groups: Categories, ids: Ints, confidence: float, is_copy: Mask | None = None
    ) -> None:
        """`ids` [rows] are equal for one person's rows, and `is_copy` [rows] marks those that equal an earlier row."""
        self.attribute = attribute
        self.confidence = confidence
        self.names = groups.names
        n_groups = len(self.names)
        known = np.flatnonzero(groups.codes != MISSING)
        pairs = np.array(list(combinations(range(n_groups), 2)))
        self._n_pairs = len(pairs)
        self._n_known = len(known)

        self._rows = known
        self._groups = groups.codes[known]
        if is_copy is not None and is_copy.any():  # group g without its copies becomes the further group g + n_groups
            originals = known[~is_copy[known]]
            self._rows = np.append(known, originals)
            self._groups = np.append(self._groups, groups.codes[originals] + n_groups)
            pairs = np.vstack([pairs, pairs + n_groups])
            n_groups *= 2
        self.first, self.second = pairs.T  # each is [pairs]: one of the two groups of every pair
        self.sizes = np.bincount(self._groups, minlength=n_groups)
        self._squared_shares = self._sum_squared_shares(ids)
        """[pairs]: about 1 / n + 1 / m for groups of n and m people. Margins and noise grow with its root."""
        self.margins = self._margins(misses=0)

    def _sum_squared_shares(self, ids: Ints) -> Floats:
        """Return for each pair of groups the sum of the squares of each person's share of those two.

        For groups of n and m rows, each of which is another person, that is 1 / n + 1 / m.
        """
        shape = (ids.max(initial=0) + 1, len(self.sizes))
        # [people, groups]: the share of each group's rows that are each person's.
        shares = sparse.csr_array((1 / self.sizes[self._groups], (ids[self._rows], self._groups)), shape)
        # [groups, groups]: sums over the people. An empty group counts as one person, which gives the widest margin.
        products = (shares.T @ shares).toarray() + np.diag(np.where(self.sizes, 0, 1.0))
        squares = products.diagonal()
        # A person may have rows in both groups, with the shares a and b. This is the sum of (a + b) ** 2.
        return squares[self.first] + squares[self.second] + 2 * products[self.first, self.second]

    def _margins(self, misses: int) -> Floats:
        """Return the margins [pairs] for a codebook that is tried after `misses` others have missed the limit."""
        risk = (1 - self.confidence) / self._n_pairs / 2 ** (1 + misses)
        return np.sqrt(-math.log(risk) * self._squared_shares / 2)

    def shares(self, codes: Ints) -> Floats:
        """Return each group's shares of the codes, as [groups, codes]."""
        counts = np.zeros((len(self.sizes), codes.max() + 1))
        np.add.at(counts, (self._groups, codes[self._rows]), 1)
        return counts / self.sizes.clip(1)[:, None]

    def variation(self, codes: Ints) -> Floats:
        """Return the total variation between each pair of groups, given the rows' `codes`."""
        shares = self.shares(codes)
        return np.abs(shares[self.first] - shares[self.second]).sum(axis=1) / 2

    def noise(self, shares: Floats) -> Floats:
        """Return the variation [pairs] that chance alone gives if all groups have these `shares` [codes]."""
        # Two groups' shares of a code differ by a normal error, half of whose mean size is its deviation / sqrt(2 pi).
        return np.sqrt(shares * (1 - shares)).sum() * np.sqrt(self._squared_shares / (2 * math.pi))

    def room(self, training: "GroupSample", k: int, limit: float) -> float:
        """Return the true variation that k equally common codes may have, if these rows are to certify the `limit`.

        It adds in squares to the noise of these rows and of the `training` rows. The result is negative if that noise
        alone is too much.
        """
        shares = np.full(k, 1 / k)
        most_measured = (limit - self.margins).clip(0)  # [pairs]
        squared_room = (most_measured**2 - self.noise(shares) ** 2 - self._by_pair(training.noise(shares)) ** 2).min()
        return float(np.sign(squared_room) * np.sqrt(abs(squared_room)))

    def forecast(self, training: "GroupSample", selection: "GroupSample", codes: Ints) -> float:
        """Estimate the bound that these rows will give, from the `codes` of the `selection` rows.

        The true variation and a sample's noise are taken to add in squares. A codebook that evens out the `training`
        rows' shares has taken on their noise, so the true variation is at least that noise.
        """
        shares = np.bincount(codes) / len(codes)
        squared_beyond_noise = self._by_pair(selection.variation(codes) ** 2 - selection.noise(shares) ** 2)
        squared_truth = np.maximum(squared_beyond_noise, self._by_pair(training.noise(shares)) ** 2)
        return float((np.sqrt(squared_truth + self.noise(shares) ** 2) + self.margins).max())

    def _by_pair(self, values: Floats) -> Floats:
        """Repeat or cut another sample's values [its pairs] to these pairs. A sample with copies has each twice."""
        return np.resize(values, len(self.margins))

    def certify(self, codes: Ints, n_codes: int, limit: float, misses: int = 0) -> EncoderCertificate:
        """Bound the variation of these rows' `codes`, after `misses` other codebooks have missed the limit.

        The caller checks whether the bound is within the limit.
        """
        variation = self.variation(codes)
        bounds = variation + self._margins(misses)
        worst = int(bounds.argmax())
        # The remainder turns a group that is counted without its copies back into the group itself.
        worst_groups = [side[worst] % len(self.names) for side in (self.first, self.second)]
        return EncoderCertificate(
            limit=limit,
            confidence=self.confidence,
            estimate=float(variation[worst]),
            bound=float(bounds[worst]),
            codes=n_codes,
            rows=self._n_known,
            groups=[self.names[group] for group in worst_groups],
            attribute=self.attribute,
        )

    def refuse_too_few(self, limit: float, all_rows: int) -> None:
        """Refuse a limit that leaves no room for the margin and for twice the noise of only two codes.

        `all_rows` is the size of the whole dataset, from which the error works out how many rows would do.
        """
        least_limits = self.margins + 2 * self.noise(np.full(FEWEST_CODES, 1 / FEWEST_CODES))  # [pairs]
        if least_limits.max() > limit:
            smallest = int(self.sizes.argmin())
            # Margin and noise fall with the root of the rows. We leave a tenth to spare, and round to two digits.
            needed = float(f"{all_rows * (1.1 * least_limits.max() / limit) ** 2:.2g}")
            name = self.names[smallest % len(self.names)]
            raise Uncertifiable(
                f"There are too few rows to certify a dp of at most {limit:g} at confidence {self.confidence:g}. The "
                f"group {name!r} has {self.sizes[smallest]:,} certification rows. That takes about "
                f"{needed:,.0f} rows in all, not {all_rows:,}. Add rows, merge small groups or loosen the limit.",
                code="too-few-to-certify",
            )
