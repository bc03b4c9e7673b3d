"""What people write without this package, with the best of its ordinary settings."""

import copy
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from lightly.data import LightlyDataset
from lightly.loss import NTXentLoss
from lightly.transforms import SimCLRTransform
from torch import nn
from torch.utils.data import DataLoader

from ccl_dist.core.machine import usable_cores
from ccl_dist.training.loop import Trainer


def lightly_loader(folder: Path, size: int, batch_size: int, blur: float, device: str = "cpu") -> DataLoader:
    transform = SimCLRTransform(size, gaussian_blur=blur, normalize=None)
    dataset = LightlyDataset(str(folder), transform=transform)
    workers = {"num_workers": usable_cores(), "persistent_workers": True, "pin_memory": device == "cuda"}
    return DataLoader(dataset, batch_size, shuffle=True, **workers)


def lightly_script(like: Trainer, loader: Iterable) -> tuple[Callable[[], None], nn.Module]:
    """Return a function that trains SimCLR for one epoch, and the encoder that it trains.

    It has the model, precision and memory layout of `like`, and a fused optimiser.
    """
    model = copy.deepcopy(nn.Sequential(like.objective.encoder, like.objective.projector))
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
    criterion = NTXentLoss(0.25)

    def epoch() -> None:
        for views, _, _ in loader:
            with like.autocast():
                z = model(torch.cat([view.to(like.device, non_blocking=True) for view in views]))
                loss = criterion(*z.chunk(2))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    return epoch, model[0]
