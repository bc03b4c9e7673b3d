"""The device, precision, threads and process group of a run."""

import ctypes
import os
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from accelerate import Accelerator, AutocastKwargs, DistributedDataParallelKwargs
from accelerate.state import AcceleratorState
from threadpoolctl import threadpool_limits
from torch import nn

from ccl_dist import distributed
from ccl_dist.config import Config
from ccl_dist.console import log
from ccl_dist.errors import RunError, UserError
from ccl_dist.machine import cpu_info, cpu_name
from ccl_dist.training import launch


@dataclass(frozen=True)
class Runtime:
    accelerator: Accelerator
    device: torch.device
    precision: str

    @property
    def hardware(self) -> str:
        return cpu_name() if self.device.type == "cpu" else torch.cuda.get_device_name(self.device)

    def refuse_empty_ranks(self, smallest_batch: int) -> None:
        """Under autocast, SyncBatchNorm's statistics from a rank without rows have another type than the others'."""
        if self.device.type == "cuda" and self.precision != "fp32" and smallest_batch < distributed.world_size():
            raise UserError(
                f"A batch of {smallest_batch} row(s) leaves a GPU without any. Raise train.batch_size, use fewer GPUs, "
                "or set train.batches=mixed or train.precision=fp32."
            )

    def prepare(self, module: nn.Module) -> nn.Module:
        """Put `module` on the device, under DDP and autocast."""
        on_cpu, ranks = self.device.type == "cpu", distributed.world_size()
        if ranks > 1 and not on_cpu:
            from timm.layers import convert_sync_batchnorm  # torch's would drop timm's fused activations

            for name, child in module.named_children():
                setattr(module, name, convert_sync_batchnorm(child))
        prepared = self.accelerator.prepare_model(module.to(self.device, memory_format=torch.channels_last))  # type: ignore[call-overload]
        if ranks > 2 and on_cpu:
            prepared.register_comm_hook(None, distributed.mean_in_rank_order)
        return prepared


@contextmanager
def start_runtime(config: Config) -> Iterator[Runtime]:
    """Join the other ranks, if there are any, and leave them again at the end."""
    train = config.train
    use_cuda = train.device != "cpu" and torch.cuda.is_available() and not _launched_for_cpu()
    if train.device == "cuda" and not use_cuda:
        raise UserError("train.device=cuda, but torch sees no GPU. Run `ccl doctor`, or set train.device=cpu.")
    precision = _precision(config, use_cuda)
    meeting = launch.adopt_srun_ranks(config.folder) if launch.is_srun_task() else "env://"
    ranks, threads = int(os.environ.get("WORLD_SIZE", 1)), train.threads or launch.default_threads()
    launch.end_with_launcher()
    keep_freed_memory()
    try:
        if ranks > 1 and not dist.is_initialized():
            os.environ.setdefault("OMP_NUM_THREADS", str(threads))  # or accelerate picks its own
            _join(meeting, ranks, use_cuda, train.timeout)
        accelerator = Accelerator(
            cpu=not use_cuda,
            mixed_precision="no" if precision == "fp32" else precision,
            kwargs_handlers=[
                DistributedDataParallelKwargs(gradient_as_bucket_view=True),
                # Chunks that shared a cached cast of the weights would sum their gradients in half precision.
                AutocastKwargs(cache_enabled=not train.chunk_size),
            ],
        )
        if accelerator.num_processes != ranks:
            raise UserError(f"{ranks} processes were started, and {accelerator.num_processes} joined. See launch/.")
        launch.refuse_lost_ranks(ranks)
        log.disabled = not distributed.is_main()
        torch.set_num_threads(threads)
        torch.backends.cudnn.benchmark = True
        with threadpool_limits(threads):
            yield Runtime(accelerator, accelerator.device if use_cuda else torch.device("cpu"), precision)
    except RuntimeError as error:
        if ranks > 1 and (isinstance(error, dist.DistNetworkError | dist.DistStoreError) or _is_lost_peer(error)):
            raise RunError(
                f"Rank {os.environ['RANK']} lost another rank, which died or was stuck for train.timeout="
                f"{train.timeout:g} seconds. The same command resumes from the last checkpoint. ({str(error)[:300]})"
            ) from error
        raise
    finally:
        log.disabled = False
        AcceleratorState._reset_state(reset_partial_state=True)  # or the next run inherits this precision


def leave_group() -> None:
    """End the collective part of a run, so that no rank waits while rank 0 evaluates."""
    if dist.is_initialized():
        distributed.barrier()
        dist.destroy_process_group()


def _join(meeting: str, ranks: int, use_cuda: bool, timeout: float) -> None:
    if use_cuda:
        # A task that SLURM bound to its own GPU sees just that one.
        visible, local = torch.cuda.device_count(), int(os.environ.get("LOCAL_RANK", 0))
        if local >= visible and not (visible == 1 and meeting != "env://"):
            raise UserError(f"More processes than the {visible} GPU(s) on this node. Lower --num_processes.")
        torch.cuda.set_device(local % visible)
    wait = timedelta(seconds=timeout)
    with _new_threads_wait_their_turn() if sys.platform == "linux" and not use_cuda else nullcontext():
        dist.init_process_group("nccl" if use_cuda else "gloo", meeting, wait, ranks, int(os.environ["RANK"]))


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


def _launched_for_cpu() -> bool:
    return os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true"


def _precision(config: Config, use_cuda: bool) -> str:
    wanted: str = config.train.precision
    if wanted == "auto" and os.environ.get("ACCELERATE_MIXED_PRECISION") in ("bf16", "fp16"):
        wanted = os.environ["ACCELERATE_MIXED_PRECISION"]
    if wanted == "fp16" and not use_cuda:
        raise UserError("train.precision=fp16 needs a GPU. On a CPU use fp32, or bf16 if it has such instructions.")
    if wanted == "auto" and use_cuda:
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    if wanted == "auto":
        # Without these instructions bf16 is emulated, fifty times slower; small inputs gain little from them.
        native = re.search("avx512_bf16|amx_bf16", cpu_info())
        return "bf16" if native and config.model.encoder != "mlp" and config.data.image_size >= 32 else "fp32"
    return wanted


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, and every step then pays page faults for its activations."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(mmap_max, 0)
        ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)
