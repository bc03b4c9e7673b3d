"""Where training runs: the device and the precision."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from ccl_dist.core.config import TrainConfig
from ccl_dist.core.console import log
from ccl_dist.core.errors import UserError
from ccl_dist.core.machine import cpu_info, cpu_name, thread_limit
from ccl_dist.nn import distributed

DEVICES = Path("/dev")


@dataclass(frozen=True)
class Runtime:
    """This rank's device, and how the rank works with any others."""

    device: torch.device
    replicate: Callable[[nn.Module], nn.Module] | None = None
    """A function that makes a module one of the ranks' replicas. A single process has none."""
    leave: Callable[[], None] = lambda: None
    """A function that ends the ranks' work together, so that none waits while rank 0 goes on."""

    @property
    def hardware(self) -> str:
        return cpu_name() if self.device.type == "cpu" else torch.cuda.get_device_name(self.device)

    def prepare(self, module: nn.Module) -> nn.Module:
        """Move the module to the device, and return what a training step should call."""
        module.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        return self.replicate(module) if self.replicate else module


@contextmanager
def local_runtime(train: TrainConfig) -> Iterator[Runtime]:
    """Yield the runtime of this process alone.

    The process keeps its own number of threads, unless `train.threads` asks for another while the context lasts.
    """
    device = torch.device("cuda", torch.cuda.current_device()) if uses_cuda(train) else torch.device("cpu")
    with distributed.alone(), ExitStack() as undo:
        if train.threads:
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            undo.enter_context(thread_limit(train.threads))
            torch.set_num_threads(train.threads)
        yield Runtime(device)


def uses_cuda(train: TrainConfig) -> bool:
    """Tell whether to train on a GPU, and refuse a run that needs one and has none.

    A job that was given GPUs never falls back to the CPU, where it would hold them for days.
    """
    launched_for_cpu = os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true"
    if train.device == "cpu" or (launched_for_cpu and train.device != "cuda"):
        return False
    if torch.cuda.is_available() and not launched_for_cpu:
        return True
    advice = f"{_cuda_versions()} Run `ccl doctor` on that machine, or set train.device=cpu."
    if train.device == "cuda":
        raise UserError(f"train.device=cuda, but torch sees no GPU. {advice}", code="no-gpu")
    if int(os.environ.get("SLURM_GPUS_ON_NODE") or 0):
        raise UserError(f"SLURM gave this job GPUs, but torch cannot use them. {advice}", code="no-gpu")
    if any(DEVICES.glob("nvidia[0-9]*")) and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        log.warning("There seems to be a GPU, but torch cannot use it, so this runs on the CPU. %s", advice)
    return False


def _cuda_versions() -> str:
    """Return a sentence that names the NVIDIA driver's version, and the CUDA that torch was built for."""
    report = Path("/proc/driver/nvidia/version")
    version = re.search(r"\b\d{3,}\.[\d.]+", report.read_text()) if report.is_file() else None
    driver = f"The NVIDIA driver is {version[0]}" if version else "No NVIDIA driver was found"
    build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    return f"{driver}, and torch {torch.__version__} was built {build}."


def choose_precision(wanted: str, device: torch.device, input_shape: tuple[int, ...]) -> str:
    """Return "fp32", "bf16" or "fp16", for the `wanted` `train.precision` and an encoder of rows of `input_shape`."""
    if wanted == "auto" and os.environ.get("ACCELERATE_MIXED_PRECISION") in ("bf16", "fp16"):
        wanted = os.environ["ACCELERATE_MIXED_PRECISION"]
    if wanted == "fp16" and device.type == "cpu":
        raise UserError(
            "train.precision=fp16 needs a GPU. On a CPU use fp32, or bf16 if it has such instructions.", code="no-gpu"
        )
    if wanted != "auto":
        return wanted
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    # Without these instructions bf16 is emulated, fifty times slower; small inputs gain little from them.
    is_native = re.search("avx512_bf16|amx_bf16", cpu_info())
    is_large_image = len(input_shape) == 3 and input_shape[-1] >= 32
    return "bf16" if is_native and is_large_image else "fp32"
