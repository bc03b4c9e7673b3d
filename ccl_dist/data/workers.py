"""`map` on several cores, only a few items ahead of the caller, so that memory stays flat."""

import multiprocessing
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from typing import Any, TypeVar

import torch

from ccl_dist.core.errors import RunError
from ccl_dist.core.machine import end_with_parent, usable_cores

T = TypeVar("T")
R = TypeVar("R")

MAX_WORKERS = 16
ITEMS_IN_A_TASK = 16

_function: Callable[[Any], Any]
"""The function that a forked worker applies to each item. It is set only in such a worker."""


def on_threads(function: Callable[[T], R], items: Iterable[T], threads: int | None = None) -> Iterator[R]:
    """Yield `function` of each item, in order, computed on so many `threads`. By default there is one for each core."""
    items = iter(items)
    threads = min(threads or usable_cores(), MAX_WORKERS)
    first = list(islice(items, 2))
    if len(first) < 2 or threads == 1:  # starting a thread takes longer than decoding a small image
        yield from map(function, chain(first, items))
        return
    with ThreadPoolExecutor(threads) as pool:
        yield from _in_order(pool, lambda task: list(map(function, task)), threads, chain(first, items))


@contextmanager
def on_processes(function: Callable[[T], R], processes: int) -> Iterator[Callable[[Iterable[T]], Iterator[R]]]:
    """Yield a `map` of `function` over forks of this process. Its items and results are pickled.

    A third of the work on a small image is Python's, so threads would mostly wait for each other.
    """
    processes = min(processes, MAX_WORKERS)
    if processes == 1 or sys.platform != "linux":
        yield partial(on_threads, function, threads=processes)
        return
    pool = ProcessPoolExecutor(
        processes, mp_context=multiprocessing.get_context("fork"), initializer=_become_a_worker, initargs=(function,)
    )
    try:
        pool.submit(int).result()  # forks now, before the caller holds any lock that the workers would inherit
        yield partial(_in_order, pool, _work_on, processes)
    except BrokenProcessPool as error:
        raise RunError(
            "A process that decodes images was killed, perhaps for lack of memory. The same command goes on from the "
            "last finished shard, and train.threads=1 needs the least memory.",
            code="worker-killed",
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)


def _become_a_worker(function: Callable[[Any], Any]) -> None:
    """Set up a newly forked process to apply `function`, and to end when its parent does."""
    global _function
    _function = function
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    for number in (signal.SIGINT, signal.SIGUSR2):  # a job's signals reach all its processes, and the parent decides
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    end_with_parent()


def _work_on(task: list[Any]) -> list[Any]:
    return list(map(_function, task))


def _in_order(pool: Executor, work_on: Callable[[list[T]], list[R]], workers: int, items: Iterable[T]) -> Iterator[R]:
    """Yield the result for each item, in order. The pool calls `work_on` with tasks, which are short lists of items.

    About two tasks for each of the pool's `workers` are under way at a time.
    """
    items = iter(items)
    ahead: deque[Future[list[R]]] = deque()
    while task := list(islice(items, ITEMS_IN_A_TASK)):
        ahead.append(pool.submit(work_on, task))
        if len(ahead) > 2 * workers:
            yield from ahead.popleft().result()
    for future in ahead:
        yield from future.result()
