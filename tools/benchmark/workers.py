"""Two separate `ccl pack` commands beside one, with a core each, on 200 px JPEG files. Imports are not counted.

Two that each fill a cache of their own show what the cores allow.
"""

import os
import shutil
from functools import partial
from pathlib import Path

import numpy as np

from ccl_dist.core.config_files import load_config
from ccl_dist.runs.run import pack
from tools.benchmark.fresh import costs_of
from tools.benchmark.ours import own_photos
from tools.benchmark.timing import Bench, Table, spread


def pack_into(caches: Path, settings: list[str], is_shared: bool) -> None:
    cache = caches / ("shared" if is_shared else str(os.getpid()))
    pack([load_config("images", [*settings, f"data.cache_dir={cache}"])])


def run(bench: Bench) -> Table:
    count = bench.size(40_000, 40)
    caches = bench.scratch / "workers"
    cores = sorted(os.sched_getaffinity(0))
    settings = [*own_photos(bench, "for workers", range(count), 200), "data.image_size=128"]
    if bench.smoke:
        settings.append("data.loader=memmap")

    def seconds(workers: int, is_shared: bool = True) -> float:
        shutil.rmtree(caches, ignore_errors=True)
        own_cores: list[set[int] | None] = [{cores[worker % len(cores)]} for worker in range(workers)]
        costs = costs_of(partial(pack_into, caches, settings, is_shared), own_cores)
        return max(cost.seconds for cost in costs)

    rounds = [[seconds(1), seconds(2), seconds(2, is_shared=False)] for _ in range(bench.rounds)]
    one, two, apart = np.transpose(rounds)
    contenders = {"one": one, "two": two, "two that share nothing": apart / 2}  # those pack all images twice
    rows = [[name, spread(count / times, ",.0f"), spread(one / times, ".2f")] for name, times in contenders.items()]
    return ["workers", "images/s", "ratio"], rows
