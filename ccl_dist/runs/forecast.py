"""What a run will cost, from a few real steps on a sample of its data. Nothing is cached, and no run folder is made.

A product is something that the cache keeps of each image: its pixels (a `Pack`), or a pretrained network's features.
One image's entry in a product is its record. In a name, `each` means for one image.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory
from typing import cast

import numpy as np
import torch

from ccl_dist.core.archives import read_each
from ccl_dist.core.arrays import Ints
from ccl_dist.core.config import Config
from ccl_dist.core.console import TextTable, in_bytes, quiet
from ccl_dist.data.dataset import ImageInputs, Images
from ccl_dist.data.image_sets import AnyImages, ImageFiles
from ccl_dist.data.listing import Files
from ccl_dist.data.loader import DataLoader, embed, rows_at_a_time
from ccl_dist.data.packs import Pack, choose_encoding
from ccl_dist.data.sampler import BatchSampler
from ccl_dist.data.shards import Mapped
from ccl_dist.data.store import ImageStore, Product
from ccl_dist.data.survey import Findings, survey_in
from ccl_dist.runs import checkpoints
from ccl_dist.runs.ranks import keep_freed_memory
from ccl_dist.tables.splits import Split
from ccl_dist.training.components import Components
from ccl_dist.training.loop import Trainer
from ccl_dist.training.memory import naming_what_saves_memory, peak_bytes
from ccl_dist.training.runtime import local_runtime
from ccl_dist.training.startup import start

SAMPLE = 512
"""How many images stand for all of a dataset's."""
WARM_UP_STEPS = 2
MIN_TIMED_STEPS = 3
TIMED_STEPS = 20
TIMED_SECONDS = 5
"""Timing ends after this long, even before `TIMED_STEPS`, but never before `MIN_TIMED_STEPS`."""

SCALES = (1_000_000, 10_000_000, 100_000_000)
"""The numbers of images to which the costs are extrapolated."""
# What an image costs besides its pixels and features, from `python -m tools.benchmark scale` on a local disk.
INDEX_SECONDS_EACH = 12e-6  # making the index, which one process does once
STAT_SECONDS_EACH = 8e-6  # checking at each start that the file is unchanged, which the ranks share
START_SECONDS_EACH = 2e-6  # the rest of a start, which they do not share
SHARD_BYTES_EACH = 70  # on disk, in a shard, besides the record itself
INDEX_BYTES_EACH = 350  # on disk, for the index
RANK_BYTES_EACH = 140  # in the memory of every rank
INDEXING_BYTES_EACH = 1050  # in the memory of the process that makes the index


@dataclass(frozen=True)
class Scaled:
    """What the same run would need with so many `images`."""

    images: int
    packing_seconds: float
    start_seconds: float
    """The time until a later run can begin, once the images are packed."""
    disk_bytes: int
    rank_bytes: int
    """The memory of each rank."""
    indexing_bytes: int
    """The memory of the one process that makes the index."""

    def cells(self) -> list[str]:
        """Return this row of the table of extrapolations."""
        times = [self.packing_seconds, self.start_seconds]
        sizes = [self.disk_bytes, self.rank_bytes, self.indexing_bytes]
        return [f"{self.images:,}", *map(_duration, times), *map(in_bytes, sizes)]


@dataclass(frozen=True)
class Forecast:
    """The time, memory and disk space that a run is expected to need. Each dict's keys say what for."""

    hardware: str
    ranks: int
    steps: int
    seconds: dict[str, float]
    memory_bytes: dict[str, int]
    """The peak memory of one rank."""
    disk_bytes: dict[str, int]
    extrapolated: list[Scaled]

    def __str__(self) -> str:
        def listed(amounts: dict[str, float] | dict[str, int], form: Callable[[float], str]) -> str:
            return ", ".join(f"{name} {form(amount)}" for name, amount in amounts.items() if amount)

        traffic = ", and the ranks' traffic" if self.ranks > 1 else ""
        text = (
            f"Expected for {self.steps:,} steps on {self.ranks} x {self.hardware}\n"
            f"  Time     {_duration(sum(self.seconds.values()))}: {listed(self.seconds, _duration)}\n"
            f"  Memory   {listed(self.memory_bytes, in_bytes)}\n"
            f"  Disk     {in_bytes(sum(self.disk_bytes.values()))}: {listed(self.disk_bytes, in_bytes)}\n"
            f"Not counted: the probes, attackers and k-means, which run on rank 0's CPUs{traffic}."
        )
        if not self.extrapolated:
            return text
        header = ["images", "packing", "each later start", "cache", "memory for each rank", "memory while packing"]
        rows = [scaled.cells() for scaled in self.extrapolated]
        return f"{text}\n\n{TextTable('Extrapolated to more images like these', header, rows)}"


def forecast(config: Config, components: Components, ranks: int = 1) -> Forecast:
    """Estimate the cost of a run on so many `ranks`, by taking one rank's share of a few batches in this process.

    This trains the `components`, so do not use them afterwards.
    """
    keep_freed_memory()
    embedded_rows = np.concatenate(list(components.task.rows().values()))  # all that are embedded after training
    inputs = components.data.inputs
    with (
        local_runtime(config.train) as runtime,
        torch.backends.cudnn.flags(enabled=True, benchmark=True),
        TemporaryDirectory() as cache,
        naming_what_saves_memory(config, ranks),
    ):
        store = _Sample(config.data.model_copy(update={"cache_dir": Path(cache), "local_cache": None}))
        with quiet():
            loader, _ = start(components, runtime.device, store)
        trainer = components.trainer(loader, runtime) if components.objective else None
        training = _training_seconds(trainer, components, ranks) if trainer else 0.0
        embedding = _embedding_seconds(components, loader, embedded_rows, ranks)
    n_images = len(components.data.split)
    seconds = {work: per_image * n_images / ranks for work, per_image in store.seconds_each.items()}
    memory = {
        "host": peak_bytes(torch.device("cpu")),
        "rank 0's embeddings": 4 * len(embedded_rows) * components.networks.encoder.dim,  # float32
    }
    if runtime.device.type == "cuda":
        memory["GPU"] = peak_bytes(runtime.device)
    seconds |= {"training": training, "embedding": embedding}
    scaled = _at_scale(config, inputs, store, ranks, memory["host"]) if isinstance(inputs, ImageInputs) else []
    return Forecast(
        hardware=runtime.hardware,
        ranks=ranks,
        steps=components.steps,
        seconds=seconds,
        memory_bytes=memory,
        disk_bytes=_disk_bytes(components, trainer, store),
        extrapolated=scaled,
    )


def _training_seconds(trainer: Trainer, components: Components, ranks: int) -> float:
    """Estimate how long all steps take. Each phase is timed on its own, since it has other terms."""
    batch_size = len(components.sampler.epoch(0)[0])
    share = math.ceil(batch_size / ranks)  # the rows of a batch that one rank takes
    rows = components.data.rows(Split.TRAIN)
    rows = rows[: len(rows) // share * share]  # one size, so that nothing is compiled twice
    # Mixed batches ignore the groups, so any array will do for them.
    sampler = BatchSampler(rows, groups=rows, batch_size=max(2, share), seed=components.config.seed)
    total = 0.0
    for phase, (first_step, stop_step) in enumerate(trainer.phases()):
        if first_step < stop_step:
            trainer.objective.phase = phase
            batches = trainer.loader.batches(sampler, start=0, stop=WARM_UP_STEPS + TIMED_STEPS)
            steps = map(trainer.take_step, batches)  # lazy: each `next` loads one batch and trains on it
            total += (stop_step - first_step) * _typical_seconds(partial(next, steps))
    return total


def _embedding_seconds(components: Components, loader: DataLoader, rows: Ints, ranks: int) -> float:
    """Estimate how long the ranks take to embed these `rows`."""
    batch = rows[: max(1, rows_at_a_time(components.config.train) // ranks)]  # one rank's share of a batch
    network = components.networks.live.to(loader.device)
    batch_seconds = _typical_seconds(lambda: embed(network, loader, batch, len(batch)))
    return batch_seconds * len(rows) / len(batch) / ranks


def _typical_seconds(work: Callable[[], object]) -> float:
    """Return the median time of a few calls, after a warm-up."""
    for _ in range(WARM_UP_STEPS):
        work()
    times: list[float] = []
    while len(times) < MIN_TIMED_STEPS or (len(times) < TIMED_STEPS and sum(times) < TIMED_SECONDS):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return median(times)


def _disk_bytes(components: Components, trainer: Trainer | None, store: "_Sample") -> dict[str, int]:
    """Estimate the disk space of the model, of each kind of product for all images, and of the checkpoints."""
    networks: list[torch.nn.Module] = [components.networks.encoder]
    if components.networks.backbone:
        networks.append(components.networks.backbone)
    sizes = {"model": sum(tensor.nbytes for network in networks for tensor in network.state_dict().values())}
    sizes |= {kind: round(per_image * len(components.data.split)) for kind, per_image in store.bytes_each.items()}
    if trainer:
        checkpoint = checkpoints.Checkpoint.capture(step=0, objective=trainer.objective, optimizer=trainer.optimizer)
        saved = checkpoint.tensors.values()
        sizes["checkpoints"] = (checkpoints.KEPT + 1) * sum(tensor.nbytes for tensor in saved)  # one is being written
    return sizes


@dataclass
class _Sample(ImageStore):
    """A store that lets a few images stand for all, in a cache of its own, and notes what each image costs."""

    seconds_each: dict[str, float] = field(default_factory=dict)
    """The time that one image takes, for `decoding` and for `features`."""
    bytes_each: dict[str, float] = field(default_factory=dict)
    """The disk space that one image takes, in the `pack` and in the `features`."""
    packed_bytes: dict[str, float] = field(default_factory=dict)
    """The size of one packed image, in each encoding."""
    _measured: set[Path] = field(default_factory=set)

    def open(self, images: Images, products: Sequence[Product], rows: Ints | None = None) -> list[Mapped]:
        """Make the products of the sample alone, and repeat its records until every image has one.

        The cost is noted only if all images are asked for, and not just some `rows`.
        """
        sample = self._readable_sample(cast(AnyImages, images))
        stand_ins = np.arange(len(images)) % len(sample)  # [images]: the image of the sample that stands for each
        opened = []
        for product in products:
            records = self._make_and_measure(sample, product) if rows is None else super().open(sample, [product])[0]
            opened.append(Mapped(records.located.take(stand_ins)))
        return opened

    def _make_and_measure(self, sample: AnyImages, product: Product) -> Mapped:
        """Make the product for the sample, and note the time and the space that it takes for one image."""
        if isinstance(product, Pack):
            squares = [pixels for _, pixels in sample.decoded(product.size)]
            jpeg = Pack(sample, self.settings, product.size, "jpeg")
            jpeg_bytes = fmean(len(jpeg.encode(square)) for square in squares)
            self.packed_bytes = {"raw": squares[0].nbytes, "jpeg": jpeg_bytes}
        warm_up = len(sample) // 4  # a first pass imports, and on a GPU chooses its kernels
        if warm_up:
            super().open(sample.take(np.arange(warm_up)), [product])
        started = time.perf_counter()
        (records,) = super().open(sample, [product])
        work, kind = ("decoding", "pack") if isinstance(product, Pack) else ("features", "features")
        # The images of the warm-up were in the cache already, so they took none of this time.
        seconds = (time.perf_counter() - started) / (len(sample) - warm_up)
        if product.shards.folder not in self._measured:  # a teacher may be the untouched network too
            self._measured.add(product.shards.folder)
            self.seconds_each[work] = self.seconds_each.get(work, 0) + seconds
            self.bytes_each[kind] = self.bytes_each.get(kind, 0) + records.located.length.mean() + SHARD_BYTES_EACH
        return records

    def _readable_sample(self, images: AnyImages) -> AnyImages:
        """Return the first `SAMPLE` images, less those that cannot be read.

        Files are copied out, since a pass over an archive takes as long for a few images as for all.
        """
        sample = images.take(images.stored_order()[:SAMPLE])
        if not isinstance(sample, ImageFiles):
            return sample
        paths = [self.settings.cache / str(position) for position in range(len(sample))]
        for position, content in read_each(list(sample.files)):
            paths[position].write_bytes(content)
        copies = Files.at(names=[b""] * len(paths), paths=[bytes(path) for path in paths])
        listed = replace(ImageFiles.listed(copies), bits=sample.bits, crop=sample.crop, library=sample.library)
        self.fill(listed)  # this reads each copy, and notes any fault in the cache's survey of files
        findings = Findings(listed, survey_in(self.settings.cache))
        readable = np.setdiff1d(np.arange(len(sample)), list(findings.faults()))
        return findings.images.take(readable)


def _at_scale(config: Config, inputs: ImageInputs, store: _Sample, ranks: int, rank_bytes: int) -> list[Scaled]:
    """Extrapolate to each of `SCALES`. `rank_bytes` is the peak of this process, which holds the real dataset."""
    extrapolated = []
    for count in SCALES:
        encoding = choose_encoding(config.data.pack_format, count, inputs.stored_size)
        image_bytes = store.packed_bytes.get(encoding, 0) + store.bytes_each.get("features", 0) + INDEX_BYTES_EACH
        extrapolated.append(
            Scaled(
                images=count,
                packing_seconds=count * (sum(store.seconds_each.values()) / ranks + INDEX_SECONDS_EACH),
                start_seconds=count * (STAT_SECONDS_EACH / ranks + START_SECONDS_EACH),
                disk_bytes=round(count * image_bytes),
                rank_bytes=rank_bytes + max(0, count - len(inputs.images)) * RANK_BYTES_EACH,
                indexing_bytes=rank_bytes + count * INDEXING_BYTES_EACH,
            )
        )
    return extrapolated


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.2g} s" if seconds >= 0.1 else "under 0.1 s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:,.1f} h"
