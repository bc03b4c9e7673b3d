"""The commands behind the measured figures. No test asks for a speed."""

import getpass
import multiprocessing
import re
import shlex
import sys
from importlib import import_module

import pandas as pd
import pytest
from fairlearn.metrics import demographic_parity_difference

from ccl_dist.core.config_files import CONFIGS
from tests.forks import FORKED
from tests.helpers import ROOT, ccl, execute
from tools import gpu_report
from tools.benchmark.timing import Bench
from tools.results import figures, plan, running, sheet
from tools.results.peer import Peer
from tools.synthetic import people


@pytest.fixture
def benchmark(tmp_path, monkeypatch):
    """A function that runs one round of a benchmark at tiny sizes. Its processes are forks, which start at once."""
    monkeypatch.setenv("LIGHTLY_DID_VERSION_CHECK", "True")
    monkeypatch.setattr(multiprocessing, "get_context", lambda _=None: FORKED)

    def run(case):
        header, rows = import_module(f"tools.benchmark.{case}").run(Bench("cpu", 1, None, tmp_path, smoke=True))
        assert all(len(row) == len(header) for row in rows)
        assert len({tuple(row[:-1]) for row in rows}) == len(rows), "each contender has one line"
        return rows

    return run


def before_rounding(cell):
    """The least and the most that a figure can have been. Over one round, its median and its range are one number."""
    median, least, most = re.fullmatch(r"([\d,.]+) \((.+) to (.+)\)", cell).groups()
    assert median == least == most
    value = float(median.replace(",", ""))
    half_a_digit = 0.5 * 10 ** -len(median.partition(".")[2])
    return value - half_a_digit, value + half_a_digit


def assert_is_ratio(ratio, numerator, denominator):
    """Check that two cells hold positive figures, and that `ratio` is their ratio as far as rounding can tell."""
    low, high = before_rounding(ratio)
    top_low, top_high = before_rounding(numerator)
    bottom_low, bottom_high = before_rounding(denominator)
    assert top_low > 0 and bottom_low > 0
    assert low <= top_high / bottom_low and top_low / bottom_high <= high, (ratio, numerator, denominator)


RACES = {
    "views": ["kornia", "ours", "ours, compiled", "two plain float copies"],
    "adapt": ["the bare network, fp32", "ours"],
    "epoch": ["lightly", "ours", "the bare encoder"],
    "adult": ["plain PyTorch", "ours", "the bare encoder"],
    "workers": ["one", "two", "two that share nothing"],
}


@pytest.mark.slow
@pytest.mark.parametrize("case", RACES)
def test_a_race_gives_each_contenders_speed_and_its_ratio_to_the_firsts(case, benchmark):
    names, speeds, ratios = zip(*benchmark(case), strict=True)
    assert [name.replace("bf16", "fp32") for name in names] == RACES[case]  # the precision depends on the processor
    for ratio, speed in zip(ratios, speeds, strict=True):
        assert_is_ratio(ratio, speed, speeds[0])


@pytest.mark.slow
def test_the_loss_is_timed_beside_its_peer_at_each_size(benchmark):
    rows = benchmark("loss")
    assert [row[0] for row in rows] == ["256", "64", "64"]
    for _, _, theirs, ours, ratio in rows:
        assert_is_ratio(ratio, theirs, ours)


@pytest.mark.slow
def test_reading_is_timed_beside_pandas_at_each_width(benchmark):
    rows = benchmark("reading")
    assert [row[1] for row in rows] == ["130", "60", "120", "240"]
    for _, _, theirs, ours, ratio in rows:
        assert_is_ratio(ratio, ours, theirs)


@pytest.mark.slow
def test_serving_is_timed_beside_scikit_learn_with_and_without_text(benchmark):
    rows = benchmark("serving")
    assert [row[0] for row in rows] == ["0", "32"]
    assert all(before_rounding(time)[0] > 0 for _, *times in rows for time in times)


@pytest.mark.slow
def test_a_rank_of_a_large_world_is_timed_beside_one_of_a_small_one(benchmark):
    (_, few), (_, many), (_, ratio), (terms, megabytes) = benchmark("world")
    assert_is_ratio(ratio, many, few)
    assert terms == "the terms of cluster, MB"
    assert megabytes.isdecimal()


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
def test_the_gpu_report_is_rehearsed_on_the_cpu(tmp_path, monkeypatch):
    earlier = [tmp_path / f"pytest-of-{getpass.getuser()}" / f"pytest-{number}" for number in range(5)]
    for folder in earlier:
        folder.mkdir(parents=True)
    monkeypatch.setenv("PYTEST_DEBUG_TEMPROOT", str(tmp_path))
    execute("make", "-C", ROOT, "gpu-report", f"PYTHON={sys.executable}", f"ARGS=--rehearse --out {tmp_path}/report.md")
    assert all(folder.exists() for folder in earlier), "it spent its time on deleting what other test runs left"
    report = (tmp_path / "report.md").read_text()
    assert report.count(": passed") == len(gpu_report.parts(rehearse=True, scratch=tmp_path))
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
