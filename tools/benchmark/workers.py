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
    count, caches, cores = bench.size(40_000, 40), bench.scratch / "workers", sorted(os.sched_getaffinity(0))
    settings = [*own_photos(bench, "for workers", range(count), 200), "data.image_size=128"]
    settings += ["data.loader=memmap"] * bench.smoke

    def seconds(workers: int, is_shared: bool = True) -> float:
        shutil.rmtree(caches, ignore_errors=True)
        own_cores: list[set[int] | None] = [{cores[each % len(cores)]} for each in range(workers)]
        return max(cost.seconds for cost in costs_of(partial(pack_into, caches, settings, is_shared), own_cores))

    one, two, apart = np.array([[seconds(1), seconds(2), seconds(2, is_shared=False)] for _ in range(bench.rounds)]).T
    contenders = {"one": one, "two": two, "two that share nothing": apart / 2}
    rows = [[name, spread(count / each, ",.0f"), spread(one / each, ".2f")] for name, each in contenders.items()]
    return ["workers", "images/s", "ratio"], rows
