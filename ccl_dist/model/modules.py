"""The torch modules that `Model.to_torch` is made of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F


class WholeModel(nn.Module):
    """All of a model's stages. It returns `embedding` [n, dim] and a tensor [n] for each answer, in a dict."""

    def __init__(self, stages: Sequence[nn.Module]) -> None:
        super().__init__()
        self.embed = nn.Sequential(*stages[:-1])
        self.decide = stages[-1]

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        """Apply the model to x, as `Model.prepare` gives it: [n, features] or [n, 3, side, side]."""
        embedding = self.embed(x)
        return {"embedding": embedding} | self.decide(embedding)


class Resize(nn.Module):
    """Resizes images [n, 3, side, side] to [n, 3, size, size]. Images that have that size already pass unchanged.

    It does so by two matrix products, because ONNX runtimes each antialias in their own way.
    """

    def __init__(self, side: int, size: int) -> None:
        super().__init__()
        self.size = size
        # Resizing is linear, so resizing the identity along one axis gives its matrix [size, side].
        identity = torch.eye(side)[None, None]
        self.weights = _constant(F.interpolate(identity, (size, side), mode="bilinear", antialias=True)[0, 0])

    def forward(self, images: Tensor) -> Tensor:
        size, side = self.weights.shape
        if images.ndim != 4 or not images.is_floating_point() or images.shape[-1] not in (size, side):
            raise ValueError(f"The images must be floats [n, 3, {side}, {side}] in [0, 1], as `prepare` gives them.")
        return images if images.shape[-1] == self.size else self.weights @ images @ self.weights.T


class Formula(nn.Module):
    """Makes a module of a callable dataclass of numpy arrays, whose code works on tensors too.

    The arrays become parameters, so that they move with the module. Each call puts them back into the dataclass.
    """

    def __init__(self, formula: Any) -> None:
        super().__init__()
        self.arrays = nn.ParameterList()
        self._formula = _mapped(formula, np.ndarray, self._keep)

    def forward(self, x: Tensor) -> Any:
        formula = _mapped(self._formula, _Slot, lambda slot: self.arrays[slot.position])
        return formula(x)

    def _keep(self, array: np.ndarray) -> "_Slot":
        """Store the array as a parameter, and return the slot that stands for it."""
        self.arrays.append(_constant(array))
        return _Slot(len(self.arrays) - 1)


@dataclass(frozen=True)
class _Slot:
    """Stands in a formula for the array at this position of `Formula.arrays`."""

    position: int


def _mapped(value: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    """Copy `value`, with `function` applied to everything of this `kind` in its dicts, lists and dataclasses."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, dict):
        return {key: _mapped(item, kind, function) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_mapped(item, kind, function) for item in value]
    if hasattr(value, "__dataclass_fields__"):
        return value.__class__(**_mapped(vars(value), kind, function))
    return value


def _constant(values: Any) -> nn.Parameter:
    return nn.Parameter(torch.asarray(values, dtype=torch.float32, copy=True).contiguous(), requires_grad=False)
