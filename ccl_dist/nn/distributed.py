"""Every collective that the package uses. Each is also correct in a single process.

`counts` always holds the number of a batch's rows on each rank, in rank order. The "main" rank is rank 0.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.function import once_differentiable

from ccl_dist.core.errors import RunError, Stopped, UserError
from ccl_dist.nn.precision import full_precision

T = TypeVar("T")

# torch renamed these two, and warns about their old names.
_all_gather: Callable[..., Any] = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

_ALONE = ContextVar("alone", default=False)
_WAITS: ContextVar[list[float] | None] = ContextVar("waits", default=None)


@contextmanager
def alone() -> Iterator[None]:
    """Work as a single process, even inside a process group that the caller has for purposes of their own."""
    token = _ALONE.set(True)
    try:
        yield
    finally:
        _ALONE.reset(token)


def world_size() -> int:
    """Return the number of ranks, which is 1 without a process group or within `alone`."""
    is_in_a_group = dist.is_available() and dist.is_initialized() and not _ALONE.get()
    return dist.get_world_size() if is_in_a_group else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def is_main() -> bool:
    return rank() == 0


def shares(n: int, ranks: int) -> list[int]:
    """Return how many of `n` rows each rank takes. The first ranks take one more if the rows do not divide evenly."""
    return [n // ranks + (rank < n % ranks) for rank in range(ranks)]


@contextmanager
def timing_waits() -> Iterator[list[float]]:
    """Yield a list that gets the seconds of each collective on tensors in this thread. The host then waits for each."""
    waits: list[float] = []
    token = _WAITS.set(waits)
    try:
        yield waits
    finally:
        _WAITS.reset(token)


def _collective(call: Callable[..., Any], x: Tensor, *arguments: Any) -> None:
    """Run a collective of torch, and within `timing_waits` record how long it took."""
    waits = None if torch.compiler.is_compiling() else _WAITS.get()
    if waits is None:
        call(x, *arguments)
        return
    started = clock(x.device)
    call(x, *arguments)
    waits.append(clock(x.device) - started)


def clock(device: torch.device) -> float:
    """Return the time in seconds, once the device has done all that it was given."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def barrier() -> None:
    if world_size() > 1:
        dist.barrier()


def all_sum(x: Tensor) -> Tensor:
    """Return the sum of `x` over ranks, without a gradient."""
    if world_size() == 1:
        return x.detach()
    return add_up(x.detach().clone(memory_format=torch.contiguous_format))


def add_up(x: Tensor) -> Tensor:
    """Sum `x` over the process group in place, even within `alone`. `torch.compile` can trace this one."""
    if dist.is_initialized():
        _collective(dist.all_reduce, x)
    return x


def shared_sum(x: Tensor) -> Tensor:
    """Return the sum of `x` over ranks. As in `gather_rows`, the gradient of `x` is summed over all ranks' losses."""
    return x if world_size() == 1 else _SharedSum.apply(x)


class _SharedSum(torch.autograd.Function):
    """An all-reduce, whose backward pass is another."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return all_sum(x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return all_sum(grad)


def all_objects(value: T) -> list[T]:
    """Return each rank's `value`, in rank order."""
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def on_main(action: Callable[[], T]) -> T:
    """Run `action` on rank 0, and give every rank its result or its failure."""
    result = [together(lambda: action() if is_main() else None)]
    if world_size() > 1:
        dist.broadcast_object_list(result, src=0)
    return cast(T, result[0])


def together(action: Callable[[], T]) -> T:
    """Run `action`, and if it is stopped on any rank, or fails in a way that we understand, fail on all of them.

    It returns this rank's result. Rank 0 raises the first failure, and the other ranks exit quietly.

    If `action` has collectives of its own, each must come straight after an inner `together`. A rank that has failed
    skips to the exchange of failures below, and the others must meet it in such an exchange, not in another collective.
    """
    failure = None
    try:
        result = action()
    except (UserError, RunError, Stopped) as error:
        if getattr(error, "is_known_to_all", False):  # an inner `together` has told the other ranks
            raise
        failure = error
    first_failure = next(filter(None, all_objects(failure)), None)
    if first_failure:
        first_failure.is_known_to_all = True  # type: ignore[union-attr]
        raise first_failure if is_main() else SystemExit(0)  # one message is enough, and rank 0 sets the status
    return result


def row_counts(x: Tensor) -> list[int]:
    """Return the number of rows that `x` has on each rank."""
    if world_size() == 1:
        return [len(x)]
    return gather_rows(torch.tensor([len(x)], device=x.device), [1] * world_size()).tolist()


def local_rows(counts: list[int]) -> slice:
    """Return where this rank's rows lie among the gathered ones. A single count stands for an unshared batch."""
    place = rank() if len(counts) > 1 else 0
    start = sum(counts[:place])
    return slice(start, start + counts[place])


def gather_rows(x: Tensor, counts: list[int]) -> Tensor:
    """Gather every rank's rows in rank order: [counts[rank], ...] -> [sum(counts), ...].

    A row's gradient is the sum of what every rank's loss sends it, so that DDP's mean over ranks is the
    gradient of the mean of the ranks' losses.
    """
    padded = gather_padded(x, counts)
    if len(padded) == sum(counts):
        return padded
    return padded.index_select(0, send(places(counts), x.device))


def gather_padded(x: Tensor, counts: list[int], overwriting: Tensor | None = None) -> Tensor:
    """Gather like `gather_rows`, but save its second copy: zeros fill each rank's rows up to max(counts).

    `overwriting` is an earlier result whose memory is used again. There is then no gradient.
    """
    if len(counts) == 1:
        return x
    padded = _padded(x, max(counts))
    if overwriting is None:
        return _Gather.apply(padded)
    _collective(_all_gather, overwriting, padded.detach())
    return overwriting


def _padded(x: Tensor, rows: int) -> Tensor:
    """Return x with rows of zeros added until it has so many `rows`."""
    if len(x) != rows:
        x = torch.cat([x, x.new_zeros(rows - len(x), *x.shape[1:])])
    return x.contiguous()


def sum_to_owners(x: Tensor, counts: list[int]) -> Tensor:
    """Sum x [sum(counts), ...] over ranks, and return this rank's rows. This is the backward pass of `gather_rows`."""
    if len(counts) == 1:
        return x
    padded = x.new_zeros(len(counts) * max(counts), *x.shape[1:])
    padded.index_copy_(0, send(places(counts), x.device), x)
    return _scattered_sum(padded)[: counts[rank()]]


def places(counts: list[int]) -> NDArray[np.int64]:
    """Return the position [sum(counts)] of each real row in the result of `gather_padded`."""
    return np.flatnonzero(np.arange(max(counts)) < np.array(counts)[:, None])


class _Gather(torch.autograd.Function):
    """An all-gather of equally many rows from each rank, whose backward pass is a reduce-scatter."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        gathered = x.new_empty(world_size() * len(x), *x.shape[1:])
        _collective(_all_gather, gathered, x)
        return gathered

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _scattered_sum(grad)


def _scattered_sum(x: Tensor) -> Tensor:
    """Sum x [ranks * rows, ...] over ranks, and return this rank's part [rows, ...]."""
    # In half precision, a running sum over hundreds of ranks would swallow the small terms.
    sent = full_precision(x).contiguous()
    total = sent.new_empty(len(sent) // world_size(), *sent.shape[1:])
    _collective(_reduce_scatter, total, sent)
    return total.to(x.dtype)


def exchange(x: Tensor, sent: list[int], received: list[int]) -> Tensor:
    """Send `sent[r]` rows of x to each rank r in turn, and return the `received[r]` rows from each, with gradients."""
    return _Exchange.apply(x, sent, received)


class _Exchange(torch.autograd.Function):
    """An all-to-all, whose backward pass sends the gradients back the way that the rows came."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sent: list[int], received: list[int]) -> Tensor:
        ctx.sent = sent
        ctx.received = received
        arrived = x.new_empty(sum(received), *x.shape[1:])
        _collective(dist.all_to_all_single, arrived, x.contiguous(), received, sent)
        return arrived

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return exchange(grad, sent=ctx.received, received=ctx.sent), None, None


def first_rows(x: Tensor, counts: list[int], n: int) -> Tensor:
    """Return the first `n` rows of `gather_rows`, without a gradient, and without gathering the rest."""
    rows = x.new_zeros(min(n, sum(counts)), *x.shape[1:])
    # Each rank writes its rows into zeros, so the sum joins them. This view is short or empty if they lie past n.
    local = rows[local_rows(counts)]
    local.copy_(x.detach()[: len(local)])
    return all_sum(rows)


def mean_in_rank_order(_: object, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Average gradients, as a DDP hook, so that their rounding does not depend on where they lie in a bucket.

    DDP rearranges its buckets after the first step, and a ring of three or more ranks adds each part of a
    bucket in another order. The first step of a resumed run would then differ in the last bit.
    """
    parts = bucket.buffer().new_empty(world_size(), len(bucket.buffer()))
    gathered = _all_gather(parts.flatten(), bucket.buffer(), async_op=True).get_future()
    return gathered.then(lambda _: sum(parts[1:], parts[0]) / len(parts))


def send(values: NDArray[Any] | Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Copy values to the device without waiting for it. They are pinned first, or CUDA may wait even so."""
    on_host = torch.as_tensor(values, dtype=dtype)
    if device.type == "cuda" and not torch.compiler.is_compiling():  # pinning cannot be traced
        on_host = on_host.pin_memory()
    return on_host.to(device, non_blocking=True)
