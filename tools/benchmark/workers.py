"""Two separate `ccl pack` commands beside one, with a core each, on 200 px JPEG files. Imports are not counted."""

import os
import shutil
from functools import partial

import numpy as np

from ccl_dist.core.config_files import load_config
from ccl_dist.runs.run import pack
from tools.benchmark.fresh import costs_of
from tools.benchmark.ours import own_photos
from tools.benchmark.timing import Bench, Table, spread


def run(bench: Bench) -> Table:
    count, cache, cores = bench.size(40_000, 40), bench.scratch / "workers", sorted(os.sched_getaffinity(0))
    settings = [*own_photos(bench, "for workers", range(count), 200), "data.image_size=128", f"data.cache_dir={cache}"]
    work = partial(pack, [load_config("images", [*settings, *["data.loader=memmap"] * bench.smoke])])

    def seconds(workers: int) -> float:
        shutil.rmtree(cache, ignore_errors=True)
        return max(cost.seconds for cost in costs_of(work, [{cores[each % len(cores)]} for each in range(workers)]))

    one, two = np.array([[seconds(1), seconds(2)] for _ in range(bench.rounds)]).T
    rows = [
        [name, spread(count / each, ",.0f"), spread(one / each, ".2f")] for name, each in (("one", one), ("two", two))
    ]
    return ["workers", "images/s", "ratio"], rows
