"""Which rows a model has learnt from, so that another dataset never tests it on one of them."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ccl_dist.core.arrays import Ints
from ccl_dist.tables.dataset import Dataset, TableInputs
from ccl_dist.tables.splits import Split

SEEN_FILE = "seen.safetensors"
Digests = NDArray[np.uint64]


def seen_digests(data: Dataset) -> Digests:
    """Those of the training and validation rows. A table's row counts only if it is unique: others recur by chance."""
    digests = _digests(data)
    is_seen = np.isin(data.split, [Split.TRAIN, Split.VAL])
    if isinstance(data.inputs, TableInputs):
        is_seen &= ~pd.Series(digests).duplicated(keep=False).to_numpy()
    return np.unique(digests[is_seen])


def rows_among(seen: Digests, data: Dataset) -> Ints:
    """The rows of `data` with one of these digests, by their place in its source."""
    return data.source_rows[np.isin(_digests(data), seen)]


def _digests(data: Dataset) -> Digests:
    """[rows]: equal for rows with the same image file, or the same inputs."""
    if isinstance(data.inputs, TableInputs):
        return pd.util.hash_pandas_object(pd.DataFrame(data.inputs.matrix), index=False).to_numpy()
    return np.array([int(digest[:16], 16) for digest in data.inputs.images.digests], np.uint64)
