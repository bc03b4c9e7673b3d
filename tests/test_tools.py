"""The commands behind the measured figures. No test asks for a speed."""

import re
import shlex
import sys
from importlib import import_module

import pandas as pd
import pytest
from fairlearn.metrics import demographic_parity_difference

from ccl_dist.core.config_files import CONFIGS
from tests.helpers import ROOT, ccl, execute
from tools import gpu_report
from tools.benchmark.timing import Bench
from tools.results import figures, plan, running, sheet
from tools.results.peer import Peer
from tools.synthetic import people


@pytest.mark.parametrize("case", ["loss", "views", "adapt", "epoch", "adult", "reading", "serving", "world", "workers"])
@pytest.mark.slow
def test_a_benchmark_gives_a_figure_for_each_contender(case, tmp_path, monkeypatch):
    monkeypatch.setenv("LIGHTLY_DID_VERSION_CHECK", "True")
    header, rows = import_module(f"tools.benchmark.{case}").run(Bench("cpu", 1, None, tmp_path, smoke=True))
    assert len(rows) > 1
    for row in rows:
        assert len(row) == len(header)
    values = [float(re.match(r"[\d.]+", row[-1])[0]) for row in rows]
    assert max(values) > 0
    assert len({tuple(row[:-1]) for row in rows}) == len(rows), "each contender has one line"


def test_every_planned_experiment_loads_and_has_folders_of_its_own():
    experiments = [each for study in plan.STUDIES.values() for each in study]
    assert len({each.folders()[0] for each in experiments}) == len(experiments)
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
    assert figures.mean(Peer(raw), "dp").value < 0.2 < figures.mean(raw, "dp", constrained=False).value


@pytest.mark.slow
def test_the_gpu_report_is_rehearsed_on_the_cpu(tmp_path):
    execute("make", "-C", ROOT, "gpu-report", f"PYTHON={sys.executable}", f"ARGS=--rehearse --out {tmp_path}/report.md")
    report = (tmp_path / "report.md").read_text()
    assert report.count(": passed") == len(gpu_report.parts(rehearse=True))
    assert "PyTorch version" in report
    assert "hours for 100 epochs" in report


def test_a_part_of_the_gpu_report_survives_the_others(tmp_path):
    scripts = {"crash": "import os; os.abort()", "hang": "import time; print('so far'); time.sleep(600)"}
    parts = [gpu_report.Part(title, ["-c", script], 3) for title, script in scripts.items()]
    assert not gpu_report.write_report([*parts, gpu_report.Part("fine", ["-V"], 60)], out := tmp_path / "report.md")
    assert re.search(r"(?s)crash: failed.*hang: ran out of time.*so far.*fine: passed.*Python 3", out.read_text())


@pytest.mark.slow
def test_an_experiments_command_and_its_line_of_the_csv_give_the_same_figures(table_run, tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "ROOT", tmp_path / "results")
    experiment = plan.Experiment("table", "ccl", tuple(table_run[1:]), seeds=5, pooled=True)
    monkeypatch.setitem(plan.STUDIES, "paper", [experiment])
    running.run(experiment)
    for _ in range(2):
        sheet.update(tmp_path / "all.csv", "paper")
    (line,) = pd.read_csv(tmp_path / "all.csv").itertuples()
    assert ccl(*shlex.split(line.command)[1:], "out=again") == 0
    again = pd.read_csv("again/results.csv").query("metric == 'dp'").squeeze()
    assert (line.dp, line.dp_low) == pytest.approx((again.value, again.low), abs=1e-4)
