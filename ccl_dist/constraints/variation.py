"""A bound on the dp of every classifier on an embedding that has few distinct values.

With shares p and q of those codes in two groups, no classifier has a dp above their total variation, half the sum of
|p_k - q_k|. On rows that chose nothing, its measured value is too high on average, and one person moves it by at most
their share of their group. So by McDiarmid's inequality, with probability 1 - delta,

    true <= measured + sqrt(ln(1 / delta) * (the sum of those shares' squares) / 2)

The risk is split over the pairs of groups. The chosen codebook gets half of it. If that one misses the limit, the next
smaller gets a quarter, and so on, so all their bounds hold together.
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
    """Prints as a sentence."""

    limit: float
    confidence: float
    estimate: float
    """The total variation on the rows that judged it."""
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
            f"choosing. {NOT_COVERED}"
        )


class Judges:
    """Rows of known groups, as evidence about pairs of groups."""

    def __init__(
        self, attribute: str, groups: Categories, ids: Ints, confidence: float, is_copy: Mask | None = None
    ) -> None:
        """If any row may be a copy, each group is judged a second time, without those rows."""
        self.attribute, self.confidence, self.names = attribute, confidence, groups.names
        known, pairs = np.flatnonzero(groups.codes != MISSING), np.array(list(combinations(range(len(self.names)), 2)))
        self._rows, self._groups, self._n_pairs, self._n_known = known, groups.codes[known], len(pairs), len(known)
        readings = 1
        if is_copy is not None and is_copy.any():
            originals, readings = known[~is_copy[known]], 2
            self._rows = np.append(known, originals)
            self._groups = np.append(self._groups, groups.codes[originals] + len(self.names))
            pairs = np.vstack([pairs, pairs + len(self.names)])
        self.first, self.second = pairs.T
        codes, self.sizes = self._groups, np.bincount(self._groups, minlength=readings * len(self.names))
        shares = sparse.csr_array(
            (1 / self.sizes[codes], (ids[self._rows], codes)), (ids.max(initial=0) + 1, len(self.sizes))
        )
        products = (shares.T @ shares).toarray() + np.diag(np.where(self.sizes, 0, 1.0))
        self.spread = (
            products[self.first, self.first]
            + products[self.second, self.second]
            + 2 * products[self.first, self.second]
        )
        """[pairs]: 1 / n + 1 / m, if each row is a person of their own."""
        self.margins = self._margins(misses=0)

    def _margins(self, misses: int) -> Floats:
        risk = (1 - self.confidence) / self._n_pairs / 2 ** (1 + misses)
        return np.sqrt(-math.log(risk) * self.spread / 2)

    def shares(self, codes: Ints) -> Floats:
        """[groups, codes]."""
        counts = np.zeros((len(self.sizes), codes.max() + 1))
        np.add.at(counts, (self._groups, codes[self._rows]), 1)
        return counts / self.sizes.clip(1)[:, None]

    def variation(self, codes: Ints) -> Floats:
        """[pairs], for the rows' codes."""
        shares = self.shares(codes)
        return np.abs(shares[self.first] - shares[self.second]).sum(axis=1) / 2

    def noise(self, shares: Floats) -> Floats:
        """[pairs]: the variation that chance alone gives, where all groups have these shares [codes]."""
        return np.sqrt(shares * (1 - shares)).sum() * np.sqrt(self.spread / (2 * math.pi))

    def room(self, learners: "Judges", k: int, limit: float) -> float:
        """The true variation that k codes may have, beside the noise of these rows and of the `learners`."""
        shares, left = np.full(k, 1 / k), (limit - self.margins).clip(0)
        squares = (left**2 - self.noise(shares) ** 2 - learners.noise(shares) ** 2).min()
        return float(np.sign(squares) * np.sqrt(abs(squares)))

    def forecast(self, learners: "Judges", choosers: "Judges", codes: Ints) -> float:
        """The bound that these rows will likely give, from the choosers' `codes`.

        A codebook that evens out the learners' shares has taken on their noise, so the truth is at least that.
        """
        shares = np.bincount(codes) / len(codes)
        signal = np.maximum(choosers.variation(codes) ** 2 - choosers.noise(shares) ** 2, learners.noise(shares) ** 2)
        return float((np.sqrt(signal + self.noise(shares) ** 2) + self.margins).max())

    def certify(self, codes: Ints, n_codes: int, limit: float, misses: int = 0) -> EncoderCertificate:
        """Its bound may be over the limit, as were those of `misses` codebooks before it."""
        worst = int((bounds := (variation := self.variation(codes)) + self._margins(misses)).argmax())
        pair = [self.names[each[worst] % len(self.names)] for each in (self.first, self.second)]
        rows = self._n_known
        return EncoderCertificate(
            limit, self.confidence, float(variation[worst]), float(bounds[worst]), n_codes, rows, pair, self.attribute
        )

    def refuse_too_few(self, limit: float, all_rows: int) -> None:
        """Even two codes need room for the margin and for twice their noise."""
        least = self.margins + 2 * self.noise(np.full(FEWEST_CODES, 1 / FEWEST_CODES))
        if least.max() > limit:
            smallest, needed = int(self.sizes.argmin()), float(f"{all_rows * (1.1 * least.max() / limit) ** 2:.2g}")
            name = self.names[smallest % len(self.names)]
            raise Uncertifiable(
                f"There are too few rows to certify a dp of at most {limit:g} at confidence {self.confidence:g}. The "
                f"group {name!r} has {self.sizes[smallest]:,} to judge by. That takes about "
                f"{needed:,.0f} rows in all, not {all_rows:,}. Add rows, merge small groups or loosen the limit.",
                code="too-few-to-certify",
            )
