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
    z, groups = F.normalize(z), groups.repeat(2)
    excluded = (groups[:, None] != groups).fill_diagonal_(True)
    logits = (z @ z.T / 0.25).masked_fill(excluded, -torch.inf)
    return F.cross_entropy(logits, torch.arange(len(z)).roll(len(z) // 2))


def plain_loop(like: Trainer) -> tuple[Callable[[], None], int]:
    """An epoch, and its rows. Worker processes only slow such a loop down."""
    plan = like.sampler.epoch(0)
    groups = torch.cat([torch.from_numpy(like.objective.groups[rows]) for rows in plan])
    loader = DataLoader(TensorDataset(torch.cat(list(like.loader.reader.batches(plan))), groups), 256, shuffle=True)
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
    preset, settings = "adult", ["train.device=cpu"]
    if bench.smoke:
        synthetic.people(400).to_csv(path := bench.scratch / "people.csv", index=False)
        preset, settings = "table", [*settings, f"data.path={path}", "data.sensitive=sex"]
    with trainer_of(preset, settings) as trainer:
        (plain, rows), steps = plain_loop(trainer), trainer.sampler.steps_per_epoch
        contenders = {
            "plain PyTorch": plain,
            "ours": lambda: take_steps(trainer, steps),
            "the bare encoder": bare_encoder(trainer, steps),
        }
        return bench.race(contenders, rows, "rows")
