"""What each rank computes for test_ranks.py."""

import os
from dataclasses import replace
from pathlib import Path

import torch

from ccl_dist import ConditionalInfoNCE, Term
from ccl_dist.data.loader import embed
from ccl_dist.nn import distributed
from ccl_dist.runs.preparation import components_of
from ccl_dist.runs.replicas import start_runtime
from ccl_dist.training.startup import start
from tests.helpers import ROOT, config

CASES = {
    "ccl": [],
    "simclr": ["method=simclr", "views.blur=0.5"],
    "one-group": ["train.batches=one-group"],
    "supervised": ["method=supervised", "eval.label_fraction=0.5"],
    "tight": ["method=tight-ccl", "data.known_fraction=0.6"],
    "mmd": ["method=ccl-align", "data.known_fraction=0.6"],
    "sinkhorn": ["method=ccl-align", "loss.align=sinkhorn"],
    **{name: [f"loss.objective={name}"] for name in ("donsker-varadhan", "jensen-shannon", "wasserstein")},
    "entropy": ["method=cluster", "cluster.k=3", "cluster.start=0"],
    "kl": ["method=cluster", "cluster.k=3", "cluster.start=0", "cluster.regulariser=kl", "data.known_fraction=0.6"],
    "hide": ["method=hide", "data.known_fraction=0.6"],
    "adversarial": ["method=adversarial", "data.known_fraction=0.6"],
    "plug-in": ["method=custom", f"loss.terms.fscl.use={ROOT}/examples/fscl.py:FSCL"],
    **{name: [f"method={name}"] for name in ("byol", "vicreg", "fscl")},
    "distill": ["method=distill", "hide.strength=3"],
    "adapt": ["method=adapt", "model.encoder={folder}/dinov2", "model.train_blocks=1"],
    "continuous": ["data.sensitive=bright", "data.continuous=true", "loss.terms.ccl.bandwidth=1"],
    "norm groups": ["train.batch_size=64", "train.norm_rows=32"],  # whole on two ranks, and cut on three
    "groups of a single block": ["train.norm_rows=64", "method=byol"],
    "fewer groups than ranks": ["train.batch_size=8", "train.norm_rows=16"],
    "chunks with BatchNorm": ["train.batch_size=64", "train.chunk_size=8"],
    "checkpoints": ["model.encoder=test_efficientnet", "data.image_size=32", "train.activation_checkpoints=true"],
    "a term's BatchNorm": ["loss.terms.mine.use=tests.runs.rank_worker:OfOneGroup"],
    "random features": ["method=ccl-align", "loss.terms.alignment.exact_rows=0", "data.known_fraction=0.6"],
    "fewer rows than ranks": ["train.batch_size=2", "method=simclr"],
}
CHUNKED = ["model.encoder=test_convnext", "data.image_size=32"]
CHUNKS = {1: "null", 2: 6, 3: 4}
CUTS = {1: [0, 12], 2: [0, 3, 12], 3: [0, 3, 3, 12]}  # uneven, and one of three ranks is empty


class OfOneGroup(Term):
    """Its BatchNorm sees some of each rank's rows, and the ranks do not know how many."""

    def __init__(self, setup):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(setup.dim)

    def forward(self, step):
        chosen = step.send(step.host_groups[step.batch.local] == 0)
        return self.norm(step.own_features[0][chosen]).exp().sum() * step.ranks / 1000


def one_step(settings, runtime):
    """The raw gradients and running statistics of a real step, in float64."""
    components = components_of(settings)
    loader = start(components, runtime.device)[0]
    embedded = embed(components.networks.encoder.to(runtime.device), loader, components.sampler.epoch(0)[0], 7)
    components.objective.double()
    trainer = components.trainer(loader, runtime)
    batch = next(trainer.batches())
    logs = trainer.take_step(replace(batch, views=batch.views.double()), is_logged=True).logs
    return {
        "gradients": {
            name: weight.grad.cpu() for name, weight in components.objective.named_parameters() if weight.requires_grad
        },
        "buffers": {name: buffer.cpu() for name, buffer in components.objective.named_buffers()},
        "readings": logs,
        "embedded": torch.from_numpy(embedded),
    }


def loss_alone(device):
    """The public loss on uneven shards, before and after the last row, which is in group 1, is changed."""
    z = torch.randn(2, 12, 5, generator=torch.manual_seed(0), dtype=torch.float64).to(device).requires_grad_()
    ranks, rank = distributed.world_size(), distributed.rank()
    local, found = slice(*CUTS[ranks][rank : rank + 2]), {}
    for name, first_rows in (("same group", 1), ("other group", 0)):
        groups = torch.tensor([first_rows] * 3 + [0, 1] * 4 + [1], device=device)
        changed = z.detach().index_fill(1, torch.tensor([11], device=device), 1.0)
        before, after = (ConditionalInfoNCE()(*x[:, local], groups[local]) for x in (z, changed))
        found[name] = (before.item(), after.item())
    (gradient,) = torch.autograd.grad(before, z)
    compiled = torch.compile(ConditionalInfoNCE(), fullgraph=True, backend="aot_eager")
    losses = [(rank + 1) * loss(*z[:, local], groups[local]) for loss in (ConditionalInfoNCE(), compiled)]
    torch.testing.assert_close(*([loss, *torch.autograd.grad(loss, z)] for loss in losses))
    means = {"loss": distributed.all_sum(before) / ranks, "gradient": distributed.all_sum(gradient) / ranks}
    return found | {name: mean.cpu() for name, mean in means.items()}


class NeedsRows(torch.nn.Module):
    def forward(self, x):
        return x.reshape(len(x), -1)  # which, as in Swin, fails without rows


def half_precision_sum(device):
    """What the ranks send to one row, less the first's 256. In bfloat16, 256 + 1 is 256."""
    x = torch.zeros(1, device=device, dtype=torch.bfloat16, requires_grad=True)
    sent = 1 if distributed.rank() else 256
    (distributed.gather_rows(x, [1] * distributed.world_size()) * sent).sum().backward()
    return distributed.gather_rows(x.grad.float() - 256, [1] * distributed.world_size()).tolist()


def one_rank(folder, device, *arguments):
    """Take a step of every case. Rank 0 saves the results in `folder`, under the number of ranks."""
    arguments = [*arguments, f"train.device={device}", "train.precision=fp32"]
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    if device == "cuda" and int(os.environ["WORLD_SIZE"]) > torch.cuda.device_count():
        torch.distributed.init_process_group("gloo")  # NCCL refuses ranks that share a GPU
    with start_runtime(config(*arguments).train, Path(folder)) as runtime:
        ranks = distributed.world_size()
        cases = {name: [each.format(folder=folder) for each in changes] for name, changes in CASES.items()}
        results = {name: one_step(config(*arguments, *changes), runtime) for name, changes in cases.items()}
        results["chunks"] = one_step(config(*arguments, *CHUNKED, f"train.chunk_size={CHUNKS[ranks]}"), runtime)
        results["half"] = half_precision_sum(runtime.device)
        components = components_of(config(*arguments))
        loader = start(components, runtime.device)[0]
        results["one row"] = torch.from_numpy(embed(NeedsRows(), loader, components.sampler.epoch(0)[0][:8], 7))
        results["alone"] = loss_alone(runtime.device)
        if distributed.is_main():
            torch.save(results, f"{folder}/{ranks}")
        runtime.leave()
