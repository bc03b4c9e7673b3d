"""Array types, and the few operations that let one formula serve numpy, torch and, through torch, ONNX."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.lib.format import open_memmap
from numpy.typing import NDArray

from ccl_dist.core.errors import UserError

Floats = NDArray[np.float64]
Matrix = NDArray[np.float32]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
Keys = NDArray[np.uint64]
"""An array of hashes, each of which stands for a row, a file or an image."""
Arrays = dict[str, NDArray[Any]]
Array = Any
"""Either a numpy array or a torch tensor."""

ROWS_AT_A_TIME = 8192
FULL_DEPTH = 16
"""The most bits that a channel of an image can have."""


class Rows(Protocol):
    """A matrix of which only the rows that are asked for need to be in memory. A plain array is such a matrix too."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: Ints, /) -> Matrix: ...


@dataclass(frozen=True)
class Computed:
    """A matrix of `count` rows, which are computed when they are asked for."""

    count: int
    compute: Callable[[Ints], Matrix]

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, rows: Ints, /) -> Matrix:
        """Compute these rows. Many are taken in parts, so that the intermediate results stay small."""
        return by_parts(self.compute, rows)


def namespace(x: Array) -> Any:
    """Return the module that made `x`, numpy or torch.

    torch accepts numpy's spellings, such as `axis` and `keepdims`, in all the calls that the shared formulas make.
    """
    return np if isinstance(x, np.ndarray) else sys.modules["torch"]


def softmax(logits: Array) -> Array:
    """Return the softmax of each row of logits [n, classes]. For a numpy array the result is float64."""
    if not isinstance(logits, np.ndarray):
        return logits.softmax(dim=1)
    odds = np.exp(logits - logits.max(axis=1, keepdims=True), dtype=float)
    return odds / odds.sum(axis=1, keepdims=True)


def unit(x: Array) -> Array:
    """Scale each row of x [n, d] to length 1."""
    return x / namespace(x).linalg.norm(x, axis=1, keepdims=True).clip(min=1e-12)


def kth_largest(x: Array, k: int) -> Array:
    """Return the k-th largest value in each row of x [n, m], as [n, 1]."""
    return np.partition(x, -k)[:, -k, None] if isinstance(x, np.ndarray) else x.topk(k).values[:, -1:]


def in_parts(x: Matrix, size: int = ROWS_AT_A_TIME) -> Iterator[Matrix]:
    """Yield `x` in consecutive parts of at most `size` rows."""
    return (x[start : start + size] for start in range(0, len(x), size))


def by_parts(function: Callable[[Array], Array], x: Array, size: int = ROWS_AT_A_TIME) -> Array:
    """Compute `function(x)` in parts of `size` rows, so that no wide hidden layer is held for all rows at once.

    `function` must treat each row of x [n, ...] on its own. A tensor is passed whole, since one that is being traced
    for an export has no fixed length to cut by.
    """
    is_long = isinstance(x, np.ndarray) and len(x) > size
    return np.concatenate([function(part) for part in in_parts(x, size)]) if is_long else function(x)


def prefixed(prefix: str, arrays: Arrays) -> Arrays:
    """Put `prefix` before the name of each array."""
    return {prefix + name: array for name, array in arrays.items()}


def below(prefix: str, arrays: Arrays) -> Arrays:
    """Return the arrays whose names start with `prefix`, with that prefix removed. It undoes `prefixed`."""
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


def open_array(path: Path) -> NDArray[Any]:
    try:
        return open_memmap(path, mode="r")  # it cannot hold objects, so nothing is unpickled
    except (OSError, ValueError) as error:
        raise UserError(
            f"{path} is no .npy file of numbers ({error}). Use numpy.save, or `ccl embed --out NAME.npy`.",
            code="not-an-array",
        ) from error
