"""Which rows a model has learnt from, so that it is never tested on one of them. A run keeps that in its folder.

Here a digest is a 64-bit hash that equal rows share. A table's row has one, of its encoded inputs. An image has two, of
its file and of its pixels, and is known again by either. A row's keys are its digests too, except that a table's equal
rows get different keys: see `row_keys`.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ccl_dist.core.arrays import Arrays, Ints, Keys, Mask
from ccl_dist.core.run_folder import RunFolder
from ccl_dist.data.dataset import Dataset, TableInputs, keys_of
from ccl_dist.tables.features import Preprocessing
from ccl_dist.tables.splits import Split

SEEN_FILE = "seen.safetensors"


@dataclass(frozen=True)
class Seen:
    """The record of the rows that a run's model has learnt from."""

    digests: Keys
    """The digests of the rows that the weights or the heads were trained or selected on."""
    trained: Keys
    """The `row_keys` of the rows that the weights have trained on."""
    inherited: Keys
    """The keys among `trained` that the weights had trained on before this run."""
    held_back: Ints
    """The places in the source of the rows that train only because the initial weights had trained on them."""
    preprocessing: Preprocessing | None
    """For a table, the encoding of the rows from which the keys were computed. None for images."""

    @classmethod
    def of(cls, data: Dataset, trains: bool, inherited: Keys, held_back: Ints) -> "Seen":
        """Make the record of a run on `data`. `trains` says whether the run changes any weights."""
        trained = row_keys(data)[data.split == Split.TRAIN] if trains else inherited
        preprocessing = data.inputs.preprocessing if isinstance(data.inputs, TableInputs) else None
        digests = union(seen_digests(data), inherited)
        return cls(digests, union(trained, inherited), inherited, held_back, preprocessing)

    def has_trained_on(self, data: Dataset) -> Mask:
        """Return whether the weights have trained on each row of `data`, which is encoded as their own data was."""
        return _has_any(row_keys(data), self.trained)

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "Seen | None":
        """Read a stored record. An old run's does not say what the weights trained on, and gives None."""
        if "trained" not in arrays:
            return None
        text = arrays["preprocessing"].tobytes()
        preprocessing = Preprocessing.model_validate_json(text) if text else None
        return cls(arrays["digests"], arrays["trained"], arrays["inherited"], arrays["held_back"], preprocessing)

    @classmethod
    def stored_in(cls, folder: RunFolder) -> "Seen | None":
        return cls.from_arrays(folder.read_arrays(SEEN_FILE)) if (folder.path / SEEN_FILE).is_file() else None

    def write(self, folder: RunFolder) -> None:
        text = self.preprocessing.model_dump_json().encode() if self.preprocessing else b""
        folder.write_arrays(SEEN_FILE, vars(self) | {"preprocessing": np.frombuffer(text, np.uint8)})


def held_back_by(folder: RunFolder) -> Ints:
    """Return `held_back` from the run's record, or no rows if the run has no record."""
    seen = Seen.stored_in(folder)
    return seen.held_back if seen else np.empty(0, np.int64)


def pass_on(run: RunFolder, evaluation: RunFolder, digests: Keys) -> None:
    """Copy the run's record into the folder of a `ccl eval`, with these `digests` in place of the run's own."""
    record = run.read_arrays(SEEN_FILE) if (run.path / SEEN_FILE).is_file() else {}
    evaluation.write_arrays(SEEN_FILE, record | {"digests": digests})


def row_keys(data: Dataset) -> Keys:
    """Return each row's keys, as [rows, 1] for a table and [rows, 2] for images.

    A table's rows may be equal by chance, so a row's key is its digest plus the number of equal rows before it.
    """
    digests = _digests(data)
    if not isinstance(data.inputs, TableInputs):
        return digests
    equal_rows_before = pd.DataFrame(digests).groupby(0).cumcount().to_numpy(np.uint64)
    return digests + equal_rows_before[:, None]


def seen_digests(data: Dataset) -> Keys:
    """Return the sorted digests of the training and validation rows.

    A table's row counts only if it is unique, since the others recur by chance.
    """
    digests = _digests(data)
    is_seen = np.isin(data.split, [Split.TRAIN, Split.VAL])
    if isinstance(data.inputs, TableInputs):
        is_seen &= ~pd.DataFrame(digests).duplicated(keep=False).to_numpy()
    return union(digests[is_seen])


def is_among(seen: Keys, data: Dataset) -> Mask:
    """Return whether each row of `data` has a digest among `seen`."""
    return _has_any(_digests(data), seen)


def union(*keys: Keys) -> Keys:
    """Return the distinct `keys`, sorted. `np.union1d` builds a hash table, which takes many times their memory."""
    ordered = np.sort(np.concatenate(keys, axis=None))
    return np.delete(ordered, np.flatnonzero(ordered[1:] == ordered[:-1]))


def _has_any(keys: Keys, known: Keys) -> Mask:
    """Return whether any of each row's `keys` [rows, 1 or 2] is `known`."""
    return np.isin(keys, known).sum(axis=1) > 0


def _digests(data: Dataset) -> Keys:
    """Return each row's digests, as [rows, 1] for a table and [rows, 2] for images."""
    if isinstance(data.inputs, TableInputs):
        return pd.util.hash_pandas_object(pd.DataFrame(data.inputs.matrix), index=False).to_numpy()[:, None]
    return np.stack([keys_of(data.inputs.images), data.inputs.pixel_keys], axis=1)
