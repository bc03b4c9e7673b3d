"""What a reviewer asks of an audit, against fairlearn and scikit-learn."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from fairlearn import metrics as fairlearn
from sklearn.calibration import calibration_curve
from sklearn.metrics import accuracy_score, precision_score, roc_auc_score

from ccl_dist import audit
from ccl_dist.core.storage import sha256
from tests.helpers import assert_reported, ccl, refused

RNG = np.random.default_rng(0)
SEX, RACE = RNG.choice(["f", "m"], 3000), RNG.choice(["<b>", "b", "c"], 3000)
SCORE = RNG.random(3000) * np.where(SEX == "m", 1, 0.8)
Y, GUESS, WEIGHT = (RNG.random(3000) < SCORE) * 1, (SCORE > 0.6) * 1, RNG.exponential(size=3000)
FRAME = pd.DataFrame({"sex": SEX, "race": RACE, "y": Y, "guess": GUESS, "p": SCORE, "fair": RNG.integers(2, size=3000)})


@pytest.mark.parametrize("weight", [None, WEIGHT], ids=["plain", "weighted"])
def test_every_figure_equals_its_peers(weight):
    ours = audit(label=Y, prediction=GUESS, score=SCORE, group=FRAME[["sex", "race"]], weight=weight).to_dict()
    rates = {
        "selection_rate": fairlearn.selection_rate,
        "tpr": fairlearn.true_positive_rate,
        "fpr": fairlearn.false_positive_rate,
        "precision": precision_score,
        "accuracy": accuracy_score,
    }
    weighted = {"sample_weight": np.ones(3000) if weight is None else weight}
    for content, groups in ((ours, FRAME[["sex", "race"]]), (ours["attributes"]["race"], RACE)):
        arguments = {"y_true": Y, "y_pred": GUESS, "sensitive_features": groups}
        theirs = fairlearn.MetricFrame(metrics=rates, sample_params=dict.fromkeys(rates, weighted), **arguments)
        expected = theirs.by_group.assign(impact_ratio=lambda each: each.selection_rate / each.selection_rate.max())
        found = [[group[name]["value"] for name in expected] for group in content["groups"].values()]
        np.testing.assert_allclose(found, expected)
        assert content["impact_ratio"]["value"] == pytest.approx(theirs.ratio()["selection_rate"])
        assert content["eo"]["value"] == pytest.approx(theirs.difference()[["tpr", "fpr"]].sum())
    assert ours["auc"]["value"] == pytest.approx(roc_auc_score(Y, SCORE, **weighted))
    assert ours["accuracy"]["value"] == pytest.approx(accuracy_score(Y, GUESS, **weighted))


def test_calibration_by_group_is_scikit_learns():
    women = audit(label=Y, prediction=GUESS, score=SCORE, group=SEX).to_dict()["groups"]["f"]["calibration"]
    expected = calibration_curve(Y[SEX == "f"], SCORE[SEX == "f"], n_bins=10)
    np.testing.assert_allclose(pd.DataFrame(women["bins"])[["outcome", "score"]].T, expected)
    assert women["excess"]["value"] == pytest.approx((SCORE - Y)[SEX == "f"].mean())


@pytest.mark.slow
@pytest.mark.parametrize("rates", [(0.3, 0.3), (0.12, 0.18), (0.3, 0.3, 0.3, 0.3), (0.2, 0.4, 0.4, 0.3)])
def test_the_impact_ratios_interval_covers_the_truth(rates):
    groups, covered = np.arange(600) % len(rates), 0
    for seed in range(150):
        selected = np.random.default_rng(seed).random(600) < np.array(rates)[groups]
        ratio = audit(prediction=selected, group=groups).to_dict()["impact_ratio"]
        covered += ratio["low"] <= min(rates) / max(rates) <= ratio["high"]
    assert covered >= 0.92 * 150


def test_no_label_is_needed_and_rows_without_one_still_count():
    alone = audit(prediction=GUESS, group=SEX, reference="f")
    assert alone.to_dict()["groups"]["m"]["impact_ratio"]["low"] > 1.3
    assert alone.to_dict()["worst_pairs"]["impact_ratio"] == {"selection_rate": ["m", "f"]}
    assert "accuracy" not in str(alone)
    only_if_approved = audit(label=np.where(GUESS, Y, np.nan), prediction=GUESS, group=SEX).to_dict()
    assert only_if_approved["dp"]["value"] == alone.to_dict()["dp"]["value"] > 0.1
    assert only_if_approved["unknown"]["label"] == (GUESS == 0).sum()


def test_a_gap_that_rests_on_a_tiny_cell_says_so_and_is_given_without_it():
    groups = np.where((GUESS == 0) & (np.arange(3000) < 8), "x", SEX)
    result = audit(label=Y, prediction=GUESS, group=groups).to_dict()
    assert (result["impact_ratio"]["value"], result["groups"]["x"]["tiny"][0]) == (0, "selection_rate")
    rest = audit(prediction=GUESS[groups != "x"], group=SEX[groups != "x"]).to_dict()
    assert result["without_tiny"]["impact_ratio"]["value"] == rest["impact_ratio"]["value"]
    (flag,) = result["flags"]
    assert_reported(flag, "tiny-cells", "impact_ratio", "'x'")


def test_unknowns_are_counted_and_a_row_still_serves_the_attribute_that_it_has():
    groups = {"sex": SEX, "race": np.where(np.arange(3000) < 500, None, RACE)}
    with refused("missing-value", "race", " drop_missing"):
        audit(prediction=GUESS, group=groups)
    result = audit(prediction=GUESS, group=groups, drop_missing=True).to_dict()
    assert (result["unknown"]["race"], result["rows"], result["attributes"]["sex"]["rows"]) == (500, 2500, 3000)


def test_the_command_compares_predictions_writes_a_page_and_fails_a_rule(capsys):
    FRAME.to_csv("t.csv", index=False)
    flags = ["t.csv", "--label", "y", "--group", "sex", "--prediction", "guess"]
    assert ccl("audit", *flags, "--prediction", "fair", "--json") == 0
    result = json.loads(capsys.readouterr().out)
    assert list(result["predictions"]) == ["guess", "fair"]
    assert "dp" not in result
    assert [result["differences"]["fair minus guess"][m]["verdict"] for m in ("dp", "accuracy")] == ["better", "worse"]

    assert ccl("audit", *flags, "--require", "impact_ratio.low>=0.5", "--require", "dp<0.3") == 0
    assert ccl("audit", *flags, "--require", "auc>0.5") == 3, "what is undefined does not pass"
    assert ccl("audit", *flags, "--require", "impact>=0.8") == ccl("audit", *flags, "--require", "dp<5") == 2
    assert (
        ccl("audit", *flags, "--group", "race", "--score", "p", "--require", "impact_ratio>=0.8", "--out", "a.html")
        == 3
    )
    page = Path("a.html").read_text()
    for expected in (
        sha256(Path("t.csv")),
        "is not met for guess",
        'alt="calibration of guess"',
        "by race alone",
        "&lt;b&gt;",
    ):
        assert expected in page
    assert not re.search(r'(src|href)="(?!data:)|<b>', page)
