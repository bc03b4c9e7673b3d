"""What `ccl check` does after its start-up, beside pandas.read_csv on the same file of numbers like 3.142."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from ccl_dist.core.config import DataConfig
from ccl_dist.data.sources import load_dataset
from ccl_dist.data.summary import summarise
from tools.benchmark.timing import Bench, Table, spread


def check(path: Path) -> None:
    summarise(load_dataset(DataConfig(path=path, sensitive=["sex"], label=["y"])))


def run(bench: Bench) -> Table:
    rng = np.random.default_rng(0)
    path = bench.scratch / "numbers.csv"
    rows = []
    for n, columns in ((bench.size(170_000, 300), 130), (200, 60), (200, 120), (200, 240)):
        frame = pd.DataFrame(rng.uniform(1, 10, (n, columns))).add_prefix("x")
        frame = frame.assign(sex=rng.choice(["female", "male"], n), y=rng.integers(2, size=n))
        frame.to_csv(path, index=False, float_format="%.3f")
        theirs, ours = bench.interleaved({"pandas": partial(pd.read_csv, path), "ours": partial(check, path)}).values()
        rows.append([f"{n:,}", str(columns), spread(theirs, ".3f"), spread(ours, ".2f"), spread(ours / theirs, ".1f")])
    return ["rows", "columns", "pandas, s", "ours, s", "ratio"], rows
