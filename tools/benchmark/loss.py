"""The loss alone, forward and backward, on n rows of d = 128 in two equal groups."""

from collections.abc import Callable
from functools import partial

import torch
from lightly.loss import NTXentLoss
from torch import Tensor
from torch.nn import functional as F

from ccl_dist import ConditionalInfoNCE
from tools.benchmark.timing import Bench, Table, spread

BANDWIDTH = 0.1


def dense_continuous(z1: Tensor, z2: Tensor, places: Tensor) -> Tensor:
    """Return the loss for a continuous attribute, as one would first write it."""
    n = len(z1)
    u = F.normalize(torch.cat([z1, z2]))
    places = places.repeat(2)
    logits = u @ u.T / 0.25 - (places[:, None] - places).square() / (2 * BANDWIDTH**2)
    return F.cross_entropy(logits.fill_diagonal_(-torch.inf), torch.arange(2 * n, device=u.device).roll(n))


def contenders(n: int, repeats: int, device: str, is_continuous: bool) -> dict[str, Callable[[], None]]:
    z1, z2 = (torch.randn(n, 128, device=device, requires_grad=True) for _ in range(2))
    if is_continuous:
        groups = torch.rand(n, device=device)
        ours = ConditionalInfoNCE(0.25, bandwidth=BANDWIDTH)
        theirs = partial(dense_continuous, places=groups)
    else:
        groups = torch.arange(n) % 2
        ours = ConditionalInfoNCE(0.25)
        theirs = NTXentLoss(0.25)

    def repeated(loss: Callable[[], Tensor]) -> Callable[[], None]:
        def call() -> None:
            for _ in range(repeats):
                torch.autograd.grad(loss(), (z1, z2))

        return call

    return {"peer": repeated(lambda: theirs(z1, z2)), "ours": repeated(lambda: ours(z1, z2, groups))}


def run(bench: Bench) -> Table:
    large = bench.size(4096, 64)
    large_repeats = 1 if bench.device == "cpu" else 20
    cases = [(256, bench.size(100, 1), False), (large, large_repeats, False), (large, large_repeats, True)]
    rows = []
    for n, repeats, is_continuous in cases:
        theirs, ours = bench.interleaved(contenders(n, repeats, bench.device, is_continuous)).values()
        times = (spread(1000 * seconds / repeats, ",.1f") for seconds in (theirs, ours))
        peer = "a dense version, for a continuous attribute" if is_continuous else "lightly's NTXentLoss"
        rows.append([f"{n:,}", peer, *times, spread(theirs / ours, ".1f")])
    return ["n", "peer", "theirs, ms", "ours, ms", "ratio"], rows
