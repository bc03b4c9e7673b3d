"""An epoch on Adult with the paper's recipe, beside a plain PyTorch loop with a DataLoader and a masked loss."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from ccl_dist.training.loop import Trainer
from tools import synthetic
from tools.benchmark.bare import bare_encoder
from tools.benchmark.ours import take_steps, trainer_of
from tools.benchmark.timing import Bench, Table


def masked_loss(z: Tensor, groups: Tensor) -> Tensor:
    """Return CCL's loss for views z [2n, d] and groups [n], by masking a dense matrix of logits."""
    z = F.normalize(z)
    groups = groups.repeat(2)
    excluded = (groups[:, None] != groups).fill_diagonal_(True)
    logits = (z @ z.T / 0.25).masked_fill(excluded, -torch.inf)
    return F.cross_entropy(logits, torch.arange(len(z)).roll(len(z) // 2))


def plain_loop(like: Trainer) -> tuple[Callable[[], None], int]:
    """Return a function that trains for one epoch, and that epoch's rows. Worker processes would only slow it down."""
    plan = like.sampler.epoch(0)
    groups = torch.cat([torch.from_numpy(like.objective.groups[rows]) for rows in plan])
    inputs = torch.cat(list(like.loader.reader.batches(plan)))
    loader = DataLoader(TensorDataset(inputs, groups), batch_size=256, shuffle=True)
    model = copy.deepcopy(nn.Sequential(like.objective.encoder, like.objective.projector))
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, weight_decay=0.01, fused=True)

    def epoch() -> None:
        for x, group in loader:
            views = x.repeat(2, 1)
            loss = masked_loss(model(views + 0.25 * torch.randn_like(views)), group)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    return epoch, len(groups)


def run(bench: Bench) -> Table:
    preset = "adult"
    settings = ["train.device=cpu"]
    if bench.smoke:
        path = bench.scratch / "people.csv"
        synthetic.people(400).to_csv(path, index=False)
        preset = "table"
        settings += [f"data.path={path}", "data.sensitive=sex"]
    with trainer_of(preset, settings) as trainer:
        plain, rows = plain_loop(trainer)
        steps = trainer.sampler.steps_per_epoch
        contenders = {
            "plain PyTorch": plain,
            "ours": lambda: take_steps(trainer, steps),
            "the bare encoder": bare_encoder(trainer, steps),
        }
        return bench.race(contenders, rows, "rows")
