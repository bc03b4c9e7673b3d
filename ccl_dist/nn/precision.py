"""Sums and losses are taken in float32 at least, whatever the networks compute in."""

import torch
from torch import Tensor


def full_type(x: Tensor) -> torch.dtype:
    """Return float64 for a tensor of that type, and float32 for any other."""
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def full_precision(x: Tensor) -> Tensor:
    return x.to(full_type(x))
