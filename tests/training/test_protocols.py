"""A continuous attribute, skewed rows, probes for them, and the curves."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import r2_score
from sklearn.neighbors import KNeighborsClassifier

from ccl_dist import load
from ccl_dist.data.summary import summarise
from ccl_dist.metrics.intervals import Bootstrap
from ccl_dist.metrics.regressors import r_squared
from ccl_dist.runs import callbacks
from ccl_dist.runs.preparation import components_of
from ccl_dist.tables.splits import Split
from ccl_dist.training.probing import Probing
from ccl_dist.training.runtime import local_runtime
from ccl_dist.training.startup import start
from tests.helpers import ccl, config, curve, dataset, read, train, weights
from tools.synthetic import people


@pytest.fixture(scope="module")
def shortcut(table_run, tmp_path_factory):
    """The group is plain to see, and the label is not."""
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("shortcut") / "t.csv"
    y, g = rng.integers(2, size=(2, 6000))
    pd.DataFrame({"a": rng.normal(y, 0.7), "b": rng.normal(g, 0.2), "repaid": y, "sex": g}).to_csv(path, index=False)
    return [*table_run, f"data.path={path}", "method=raw"]


def test_skewed_rows_train_and_equal_cells_test(shortcut):
    plain, data, other = (dataset(*shortcut, f"data.skew={skew}") for skew in ("null", 4, 9))
    cells = [
        np.bincount(2 * data.tasks["repaid"].codes[rows] + data.groups.codes[rows]) for rows in map(data.rows, Split)
    ]
    assert (cells[0] / cells[0][1]).tolist() == [4, 1, 1, 4]
    assert np.ptp(cells[1]) == np.ptp(cells[2]) == 0
    assert set(data.rows(Split.TEST)) == set(other.rows(Split.TEST)) <= set(plain.rows(Split.TEST))
    assert data.dropped[-1].rows == 6000 - np.sum(cells) == 6000 - sum(summarise(data)["groups"].values())


@pytest.mark.parametrize("probe", ["linear", "mlp", "knn"])
def test_a_probe_weighted_by_cell_lifts_the_worst_cell(probe, shortcut):
    runs = (
        train(*shortcut, "data.skew=6", f"eval.probe={probe}", f"eval.balanced={how}", f"out={how}")
        for how in (False, "cells")
    )
    plain, weighted = (read(run)["tasks"]["repaid"]["worst_group_accuracy"] for run in runs)
    assert plain["value"] < 0.5
    assert weighted["value"] > plain["high"]


def test_knn_is_scikit_learns_and_is_never_exported(table_run, people_csv):
    run, frame, data = train(*table_run, "eval.probe=knn"), pd.read_csv(people_csv), dataset(*table_run)
    model, rows = load(run), data.rows(Split.TRAIN)
    peer = KNeighborsClassifier(20, weights=lambda distances: np.exp(-distances / 0.07), metric="cosine")
    expected = peer.fit((x := model.embed(frame))[rows], data.tasks["repaid"].codes[rows]).predict_proba(x)[:, 1]
    for scores in (model.predict(frame).score, model.to_torch()(model.prepare(frame))["score"]):
        assert np.isclose(scores, expected, atol=1e-3).mean() > 0.98  # rounding decides a few twentieth neighbours
    assert ccl("export", run, "--out", "model") == 2


def test_a_continuous_attribute_has_bins_for_its_gaps_and_r2_for_its_leakage(table_run):
    frame = people(2000)
    frame.assign(born=np.random.default_rng(0).normal(2020 - frame.age, 5)).to_csv("t.csv", index=False)
    arguments = [*table_run, "data.path=t.csv", "data.sensitive=age", "data.continuous=true"]
    run = train(*arguments, "method=raw", "eval.leakage=true", "eval.report=true")
    assert np.ptp(dataset(*arguments).groups.sizes()) < 150
    assert len(read(run)["tasks"]["repaid"]["groups"]) == 4
    worst, possible = read(run)["leakage"]["worst_r2"], 1 - 25 / (25 + frame.age.var())
    assert worst["low"] < possible < worst["high"]
    assert f"R2 {worst['value']:.3f}" in (run / "report.html").read_text()
    blind = read(train(*arguments, "method=raw", "data.drop=born", "eval.leakage=true", "out=blind"))
    assert blind["leakage"]["worst_r2"]["low"] == 0
    wide, narrow = (train(*arguments, f"loss.terms.ccl.bandwidth={h}", f"out={h}") for h in (100, "null"))
    assert curve(narrow)[0][1] < curve(wide)[0][1] - 2


def test_r_squared_is_scikit_learns():
    values, noise = np.random.default_rng(0).normal(size=(2, 300, 2))
    found = r_squared(values, values + noise / 2, Bootstrap(np.arange(300)))
    np.testing.assert_allclose(
        [each.value for each in found], r2_score(values, values + noise / 2, multioutput="raw_values")
    )


def test_curves_start_at_step_zero_and_describe_the_final_head(table_run):
    rare = [*table_run, "data.label=income>70000", "data.val_fraction=0.4", "eval.balanced=true", "train.lr=1e-9"]
    run, tag = train(*rare, "eval.every=10"), "validation/income>70000/accuracy"
    final = read(run)["validation"]["income>70000"]["accuracy"]["value"]
    assert curve(run, tag) == [(step, pytest.approx(final, abs=0.02)) for step in (0, 10, 15)]
    by_default = train(*rare, "eval.every=null", "out=default")
    assert curve(by_default, tag)[0][0] == curve(by_default, "validation/leakage/linear_auc")[0][0] == 0
    assert weights(by_default) == weights(train(*rare, "out=never"))


def test_the_default_probes_keep_to_their_share_of_the_time(table_run, monkeypatch):
    """On a clock of its own, by which a step takes 1 and a probe 2."""
    probes = []
    monkeypatch.setattr(Probing, "curves", lambda *_: probes.append(trainer.step) or {})
    monkeypatch.setattr(callbacks, "time", SimpleNamespace(monotonic=lambda: trainer.step + 2 * len(probes)))
    components = components_of(config(*table_run, "eval.every=null", "train.epochs=30"))
    with local_runtime(components.config.train) as runtime:
        trainer = components.trainer(start(components, runtime.device)[0], runtime)
        trainer.train([callbacks.OnlineProbe(components, SimpleNamespace(write=lambda *_: None))])
    assert 0.03 < 2 * len(probes) / trainer.step <= 0.05


def test_a_sample_without_the_rare_class_costs_only_its_curve(table_run, monkeypatch):
    monkeypatch.setattr(callbacks, "PROBED_ROWS", 20)
    people(600).assign(repaid=np.arange(600) % 100 == 0).to_csv("t.csv", index=False)
    run = train(*table_run, "data.path=t.csv", "eval.every=10", "seed=1")
    assert curve(run, "validation/repaid/accuracy") == []
    assert [step for step, _ in curve(run, "final_validation/repaid/accuracy")] == [21]
    assert [step for step, _ in curve(run, "validation/leakage/linear_auc")] == [0, 10, 20, 21]


def test_limits_that_are_refused_leave_an_earlier_answer_alone(table_run):
    run = train(*table_run, "data.val_fraction=0.4")
    assert ccl("eval", run, "eval.max_dp=0.5", "eval.confidence=null", "out=answer") == 0
    before = read("answer")
    assert ccl("eval", run, "eval.max_dp=0.5", "out=answer") == 0
    assert read("answer") == before, "it keeps its own confidence"
    assert ccl("eval", run, "eval.max_dp=0.001", "eval.confidence=0.95", "out=answer") == 2
    assert read("answer") == before
