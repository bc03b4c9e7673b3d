"""The step of a plain PyTorch loop: the same network and optimiser as ours, a dense loss, and no views."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F

from ccl_dist.methods.noncontrastive import Byol
from ccl_dist.training.loop import Trainer
from ccl_dist.training.optimizers import build_optimizer
from tools.fake_gpu.device import GPU


def plain_step(like: Trainer, rows: int, input_shape: tuple[int, ...]) -> Callable[[], None]:
    """Return a function that takes one step on a rank with so many `rows`, with the network and settings of `like`.

    It has torch's SyncBatchNorm where our statistics span the ranks.
    """
    objective = like.objective
    byol = next((term for term in objective.terms.values() if isinstance(term, Byol)), None)
    parts = {"student": objective.network()}
    if byol:
        parts |= {"predictor": byol.predictor, "teacher": byol.teacher}
    model = deepcopy(nn.ModuleDict(parts))
    if dist.get_world_size() > 1 and not objective.norm.rows:
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    optimizer = build_optimizer(model, like.settings)
    scaler = torch.amp.GradScaler(GPU.type, enabled=like.precision == "fp16")
    x = torch.empty(objective.n_views * rows, *input_shape, device=GPU)

    def step() -> None:
        optimizer.zero_grad()
        with _as_on_cuda(), like.autocast():
            z = model["student"](x)
            if byol:
                with torch.no_grad():
                    targets = model["teacher"](x).roll(rows, 0)
                loss = -F.cosine_similarity(model["predictor"](z), targets).mean()
            elif objective.n_views == 2:
                loss = _nt_xent(z)
            else:
                loss = F.mse_loss(z.float(), torch.empty_like(z).float())
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        if byol:
            with torch.no_grad():
                torch._foreach_lerp_(list(model["teacher"].parameters()), list(model["student"].parameters()), 0.01)

    return step


def _nt_xent(z: Tensor) -> Tensor:
    """Return SimCLR's loss over this rank's views z [2n, d], as one would first write it."""
    u = F.normalize(z.float())
    logits = (u @ u.T / 0.25).fill_diagonal_(-torch.inf)
    return F.cross_entropy(logits, torch.arange(len(z), device=z.device).roll(len(z) // 2))


@contextmanager
def _as_on_cuda() -> Iterator[None]:
    """Name the meta device as the private backend, which is the only device besides a GPU that SyncBatchNorm takes."""
    with patch("torch._C._get_privateuse1_backend_name", lambda: GPU.type):
        yield
