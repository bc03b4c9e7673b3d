"""One row of 96 columns through a loaded model's `predict`, beside a scikit-learn pipeline with the same steps."""

from functools import partial

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from ccl_dist import load
from ccl_dist.core.config_files import load_config
from ccl_dist.runs.run import run as run_config
from tools.benchmark.timing import Bench, Table, spread

CALLS = 50


def many_times(predict: partial) -> None:
    for _ in range(CALLS):
        predict()


def run(bench: Bench) -> Table:
    rng = np.random.default_rng(0)
    path = bench.scratch / "wide.csv"
    rows = []
    for n_text in (0, 32):
        x = pd.DataFrame(rng.uniform(1, 10, (400, 96)).round(3)).add_prefix("x")
        text_columns = x.columns[:n_text]
        x = x.assign(**{name: rng.choice(["red", "green", "blue"], 400) for name in text_columns})
        sex = rng.choice(["f", "m"], 400)
        y = rng.integers(2, size=400)
        x.assign(sex=sex, y=y).to_csv(path, index=False)

        settings = [f"data.path={path}", "data.sensitive=sex", "data.label=y", f"out={bench.scratch}/served{n_text}"]
        quick = ["train.max_steps=1", "train.device=cpu", "eval.leakage=false", "eval.report=false"]
        model = load(run_config(load_config("table", [*settings, *quick])).path)
        columns = make_column_transformer((OneHotEncoder(), text_columns), remainder=StandardScaler())
        peer = make_pipeline(columns, MLPClassifier((100, 100, 100), tol=1, n_iter_no_change=1)).fit(x, y)

        contenders = {"theirs": partial(peer.predict_proba, x[:1]), "ours": partial(model.predict, x[:1])}
        seconds = bench.interleaved({name: partial(many_times, call) for name, call in contenders.items()})
        rows.append([str(n_text), *(spread(1000 * times / CALLS, ".1f") for times in seconds.values())])
    return ["columns of text", "scikit-learn, ms", "ours, ms"], rows
