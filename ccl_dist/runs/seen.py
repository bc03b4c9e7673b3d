"""Which rows a model has learnt from, so that it is never tested on one of them. A run keeps that in its folder.

Here a row's digest is a 64-bit hash of its image's content, or of its encoded inputs in a table. Equal rows share a
digest. A row's key is its digest too, except that a table's equal rows get different keys: see `row_keys`.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ccl_dist.core.arrays import Arrays, Ints, Keys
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
        digests = np.union1d(seen_digests(data), inherited)
        return cls(digests, np.union1d(trained, inherited), inherited, held_back, preprocessing)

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
    """Return a key for each row, [rows]. An image's key stands for its content.

    A table's rows may be equal by chance, so a row's key is its digest plus the number of equal rows before it.
    """
    digests = _digests(data)
    if not isinstance(data.inputs, TableInputs):
        return digests
    equal_rows_before = pd.Series(digests).groupby(digests).cumcount().to_numpy(np.uint64)
    return digests + equal_rows_before


def seen_digests(data: Dataset) -> Keys:
    """Return the sorted digests of the training and validation rows.

    A table's row counts only if it is unique, since the others recur by chance.
    """
    digests = _digests(data)
    is_seen = np.isin(data.split, [Split.TRAIN, Split.VAL])
    if isinstance(data.inputs, TableInputs):
        is_seen &= ~pd.Series(digests).duplicated(keep=False).to_numpy()
    return np.unique(digests[is_seen])


def rows_among(seen: Keys, data: Dataset) -> Ints:
    """Return the rows of `data` whose digests are among `seen`, by their place in its source."""
    return data.source_rows[np.isin(_digests(data), seen)]


def _digests(data: Dataset) -> Keys:
    """Return a hash for each row, [rows], which is equal for rows with the same image file or the same inputs."""
    if isinstance(data.inputs, TableInputs):
        return pd.util.hash_pandas_object(pd.DataFrame(data.inputs.matrix), index=False).to_numpy()
    return keys_of(data.inputs.images)
