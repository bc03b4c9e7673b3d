"""Reads the data that `ccl eval` is asked about: the run's own with its split, or another dataset.

A row's digest is a hash of its inputs, by which a row that the model has learnt from is known again: see `seen.py`.
"""

from collections.abc import Set
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ccl_dist.core.arrays import Keys, Mask
from ccl_dist.core.config import DataConfig
from ccl_dist.core.config_files import keys_that_may_change
from ccl_dist.core.errors import UserError
from ccl_dist.core.fields import MayChange
from ccl_dist.core.run_folder import RunFolder
from ccl_dist.data.dataset import Dataset, ImageInputs
from ccl_dist.data.index import FirstRead
from ccl_dist.data.sources import load_dataset
from ccl_dist.model.inputs import Squares, TableColumns
from ccl_dist.model.model import Model
from ccl_dist.runs.seen import SEEN_FILE, Seen, held_back_by, is_among, seen_digests, union
from ccl_dist.tables.splits import Split

LOCATION = {"data.path", "data.sheet", "data.source"}
"""The keys that may lead to another dataset."""


class Reread(NamedTuple):
    """The dataset to evaluate on, and how it relates to the model's training data."""

    data: Dataset
    is_other: bool
    """Whether it is another dataset than the one that the encoder was trained on."""
    seen: Keys
    """The digests of the rows that the encoder, or any head on its own dataset, has learnt from."""


@dataclass(frozen=True)
class DataReader:
    """Reads datasets as a run's model takes them."""

    run: RunFolder
    model: Model
    first_read: FirstRead
    """What to do with images that the cache does not know yet."""

    def read(self, asked: DataConfig, moved: DataConfig, typed: Set[str]) -> Reread:
        """Read the dataset that the settings `asked` describe.

        `typed` has the keys that the user gave. `moved` has the run's own settings, with any new paths.
        """
        own_data = self._own_data(asked, moved, typed)
        if own_data is None:
            self._refuse_the_old_sheet(asked, typed)
            return self._other(asked)
        forbidden = typed - keys_that_may_change(MayChange.IN_EVAL | MayChange.FREELY) - LOCATION
        if forbidden:
            raise UserError(
                f"This is the data that the run was trained on, so {min(forbidden)} cannot change. Remove it.",
                code="same-data",
            )
        # Another attribute may drop other rows, but the split stays the one that training drew.
        data = own_data if asked == moved else self._load_own(asked, trained_as=self.run.data_as_read(moved))
        return Reread(data, is_other=False, seen=union(self._seen(own_data), seen_digests(data)))

    def _own_data(self, asked: DataConfig, moved: DataConfig, typed: Set[str]) -> Dataset | None:
        """Return the run's dataset as it was trained on, or None if the settings lead to another.

        A new path leads to the run's own dataset if the inputs and the split that are found there are the same.
        """
        is_evaluation_on_other_data = self.run.status().get("other_data")
        if is_evaluation_on_other_data or asked.source != moved.source:
            return None
        if not LOCATION & typed:
            return self._as_trained(moved)
        with suppress(UserError):  # another dataset's own faults are named when it is read
            return self._as_trained(moved)
        return None

    def _refuse_the_old_sheet(self, asked: DataConfig, typed: Set[str]) -> None:
        """Refuse the run's sheet for other files, which may have the same names and would then get the wrong labels."""
        is_carried_over = "data.sheet" not in typed and asked.sheet == self.run.config().data.sheet
        if "data.path" in typed and is_carried_over and asked.sheet and asked.sheet[0].exists():
            raise UserError(
                f"{asked.path} is not what {self.run.path} was trained on, and {asked.sheet[0]} is that run's sheet. "
                "Name this dataset's with data.sheet, even if it is the same, or set data.sheet=null.",
                code="stale-sheet",
            )

    def _other(self, asked: DataConfig) -> Reread:
        """Read another dataset. None of its rows that the model has learnt from becomes a test row."""
        first = self.model.first  # the stage that preprocesses, which is `Squares` if the model takes images
        if isinstance(first, Squares):
            asked = asked.model_copy(update={"crop": first.crop, "image_bits": first.bits})
        data = self._load(asked)
        seen = self._seen()
        if isinstance(data.inputs, ImageInputs) != isinstance(first, Squares):
            raise UserError(
                f"The model in {self.run.path} takes {first.kind}, and this dataset has none. Check it.",
                code="other-inputs",
            )
        rows = data.source_rows[is_among(seen, data) & ~self._may_validate(data)]
        if not len(rows):
            return Reread(data, is_other=True, seen=seen)
        note = f"the model has learnt from {len(rows):,} of these rows, so they are kept among the training rows"
        try:
            data = self._load(asked, seen=rows)
        except UserError as error:
            raise UserError(f"{error.message} Note that {note}.", error.code) from error
        return Reread(replace(data, notes=(*data.notes, note)), is_other=True, seen=seen)

    def _may_validate(self, data: Dataset) -> Mask:
        """Return the validation rows that the weights have not trained on. They may choose the new heads once more."""
        record = Seen.stored_in(self.run)
        if record is None:  # an old run does not say which rows those are
            return np.zeros(len(data.split), bool)
        return (data.split == Split.VAL) & ~record.has_trained_on(data)

    def _seen(self, own_data: Dataset | None = None) -> Keys:
        """Return the digests of the rows that the model has learnt from.

        An old run has no record of them, so they are computed from its own data.
        """
        if (self.run.path / SEEN_FILE).is_file():
            return self.run.read_arrays(SEEN_FILE)["digests"]
        return seen_digests(own_data or self._as_trained(self.run.config().data))

    def _as_trained(self, settings: DataConfig) -> Dataset:
        """Load the run's own data, and refuse it if its inputs or its split have changed."""
        data = self._load_own(settings)
        stored = self.run.status()["fingerprints"]
        if any(data.fingerprints[part] != stored[part] for part in ("inputs", "split")):
            raise UserError(
                f"The data is not what {self.run.path} was trained on, so test rows may have been seen. Restore it, "
                "and name any other dataset with data.path.",
                code="data-changed",
            )
        return data

    def _load_own(self, settings: DataConfig, **options: Any) -> Dataset:
        """Load data as the run read and split its own, which includes the rows that it held back for training."""
        held_back = held_back_by(self.run)
        return self._load(self.run.data_as_read(settings), seen=held_back if len(held_back) else None, **options)

    def _load(self, settings: DataConfig, **options: Any) -> Dataset:
        """Load data, with a table's columns encoded as the model encodes them.

        The `options` are those of `load_dataset`. `seen` has the places in the source of rows that must be training
        rows, and `trained_as` the settings whose split is to be kept.
        """
        columns = self.model.find(TableColumns)
        return load_dataset(settings, columns.preprocessing if columns else None, first_read=self.first_read, **options)
