"""The loss alone, forward and backward, on n rows of d = 128 in two equal groups."""

from collections.abc import Callable

import torch
from lightly.loss import NTXentLoss

from ccl_dist import ConditionalInfoNCE
from tools.benchmark.timing import Bench, Table, spread


def contenders(n: int, repeats: int, device: str) -> dict[str, Callable[[], None]]:
    z1, z2 = (torch.randn(n, 128, device=device, requires_grad=True) for _ in range(2))
    groups, ours, theirs = torch.arange(n) % 2, ConditionalInfoNCE(0.25), NTXentLoss(0.25)

    def repeated(loss: Callable[[], torch.Tensor]) -> Callable[[], None]:
        def call() -> None:
            for _ in range(repeats):
                torch.autograd.grad(loss(), (z1, z2))

        return call

    return {"lightly": repeated(lambda: theirs(z1, z2)), "ours": repeated(lambda: ours(z1, z2, groups))}


def run(bench: Bench) -> Table:
    rows = []
    for n, repeats in ((256, bench.size(100, 1)), (bench.size(4096, 64), 1 if bench.device == "cpu" else 20)):
        theirs, ours = bench.interleaved(contenders(n, repeats, bench.device)).values()
        times = (spread(1000 * seconds / repeats, ",.1f") for seconds in (theirs, ours))
        rows.append([f"{n:,}", *times, spread(theirs / ours, ".1f")])
    return ["n", "lightly's NTXentLoss, ms", "ours, ms", "ratio"], rows
