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
    rng, path, rows = np.random.default_rng(0), bench.scratch / "wide.csv", []
    for words in (0, 32):
        x = pd.DataFrame(rng.uniform(1, 10, (400, 96)).round(3)).add_prefix("x")
        x = x.assign(**{name: rng.choice(["red", "green", "blue"], 400) for name in x.columns[:words]})
        x.assign(sex=rng.choice(["f", "m"], 400), y=(y := rng.integers(2, size=400))).to_csv(path, index=False)
        settings = [f"data.path={path}", "data.sensitive=sex", "data.label=y", f"out={bench.scratch}/served{words}"]
        quick = ["train.max_steps=1", "train.device=cpu", "eval.leakage=false", "eval.report=false"]
        model = load(run_config(load_config("table", [*settings, *quick])).path)
        columns = make_column_transformer((OneHotEncoder(), x.columns[:words]), remainder=StandardScaler())
        peer = make_pipeline(columns, MLPClassifier((100, 100, 100), tol=1, n_iter_no_change=1)).fit(x, y)
        contenders = {"theirs": partial(peer.predict_proba, x[:1]), "ours": partial(model.predict, x[:1])}
        seconds = bench.interleaved({name: partial(many_times, each) for name, each in contenders.items()})
        rows.append([str(words), *(spread(1000 * each / CALLS, ".1f") for each in seconds.values())])
    return ["columns of text", "scikit-learn, ms", "ours, ms"], rows
