"""The peak memory that a forward and a backward pass add to the weights and their gradients."""

import ctypes
from contextlib import nullcontext

import numpy as np
import timm
import torch

from ccl_dist.nn.alignment import draw_frequencies, fourier_mmd, on_sphere
from ccl_dist.nn.recompute import add_activation_checkpoints, training_pass
from ccl_dist.nn.tuning import blocks_of
from tools.benchmark.memory import added_bytes, fresh_processes
from tools.benchmark.timing import Bench, Table

MMAP_THRESHOLD = -3  # glibc's number for that setting


def bytes_of_vit(has_checkpoints: bool, views: int, side: int, device: str) -> int:
    ctypes.CDLL(None).mallopt(MMAP_THRESHOLD, 1 << 16)  # a freed tensor then stops counting, as it does on a GPU
    network = timm.create_model("vit_base_patch14_dinov2", img_size=side).to(device)
    for weight in network.parameters():
        weight.grad = torch.ones_like(weight)
    if has_checkpoints:
        add_activation_checkpoints([network.get_submodule(name) for name in blocks_of(network)])

    def step(x: torch.Tensor) -> None:
        with training_pass(nullcontext()):
            network(x).sum().backward()

    step(torch.rand(0, 3, side, side, device=device))  # imports what a checkpoint needs
    return added_bytes(lambda: step(torch.rand(views, 3, side, side, device=device)), device)


def bytes_of_alignment(rows: int, device: str) -> int:
    x = torch.randn(2, rows, 32, device=device, requires_grad=True)
    groups = np.arange(rows) % 2
    frequencies = torch.from_numpy(draw_frequencies(32, np.random.default_rng(0)))
    return added_bytes(lambda: fourier_mmd(on_sphere(x), groups, frequencies).sum().backward(), device)


def run(bench: Bench) -> Table:
    views = bench.size(16, 1)
    side = bench.size(224, 28)
    rows = bench.size(28_000, 600)
    vit = {"views": views, "side": side, "device": bench.device}
    with fresh_processes() as fresh:
        plain = fresh.submit(bytes_of_vit, has_checkpoints=False, **vit).result()
        checkpointed = fresh.submit(bytes_of_vit, has_checkpoints=True, **vit).result()
        aligning = fresh.submit(bytes_of_alignment, rows, bench.device).result()
    peaks = {
        f"ViT-B/14, {views} views of {side} px": plain,
        "the same with activation checkpoints": checkpointed,
        f"the default alignment, {rows:,} rows of 32 numbers": aligning,
    }
    return ["", "MB"], [[name, f"{peak / 1e6:,.0f}"] for name, peak in peaks.items()]
