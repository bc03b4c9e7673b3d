"""Linear layers with ReLU between them, as plain arrays: they need no torch, and are stored without a pickle."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Matrix = NDArray[np.float32]

ROWS_AT_A_TIME = 8192


@dataclass(frozen=True)
class Layers:
    weights: tuple[Matrix, ...]
    """Each [in, out]. With none, the input passes through."""
    biases: tuple[Matrix, ...]

    def __call__(self, x: Matrix) -> Matrix:
        for i, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            x = (np.maximum(x, 0) if i else x) @ weight + bias
        return x

    def to_arrays(self, **others: Matrix) -> dict[str, Matrix]:
        """Ready for safetensors, with the `others` of the head that owns these layers."""
        for i, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            others |= {f"weight{i}": weight, f"bias{i}": bias}
        return {name: np.ascontiguousarray(array, np.float32) for name, array in others.items()}

    @classmethod
    def from_arrays(cls, arrays: dict[str, Matrix]) -> "Layers":
        layers = range(sum(name.startswith("bias") for name in arrays))
        return cls(*(tuple(arrays[f"{kind}{i}"] for i in layers) for kind in ("weight", "bias")))


def in_parts(x: Matrix) -> Iterator[Matrix]:
    """So that a wide hidden layer is never held for all rows."""
    return (x[start : start + ROWS_AT_A_TIME] for start in range(0, len(x), ROWS_AT_A_TIME))


def softmax(logits: NDArray[np.float64]) -> NDArray[np.float64]:
    """Over the rows of [n, classes]. Importing scipy's would slow the start of `ccl audit`."""
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    return odds / odds.sum(axis=1, keepdims=True)
