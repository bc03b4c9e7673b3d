"""The data loader: the batch of any step, and the plain inputs of any rows.

The global batch is a step's rows on all ranks together, and the local rows are this rank's slice of it. Plain inputs
have no augmentation. A target is a vector for each row that a term of the loss aims at, such as a teacher's features.
"""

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
    """Serves the stored inputs of a dataset's rows, from memory or from a pack."""

    name: str

    def batches(self, batches: Sequence[Ints]) -> Generator[Tensor, None, None]:
        """Yield exactly the rows asked for, batch by batch, in tensors that the caller may keep."""
        ...


class ArrayReader:
    """Serves the rows of an array, or of anything that gives rows as an array does."""

    name = "memory"

    def __init__(self, features: Rows | NDArray[np.uint8]) -> None:
        self._features = features

    def batches(self, batches: Sequence[Ints]) -> Generator[Tensor, None, None]:
        return (torch.from_numpy(self._features[rows]) for rows in batches)


class Views(Protocol):
    """Turns a batch of stored inputs into what the encoder sees."""

    def __call__(self, batch: Tensor, rng: np.random.Generator, rows: Ints, local: slice) -> Tensor:
        """Return two random views [2, n, ...] of `batch` [n, ...].

        `rows` are the dataset rows of the global batch, and `batch` is its part `local`. A row's views depend on `rng`
        and on its place in the global batch, and not on the rank that it is on.
        """
        ...

    def plain(self, batch: Tensor) -> Tensor:
        """Return the encoder's input for `batch` without any augmentation."""
        ...


@dataclass(frozen=True)
class Batch:
    """This rank's slice of one global batch."""

    views: Tensor
    """[2, local rows, ...]: the two augmented views of each row."""
    inputs: Tensor
    """[local rows, ...]: the rows as they are stored, without any augmentation."""
    rows: Ints
    """The dataset rows of the whole global batch."""
    counts: list[int]
    """How many of the global batch's rows each rank holds."""
    step: int
    targets: Mapping[Target, Tensor] = field(default_factory=dict)
    """The targets that the method's terms aim at. Each is [local rows, dim]."""

    @property
    def local(self) -> slice:
        """Where this rank's rows lie in the global batch."""
        return distributed.local_rows(self.counts)

    @property
    def unit(self) -> str:
        """What messages call the rows: "images" or "rows"."""
        return "images" if self.views.ndim == 5 else "rows"

    def gather(self, x: Tensor) -> Tensor:
        """Gather x [2, local rows, d] from all ranks into [all rows, 2, d], with gradients."""
        return distributed.gather_rows(x.transpose(0, 1), self.counts)


@dataclass(frozen=True)
class DataLoader:
    """Reads this rank's share of each batch, sends it to the device, and makes its views there."""

    reader: Reader
    views: Views
    seed: int
    device: torch.device
    targets: Mapping[Target, Rows] = field(default_factory=dict)
    """The targets that the method's terms aim at, for the whole dataset. Each is [rows, dim]."""
    stop_if_asked: Callable[[], None] = lambda: None
    """All ranks call this together between the batches of long work that is not training."""

    def batches(self, sampler: BatchSampler, start: int, stop: int) -> Iterator[Batch]:
        """Yield the batches of steps `start` to `stop` - 1. Nothing here has state that a checkpoint would need."""
        step = start
        while step < stop:
            epoch, step_in_epoch = divmod(step, sampler.steps_per_epoch)
            steps_left = stop - step
            batches = sampler.epoch(epoch)[step_in_epoch : step_in_epoch + steps_left]
            for rows, counts, inputs in self.slices(batches, sampler.rank_shares):
                rng = generator(self.seed, Stream.VIEWS, step)
                local = distributed.local_rows(counts)
                views = self.views(inputs, rng, rows, local)
                targets = {name: send(values[rows[local]], self.device) for name, values in self.targets.items()}
                yield Batch(views=views, inputs=inputs, rows=rows, counts=counts, step=step, targets=targets)
                step += 1

    def slices(
        self, batches: list[Ints], rank_shares: Callable[[int, int], list[int]] = shares
    ) -> Iterator[tuple[Ints, list[int], Tensor]]:
        """Yield each global batch's rows, the number that each rank holds, and this rank's inputs on the device.

        `rank_shares` takes the numbers of rows and of ranks, and returns how many rows each rank holds.
        """
        counts = [rank_shares(len(rows), distributed.world_size()) for rows in batches]
        local = [rows[distributed.local_rows(by_rank)] for rows, by_rank in zip(batches, counts, strict=True)]
        inputs = to_device(self.reader.batches(local), self.device)
        return zip(batches, counts, inputs, strict=True)


def to_device(batches: Iterator[Tensor], device: torch.device) -> Iterator[Tensor]:
    """Yield the batches on `device`. For a GPU, a thread reads each and copies it on a side stream, one batch ahead."""
    if device.type == "cpu":  # a second thread would only take a core from the step
        yield from batches
        return
    copy_stream = torch.cuda.Stream(device)

    def sent() -> Iterator[tuple[Tensor, torch.cuda.Event]]:
        """Start to copy each batch, and yield the copy with an event that marks its arrival."""
        # A new thread starts on GPU 0, where the loader would pin its buffers.
        torch.cuda.set_device(copy_stream.device)
        for batch in batches:
            with torch.cuda.stream(copy_stream):
                copy = send(batch, device)
            yield copy, copy_stream.record_event()

    for batch, arrived in one_ahead(sent()):
        compute = torch.cuda.current_stream(device)
        compute.wait_event(arrived)  # the GPU waits; the host does not
        batch.record_stream(compute)  # or the next copy could reuse its memory while the step reads it
        yield batch


def one_ahead(items: Iterator[T]) -> Iterator[T]:
    """Yield the `items`, each made on another thread while the caller works on the one before. No item may be None."""
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, items, None)
        while True:
            item = coming.result()
            if item is None:
                return
            coming = thread.submit(next, items, None)
            yield item


def rows_at_a_time(train: TrainConfig) -> int:
    """Return a global batch size for `embed` that needs no more memory than training did, or than 64 rows do.

    With `train.chunk_size`, training held only so many rows at a time on each rank.
    """
    if train.chunk_size:
        return min(train.batch_size, train.chunk_size * distributed.world_size())
    return max(64, train.batch_size)


def embed(encoder: nn.Module, loader: DataLoader, rows: Ints, batch_size: int) -> NDArray[np.float32]:
    """Return the embeddings of `rows`, as [len(rows), dim] on rank 0 and as an empty array on the other ranks.

    All ranks call this together. Each row is encoded once, in float32, on one rank.
    """
    embeddings = np.empty((0, 0), np.float32)
    starts = range(0, len(rows), batch_size)
    with frozen(encoder):
        slices = loader.slices([rows[start : start + batch_size] for start in starts])
        for start, (_, counts, inputs) in zip(starts, slices, strict=True):
            loader.stop_if_asked()
            gathered = distributed.gather_rows(_encode(encoder, loader.views.plain(inputs)), counts)
            if distributed.is_main():
                if start == 0:
                    embeddings = np.empty((len(rows), gathered.shape[1]), np.float32)
                embeddings[start : start + batch_size] = gathered.cpu().numpy()
    return embeddings


def _encode(encoder: nn.Module, x: Tensor) -> Tensor:
    """Return `encoder(x)` as [rows, dim], even for no rows, which a last batch may leave this rank.

    Many networks cannot take an empty batch, so a row of zeros then shows what `dim` is.
    """
    if len(x):
        return encoder(x)
    one_row = x.new_zeros(1, *x.shape[1:])
    return encoder(one_row)[:0]
