"""What a run will cost, from a few real steps on a sample of its data. Nothing is cached, and no run folder is made."""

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

from ccl_dist.core.arrays import Ints, Matrix
from ccl_dist.core.config import Config
from ccl_dist.core.errors import UserError
from ccl_dist.data.image_cache import expected_bytes
from ccl_dist.data.images import ImageFiles
from ccl_dist.data.loader import ArrayReader, DataLoader, Reader, embed, rows_at_a_time
from ccl_dist.data.sampler import BatchSampler
from ccl_dist.data.store import ImageStore, extract_features
from ccl_dist.nn.encoders import Encoder
from ccl_dist.runs import checkpoints
from ccl_dist.runs.ranks import keep_freed_memory
from ccl_dist.tables.dataset import ImageInputs, Images
from ccl_dist.tables.files import File, read_each
from ccl_dist.tables.splits import Split
from ccl_dist.training.components import Components
from ccl_dist.training.loop import Trainer
from ccl_dist.training.runtime import local_runtime
from ccl_dist.training.startup import start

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
        def listed(amounts: dict[str, float] | dict[str, int], form: Callable[[float], str]) -> str:
            return ", ".join(f"{name} {form(amount)}" for name, amount in amounts.items() if amount)

        network = ", and the ranks' traffic" * (self.ranks > 1)
        return (
            f"Expected for {self.steps:,} steps on {self.ranks} x {self.hardware}\n"
            f"  Time     {_duration(sum(self.seconds.values()))}: {listed(self.seconds, _duration)}\n"
            f"  Memory   {listed(self.memory_bytes, _size)}\n"
            f"  Disk     {_size(sum(self.disk_bytes.values()))}: {listed(self.disk_bytes, _size)}\n"
            f"Not counted: the probes, attackers and k-means, which run on rank 0's CPUs{network}."
        )


def forecast(config: Config, components: Components, ranks: int = 1) -> Forecast:
    """This process takes one rank's share of each batch. It trains the `components`, so do not use them afterwards."""
    keep_freed_memory()
    store, rows = _Sample(config.data), np.concatenate(list(components.task.rows().values()))
    with local_runtime(config.train) as runtime, torch.backends.cudnn.flags(True, benchmark=True):
        try:
            loader, _ = start(components, runtime.device, store)
            trainer = components.trainer(loader, runtime) if components.objective else None
            training = _training_seconds(trainer, components, ranks) if trainer else 0.0
            embedding = _embedding_seconds(components, loader, rows, ranks)
        except torch.OutOfMemoryError as error:
            raise UserError(
                f"A rank's share of train.batch_size={config.train.batch_size} does not fit on {runtime.hardware}. "
                "Set train.chunk_size, or plan for more --ranks."
            ) from error
    seconds = {"decoding": store.decoding_seconds, "features": store.feature_seconds / ranks}
    memory = {"host": _peak_host_bytes(), "rank 0's embeddings": 4 * len(rows) * components.networks.encoder.dim}
    if runtime.device.type == "cuda":
        memory["GPU"] = torch.cuda.max_memory_reserved(runtime.device)
    seconds |= {"training": training, "embedding": embedding}
    return Forecast(
        runtime.hardware, ranks, components.steps, seconds, memory, _disk_bytes(config, components, trainer, store)
    )


def _training_seconds(trainer: Trainer, components: Components, ranks: int) -> float:
    """Each phase is timed on its own, since it has other terms."""
    rows, share = components.data.rows(Split.TRAIN), -(-len(components.sampler.epoch(0)[0]) // ranks)
    rows = rows[: len(rows) // share * share]  # one size, so that nothing is compiled twice
    sampler = BatchSampler(rows, rows, max(2, share), components.config.seed)
    total = 0.0
    for phase, (first, stop) in enumerate(trainer.phases()):
        if first < stop:
            trainer.objective.phase = phase
            steps = map(trainer.take_step, trainer.loader.batches(sampler, 0, WARM_UP_STEPS + TIMED_STEPS))
            total += (stop - first) * _typical_seconds(partial(next, steps))
    return total


def _embedding_seconds(components: Components, loader: DataLoader, rows: Ints, ranks: int) -> float:
    some = rows[: max(1, rows_at_a_time(components.config.train) // ranks)]
    network = components.networks.live.to(loader.device)
    return _typical_seconds(lambda: embed(network, loader, some, len(some))) * len(rows) / len(some) / ranks


def _typical_seconds(work: Callable[[], object]) -> float:
    for _ in range(WARM_UP_STEPS):
        work()
    times: list[float] = []
    while len(times) < 3 or (len(times) < TIMED_STEPS and sum(times) < TIMED_SECONDS):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return median(times)


def _disk_bytes(config: Config, components: Components, trainer: Trainer | None, store: "_Sample") -> dict[str, int]:
    networks = [components.networks.encoder, *filter(None, [components.networks.backbone])]
    sizes = {"model": sum(each.nbytes for network in networks for each in network.state_dict().values())}
    sizes["features"] = store.feature_bytes
    if trainer:
        saved = checkpoints.Checkpoint.capture(0, trainer.objective, trainer.optimizer).tensors.values()
        sizes["checkpoints"] = (checkpoints.KEPT + 1) * sum(each.nbytes for each in saved)  # one is being written
    if isinstance(inputs := components.data.inputs, ImageInputs) and store.decoding_seconds:
        sizes["pack"] = expected_bytes(inputs.images, inputs.stored_size, config.data.pack_format)
    return sizes


@dataclass
class _Sample(ImageStore):
    """Lets a few images stand for all, and works out what all of them would cost."""

    decoding_seconds: float = 0.0
    feature_seconds: float = 0.0
    feature_bytes: int = 0

    def reader(self, inputs: ImageInputs) -> Reader:
        with _some(inputs.images) as some:
            started, decoded = time.perf_counter(), dict(some.decoded(inputs.stored_size))
            self.decoding_seconds = (time.perf_counter() - started) * len(inputs.images.digests) / len(decoded)
        return _Repeating(ArrayReader(np.stack(list(decoded.values()))), len(decoded))

    def features(self, encoder: Encoder, checksum: str | None, images: Images, device: torch.device) -> Matrix:
        count = len(images.digests)
        with _some(images) as some:
            if device.type != "cpu":  # a GPU's first pass loads and chooses its kernels
                extract_features(encoder, some, device)
            started = time.perf_counter()
            features = extract_features(encoder, some, device)
            self.feature_seconds += (time.perf_counter() - started) * count / len(features)
        self.feature_bytes += count * features[0].nbytes
        return features[np.arange(count) % len(features)]


@dataclass
class _Repeating:
    reader: Reader
    count: int
    name: str = "sample"

    def batches(self, batches: Sequence[Ints]) -> Generator[Tensor, None, None]:
        return self.reader.batches([rows % self.count for rows in batches])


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
