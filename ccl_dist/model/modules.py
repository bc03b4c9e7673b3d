"""A model as torch modules."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F


class WholeModel(nn.Module):
    """Inputs as `Model.prepare` gives them -> `embedding` [n, dim], and a tensor [n] for each of the answers."""

    def __init__(self, stages: Sequence[nn.Module]) -> None:
        super().__init__()
        self.embed, self.decide = nn.Sequential(*stages[:-1]), stages[-1]

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        embedding = self.embed(x)
        return {"embedding": embedding} | self.decide(embedding)


class Resize(nn.Module):
    """[n, 3, side, side] -> [n, 3, size, size]. As two products, because runtimes each antialias in their own way."""

    def __init__(self, side: int, size: int) -> None:
        super().__init__()
        self.size = size
        lines = torch.eye(side)[None, None]
        self.weights = _constant(F.interpolate(lines, (size, side), mode="bilinear", antialias=True)[0, 0])

    def forward(self, images: Tensor) -> Tensor:
        if images.ndim != 4 or not images.is_floating_point() or images.shape[-1] not in self.weights.shape:
            side = self.weights.shape[1]
            raise ValueError(f"The images must be floats [n, 3, {side}, {side}] in [0, 1], as `prepare` gives them.")
        return images if images.shape[-1] == self.size else self.weights @ images @ self.weights.T


class Formula(nn.Module):
    """A dataclass of arrays that can be called. Here its arrays are parameters, and the same code takes tensors."""

    def __init__(self, formula: Any) -> None:
        super().__init__()
        self.arrays = nn.ParameterList()
        self._formula = _mapped(formula, np.ndarray, self._keep)

    def forward(self, x: Tensor) -> Any:
        return _mapped(self._formula, _Slot, lambda slot: self.arrays[slot.position])(x)

    def _keep(self, array: np.ndarray) -> "_Slot":
        self.arrays.append(_constant(array))
        return _Slot(len(self.arrays) - 1)


@dataclass(frozen=True)
class _Slot:
    position: int


def _mapped(value: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    """`value`, with `function` applied to everything of this `kind` in it."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, dict):
        return {key: _mapped(item, kind, function) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_mapped(item, kind, function) for item in value]
    return value.__class__(**_mapped(vars(value), kind, function)) if hasattr(value, "__dataclass_fields__") else value


def _constant(values: Any) -> nn.Parameter:
    return nn.Parameter(torch.asarray(values, dtype=torch.float32, copy=True).contiguous(), requires_grad=False)
