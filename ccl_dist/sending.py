"""Arrays on their way from the host to the training device."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def send(values: NDArray[Any] | Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Copy without waiting for the device. From memory that is not pinned, CUDA may wait even so."""
    on_host = torch.as_tensor(values, dtype=dtype)
    return (on_host.pin_memory() if device.type == "cuda" else on_host).to(device, non_blocking=True)
