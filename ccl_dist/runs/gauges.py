"""What an operator watches: the peak memory, how much of the devices' speed is used, and which rank is the slowest."""

import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from ccl_dist.core.console import in_bytes, log
from ccl_dist.methods.term import Logs
from ccl_dist.nn import distributed
from ccl_dist.training.loop import HALF_TYPES, Callback, StepOutput, Trainer
from ccl_dist.training.memory import peak_bytes


class Reading(NamedTuple):
    """One rank's figures at a logged step."""

    host: str
    peak_bytes: int
    seconds: float
    """The time of a step's loading and forward pass, without the waits for other ranks."""


@dataclass
class Gauges(Callback):
    """Adds speed and memory to a logged step's logs. Every rank has one, before the callbacks that write the logs."""

    @contextmanager
    def attached(self, trainer: Trainer) -> Iterator[None]:
        self._flops_per_row = 0
        self._readings: list[Reading] = []  # each rank's, at the last logged step
        self._total_seconds = [0.0] * distributed.world_size()  # each rank's, summed over the logged steps
        self._start_timing(trainer)
        yield
        if self._readings:
            log.info("%s", self._summary())

    def after_step(self, trainer: Trainer, output: StepOutput) -> None:
        self._rows += len(output.batch.rows)
        if not output.logs:
            return
        elapsed = time.perf_counter() - self._since
        waited = trainer.seconds_waited - self._waited_before  # for batches, since the last logged step
        steps = trainer.step - self._first_step
        own_seconds = trainer.forward_seconds + waited / steps
        self._readings = distributed.all_objects(Reading(socket.gethostname(), peak_bytes(trainer.device), own_seconds))
        if distributed.is_main():
            output.logs[f"speed/{output.batch.unit}_per_second"] = self._rows / elapsed
            output.logs["speed/data_wait_share"] = waited / elapsed
            output.logs["memory/peak_gigabytes"] = max(reading.peak_bytes for reading in self._readings) / 1e9
            output.logs.update(self._utilisation(trainer, output.batch.views, self._rows / elapsed))
            output.logs.update(self._slowest_rank())
        self._start_timing(trainer)

    def _start_timing(self, trainer: Trainer) -> None:
        self._since = time.perf_counter()
        self._rows = 0
        self._first_step = trainer.step
        self._waited_before = trainer.seconds_waited

    def _utilisation(self, trainer: Trainer, views: Tensor, rows_per_second: float) -> Logs:
        """Return one rank's FLOPs per second, and their share of its device's peak.

        `views` is this rank's batch [views, rows, ...]. `rows_per_second` counts the rows of all ranks.
        """
        objective = trainer.objective
        if not self._flops_per_row:
            one_row = views[0, :1]  # the first view of the first row, as a batch
            self._flops_per_row = objective.n_views * training_flops(objective.encoding_networks, one_row)
        flops = self._flops_per_row * rows_per_second / distributed.world_size()
        peak = peak_flops(trainer.device, HALF_TYPES.get(trainer.precision, torch.float32))
        return {"speed/teraflops_per_rank": flops / 1e12, "speed/model_flops_utilisation": flops / peak}

    def _slowest_rank(self) -> Logs:
        """Add the latest readings to each rank's total. Return the logs on the slowest rank, if there are several."""
        seconds = [reading.seconds for reading in self._readings]
        self._total_seconds = [total + now for total, now in zip(self._total_seconds, seconds, strict=True)]
        rank, lag = slowest(seconds)
        return {"speed/slowest_rank": rank, "speed/slowest_rank_lag": lag} if len(seconds) > 1 else {}

    def _summary(self) -> str:
        memory = f"Peak memory: {in_bytes(max(reading.peak_bytes for reading in self._readings))}"
        if len(self._readings) == 1 or not distributed.is_main():
            return f"{memory}."
        rank, lag = slowest(self._total_seconds)
        host = self._readings[rank].host
        return f"{memory} on one rank. The slowest was rank {rank} on {host}, at {lag:.2f} times the others' time."


def slowest(seconds: list[float]) -> tuple[int, float]:
    """Return the rank that took longest, and its time divided by the median of the others'."""
    rank = seconds.index(max(seconds))
    others = seconds[:rank] + seconds[rank + 1 :]
    return rank, seconds[rank] / median(others or seconds)


def training_flops(network: nn.Module, x: Tensor) -> int:
    """Count the FLOPs of a forward and a backward pass on x, without any recomputation. The network stays as it is."""
    modes = {module: module.training for module in network.modules()}
    weights = [weight for weight in network.parameters() if weight.requires_grad]
    network.eval()
    try:
        # The counter does not know all of the fused attention kernels.
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            output = network(x).sum()
            if output.requires_grad:
                torch.autograd.grad(output, weights, allow_unused=True)
    finally:
        for module, was_training in modes.items():
            module.training = was_training
    return counter.get_total_flops()


@cache
def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Return the most FLOPs that this device does in a second, measured on one large matrix product."""
    side = 8192 if device.type == "cuda" else 512
    matrix = torch.rand(side, side, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    # As a convolution, a CPU runs it in oneDNN, which may be several times as fast as its BLAS.
    as_image = matrix.view(1, side, 1, side).permute(0, 3, 1, 2)  # each row of the matrix is a pixel of `side` channels
    as_kernels = matrix.view(side, side, 1, 1)  # each row is a 1 x 1 kernel
    seconds = []
    for product in [lambda: matrix @ matrix, lambda: F.conv2d(as_image, as_kernels)] * 4:
        started = distributed.clock(device)
        product()
        seconds.append(distributed.clock(device) - started)
    flops_per_product = 2 * side**3  # side**3 multiplications, and as many additions
    return flops_per_product / min(seconds)
