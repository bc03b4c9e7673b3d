"""What a source hands over, before anything is checked, split or encoded."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ccl_dist.core.arrays import Ints, Keys
from ccl_dist.core.errors import some
from ccl_dist.data.dataset import Dropped, Images
from ccl_dist.tables.table import Table


@dataclass(frozen=True)
class Records:
    """The rows that a source has read, with whatever it knows about them. `build_dataset` makes a dataset of them."""

    table: Table
    """One row for each example: its annotations and, without `images`, its features."""
    images: Images | None = None
    """One image for each row of the table, if the inputs are images."""
    bad_images: dict[int, str] = field(default_factory=dict)
    """What is wrong with each image that cannot be read, by its position in the table."""
    split: NDArray[np.int8] | None = None
    """The publisher's split."""
    dropped: tuple[Dropped, ...] = ()
    """An account of the rows that the source has left out."""
    not_inputs: dict[str, str] = field(default_factory=dict)
    """Columns that must not be features, each with the reason."""
    attributes: Table | None = None
    """The sensitive columns of the same rows, if they stand apart from the table."""
    ids: Ints | None = None
    """[rows]: a number for each row's person, if a caller in Python gave those apart from the table."""
    left_out: tuple[str, ...] = ()
    """Warnings that name files. A file's name may be a person's, so they are shown and go into no output."""
    pixel_keys: Keys | None = None
    """A key for each image. Images with the same pixels have the same key, however they were saved."""

    def keep(self, mask: Any, reason: str, names: Any = None) -> "Records":
        """Keep the rows of `mask`, and note in `dropped` that the others went for this `reason`.

        The note's examples come from `names` [rows], or else are line numbers. Call this before attaching images.
        """
        mask = np.asarray(mask, dtype=bool)
        if mask.all():
            return self
        gone = np.flatnonzero(~mask)
        examples = [self.table.line(i) if names is None else str(names[i]) for i in gone[:10]]
        return replace(
            self,
            table=self.table.keep(mask),
            split=None if self.split is None else self.split[mask],
            dropped=(*self.dropped, Dropped(reason, len(gone), examples)),
        )

    def warnings_of_files(self) -> tuple[str, ...]:
        """Return the warnings in `left_out`, and one that names the bad images."""
        if not self.bad_images:
            return self.left_out
        return *self.left_out, f"Left out: {some(list(self.bad_images.values()), 10)}"
