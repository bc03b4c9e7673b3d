"""The process group of a run that a launcher started, and the settings of a process that is all our own."""

import ctypes
import os
import platform
import re
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import partial
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.state import AcceleratorState
from threadpoolctl import threadpool_limits
from torch import nn

from ccl_dist.core.config import TrainConfig
from ccl_dist.core.console import log
from ccl_dist.core.errors import RunError, UserError
from ccl_dist.core.machine import usable_cores
from ccl_dist.nn import distributed
from ccl_dist.nn.weights import frozen
from ccl_dist.training.components import Components
from ccl_dist.training.runtime import Runtime, uses_cuda


@contextmanager
def start_runtime(train: TrainConfig, run_folder: Path) -> Iterator[Runtime]:
    """Join the other ranks, if there are any, and leave them again at the end."""
    use_cuda = uses_cuda(train)
    rendezvous = adopt_srun_ranks(run_folder) if is_srun_task() else "env://"
    ranks, threads = int(os.environ.get("WORLD_SIZE", 1)), train.threads or default_threads()
    end_with_launcher()
    keep_freed_memory()
    try:
        if ranks > 1 and not dist.is_initialized():
            os.environ.setdefault("OMP_NUM_THREADS", str(threads))  # or accelerate picks its own
            _join(rendezvous, ranks, use_cuda, train.timeout)
        ddp = DistributedDataParallelKwargs(gradient_as_bucket_view=True)
        accelerator = Accelerator(cpu=not use_cuda, mixed_precision="no", kwargs_handlers=[ddp])  # the loop autocasts
        if accelerator.num_processes != ranks:
            raise UserError(f"{ranks} processes were started, and {accelerator.num_processes} joined. See launch/.")
        refuse_lost_ranks(ranks)
        log.disabled = not distributed.is_main()
        torch.set_num_threads(threads)
        torch.backends.cudnn.benchmark = True
        with threadpool_limits(threads):
            yield Runtime(
                accelerator.device if use_cuda else torch.device("cpu"), partial(_replicate, accelerator), _leave_group
            )
    except RuntimeError as error:
        if ranks > 1 and (isinstance(error, dist.DistNetworkError | dist.DistStoreError) or _is_lost_peer(error)):
            raise RunError(
                f"Rank {os.environ['RANK']} lost another rank, which died or was stuck for train.timeout="
                f"{train.timeout:g} seconds. The same command resumes from the last checkpoint. ({str(error)[:300]})"
            ) from error
        raise
    finally:
        log.disabled = False
        AcceleratorState._reset_state(reset_partial_state=True)  # or the next run inherits this device


def refuse_empty_ranks(components: Components) -> None:
    """A batch smaller than the world leaves a rank without rows, which many networks cannot take."""
    smallest = components.sampler.smallest_batch
    if not components.objective or smallest >= distributed.world_size():
        return
    try:
        with frozen(components.networks.live):
            components.networks.live(torch.zeros(0, *components.networks.input_shape))
    except (RuntimeError, ValueError, ZeroDivisionError) as error:
        raise UserError(
            f"A batch of {smallest} row(s) leaves a rank without any, and this encoder cannot take an empty batch. "
            "Raise train.batch_size, use fewer ranks, or set train.batches=mixed."
        ) from error


def _replicate(accelerator: Accelerator, module: nn.Module) -> nn.Module:
    # DDP waits for the gradient of every weight, unless it looks for unused ones at each step. Ours leave none.
    accelerator.ddp_handler.find_unused_parameters = getattr(module, "has_plugins", False)
    replica = accelerator.prepare_model(module)
    if distributed.world_size() > 2 and accelerator.device.type == "cpu":
        replica.register_comm_hook(None, distributed.mean_in_rank_order)
    return replica


def _join(rendezvous: str, ranks: int, use_cuda: bool, timeout: float) -> None:
    if use_cuda:
        # A task that SLURM bound to its own GPU sees just that one.
        visible, local = torch.cuda.device_count(), int(os.environ.get("LOCAL_RANK", 0))
        if local >= visible and not (visible == 1 and rendezvous != "env://"):
            raise UserError(f"More processes than the {visible} GPU(s) on this node. Lower --num_processes.")
        torch.cuda.set_device(local % visible)
    wait = timedelta(seconds=timeout)
    with _new_threads_wait_their_turn() if sys.platform == "linux" and not use_cuda else nullcontext():
        dist.init_process_group("nccl" if use_cuda else "gloo", rendezvous, wait, ranks, int(os.environ["RANK"]))


@contextmanager
def _new_threads_wait_their_turn() -> Iterator[None]:
    """Threads that are started here never preempt another when they wake.

    With every core busy, gloo's network thread would preempt the sender, and then spin on the lock that the sender
    holds until its time slice ends. A small collective then takes 3 ms instead of 0.8.
    """
    policy, priority = os.sched_getscheduler(0), os.sched_getparam(0)
    with suppress(OSError):  # some sandboxes forbid it
        os.sched_setscheduler(0, os.SCHED_BATCH, priority)
    try:
        yield
    finally:
        with suppress(OSError):
            os.sched_setscheduler(0, policy, priority)


def _is_lost_peer(error: RuntimeError) -> bool:
    """NCCL's other errors are about its set-up, and speak for themselves. On a timeout it aborts the process."""
    return bool(re.search("gloo|ncclRemoteError", str(error)))


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, and every step then pays page faults for its activations."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(mmap_max, 0)
        ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)


def is_srun_task() -> bool:
    """Whether srun started this process as one of several, with no launcher in between. Under `--pty` it is alone."""
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and not {"RANK", "SLURM_PTY_PORT"} & os.environ.keys()


def adopt_srun_ranks(run_folder: Path) -> str:
    """Make srun's tasks ranks, and return where they meet.

    They meet in a file beside the run folder. That needs no port, so jobs on one node cannot clash.
    """
    env = os.environ
    per_node = re.findall(r"(\d+)(?:\(x(\d+)\))?", env["SLURM_STEP_TASKS_PER_NODE"])  # as in 4(x2),3
    tasks = [count for count, repeats in per_node for _ in range(int(repeats or 1))]
    env.update(
        RANK=env["SLURM_PROCID"],
        WORLD_SIZE=env["SLURM_STEP_NUM_TASKS"],
        LOCAL_RANK=env["SLURM_LOCALID"],
        LOCAL_WORLD_SIZE=tasks[int(env["SLURM_NODEID"])],
    )
    env["ACCELERATE_BYPASS_DEVICE_MAP"] = "true"  # or DDP is given the local rank, a GPU that a bound task lacks
    env.setdefault("MASTER_ADDR", "unused")  # accelerate insists on one, even for a group that exists
    run_folder.parent.mkdir(parents=True, exist_ok=True)
    attempt = "-".join(env.get(f"SLURM_{key}", "0") for key in ("JOB_ID", "RESTART_COUNT", "STEP_ID"))
    return f"file://{run_folder.parent / f'.rendezvous-{attempt}'}"


def refuse_lost_ranks(world_size: int) -> None:
    """Without a multi-process config, `accelerate launch --num_processes 2` quietly starts one."""
    if world_size > 1 or "ACCELERATE_USE_CPU" not in os.environ:
        return
    command = " ".join(psutil.Process(os.getppid()).cmdline())
    asked = re.search(r"accelerate\S* (?:launch )?.*--num[_-]processes[ =](\d+)", command)
    if asked and int(asked[1]) > 1:
        raise UserError(
            f"accelerate was asked for {asked[1]} processes and started one. Add --config_file launch/cpu.yaml or "
            "launch/multi_gpu.yaml, or add --multi_gpu, which works on CPUs too."
        )


def default_threads() -> int:
    """This process's share of the cores."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdecimal() and not (asked == "1" and _has_launcher()):  # launchers set 1 when nobody asked
        return max(1, int(asked))
    cores = usable_cores()
    if "SLURM_CPUS_PER_TASK" in os.environ and not _has_launcher():
        return min(cores, int(os.environ["SLURM_CPUS_PER_TASK"]))
    physical = psutil.cpu_count(logical=False) or cores
    return max(1, min(cores, physical) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def end_with_launcher() -> None:
    """A killed launcher leaves its ranks running unseen, holding their GPUs and the run folder."""
    if not _has_launcher():
        return
    launcher = os.getppid()

    def watch() -> None:
        while os.getppid() == launcher:
            time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def _has_launcher() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ or "ACCELERATE_DYNAMO_BACKEND" in os.environ


def _leave_group() -> None:
    if dist.is_initialized():
        distributed.barrier()
        dist.destroy_process_group()
