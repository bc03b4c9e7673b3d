"""Every collective that the package uses. Each is also correct in a single process."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from ccl_dist.errors import RunError, UserError

T = TypeVar("T")


_ALONE = ContextVar("alone", default=False)


@contextmanager
def alone() -> Iterator[None]:
    """Work as a single process, even inside a process group that the caller has for purposes of their own."""
    token = _ALONE.set(True)
    try:
        yield
    finally:
        _ALONE.reset(token)


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() and not _ALONE.get() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def is_main() -> bool:
    return rank() == 0


def barrier() -> None:
    if world_size() > 1:
        dist.barrier()


def all_sum(x: Tensor) -> Tensor:
    """The sum of `x` over ranks, without a gradient."""
    if world_size() == 1:
        return x.detach()
    total = x.detach().clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total)
    return total


def shared_sum(x: Tensor) -> Tensor:
    """The sum of `x` over ranks, with the gradient of `gather_rows`: every rank goes on to compute the same loss."""
    return x if world_size() == 1 else _SharedSum.apply(x)


class _SharedSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return all_sum(x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad * world_size()  # the sum of equal gradients, which needs no collective


def all_objects(value: T) -> list[T]:
    """Each rank's `value`, in rank order."""
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def on_main(action: Callable[[], T]) -> T:
    """Run `action` on rank 0, and give every rank its result or its failure."""
    return cast(T, all_objects(together(lambda: action() if is_main() else None))[0])


def together(action: Callable[[], T]) -> T:
    """Run `action`, and if it fails on any rank in a way that we understand, fail on all of them."""
    failure = None
    try:
        result = action()
    except (UserError, RunError) as error:
        failure = error
    if first := next(filter(None, all_objects(failure)), None):
        raise first if is_main() else SystemExit(0)  # one message is enough, and rank 0 sets the status
    return result


def row_counts(x: Tensor) -> list[int]:
    """`len(x)` on each rank."""
    if world_size() == 1:
        return [len(x)]
    return gather_rows(torch.tensor([len(x)], device=x.device), [1] * world_size()).tolist()


def own_rows(counts: list[int]) -> slice:
    """Where this rank's rows lie among the gathered ones."""
    start = sum(counts[: rank()])
    return slice(start, start + counts[rank()])


def gather_rows(x: Tensor, counts: list[int]) -> Tensor:
    """Every rank's rows in rank order: [counts[rank], ...] -> [sum(counts), ...].

    A row's gradient is the sum of what every rank's loss sends it, so that DDP's mean over ranks is the
    gradient of the mean of the ranks' losses.
    """
    return x if len(counts) == 1 else _GatherRows.apply(x, counts)


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, counts: list[int]) -> Tensor:
        ctx.own = own_rows(counts)
        padded = x.new_zeros(max(counts), *x.shape[1:])
        padded[: len(x)] = x
        parts = [torch.empty_like(padded) for _ in counts]
        dist.all_gather(parts, padded)
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        # In half precision, a running sum over hundreds of ranks would swallow the small terms.
        total = all_sum(grad.to(torch.promote_types(grad.dtype, torch.float32)))
        return total[ctx.own].to(grad.dtype), None


def mean_in_rank_order(_: object, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """A DDP hook whose rounding does not depend on where a gradient lies in its bucket.

    DDP rearranges its buckets after the first step, and a ring of three or more ranks adds each part of a
    bucket in another order. The first step of a resumed run would then differ in the last bit.
    """
    parts = [torch.empty_like(bucket.buffer()) for _ in range(world_size())]
    gathered = dist.all_gather(parts, bucket.buffer(), async_op=True).get_future()
    return gathered.then(lambda _: sum(parts[1:], parts[0]) / len(parts))
