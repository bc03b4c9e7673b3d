"""Measure something in a process of its own, once that has imported all that it needs."""

import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from tools.benchmark.memory import resident


class Cost(NamedTuple):
    """The time and memory that some work took."""

    seconds: float
    cpu_seconds: float
    peak_bytes: int
    """The peak of the resident memory, with whatever is mapped from files."""
    private_bytes: int
    """The private memory at the end. Our processes keep the memory that they free, so this is close to its peak."""


def _measure(pipe: Connection, work: Callable[[], object], cores: set[int] | None) -> None:
    """In the child process: import everything, wait for the word to start, and send back the work's `Cost`."""
    if cores:
        os.sched_setaffinity(0, cores)
    import ccl_dist.runs.execution
    import ccl_dist.runs.packing  # noqa: F401
    from ccl_dist.core.machine import spare_the_collector
    from ccl_dist.data.packs import choose_backend

    choose_backend("auto")  # importing FFCV takes as long as packing thousands of images
    spare_the_collector()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    pipe.send("ready")
    pipe.recv()
    started = time.perf_counter()
    cpu_started = time.process_time()
    kept = work()  # its memory counts
    cost = Cost(
        seconds=time.perf_counter() - started,
        cpu_seconds=time.process_time() - cpu_started,
        peak_bytes=resident("VmHWM"),
        private_bytes=resident("RssAnon"),
    )
    pipe.send(cost)
    del kept


@contextmanager
def _ready(work: Callable[[], object], cores: set[int] | None) -> Iterator[Connection]:
    """Start a process that will measure `work`, and yield the pipe to it."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_measure, args=(theirs, work, cores))
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        ours.close()
        process.join()


def costs_of(work: Callable[[], object], cores: list[set[int] | None]) -> list[Cost]:
    """Measure `work` in one process for each set of `cores`, all starting together. None stands for all cores."""
    with ExitStack() as processes:
        pipes = [processes.enter_context(_ready(work, own_cores)) for own_cores in cores]
        for pipe in pipes:
            pipe.recv()
        for pipe in pipes:
            pipe.send("go")
        return [pipe.recv() for pipe in pipes]


def cost_of(work: Callable[[], object]) -> Cost:
    return costs_of(work, [None])[0]
