"""A whole run on a CSV file (read, one epoch, probes) as the rows grow. The base is a run on 1,000 rows."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from tools.benchmark.timing import Bench, Table

SHAPES = {"like Adult": (6, 8), "all numbers": (30, 0)}  # columns of numbers, and of twelve categories


def write_table(path: Path, rows: int, numbers: int, categories: int) -> None:
    rng = np.random.default_rng(0)
    for start in range(0, rows, 50_000):  # in parts, since a child's peak memory starts from its parent's
        n = min(50_000, rows - start)
        frame = pd.DataFrame({f"x{i}": rng.normal(50, 20, n).round(3) for i in range(numbers)})
        frame = frame.assign(**{f"c{i}": rng.choice([f"kind {k}" for k in range(12)], n) for i in range(categories)})
        frame["sex"] = rng.choice(["female", "male"], n)
        frame["y"] = (frame.x0 + rng.normal(0, 20, n) > 50).astype(int)
        frame.to_csv(path, index=False, mode="a", header=start == 0)


def measure(rows: int, shape: tuple[int, int]) -> tuple[float, float, float, float]:
    """Return the seconds of the epoch and of the whole run, the peak memory in MB, and the encoded matrix in MB."""
    numbers, categories = shape
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "table.csv")
        write_table(path, rows, numbers, categories)
        settings = [f"data.path={path}", "data.sensitive=sex", "data.label=y", "train.epochs=1", f"out={scratch}/run"]
        start = time.perf_counter()
        command = [sys.executable, "-m", "ccl_dist", "train", "table", *settings]
        child = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            raise RuntimeError(f"the run failed:\n{output}")
        features = json.loads(Path(scratch, "run/data.json").read_text())["features"]
    epoch = float(re.search(r"Trained in ([\d.]+) s", output)[1])
    return epoch, time.perf_counter() - start, usage.ru_maxrss / 1000, 4 * rows * features / 1e6


def run(bench: Bench) -> Table:
    _, _, base, _ = measure(1000, SHAPES["like Adult"])
    rows = []
    for name, shape in SHAPES.items():
        for n in (100_000, 1_000_000):
            epoch, whole, peak, matrix = measure(n, shape)
            memory = [f"{matrix:,.0f}", f"{peak - base:,.0f}", f"{(peak - base) / matrix:.1f}"]
            rows.append([name, f"{n:,}", f"{epoch:.1f}", f"{whole:.0f}", *memory])
    header = ["table", "rows", "epoch s", "whole run s", "matrix MB", f"peak MB above {base:,.0f}", "times the matrix"]
    return header, rows
