"""Fairness constraints, in runs and exports."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ccl_dist import load
from ccl_dist.constraints.proxies import describe_effect
from ccl_dist.report.results import run_warnings
from tests.helpers import ccl, codes, read, refused, train
from tools.synthetic import people


def applicants(n, seed):
    frame, rng = people(n, seed), np.random.default_rng(seed + 1)
    title = np.where((frame.sex == "Male") ^ (rng.random(n) < 0.1), "Mr", "Ms")
    return frame.assign(title=title, applicant=[f"{number:06d}" for number in range(n)])


@pytest.fixture(scope="module")
def lender(table_run, tmp_path_factory):
    applicants(6000, 0).to_csv(path := tmp_path_factory.mktemp("lender") / "t.csv", index=False)
    return [*table_run, f"data.path={path}", "method=raw", "eval.max_dp=0.1"]


def test_a_run_carries_its_certificate_into_the_page_the_card_and_the_predictions(lender):
    run = train(*lender, "eval.report=true")
    certificate = read(run)["tasks"]["repaid"]["budget"]["certificate"]
    assert read(run)["rows"]["val"] < certificate["rows"] < 3000
    assert certificate["positive"] == "yes"
    assert "the certificate" in (run / "report.html").read_text()
    assert ccl("export", run, "--out", "model") == 0
    assert load("model").certificates["repaid"].to_dict() == certificate
    card = Path("model/README.md").read_text()
    assert "at 95% confidence" in card
    proxy = read(run)["tasks"]["repaid"]["budget"]["leans_on"][0]
    assert proxy["column"] == "title"
    assert describe_effect(proxy) in card

    (new := applicants(30_000, 5)).drop(columns=["sex", "repaid"]).to_csv("new.csv", index=False)
    assert ccl("predict", "model", "new.csv", "--keep", "applicant", "--out", "p.csv") == 0
    predicted = pd.read_csv("p.csv", dtype={"applicant": str})
    assert predicted.applicant.equals(new.applicant)
    assert 0.03 < np.ptp(predicted.prediction.groupby(new.sex).mean()) <= 0.1
    assert (predicted.prediction == (predicted.score > 0.5)).all()
    by_sex = predicted.probability.groupby(new.sex).mean()
    np.testing.assert_allclose(by_sex, (new.repaid == "yes").groupby(new.sex).mean(), atol=0.03)

    own = pd.read_csv(run / "predictions.csv")
    assert load("model").predict(applicants(6000, 0)).prediction[own.row].tolist() == own.prediction.tolist()


@pytest.mark.parametrize("fitted", ["method=ccl-align", "eval.erase=true"])
def test_rows_that_an_embedding_was_fitted_to_do_not_judge_it(fitted, lender):
    run = train(*lender, fitted, "train.epochs=1", "data.val_fraction=0.4")
    certificate = read(run)["tasks"]["repaid"]["budget"]["certificate"]
    assert certificate["rows"] == read(run)["rows"]["val"]
    with refused("too-few-to-certify", "raise data.val_fraction"):
        train(*lender, fitted, "data.val_fraction=0.02", "out=few")
    assert not Path("few").exists(), "it is refused before training"


def test_a_tiny_intersection_is_named_and_each_attribute_can_be_held_alone(lender):
    several = [*lender, "data.sensitive=[sex, age>76, region==east]", "eval.max_dp=0.15"]
    with refused("too-few-to-certify", "'sex=Female & age>76 & region==east'", "budget_groups=each"):
        train(*several)
    budget = read(train(*several, "eval.budget_groups=each"))["tasks"]["repaid"]["budget"]
    assert [claim["attribute"] for claim in budget["certificate"]["claims"]] == ["sex", "age>76", "region==east"]


def test_without_a_confidence_every_limit_still_works_with_a_warning(lender):
    for name, limit in {"released": "eval.max_dp=0.1", "new": "eval.min_impact_ratio=0.8"}.items():
        metrics = read(train(*lender, "eval.confidence=null", limit, f"out={name}"))
        assert "no-confidence" in codes(run_warnings(metrics))
    claims = metrics["tasks"]["repaid"]["budget"]["certificate"]["claims"]
    (claim,) = (each for each in claims if each["metric"] == "impact_ratio")
    assert claim["estimate"] >= claim["bound"] >= 0.8
    assert metrics["validation"]["repaid"]["impact_ratio"]["low"] < claim["estimate"]
    assert metrics["validation"]["repaid"]["impact_ratio"]["high"] > claim["estimate"]
    assert "no-confidence" not in codes(run_warnings(read(train(*lender))))


def test_limits_that_leave_less_than_the_majority_class_get_a_warning(lender):
    frame = applicants(3000, 0)
    frame.assign(
        repaid=np.where(frame.index < 2000, frame.repaid, "no"), part=["train"] * 2000 + ["test"] * 1000
    ).to_csv("t.csv", index=False)
    run = train(*lender, "data.path=t.csv", "data.split_column=part", "eval.max_dp=0.3")
    assert "under-majority" in codes(read(run)["tasks"]["repaid"]["flags"])


def test_too_few_rows_name_a_limit_that_they_can_certify(lender):
    few = [*lender, "eval.erase=true", "data.val_fraction=0.1"]
    with refused("too-few-to-certify") as refusal:
        train(*few, "eval.max_dp=0.02")
    limit = re.search(r"can certify about dp at most ([\d.]+\d)", str(refusal.value))[1]
    (claim,) = read(train(*few, f"eval.max_dp={limit}"))["tasks"]["repaid"]["budget"]["certificate"]["claims"]
    assert claim["bound"] <= float(limit) < 0.25
