"""The peak memory that the loss adds to its inputs, forward and backward, at d = 128 with two groups."""

import multiprocessing
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from ccl_dist import ConditionalInfoNCE
from tools.benchmark.timing import Bench, Table


def resident(field: str) -> int:
    """Return one of this process's memory figures in /proc, such as VmRSS, in bytes."""
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", status)[1])


def fresh_processes() -> ProcessPoolExecutor:
    """Return an executor that runs each task in a new process, one after another."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)


def added_bytes(work: Callable[[], object], device: str) -> int:
    """Return the memory that `work` adds at its peak. Call it in a fresh process, with no freed memory to use again."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident("VmRSS")
    work()
    return resident("VmHWM") - before


def bytes_of_loss(n: int, device: str) -> int:
    z1, z2 = (torch.randn(n, 128, device=device, requires_grad=True) for _ in range(2))
    loss = ConditionalInfoNCE()
    groups = torch.arange(n) % 2
    loss(z1[:8].detach(), z2[:8].detach(), groups[:8])  # loads the kernels
    return added_bytes(lambda: loss(z1, z2, groups).backward(), device)


def run(bench: Bench) -> Table:
    sizes = [512] if bench.smoke else [8192, 16_384, 32_768]
    with fresh_processes() as fresh:
        peaks = [fresh.submit(bytes_of_loss, n, bench.device).result() for n in sizes]
    rows = [[f"{n:,}", f"{peak / 1e6:,.0f}", f"{16 * n**2 / 1e6:,.0f}"] for n, peak in zip(sizes, peaks, strict=True)]
    return ["n", "ours, MB", "one dense matrix of logits, MB (calculated)"], rows
