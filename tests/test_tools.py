"""The commands behind the measured figures. No test asks for a speed."""

import math
import re
from importlib import import_module

import pandas as pd
import pytest
from fairlearn.metrics import demographic_parity_difference

from ccl_dist.config import CONFIGS
from tools.benchmark.timing import Bench
from tools.results import figures, plan, running
from tools.results.peer import Peer
from tools.synthetic import people


@pytest.mark.parametrize(
    "case", ["loss", "views", "epoch", "adult", "reading", "serving", pytest.param("paper", marks=pytest.mark.cuda)]
)
@pytest.mark.slow
def test_a_benchmark_gives_a_figure_for_each_contender(case, device, tmp_path, monkeypatch):
    monkeypatch.setenv("LIGHTLY_DID_VERSION_CHECK", "True")
    if case == "paper" and device == "cpu":
        pytest.skip("it is for GPUs")
    header, rows = import_module(f"tools.benchmark.{case}").run(Bench(device, 1, None, tmp_path, smoke=True))
    assert len(rows) > 1
    for row in rows:
        assert len(row) == len(header)
        assert math.isfinite(float(re.match(r"[\d.]+", row[-1])[0]))


def test_every_planned_experiment_loads_and_has_folders_of_its_own():
    experiments = [each for study in plan.STUDIES.values() for each in study]
    assert len({each.config(0).folder for each in experiments}) == len(experiments)
    page = (CONFIGS.parent / "docs" / "results.md").read_text()
    assert all(page.count(f"<!-- {study} -->") == 1 for study in plan.STUDIES)


def test_pooled_figures_are_those_of_every_row_once_and_the_peer_keeps_its_budget(table_run, tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "ROOT", tmp_path)
    people(3000).to_csv(path := tmp_path / "t.csv", index=False)
    monkeypatch.setattr(
        plan, "COMMON", (*table_run[1:], f"data.path={path}", "eval.max_dp=0.1", "data.test_fraction=0.5")
    )
    raw = plan.Experiment("table-fair", "raw", seeds=2, pooled=True)
    running.run(raw)
    assert running.is_complete(raw)
    rows = pd.concat(pd.read_csv(run.path / "predictions.csv") for run in raw.folders())
    assert sorted(rows["row"]) == list(range(3000))
    dp = demographic_parity_difference(rows["label"], rows["prediction"], sensitive_features=rows["group"])
    assert figures.mean(raw, "dp").value == pytest.approx(dp)
    assert figures.mean(Peer(raw), "dp").value < 0.2 < figures.mean(raw, "dp", budget=False).value
