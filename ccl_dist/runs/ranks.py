"""Joining the process group that a launcher or srun has started, and setting a process's threads and allocator."""

import ctypes
import os
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from ccl_dist.core.console import log
from ccl_dist.core.errors import RunError, UserError
from ccl_dist.core.machine import end_with_parent, usable_cores
from ccl_dist.nn import distributed

# The parameters of glibc's mallopt, from malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4


@contextmanager
def joined(shared_folder: Path, use_cuda: bool, timeout: float, threads: int | None = None) -> Iterator[int]:
    """Join the other ranks, if there are any, and yield their number. Only rank 0 logs meanwhile.

    Ranks that srun started meet through a file in `shared_folder`. `timeout` is the seconds that a collective may take.
    If another rank is lost meanwhile, torch's error becomes a `RunError` that says so.
    """
    rendezvous = adopt_srun_ranks(shared_folder) if is_srun_task() else "env://"
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    if _has_launcher():  # if it is killed, its ranks would run on unseen, holding their GPUs and the run folder
        end_with_parent()
    try:
        if ranks > 1 and not dist.is_initialized():
            # For libraries that are loaded later, such as scikit-learn, whose OpenMP would take every core in sight.
            os.environ.setdefault("OMP_NUM_THREADS", str(threads or default_threads()))
            _join(rendezvous, ranks, use_cuda, timeout)
        log.disabled = not distributed.is_main()
        yield ranks
    except RuntimeError as error:
        if ranks > 1 and _is_lost_peer(error):
            raise RunError(
                f"Rank {os.environ['RANK']} lost another rank, which died or was stuck for train.timeout="
                f"{timeout:g} seconds. The same command resumes from what was last saved. ({str(error)[:300]})",
                code="rank-lost",
            ) from error
        raise
    finally:
        log.disabled = False


def local_gpu() -> torch.device:
    """Return the GPU of this rank. A task that SLURM bound to a GPU sees just that one, whatever its LOCAL_RANK."""
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())


def _join(rendezvous: str, ranks: int, use_cuda: bool, timeout: float) -> None:
    """Start the process group: over NCCL on GPUs, and over gloo on CPUs. This rank also takes its GPU.

    `rendezvous` is the URL at which the ranks meet: `env://` under a launcher, and a file under srun.
    """
    if use_cuda:
        visible = torch.cuda.device_count()
        is_bound_by_slurm = visible == 1 and rendezvous != "env://"  # such a task sees only its own GPU
        if int(os.environ.get("LOCAL_RANK", 0)) >= visible and not is_bound_by_slurm:
            raise UserError(
                f"More processes than the {visible} GPU(s) on this node. Lower --num_processes.", code="too-few-gpus"
            )
        torch.cuda.set_device(local_gpu())
    scheduling = _new_threads_wait_their_turn() if sys.platform == "linux" and not use_cuda else nullcontext()
    with scheduling:
        dist.init_process_group(
            backend="nccl" if use_cuda else "gloo",
            init_method=rendezvous,
            timeout=timedelta(seconds=timeout),
            world_size=ranks,
            rank=int(os.environ["RANK"]),
        )


@contextmanager
def _new_threads_wait_their_turn() -> Iterator[None]:
    """Threads that are started here never preempt another when they wake.

    With every core busy, gloo's network thread would preempt the sender, and then spin on the lock that the sender
    holds until its time slice ends. A small collective then takes 3 ms instead of 0.8.
    """
    policy = os.sched_getscheduler(0)
    priority = os.sched_getparam(0)
    with suppress(OSError):  # some sandboxes forbid it
        os.sched_setscheduler(0, os.SCHED_BATCH, priority)
    try:
        yield
    finally:
        with suppress(OSError):
            os.sched_setscheduler(0, policy, priority)


def _is_lost_peer(error: RuntimeError) -> bool:
    """Whether the error means that another rank has died or is stuck.

    NCCL's other errors are about its set-up, and speak for themselves. On a timeout NCCL aborts the process.
    """
    if isinstance(error, dist.DistNetworkError | dist.DistStoreError):
        return True
    return bool(re.search("gloo|ncclRemoteError", str(error)))


def keep_freed_memory() -> None:
    """Stop glibc from handing large blocks back to the kernel, or every step pays page faults for its activations."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 1 << 30)


def is_srun_task() -> bool:
    """Whether srun started this process as one of several, with no launcher in between. Under `--pty` it is alone."""
    tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))
    return tasks > 1 and "RANK" not in os.environ and "SLURM_PTY_PORT" not in os.environ


def adopt_srun_ranks(shared_folder: Path) -> str:
    """Set the variables that torchrun would set from those of srun, and return the URL at which the ranks meet.

    They meet in a file in `shared_folder`. That needs no port, so jobs on one node cannot clash.
    """
    env = os.environ
    # `4(x2),3` means two nodes with 4 tasks each, and then one with 3.
    per_node = re.findall(r"(\d+)(?:\(x(\d+)\))?", env["SLURM_STEP_TASKS_PER_NODE"])
    tasks_by_node = [count for count, repeats in per_node for _ in range(int(repeats or 1))]
    env.update(
        RANK=env["SLURM_PROCID"],
        WORLD_SIZE=env["SLURM_STEP_NUM_TASKS"],
        LOCAL_RANK=env["SLURM_LOCALID"],
        LOCAL_WORLD_SIZE=tasks_by_node[int(env["SLURM_NODEID"])],
    )
    shared_folder.mkdir(parents=True, exist_ok=True)
    attempt = "-".join(env.get(f"SLURM_{key}", "0") for key in ("JOB_ID", "RESTART_COUNT", "STEP_ID"))
    # torch cuts this URL at a `#` or `?` and undoes no quoting, so the folder goes by a descriptor that stays open.
    descriptor = os.open(shared_folder, os.O_RDONLY)
    return f"file:///proc/self/fd/{descriptor}/.rendezvous-{attempt}"


def default_threads() -> int:
    """Return the number of threads that is this process's share of the cores."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdecimal() and not (asked == "1" and _has_launcher()):  # launchers set 1 when nobody asked
        return max(1, int(asked))
    cores = usable_cores()
    if "SLURM_CPUS_PER_TASK" in os.environ and not _has_launcher():
        return min(cores, int(os.environ["SLURM_CPUS_PER_TASK"]))
    physical = psutil.cpu_count(logical=False) or cores
    return max(1, min(cores, physical) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def _has_launcher() -> bool:
    """Whether torchrun or `accelerate launch` started this process."""
    return "TORCHELASTIC_RUN_ID" in os.environ or "ACCELERATE_DYNAMO_BACKEND" in os.environ


def leave() -> None:
    """Wait for all ranks, and end the process group."""
    if dist.is_initialized():
        distributed.barrier()
        dist.destroy_process_group()
