"""The data loader: the batch of any step, and the plain inputs of any rows."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ccl_dist.core.arrays import Ints, Rows
from ccl_dist.core.config import TrainConfig
from ccl_dist.core.methods import Target
from ccl_dist.core.seeds import Stream, generator
from ccl_dist.data.sampler import BatchSampler
from ccl_dist.nn import distributed
from ccl_dist.nn.distributed import send, shares
from ccl_dist.nn.weights import frozen

T = TypeVar("T")


class Reader(Protocol):
    name: str

    def batches(self, batches: Sequence[Ints]) -> Generator[Tensor, None, None]:
        """Exactly the rows asked for, batch by batch, in tensors that the caller may keep."""
        ...


class ArrayReader:
    """Serves the rows of an array, or of anything that gives rows as an array does."""

    name = "memory"

    def __init__(self, features: Rows | NDArray[np.uint8]) -> None:
        self._features = features

    def batches(self, batches: Sequence[Ints]) -> Generator[Tensor, None, None]:
        return (torch.from_numpy(self._features[rows]) for rows in batches)


class Views(Protocol):
    def __call__(self, batch: Tensor, rng: np.random.Generator, rows: Ints, local: slice) -> Tensor:
        """[n, ...] -> [2, n, ...], for a `batch` that is the part `local` of the global batch of dataset `rows`.

        A row's views depend on `rng` and its place in the global batch, and not on the rank it is on.
        """
        ...

    def plain(self, batch: Tensor) -> Tensor:
        """The encoder's input for `batch` without any augmentation."""
        ...


@dataclass(frozen=True)
class Batch:
    """This rank's slice of one global batch."""

    views: Tensor
    """[2, local rows, ...]."""
    inputs: Tensor
    """[local rows, ...]: as they are stored."""
    rows: Ints
    """The dataset rows of the whole global batch."""
    counts: list[int]
    """How many of them each rank holds."""
    step: int
    targets: Mapping[Target, Tensor] = field(default_factory=dict)
    """Each [local rows, dim]: those that the method's terms aim at."""

    @property
    def local(self) -> slice:
        return distributed.local_rows(self.counts)

    @property
    def unit(self) -> str:
        """What to call a row."""
        return "images" if self.views.ndim == 5 else "rows"

    def gather(self, x: Tensor) -> Tensor:
        """[2, local rows, d] -> [all rows, 2, d], with gradients."""
        return distributed.gather_rows(x.transpose(0, 1), self.counts)


@dataclass(frozen=True)
class DataLoader:
    reader: Reader
    views: Views
    seed: int
    device: torch.device
    targets: Mapping[Target, Rows] = field(default_factory=dict)
    """Each [rows, dim]."""
    stop_if_asked: Callable[[], None] = lambda: None
    """All ranks call it together between the batches of long work that is not training."""

    def batches(self, sampler: BatchSampler, start: int, stop: int) -> Iterator[Batch]:
        """The batches of steps start to stop - 1. Nothing here has state that a checkpoint would need."""
        step = start
        while step < stop:
            epoch, offset = divmod(step, sampler.steps_per_epoch)
            batches = sampler.epoch(epoch)[offset : offset + stop - step]
            for rows, counts, inputs in self.slices(batches, sampler.rank_shares):
                rng = generator(self.seed, Stream.VIEWS, step)
                views = self.views(inputs, rng, rows, local := distributed.local_rows(counts))
                targets = {name: send(values[rows[local]], self.device) for name, values in self.targets.items()}
                yield Batch(views, inputs, rows, counts, step, targets)
                step += 1

    def slices(
        self, batches: list[Ints], rank_shares: Callable[[int, int], list[int]] = shares
    ) -> Iterator[tuple[Ints, list[int], Tensor]]:
        """For each global batch: its rows, the ranks' shares, and this rank's stored inputs on the device."""
        counts = [rank_shares(len(rows), distributed.world_size()) for rows in batches]
        local = [rows[distributed.local_rows(each)] for rows, each in zip(batches, counts, strict=True)]
        return zip(batches, counts, to_device(self.reader.batches(local), self.device), strict=True)


def to_device(batches: Iterator[Tensor], device: torch.device) -> Iterator[Tensor]:
    if device.type == "cpu":  # a second thread would only take a core from the step
        yield from batches
        return
    copies = torch.cuda.Stream(device)

    def sent() -> Iterator[tuple[Tensor, torch.cuda.Event]]:
        torch.cuda.set_device(copies.device)  # a new thread starts on GPU 0, where the loader would pin its buffers
        for batch in batches:
            with torch.cuda.stream(copies):
                copy = send(batch, device)
            yield copy, copies.record_event()

    for batch, arrived in one_ahead(sent()):
        compute = torch.cuda.current_stream(device)
        compute.wait_event(arrived)  # the GPU waits; the host does not
        batch.record_stream(compute)  # or the next copy could reuse its memory while the step reads it
        yield batch


def one_ahead(items: Iterator[T]) -> Iterator[T]:
    """`items`, each made on another thread while the caller works on the one before."""
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = thread.submit(next, items, None)
            yield item


def rows_at_a_time(train: TrainConfig) -> int:
    """A global batch for `embed` that needs no more memory than training did."""
    if train.chunk_size:
        return min(train.batch_size, train.chunk_size * distributed.world_size())
    return max(64, train.batch_size)


def embed(encoder: nn.Module, loader: DataLoader, rows: Ints, batch_size: int) -> NDArray[np.float32]:
    """[len(rows), dim] on rank 0, and no rows elsewhere. Each row is encoded once, in float32, on one rank."""
    out = np.empty((0, 0), np.float32)
    starts = range(0, len(rows), batch_size)
    with frozen(encoder):
        slices = loader.slices([rows[start : start + batch_size] for start in starts])
        for start, (_, counts, inputs) in zip(starts, slices, strict=True):
            loader.stop_if_asked()
            gathered = distributed.gather_rows(_encode(encoder, loader.views.plain(inputs)), counts)
            if distributed.is_main():
                out = out if start else np.empty((len(rows), gathered.shape[1]), np.float32)
                out[start : start + batch_size] = gathered.cpu().numpy()
    return out


def _encode(encoder: nn.Module, x: Tensor) -> Tensor:
    """A last batch may leave this rank no rows, which many networks cannot take."""
    return encoder(x) if len(x) else encoder(x.new_zeros(1, *x.shape[1:]))[:0]
