"""Erasure, constraints and alignment, each with the control in which it is switched off."""

import numpy as np
import pandas as pd
import pytest
import torch
from concept_erasure import LeaceEraser

from ccl_dist import load
from ccl_dist.core.layers import fit_eraser
from tests.helpers import ccl, codes, dataset, read, train
from tools.synthetic import people


@pytest.fixture(scope="module")
def large(table_run, tmp_path_factory):
    """A table in which `title` is a noisy proxy of sex."""
    frame = people(6000)
    frame["title"] = np.where((frame.sex == "Male") ^ (np.random.default_rng(1).random(6000) < 0.1), "Mr", "Ms")
    frame.to_csv(path := tmp_path_factory.mktemp("large") / "t.csv", index=False)
    return [*table_run, f"data.path={path}", "data.val_fraction=0.3"]


def task(run, part="tasks"):
    return read(run)[part]["repaid"]


def test_the_eraser_is_leace():
    rng = np.random.default_rng(0)
    groups = rng.integers(3, size=500)
    x = ((rng.normal(size=(500, 8)) + rng.normal(size=(3, 8))[groups]) @ rng.normal(size=(8, 8))).astype(np.float32)
    peer = LeaceEraser.fit(
        torch.tensor(x).double(), torch.eye(3).double()[groups], shrinkage=False, constrain_cov_trace=False
    )
    np.testing.assert_allclose(fit_eraser(x, groups)(x), peer(torch.tensor(x).double()), atol=1e-3)


@pytest.mark.usefixtures("one_attacker")
def test_erasure_defeats_the_linear_probe_and_travels_with_the_export(large):
    plain, erased = (train(*large, "eval.leakage=true", f"eval.erase={on}", f"out={on}") for on in (False, True))
    assert read(plain)["leakage"]["linear_auc"]["low"] > 0.8
    assert read(erased)["leakage"]["linear_auc"]["value"] == pytest.approx(0.5, abs=0.06)
    assert ccl("export", erased, "--out", "model") == 0
    frame = pd.read_csv(large[-2].partition("=")[2])[dataset(*large).split == 0]
    x = load("model").embed(frame)
    np.testing.assert_allclose(x[frame.sex == "Male"].mean(axis=0), x.mean(axis=0), atol=1e-4)


@pytest.mark.parametrize(
    ("limits", "sensitive"), [({"dp": 0.1}, "sex"), ({"eo": 0.08}, "sex"), ({"dp": 0.2, "eo": 0.3}, "[sex, age>50]")]
)
def test_limits_are_met_by_the_best_head_that_can(limits, sensitive, large):
    arguments = [*large, "method=raw", "eval.confidence=null", f"data.sensitive={sensitive}"]
    free = task(train(*arguments, "out=free"), "validation")
    run = train(*arguments, *(f"eval.max_{gap}={limit}" for gap, limit in limits.items()), "eval.report=true")
    held, budget = task(run, "validation"), task(run)["budget"]
    assert any(free[gap]["value"] > limit for gap, limit in limits.items())
    assert all(claim["bound"] <= claim["limit"] for claim in budget["certificate"]["claims"])
    assert held["accuracy"]["value"] > free["accuracy"]["value"] - 0.06
    frontier = pd.DataFrame(budget["frontier"]["validation"])
    within = frontier.query(" and ".join(f"{gap} <= {limit}" for gap, limit in limits.items()))
    assert budget["chosen"] in within.index
    assert frontier.accuracy[budget["chosen"]] > within.accuracy.max() - 0.005
    assert frontier.accuracy[0] == pytest.approx(frontier.accuracy.max(), abs=0.01)  # two errors, on 2,400 judges
    assert budget["met_on_test"] == all(task(run)[gap]["value"] <= limit for gap, limit in limits.items())
    assert "frontier of raw" in (run / "report.html").read_text()

    own = pd.read_csv(run / "predictions.csv")
    blind = pd.read_csv(large[-2].partition("=")[2]).drop(columns=["sex", "repaid"])
    predicted = load(run).predict(blind)
    assert predicted.prediction[own.row].tolist() == own.prediction.tolist()
    assert (predicted.score - 0.5).abs().min() > 1e-7, "rounding would decide this row"


def test_limits_that_only_a_constant_meets_say_so(large):
    run = train(*large, "method=raw", "eval.max_dp=0", "eval.confidence=null")
    assert "constant" in codes(task(run)["flags"])


def test_a_balanced_head_gains_balanced_accuracy(large):
    runs = (
        train(*large, "method=raw", "data.label=income>55000", f"eval.balanced={on}", f"out={on}")
        for on in (False, True)
    )
    plain, balanced = (read(run)["tasks"]["income>55000"]["balanced_accuracy"]["value"] for run in runs)
    assert balanced > plain + 0.1


@pytest.mark.parametrize("change", ["loss.align=mmd", "loss.align=sinkhorn", "data.known_fraction=0.3"])
@pytest.mark.slow
@pytest.mark.usefixtures("one_attacker")
def test_alignment_hides_the_attribute_and_weight_zero_does_not(change, large):
    arguments = [*large, "method=ccl-align", change, "eval.leakage=true", "train.lr=0.01", "train.batch_size=128"]
    off, on = (read(train(*arguments, f"loss.align_weight={weight}", f"out={weight}")) for weight in (0, 20))
    assert on["leakage"]["linear_auc"]["high"] < off["leakage"]["linear_auc"]["low"]
