"""An audit of a million rows in two groups, with intervals."""

import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from fairlearn.metrics import MetricFrame, false_positive_rate, selection_rate, true_positive_rate
from sklearn.metrics import accuracy_score

from ccl_dist import audit
from ccl_dist.metrics.intervals import DRAWS
from tools.benchmark.timing import Bench, Table, spread

ROWS = 1_000_000
PEER_DRAWS = 2  # useless as an interval, but a thousand would take it hours


def run(bench: Bench) -> Table:
    rng = np.random.default_rng(0)
    label = rng.integers(2, size=ROWS)
    frame = pd.DataFrame({"y": label, "p": label ^ (rng.random(ROWS) < 0.2), "g": rng.choice(["female", "male"], ROWS)})
    rates = {
        "accuracy": accuracy_score,
        "selection": selection_rate,
        "tpr": true_positive_rate,
        "fpr": false_positive_rate,
    }

    def command(path: Path) -> None:
        flags = ["--label", "y", "--prediction", "p", "--group", "g"]
        subprocess.run([sys.executable, "-m", "ccl_dist", "audit", path, *flags], check=True, capture_output=True)

    def fairlearn() -> None:
        MetricFrame(
            metrics=rates,
            y_true=frame.y,
            y_pred=frame.p,
            sensitive_features=frame.g,
            n_boot=PEER_DRAWS,
            ci_quantiles=[0.025, 0.975],
        ).difference_ci()

    with tempfile.TemporaryDirectory() as scratch:
        large = Path(scratch, "large.csv")
        small = Path(scratch, "small.csv")
        frame.to_csv(large, index=False)
        frame.head(100).to_csv(small, index=False)
        contenders = {
            f"fairlearn MetricFrame, {PEER_DRAWS} resamples": fairlearn,
            f"audit(), {DRAWS:,} resamples": lambda: audit(label=frame.y, prediction=frame.p, group=frame.g),
            "ccl audit on the CSV, start to end": lambda: command(large),
            "ccl audit on 100 rows, start to end": lambda: command(small),
        }
        seconds = replace(bench, rounds=1).interleaved(contenders, warm_up=False)
    base = next(iter(seconds.values()))
    rows = [[name, spread(times, ".2f"), spread(base / times, ".0f")] for name, times in seconds.items()]
    rows[-1][-1] = ""  # 100 rows have no ratio to a million
    return ["what", "seconds", "ratio"], rows
