"""What a run will cost, from a few real steps on a sample of its data. Nothing is packed, and no run folder is made."""

import resource
import sys
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import Tensor

from ccl_dist.config import Config
from ccl_dist.data.files import File, read_each
from ccl_dist.data.images import ImageFiles, Images
from ccl_dist.data.inputs import ImageInputs
from ccl_dist.data.loaders import Loader
from ccl_dist.data.pack import expected_bytes
from ccl_dist.data.plan import BatchPlan, Rows
from ccl_dist.data.splits import Split
from ccl_dist.errors import UserError
from ccl_dist.fitting.feeding import ImageStore, open_feed
from ccl_dist.fitting.parts import Parts
from ccl_dist.models.backbone import Backbone
from ccl_dist.models.layers import Matrix
from ccl_dist.pipeline import checkpoints
from ccl_dist.pipeline.ranks import keep_freed_memory
from ccl_dist.training.embedding import embed, rows_at_a_time
from ccl_dist.training.feed import Feed
from ccl_dist.training.loop import Trainer
from ccl_dist.training.runtime import local_runtime

SAMPLE = 512
WARM_UP_STEPS = 2
TIMED_STEPS = 20
TIMED_SECONDS = 5
"""Slow steps are timed fewer times, but three times at least."""


@dataclass(frozen=True)
class Forecast:
    hardware: str
    ranks: int
    steps: int
    seconds: dict[str, float]
    memory_bytes: dict[str, int]
    """At the peak, on each rank."""
    disk_bytes: dict[str, int]

    def __str__(self) -> str:
        def parts(amounts: dict[str, float] | dict[str, int], form: Callable[[float], str]) -> str:
            return ", ".join(f"{name} {form(amount)}" for name, amount in amounts.items() if amount)

        network = ", and the ranks' traffic" * (self.ranks > 1)
        return (
            f"Expected for {self.steps:,} steps on {self.ranks} x {self.hardware}\n"
            f"  Time     {_duration(sum(self.seconds.values()))}: {parts(self.seconds, _duration)}\n"
            f"  Memory   {parts(self.memory_bytes, _size)}\n"
            f"  Disk     {_size(sum(self.disk_bytes.values()))}: {parts(self.disk_bytes, _size)}\n"
            f"Not counted: the probes, attackers and k-means, which run on rank 0's CPUs{network}."
        )


def forecast(config: Config, parts: Parts, ranks: int = 1) -> Forecast:
    """This process takes one rank's share of each batch. It trains `parts` a little, so do not use them afterwards."""
    keep_freed_memory()
    store, rows = _Sample(), np.concatenate(list(parts.goal.rows().values()))
    with local_runtime(config.train) as runtime, torch.backends.cudnn.flags(True, benchmark=True):
        try:
            feed = open_feed(parts, runtime.device, store)
            trainer = parts.trainer(feed, runtime) if parts.objective else None
            training = _training_seconds(trainer, parts, ranks) if trainer else 0.0
            embedding = _embedding_seconds(parts, feed, rows, ranks)
        except torch.OutOfMemoryError as error:
            raise UserError(
                f"A rank's share of train.batch_size={config.train.batch_size} does not fit on {runtime.hardware}. "
                "Set train.chunk_size, or plan for more --ranks."
            ) from error
    seconds = {"decoding": store.decoding_seconds, "features": store.feature_seconds / ranks}
    memory = {"host": _peak_host_bytes(), "rank 0's embeddings": 4 * len(rows) * parts.encoder.dim}
    if runtime.device.type == "cuda":
        memory["GPU"] = torch.cuda.max_memory_reserved(runtime.device)
    seconds |= {"training": training, "embedding": embedding}
    return Forecast(runtime.hardware, ranks, parts.steps, seconds, memory, _disk_bytes(config, parts, trainer, store))


def _training_seconds(trainer: Trainer, parts: Parts, ranks: int) -> float:
    """Each period is timed on its own, since it has other terms."""
    rows, share = parts.data.rows(Split.TRAIN), -(-len(parts.plan.epoch(0)[0]) // ranks)
    rows = rows[: len(rows) // share * share]  # one size, so that nothing is compiled twice
    plan = BatchPlan(rows, rows, max(2, share), parts.recipe.seed)
    total = 0.0
    for period, (start, stop) in enumerate(trainer.periods()):
        if start < stop:
            trainer.objective.period = period
            steps = map(trainer.take_step, trainer.feed.batches(plan, 0, WARM_UP_STEPS + TIMED_STEPS))
            total += (stop - start) * _typical_seconds(partial(next, steps))
    return total


def _embedding_seconds(parts: Parts, feed: Feed, rows: Rows, ranks: int) -> float:
    some = rows[: max(1, rows_at_a_time(parts.recipe.train) // ranks)]
    network = parts.network.to(feed.device)
    return _typical_seconds(lambda: embed(network, feed, some, len(some))) * len(rows) / len(some) / ranks


def _typical_seconds(work: Callable[[], object]) -> float:
    for _ in range(WARM_UP_STEPS):
        work()
    times: list[float] = []
    while len(times) < 3 or (len(times) < TIMED_STEPS and sum(times) < TIMED_SECONDS):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return median(times)


def _disk_bytes(config: Config, parts: Parts, trainer: Trainer | None, store: "_Sample") -> dict[str, int]:
    networks = [parts.encoder, *filter(None, [parts.backbone])]
    sizes = {"model": sum(each.nbytes for network in networks for each in network.state_dict().values())}
    sizes["features"] = store.feature_bytes
    if trainer:
        saved = checkpoints.Checkpoint.capture(0, trainer.objective, trainer.optimizer).tensors.values()
        sizes["checkpoints"] = (checkpoints.KEPT + 1) * sum(each.nbytes for each in saved)  # one is being written
    if isinstance(inputs := parts.data.inputs, ImageInputs) and store.decoding_seconds:
        sizes["pack"] = expected_bytes(inputs.images, inputs.stored_size, config.data.pack_format)
    return sizes


@dataclass
class _Sample(ImageStore):
    """Lets a few images stand for all, and works out what all of them would cost."""

    decoding_seconds: float = 0.0
    feature_seconds: float = 0.0
    feature_bytes: int = 0

    def loader(self, inputs: ImageInputs) -> Loader:
        with _some(inputs.images) as some:
            started = time.perf_counter()
            loader = super().loader(replace(inputs, images=some))
            self.decoding_seconds = (time.perf_counter() - started) * len(inputs.images.digests) / len(some.digests)
        return _Repeating(loader, len(some.digests))

    def features(self, backbone: Backbone, checksum: str | None, images: Images, device: torch.device) -> Matrix:
        count = len(images.digests)
        with _some(images) as some:
            if device.type != "cpu":  # a GPU's first pass loads and chooses its kernels
                super().features(backbone, checksum, some, device)
            started = time.perf_counter()
            features = super().features(backbone, checksum, some, device)
            self.feature_seconds = (time.perf_counter() - started) * count / len(features)
        self.feature_bytes = count * features[0].nbytes
        return features[np.arange(count) % len(features)]


@dataclass
class _Repeating:
    loader: Loader
    count: int
    name: str = "sample"

    def batches(self, plan: Sequence[Rows]) -> Generator[Tensor, None, None]:
        return self.loader.batches([rows % self.count for rows in plan])


@contextmanager
def _some(images: Images) -> Iterator[Images]:
    """Those in an archive are copied out, since a pass over it takes as long for a few images as for all."""
    some = images.take(np.arange(min(SAMPLE, len(images.digests))))
    with TemporaryDirectory() as folder:
        if isinstance(some, ImageFiles) and any(file.member for file in some.files):
            copies = [File.at(Path(folder, str(position))) for position in range(len(some.files))]
            for position, content in read_each(some.files):
                copies[position].path.write_bytes(content)
            some = replace(some, files=copies)
        yield some


def _peak_host_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.2g} s" if seconds >= 0.1 else "under 0.1 s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:,.1f} h"


def _size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
