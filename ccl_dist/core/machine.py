"""What this machine has, for sizing thread pools and for saying which hardware gave a figure."""

import atexit
import gc
import os
import platform
import re
import signal
import threading
import time
from contextlib import suppress
from importlib import metadata
from pathlib import Path

PACKAGES = ("ccl-dist", "torch", "torchvision", "timm", "accelerate", "ffcv", "submitit", "numpy", "scikit-learn")


def usable_cores() -> int:
    """The cores that this process may run on, which under SLURM are fewer than the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cpu_info() -> str:
    info = Path("/proc/cpuinfo")
    return info.read_text() if info.exists() else ""


def cpu_name() -> str:
    named = re.search(r"model name\s*: (.*)", cpu_info())
    return named[1] if named else platform.processor() or platform.machine()


def versions(packages: tuple[str, ...] = PACKAGES) -> dict[str, str]:
    """Python's version, and those of the `packages` that are installed."""
    found = {"python": platform.python_version()}
    for package in packages:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def spare_the_collector() -> None:
    """For a process of our own. Full collections of torch's million objects take seconds at its start and its end."""
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(gc.freeze)


def end_with_parent() -> None:
    """Kill this process soon after its parent has gone."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
