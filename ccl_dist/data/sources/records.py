"""What a source hands over."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ccl_dist.data.images import Images
from ccl_dist.data.tables.table import Table


class Dropped(NamedTuple):
    reason: str
    rows: int
    examples: list[str]


@dataclass(frozen=True)
class Records:
    table: Table
    """One row for each example: its annotations and, without `images`, its features."""
    images: Images | None = None
    bad_images: dict[int, str] = field(default_factory=dict)
    """By position in the table, what is wrong."""
    split: NDArray[np.int8] | None = None
    """The publisher's split."""
    dropped: tuple[Dropped, ...] = ()
    not_inputs: dict[str, str] = field(default_factory=dict)
    """Columns that must not be features, each with the reason."""

    def keep(self, mask: Any, reason: str, names: Any = None) -> "Records":
        """Drop the other rows, on the record. Call it before attaching images."""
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
