"""Screening finds out which rows belong together, for commands and estimators alike. It keeps to four rules.

1. What the user declares is final: ids, a split, and the columns to keep.
2. An exact fact is acted on: the same pixels, a column from which the attribute follows, a row between two others.
3. A guess only makes the result more careful. It keeps rows in one split, or values out of an export.
4. Where equal rows may be copies or different people, a certificate must hold either way.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ccl_dist.core.arrays import Ints, Mask
from ccl_dist.tables.categories import Categories
from ccl_dist.tables.copies import combined, comparable, possible_originals
from ccl_dist.tables.ids import first_of_equals, join_ids
from ccl_dist.tables.people import People, find_people
from ccl_dist.tables.table import Table


@dataclass(frozen=True)
class Screened:
    """What screening has found."""

    people: People
    ids: Ints
    """[rows]: equal for rows that stay together, which are one person's, or may be copies of each other."""
    is_copy: Mask
    """[rows]: whether the row equals an earlier row, and may be a copy of that."""

    @classmethod
    def of(cls, people: People, originals: Ints | None = None) -> "Screened":
        """Keep each row with its person and with its original, the first row that it may be a copy of."""
        rows = np.arange(len(people.ids))
        if originals is None or np.array_equal(originals, rows):
            return cls(people, people.ids, np.zeros(len(rows), bool))
        return cls(people, join_ids([people.ids, originals], len(rows)), originals != rows)

    def tied_by(self, keys: Any) -> "Screened":
        """Also keep the rows together that share one of these `keys` [rows]."""
        return replace(self, ids=join_ids([self.ids, combined([keys])], len(self.ids)))

    def keep(self, mask: Mask) -> "Screened":
        return Screened(replace(self.people, ids=self.people.ids[mask]), self.ids[mask], self.is_copy[mask])


def screen(
    table: Table,
    declared: Collection[str],
    groups: Categories,
    labels: Sequence[Categories],
    ids: Ints | None = None,
    whole_rows: Any = None,
    are_images: bool = False,
) -> Screened:
    """Find the people and the possible copies in a table.

    `declared` are the columns to which the user has given a role, and `ids` any people whom the user has named.
    `whole_rows` [rows] are keys of inputs that are no columns, such as texts or the pixels of images.
    """
    people = find_people(table, declared, [groups, *labels], ids)
    classes = combined([np.zeros(len(table)), *(label.codes for label in labels)])
    keys = None if whole_rows is None else combined([whole_rows])

    def columns() -> Iterator[Any]:
        if keys is None:
            yield from comparable(table, [column for column in table.columns if column not in people.named_by])
        yield groups.codes
        if people.tied_by:
            yield people.ids

    if are_images or ids is not None:  # images, and one person's rows, are never equal by chance
        known = [classes] if ids is None else [classes, ids]
        originals = first_of_equals(combined(columns(), combined(known, keys)))
    else:
        originals = possible_originals(columns, classes, keys)
    screened = Screened.of(people, originals)
    return screened.tied_by(keys) if are_images else screened
