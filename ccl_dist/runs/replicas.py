"""The runtime of a run on any number of ranks: its device, its threads, and how its model is replicated."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import psutil
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ccl_dist.core.config import TrainConfig
from ccl_dist.core.errors import UserError
from ccl_dist.core.machine import thread_limit
from ccl_dist.nn import distributed
from ccl_dist.nn.weights import frozen
from ccl_dist.runs.ranks import default_threads, joined, keep_freed_memory, leave, local_gpu
from ccl_dist.training.components import Components
from ccl_dist.training.runtime import Runtime, uses_cuda


@contextmanager
def start_runtime(train: TrainConfig, run_folder: Path) -> Iterator[Runtime]:
    """Join the other ranks, if there are any, and yield this rank's runtime, with its device and threads set.

    Ranks that srun started meet through a file in the parent of `run_folder`.
    """
    use_cuda = uses_cuda(train)
    keep_freed_memory()
    with joined(run_folder.parent, use_cuda, train.timeout, train.threads) as ranks:
        refuse_lost_ranks(ranks)
        device = local_gpu() if use_cuda else torch.device("cpu")
        if use_cuda:
            torch.cuda.set_device(device)
        threads = train.threads or default_threads()
        torch.set_num_threads(threads)
        torch.backends.cudnn.benchmark = True
        with thread_limit(threads):
            yield Runtime(device, partial(_replicate, device), leave)


def refuse_empty_ranks(components: Components) -> None:
    """Refuse a batch so small that a rank gets no rows, if the encoder cannot take an empty batch, as many cannot."""
    smallest = components.sampler.smallest_batch
    # `busy_ranks` is the most ranks that get any rows, given how BatchNorm wants a batch divided.
    if not components.objective or components.objective.norm.busy_ranks(smallest) >= distributed.world_size():
        return
    try:
        with frozen(components.networks.live):
            components.networks.live(torch.zeros(0, *components.networks.input_shape))
    except (RuntimeError, ValueError, ZeroDivisionError) as error:
        raise UserError(
            f"A batch of {smallest} row(s) leaves a rank without any, and this encoder cannot take an empty batch. "
            "Raise train.batch_size, use fewer ranks, or set train.batches=mixed.",
            code="empty-rank",
        ) from error


def _replicate(device: torch.device, module: nn.Module) -> nn.Module:
    """Wrap a module that lies on `device`, so that its gradients are averaged over the ranks."""
    if distributed.world_size() == 1:
        return module
    # DDP waits for the gradient of every weight, unless it looks for unused ones at each step. Our terms leave
    # none unused, but a user's plug-in may.
    # It needs no `device_ids`, which would only make it move the batch, and that is on the device already.
    replica = DistributedDataParallel(
        module, find_unused_parameters=getattr(module, "has_plugins", False), gradient_as_bucket_view=True
    )
    if distributed.world_size() > 2 and device.type == "cpu":
        replica.register_comm_hook(state=None, hook=distributed.mean_in_rank_order)
    return replica


def refuse_lost_ranks(started: int) -> None:
    """Refuse a job that has another number of ranks than were `started`, or than the user asked accelerate for."""
    if distributed.world_size() != started:
        raise UserError(
            f"{started} processes were started, and {distributed.world_size()} joined. See launch/.", code="rank-count"
        )
    if started > 1 or "ACCELERATE_USE_CPU" not in os.environ:  # `accelerate launch` sets that variable
        return
    # Without a multi-process config, `accelerate launch --num_processes 2` quietly starts one.
    command = " ".join(psutil.Process(os.getppid()).cmdline())
    asked = re.search(r"accelerate\S* (?:launch )?.*--num[_-]processes[ =](\d+)", command)
    if asked and int(asked[1]) > 1:
        raise UserError(
            f"accelerate was asked for {asked[1]} processes and started one. Add --config_file launch/cpu.yaml or "
            "launch/multi_gpu.yaml, or add --multi_gpu, which works on CPUs too.",
            code="rank-count",
        )
