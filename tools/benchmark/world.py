"""What one rank pays for the others, with 256 rows on each. The others are fake, so no time goes on the network."""

from collections import deque
from functools import partial

import numpy as np
import torch

from ccl_dist.data.loader import DataLoader
from ccl_dist.data.sampler import BatchSampler
from ccl_dist.methods.term import Step
from tools.benchmark.memory import added_bytes, fresh_processes
from tools.benchmark.ours import image_settings, trainer_of
from tools.benchmark.timing import Bench, Table, spread
from tools.fake_gpu import rank_among

METHODS = ("ccl", "ccl-align", "hide", "cluster")


def plan_of(real: BatchSampler, batch_size: int, steps: int = 1) -> BatchSampler:
    """Return a sampler with `steps` batches of this size in an epoch, in which the real sampler's rows repeat."""
    rows = np.resize(np.concatenate(real.epoch(0)), steps * batch_size)
    return BatchSampler(rows, rows, batch_size, seed=0, rank_shares=real.rank_shares)


def plan_and_views(loader: DataLoader, plan: BatchSampler, ranks: int) -> None:
    with rank_among(ranks):
        deque(loader.batches(plan, 0, plan.steps_per_epoch), maxlen=0)


def host_times(bench: Bench, rows: int) -> list[list[str]]:
    """Time the host's part of a step's plan and views, which is all that they cost with images of 8 px."""
    steps = bench.size(20, 1)  # as in an epoch of ImageNet at 256 ranks
    settings = [*image_settings(bench, rows, 8), "model.depth=1", "data.loader=memmap"]
    with trainer_of("images", settings) as trainer:
        plans = {ranks: plan_of(trainer.sampler, ranks * rows, steps) for ranks in (8, 256)}
    contenders = {f"{ranks}": partial(plan_and_views, trainer.loader, plan, ranks) for ranks, plan in plans.items()}
    few, many = bench.interleaved(contenders).values()
    return [
        ["a step's plan and views, 8 ranks, ms", spread(1000 * few / steps, ".1f")],
        ["the same, 256 ranks, ms", spread(1000 * many / steps, ".1f")],
        ["ratio", spread(many / few, ".2f")],
    ]


def bytes_of_terms(settings: list[str], rows: int) -> int:
    """Return the memory that the terms of the method's last phase add, forward and backward, to their inputs."""
    with trainer_of("images", settings) as trainer:
        objective = trainer.objective
        device = trainer.device
    with rank_among(256):
        batch = next(trainer.loader.batches(plan_of(trainer.sampler, 256 * rows - 1), 0, 1))  # uneven, as most are
        features = torch.randn(2, rows, objective.encoder.dim, device=device, requires_grad=True)
        projections = objective.projector and objective.projector(features.flatten(0, 1)).unflatten(0, (2, rows))
        step = Step(batch, features, projections, objective.groups[batch.rows], {}, objective.phases)
        last_phase = objective.phases.schedule[-1][1]
        terms = [term for name, term in objective.terms.items() if objective.weights[name].get(last_phase)]
        return added_bytes(lambda: sum(term(step) for term in terms).backward(), device.type)


def run(bench: Bench) -> Table:
    rows = bench.size(256, 4)
    settings = [*image_settings(bench, rows, 32), "data.loader=memmap", f"model.encoder=resnet{bench.size(50, 18)}"]
    methods = METHODS[-1:] if bench.smoke else METHODS
    memory = []
    with fresh_processes() as fresh:
        for method in methods:
            of_method = [*settings, f"method={method}", f"train.batch_size={256 * rows}"]
            peak = fresh.submit(bytes_of_terms, of_method, rows).result()
            memory.append([f"the terms of {method}, MB", f"{peak / 1e6:,.0f}"])
    return ["on one rank", ""], [*host_times(bench, rows), *memory]
