"""The checks of `ccl doctor`, which try out what a run needs from this machine.

Each check returns a description of what works, or raises an exception.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from ccl_dist.core.config import DataConfig
from ccl_dist.core.machine import cpu_name, usable_cores, versions
from ccl_dist.core.storage import locked
from ccl_dist.data.image_sets import ImageArrays
from ccl_dist.data.packs import Pack
from ccl_dist.data.store import ImageStore
from ccl_dist.runs import slurm

SELF_TEST_SECONDS = 120


class Finding(NamedTuple):
    """The outcome of one check."""

    level: str
    """It is `ok`, `FAIL`, or `note` for something optional that is absent."""
    subject: str
    detail: str
    remedy: str = ""


def examine() -> Iterator[Finding]:
    """Run the checks one after another, and yield each finding as soon as it is known."""
    yield Finding("ok", "versions", ", ".join(f"{name} {version}" for name, version in versions().items()))
    checks = {
        "devices": (_devices, "Install a torch build for this driver's CUDA version, or set train.device=cpu."),
        "torchvision": (_torchvision, "Install the torchvision release that belongs to this torch."),
        "cache": (_cache, "Set $CCL_CACHE or data.cache_dir to a writable disk with file locks (Lustre: flock)."),
        "FFCV": (_ffcv, "See docs/install.md, or set data.loader=memmap, which serves the same batches."),
        "SLURM": (_slurm, "Check `sinfo` and $SLURM_CONF, or use `ccl sweep --local`."),
        "collectives": (_collectives, "Set GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME; NCCL_DEBUG=INFO says more."),
    }
    for subject, (check, remedy) in checks.items():
        try:
            yield Finding("ok", subject, check())
        except _Absent as absence:
            yield Finding("note", subject, str(absence), remedy)
        except Exception as error:  # whatever went wrong is the finding
            yield Finding("FAIL", subject, f"{type(error).__name__}: {error}", remedy)


class _Absent(Exception):
    """Something optional is not installed, which is no failure."""


def _devices() -> str:
    """Compute something on each GPU, and fail if the machine has a GPU that torch does not see."""
    gpus = [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
    if not gpus and Path("/dev/nvidia0").exists() and "CUDA_VISIBLE_DEVICES" not in os.environ:
        raise RuntimeError(f"this machine has a GPU, which torch {torch.__version__} cannot use")
    for i in range(len(gpus)):
        torch.ones(8, 8, device=i).square().sum().item()
    return f"{usable_cores()} cores of {cpu_name()}; {', '.join(gpus) or 'no GPU'}"


def _torchvision() -> str:
    """Import timm, which imports torchvision, and so fails if that does not fit this torch."""
    import timm

    return f"imports, and timm has {len(timm.list_models()):,} encoders"


def _cache() -> str:
    """Write and lock a file in the cache's default folder, which is made if need be."""
    cache = DataConfig().cache
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as scratch, locked(Path(scratch, "lock"), timeout=5):
        return f"{cache}, {shutil.disk_usage(cache).free / 1e9:.0f} GB free"


def _ffcv() -> str:
    """Pack four tiny images into a scratch cache, and load two of them back through FFCV."""
    if not find_spec("ffcv"):
        raise _Absent("not installed, so images use the memmap loader")
    pixels = np.random.default_rng(0).integers(256, size=(4, 8, 8, 3), dtype=np.uint8)
    with tempfile.TemporaryDirectory() as scratch:
        images = ImageArrays(pixels)
        settings = DataConfig(cache_dir=Path(scratch), loader="ffcv")
        pack = Pack(images, settings, size=8)
        (records,) = ImageStore(settings).open(images, [pack])  # writes the shards, and maps them into memory
        (served,) = pack.open(records).batches([np.array([3, 1])])
    if not np.array_equal(served, pixels[[3, 1]]):
        raise RuntimeError("it serves other pixels than were written")
    return "writes and reads an image cache"


def _slurm() -> str:
    if not slurm.is_available():
        raise _Absent("no sbatch on this machine")
    return "partitions " + ", ".join(slurm.ask("sinfo", "--noheader", "--format=%P").split())


def _collectives() -> str:
    """Start several ranks, each of which runs `_self_test`."""
    gpus = torch.cuda.device_count()
    ranks = gpus if gpus > 1 else 2
    backend = "nccl" if gpus > 1 else "gloo"
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    with subprocess.Popen([*launcher, "-m", __name__, backend], stderr=subprocess.PIPE, text=True) as test:
        try:
            _, errors = test.communicate(timeout=SELF_TEST_SECONDS)
        finally:
            test.terminate()  # not `kill`: the launcher must end its ranks
    if test.returncode:
        raise RuntimeError(next((line for line in errors.splitlines() if "Error" in line), errors[-300:]))
    return f"{ranks} ranks over {backend} give the loss and gradient of one process"


def _self_test(backend: str) -> None:
    """On one rank, check that the loss that the ranks share has the gradient of the whole batch's loss."""
    from ccl_dist.nn import distributed
    from ccl_dist.nn.public_loss import ConditionalInfoNCE

    device = torch.device("cpu") if backend == "gloo" else torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    if device.type == "cuda":
        torch.cuda.set_device(device)
    torch.distributed.init_process_group(backend)
    ranks = distributed.world_size()
    rank = distributed.rank()
    # Every rank draws the same whole batch, [2 views, 8 rows for each rank, 4 dimensions].
    views = torch.randn(2, 8 * ranks, 4, generator=torch.manual_seed(0), dtype=torch.float64)
    views = views.to(device).requires_grad_()
    groups = torch.arange(8 * ranks, device=device) % 3
    whole_loss = ConditionalInfoNCE(gather=False)(views[0], views[1], groups)
    (whole_gradient,) = torch.autograd.grad(whole_loss, views)

    own_rows = slice(8 * rank, 8 * rank + 8)
    shared_loss = ConditionalInfoNCE()(views[0, own_rows], views[1, own_rows], groups[own_rows])  # gathers the others
    (own_gradient,) = torch.autograd.grad(shared_loss, views)
    mean_gradient = distributed.all_sum(own_gradient) / ranks
    torch.testing.assert_close(mean_gradient, whole_gradient)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    _self_test(sys.argv[1])
