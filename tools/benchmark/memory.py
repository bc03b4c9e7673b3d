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
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def added_bytes(work: Callable[[], object], device: str) -> int:
    """At the peak of `work`. For a fresh process, which has no freed memory to use again."""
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
    loss, groups = ConditionalInfoNCE(), torch.arange(n) % 2
    loss(z1[:8].detach(), z2[:8].detach(), groups[:8])  # loads the kernels
    return added_bytes(lambda: loss(z1, z2, groups).backward(), device)


def run(bench: Bench) -> Table:
    sizes = [bench.size(32_768, 512) // part for part in (4, 2, 1)][-bench.size(3, 1) :]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
        peaks = list(fresh.map(bytes_of_loss, sizes, [bench.device] * len(sizes)))
    rows = [[f"{n:,}", f"{peak / 1e6:,.0f}", f"{16 * n**2 / 1e6:,.0f}"] for n, peak in zip(sizes, peaks, strict=True)]
    return ["n", "ours, MB", "one dense matrix of logits, MB (calculated)"], rows
