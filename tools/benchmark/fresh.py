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
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    """Resident, with whatever is mapped from files."""
    private_bytes: int
    """At the end. Our processes keep the memory that they free, so this is close to its own peak."""


def _measure(pipe: Connection, work: Callable[[], object], cores: set[int] | None) -> None:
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
    started, cpu = time.perf_counter(), time.process_time()
    kept = work()
    pipe.send(Cost(time.perf_counter() - started, time.process_time() - cpu, resident("VmHWM"), resident("RssAnon")))
    del kept


@contextmanager
def _ready(work: Callable[[], object], cores: set[int] | None) -> Iterator[Connection]:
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
    """One process for each set of `cores`, all starting at the same moment. None stands for all cores."""
    with ExitStack() as processes:
        pipes = [processes.enter_context(_ready(work, each)) for each in cores]
        for pipe in pipes:
            pipe.recv()
        for pipe in pipes:
            pipe.send("go")
        return [pipe.recv() for pipe in pipes]


def cost_of(work: Callable[[], object]) -> Cost:
    return costs_of(work, [None])[0]
