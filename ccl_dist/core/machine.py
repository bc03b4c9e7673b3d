"""This machine and this process: the cores, the processor and the versions, and two aids for our own processes."""

import atexit
import gc
import os
import platform
import re
import signal
import sys
import threading
import time
from contextlib import AbstractContextManager, suppress
from functools import lru_cache
from importlib import metadata
from pathlib import Path

from threadpoolctl import ThreadpoolController

PACKAGES = ("ccl-dist", "torch", "torchvision", "timm", "accelerate", "ffcv", "submitit", "numpy", "scikit-learn")


def usable_cores() -> int:
    """Count the cores that this process may run on, which under SLURM are fewer than the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def thread_limit(threads: int | None, api: str | None = None) -> AbstractContextManager[object]:
    """Within the block, limit the threads of BLAS and OpenMP, or only of one `api`. None sets no limit."""
    return _thread_pools(len(sys.modules)).limit(limits=threads, user_api=api)


@lru_cache(maxsize=1)
def _thread_pools(n_modules: int) -> ThreadpoolController:
    """Find the loaded libraries that have threads. That is slow, so it is repeated only after a further import."""
    return ThreadpoolController()


def cpu_info() -> str:
    """Return the text of /proc/cpuinfo, which is empty where there is no such file."""
    info = Path("/proc/cpuinfo")
    return info.read_text() if info.exists() else ""


def cpu_name() -> str:
    named = re.search(r"model name\s*: (.*)", cpu_info())
    return named[1] if named else platform.processor() or platform.machine()


def versions(packages: tuple[str, ...] = PACKAGES) -> dict[str, str]:
    """Return Python's version, and the versions of those `packages` that are installed."""
    by_name = {"python": platform.python_version()}
    for package in packages:
        with suppress(metadata.PackageNotFoundError):
            by_name[package] = metadata.version(package)
    return by_name


def spare_the_collector() -> None:
    """Make full garbage collections rare, and skip the one at exit. Call it only in a process of our own.

    Full collections of torch's million objects take seconds, at the process's start and at its end.
    """
    young, middle, _ = gc.get_threshold()  # one for each generation; the oldest's decides on full collections
    gc.set_threshold(young, middle, 1000)
    atexit.register(gc.freeze)


def end_with_parent() -> None:
    """Kill this process soon after its parent has gone."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
