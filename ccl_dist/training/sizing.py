"""Fit an embedding to its table: choose how many of the encoder's outputs to hand on, and how many codes.

More of either keeps more of the row, and leaves more for an attacker. Both are measured on validation rows.

Such a choice is a "size", and a size that keeps more is "richer". Its "leak" is an attacker's AUC on it. The "total
variation" between two groups is half the sum of the differences between their shares of the codes.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ccl_dist.core.arrays import Floats, Ints, Matrix
from ccl_dist.core.config import HideConfig
from ccl_dist.core.layers import Codebook
from ccl_dist.core.seeds import Stream, generator
from ccl_dist.data.dataset import Dataset, TableInputs
from ccl_dist.metrics.leakage import quick_auc
from ccl_dist.metrics.scored import Embedded
from ccl_dist.nn.codebook import fit_codebook
from ccl_dist.tables.categories import MISSING

CODES = (2048, 512, 128)
CAUTIOUS_CODES = 512
"""The number of codes where the rows are too few to attack."""
VARIATIONS = (1.5, 1.0, 0.5)
"""The total variations that balanced codes may have between two groups, as multiples of the tolerated leak."""
TOLERATED_LEAK = 0.1
"""How far an attacker's AUC may lie above chance, at a strength of 1."""
NEGLIGIBLE = 0.01
"""A difference in AUC, or in the share of the row that is kept, for which it is not worth changing the size."""
MIN_VALIDATION_ROWS = 50
DECODED_ROWS = 5000  # the most training rows, and the most validation rows, for measuring what a size keeps


@dataclass(frozen=True)
class Size:
    """One way to hand the encoder's output on."""

    width: int
    """How many of the encoder's outputs are kept, from the first."""
    codebook: Codebook | None = None
    """What rounds those outputs to a few codes, if anything does."""

    def __call__(self, z: Matrix) -> Matrix:
        leading = z[:, : self.width]
        return self.codebook(leading) if self.codebook else leading

    def codes(self, z: Matrix) -> Ints:
        assert self.codebook is not None
        return self.codebook.codes(z[:, : self.width])

    @property
    def n_codes(self) -> int:
        return len(self.codebook.values) if self.codebook else 0


@dataclass
class Sizing:
    """Chooses the size of an embedding. `train` and `val` hold the encoder's whole output for those rows."""

    data: Dataset
    settings: HideConfig
    seed: int
    train: Embedded
    val: Embedded

    def choose(self) -> Size:
        """Return the richest size that the attackers cannot read, or else the richest of those that leak least.

        If no setting is `auto`, or the rows are too few to attack, it is the narrowest size, without any search.
        """
        hide = self.settings
        can_attack = all(len(self.data.groups.keep(part.rows).names) > 1 for part in (self.train, self.val))
        if not hide.is_chosen or not can_attack or len(self.val.rows) < MIN_VALIDATION_ROWS:
            return self.coded(hide.widths[0], CAUTIOUS_CODES if hide.codes == "auto" else hide.codes)

        leaks = []
        for size in self._richest_first():
            leak = self._leak(size)
            if leak <= 0.5 + self._tolerated_leak:
                return size
            leaks.append((size, leak))
        least = min(leak for _, leak in leaks)
        return next(size for size, leak in leaks if leak <= least + NEGLIGIBLE)

    def worth_their_width(self, sizes: list[Size]) -> list[Size]:
        """Filter sizes that grow wider: take the first, and each that keeps clearly more than the last one taken."""
        if len(sizes) == 1:  # as for images, which have no row to decode
            return sizes
        worth = []
        most_kept = -np.inf
        for size in sizes:
            kept = self._share_kept(size)
            if kept > most_kept + NEGLIGIBLE:
                worth.append(size)
                most_kept = kept
        return worth

    def coded(
        self, width: int, codes: int | None, variation: float | None = None, labels: Matrix | None = None
    ) -> Size:
        """Return the size with at most so many `codes`, if any, fitted to the first `width` outputs.

        With a total `variation`, fitting aims to keep any two groups' shares of the codes within it.
        With one-hot `labels` [training rows, classes], in the order of `shuffled`, they keep the labels above all.
        """
        if codes is None:
            return Size(width)
        rows, z = self.shuffled
        groups = self.data.conditions[rows]
        people = self.data.ids[rows]
        codebook = fit_codebook(z[:, :width], codes, self.seed, groups, allowed=variation, labels=labels, ids=people)
        return Size(width, codebook)

    @property
    def _tolerated_leak(self) -> float:
        """How far an attacker's AUC may lie above 0.5. At a strength of 0, any AUC is tolerated."""
        return TOLERATED_LEAK / self.settings.strength if self.settings.strength else 0.5

    def _share_kept(self, size: Size) -> float:
        """Measure the share of the rows' variance within their groups that a linear decoder recovers at this size."""
        from sklearn.linear_model import Ridge
        from sklearn.metrics import r2_score

        (train_outputs, train_inputs), (val_outputs, val_inputs) = self._outputs_and_inputs
        decoder = Ridge().fit(_as_features(size, train_outputs), train_inputs)
        recovered = decoder.predict(_as_features(size, val_outputs))
        return r2_score(val_inputs, recovered, multioutput="variance_weighted")

    def _richest_first(self) -> Iterator[Size]:
        """Yield the sizes to try. Codes lose more of a wide embedding, so `auto` tries them on the narrowest."""
        hide = self.settings
        fixed_codes = None if hide.codes == "auto" else hide.codes
        yield from reversed(self.worth_their_width([self.coded(width, fixed_codes) for width in hide.widths]))
        if hide.codes != "auto":
            return
        for codes in CODES:
            yield self.coded(hide.widths[0], codes)
        if (self.data.conditions[self.train.rows] == MISSING).all():  # there are no groups to balance
            return
        # Training may have left much of the group in, as it does where a table's few columns all follow the group.
        for multiple in VARIATIONS:
            yield self.coded(hide.widths[0], CODES[-1], variation=multiple * self._tolerated_leak)

    def _leak(self, size: Size) -> float:
        """Return the AUC on the validation rows of an attacker that has learnt from the training rows at this size."""
        groups = self.data.groups
        train, val = (Embedded(part.rows, size(part.x)).with_labels(groups) for part in (self.train, self.val))
        return quick_auc(train, val, len(groups.names))

    @cached_property
    def shuffled(self) -> Embedded:
        """The training rows in a random order."""
        order = generator(self.seed, Stream.SAMPLE).permutation(len(self.train.rows))
        return Embedded(self.train.rows[order], self.train.x[order])

    @cached_property
    def _outputs_and_inputs(self) -> list[tuple[Matrix, Floats]]:
        """The encoder's output and the inputs less their group's mean, for some training and some validation rows."""
        assert isinstance(self.data.inputs, TableInputs)
        pairs = []
        for part in (self.shuffled, self.val):
            rows = part.rows[:DECODED_ROWS]
            centred = _within_groups(self.data.inputs.matrix[rows], self.data.conditions[rows])
            pairs.append((part.x[:DECODED_ROWS], centred))
        return pairs


def _as_features(size: Size, z: Matrix) -> Matrix:
    """Return what the decoder reads. Codes are one-hot, so that it can give each its own mean row."""
    return np.eye(size.n_codes, dtype=np.float32)[size.codes(z)] if size.codebook else size(z)


def _within_groups(rows: Matrix, groups: Ints) -> Floats:
    centred = rows.astype(float)
    for group in np.unique(groups):
        centred[groups == group] -= centred[groups == group].mean(axis=0)
    return centred
