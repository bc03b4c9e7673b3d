"""Fit an embedding to its table: choose how many of the encoder's outputs to hand on, and how many codes.

More of either keeps more of the row, and leaves more for an attacker. Both are measured on validation rows.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ccl_dist.constraints.variation import EncoderCertificate
from ccl_dist.core.arrays import Floats, Ints, Matrix
from ccl_dist.core.config import HideConfig
from ccl_dist.core.layers import Codebook
from ccl_dist.core.seeds import Stream, generator
from ccl_dist.data.dataset import Dataset, TableInputs
from ccl_dist.metrics.leakage import auc_of_trees
from ccl_dist.metrics.scored import Embedded
from ccl_dist.model.heads import Codes, Leading
from ccl_dist.model.stage import Transform
from ccl_dist.nn.codebook import fit_codebook

CODES = (2048, 512, 128)
CAUTIOUS_CODES = 512
"""For rows that are too few to attack."""
TOLERATED_LEAK = 0.1
"""How far an attacker's AUC may lie above chance, at a strength of 1."""
NEGLIGIBLE = 0.01
"""A difference in AUC, or in the share of the row that is kept, for which it is not worth changing the size."""
MIN_VALIDATION_ROWS = 50
DECODED_ROWS = 5000


@dataclass(frozen=True)
class Size:
    """One way to hand the encoder's output on."""

    width: int
    codebook: Codebook | None = None

    def __call__(self, z: Matrix) -> Matrix:
        leading = z[:, : self.width]
        return self.codebook(leading) if self.codebook else leading

    def codes(self, z: Matrix) -> Ints:
        assert self.codebook is not None
        return self.codebook.codes(z[:, : self.width])

    @property
    def n_codes(self) -> int:
        return len(self.codebook.values) if self.codebook else 0

    def stages(self, certificate: EncoderCertificate | None = None) -> list[Transform]:
        codes = [Codes(self.codebook, certificate)] if self.codebook else []
        return [Leading(self.width), *codes]


@dataclass
class Sizing:
    """`train` and `val` hold the encoder's whole output."""

    data: Dataset
    settings: HideConfig
    seed: int
    train: Embedded
    val: Embedded

    def choose(self) -> Size:
        """The richest size that the attackers cannot read. If they read all, the richest of those that leak least."""
        hide, groups = self.settings, self.data.groups
        can_attack = all(len(groups.keep(part.rows).names) > 1 for part in (self.train, self.val))
        if not hide.is_chosen or not can_attack or len(self.val.rows) < MIN_VALIDATION_ROWS:
            return self._coded(hide.widths[0], CAUTIOUS_CODES if hide.codes == "auto" else hide.codes)

        tolerated = 0.5 + TOLERATED_LEAK / hide.strength if hide.strength else 1.0
        leaks = []
        for size in self._richest_first():
            leak = self._leak(size)
            if leak <= tolerated:
                return size
            leaks.append((size, leak))
        least = min(leak for _, leak in leaks)
        return next(size for size, leak in leaks if leak <= least + NEGLIGIBLE)

    def worth_their_width(self, sizes: list[Size]) -> list[Size]:
        """Of sizes that grow wider, the first, and each that keeps clearly more of the row than those before it."""
        worth = sizes[:1]
        for size in sizes[1:]:
            if self._share_kept(size) > self._share_kept(worth[-1]) + NEGLIGIBLE:
                worth.append(size)
        return worth

    def _share_kept(self, size: Size) -> float:
        """How much of the rows' variance within their groups a linear decoder recovers from this embedding."""
        from sklearn.linear_model import Ridge
        from sklearn.metrics import r2_score

        (fitted_on, rows), (scored_on, new_rows) = self._decoded
        decoder = Ridge().fit(_as_features(size, fitted_on), rows)
        return r2_score(new_rows, decoder.predict(_as_features(size, scored_on)), multioutput="variance_weighted")

    def _richest_first(self) -> Iterator[Size]:
        """Codes lose more of a wide embedding than of a narrow one, so they are tried on the narrowest alone."""
        hide = self.settings
        codes = None if hide.codes == "auto" else hide.codes
        yield from reversed(self.worth_their_width([self._coded(width, codes) for width in hide.widths]))
        if hide.codes == "auto":
            yield from (self._coded(hide.widths[0], count) for count in CODES)

    def _coded(self, width: int, codes: int | None) -> Size:
        if codes is None:
            return Size(width)
        z, rows = self._shuffled.x[:, :width], self._shuffled.rows
        return Size(width, fit_codebook(z, codes, self.seed, self.data.conditions[rows], ids=self.data.ids[rows]))

    def _leak(self, size: Size) -> float:
        groups = self.data.groups
        train, val = (Embedded(part.rows, size(part.x)).with_labels(groups) for part in (self.train, self.val))
        return auc_of_trees(train, val, len(groups.names))

    @cached_property
    def _shuffled(self) -> Embedded:
        order = generator(self.seed, Stream.SAMPLE).permutation(len(self.train.rows))
        return Embedded(self.train.rows[order], self.train.x[order])

    @cached_property
    def _decoded(self) -> list[tuple[Matrix, Floats]]:
        """For some training rows and some validation rows: the encoder's output, and the row less its group's mean."""
        assert isinstance(self.data.inputs, TableInputs)
        found = []
        for part in (self._shuffled, self.val):
            rows = part.rows[:DECODED_ROWS]
            centred = _within_groups(self.data.inputs.matrix[rows], self.data.conditions[rows])
            found.append((part.x[:DECODED_ROWS], centred))
        return found


def _as_features(size: Size, z: Matrix) -> Matrix:
    """A code is one-hot, so that the decoder can give each its own mean row."""
    return np.eye(size.n_codes, dtype=np.float32)[size.codes(z)] if size.codebook else size(z)


def _within_groups(rows: Matrix, groups: Ints) -> Floats:
    centred = rows.astype(float)
    for group in np.unique(groups):
        centred[groups == group] -= centred[groups == group].mean(axis=0)
    return centred
