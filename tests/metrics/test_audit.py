import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ccl_dist import FairClassifier, audit, write_audit
from ccl_dist.metrics.probes import Labelled, fit_probe
from tests.helpers import assert_reported, ccl, refused

RNG = np.random.default_rng(0)
Y, GROUP, OTHER = RNG.integers(2, size=(3, 2000))
GUESS = np.where(RNG.random(2000) < 0.7, Y, GROUP)
NOISE = RNG.normal(size=(2000, 6))


def gaps(result):
    return [result[metric]["value"] for metric in ("accuracy", "dp", "eo", "eopp")]


EXPECTED = gaps(audit(label=Y, prediction=GUESS, group=GROUP).to_dict())
NAMED = np.array(["bad", "good"])


@pytest.mark.parametrize(
    "arguments",
    [
        {"label": Y.astype(bool), "prediction": GUESS.astype(float)},
        {"label": (2 * Y - 1).tolist(), "prediction": 2 * GUESS - 1},
        {"label": 2 * Y - 1, "prediction": GUESS},
        {"label": pd.Series(Y, index=range(2000, 0, -1)), "prediction": pd.Series(GUESS)},
        {"label": 1 - Y, "prediction": 1 - GUESS, "positive": 0},
        {"label": NAMED[Y], "prediction": np.char.upper(NAMED[GUESS]), "positive": "good"},
        {"label": NAMED[1 - Y], "prediction": GUESS, "positive": "bad"},
        {"label": Y == 0, "prediction": 1 - GUESS, "positive": False},
    ],
)
def test_labels_and_predictions_may_be_spelt_in_many_ways(arguments):
    assert gaps(audit(group=GROUP, **arguments).to_dict()) == EXPECTED


def test_intersections_and_printing():
    result = audit(label=Y, prediction=GUESS, group=pd.DataFrame({"sex": NAMED[GROUP], "label": OTHER}), score=GUESS)
    assert len(result.to_dict()["groups"]) == 4
    assert result.to_dict()["dp"]["low"] > 0.15
    assert "sex=good & group label=1" in str(result)


def test_a_class_that_is_never_true_or_never_predicted_is_still_counted():
    assert audit(label=[1, 1, 1, 1], prediction=[0, 1, 1, 1], group=list("aabb")).to_dict()["eopp"]["value"] == 0.5
    assert audit(label=[0, 1, 2, 2], prediction=[0, 1, 1, 1], group=list("abab")).to_dict()["accuracy"]["value"] == 0.5


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"prediction": GUESS[:-1]}, ["row-counts", "prediction has 1,999"]),
        ({"prediction": NOISE[:, 0]}, ["too-many-numbers", "'prediction>"]),
        ({"prediction": GUESS, "label": NAMED[Y]}, ["other-classes", "positive class"]),
        ({"prediction": (GUESS + Y) / 2}, ["other-classes", "'prediction>"]),
        ({"prediction": GUESS + 1}, ["other-classes"]),
        (
            {"prediction": GUESS, "group": np.where(np.arange(2000) == 7, np.nan, GROUP)},
            ["missing-value", "row 7", "group"],
        ),
        ({"prediction": GUESS, "group": np.zeros(2000)}, ["one-group"]),
        ({"embeddings": NOISE[:5]}, ["bad-shape", "[2000, d]"]),
        ({}, ["nothing-to-audit"]),
    ],
)
def test_bad_input_is_refused(arguments, expected):
    with refused(*expected):
        audit(**{"label": Y, "group": GROUP} | arguments)


def test_a_planted_leak_is_found_by_the_probe_that_can_see_it():
    def leaks(x):
        result = audit(label=Y, group=GROUP, embeddings=x).to_dict()
        return [result["leakage"][probe]["low"] > 0.6 for probe in ("linear_auc", "nonlinear_auc")], result["flags"]

    assert leaks(NOISE + Y[:, None]) == ([False, False], [])
    assert leaks(NOISE + GROUP[:, None])[0] == [True, True]
    assert leaks(NOISE * (1 + 2 * GROUP[:, None]))[0] == [False, True]
    assert_reported(leaks(np.ones((2000, 6)))[1][-1], "collapsed")


def test_validation_rows_choose_the_probe_and_unseen_classes_are_never_predicted():
    x = NOISE.astype(np.float32)
    y = 2 * (x[:, 0] * x[:, 1] > 0)
    probe = fit_probe("auto", Labelled(x[:1500], y[:1500]), Labelled(x[1500:], y[1500:]), n_classes=3)
    assert len(probe.layers.weights) == 2
    assert (probe.probabilities(x).argmax(axis=1) == y).mean() > 0.9
    assert probe.probabilities(x)[:, 1].max() == 0


def test_the_command_reads_a_messy_file_and_prints_json_alone(capsys):
    frame = pd.DataFrame({"Truth": NAMED[Y], "p": 0.2 + 0.6 * GUESS, "sex": np.array(["f", "M "])[GROUP]})
    frame.loc[2000] = ["good", 0.8, "?"]
    frame.to_csv("t.csv", sep=";", decimal=",", index=False, encoding="utf-16")
    flags = ["t.csv", "--label", "truth", "--positive", "good", "--prediction", "p>0.5", "--group", "sex", "--json"]
    assert ccl("audit", *flags) == 2
    assert_reported(capsys.readouterr().err, "missing-value", "line 2002", "sex")
    assert ccl("audit", *flags, "--drop-missing") == 0
    assert gaps(json.loads(capsys.readouterr().out)) == EXPECTED


def test_pickled_embeddings_are_refused(people_csv, capsys):
    np.save("e.npy", np.array([{}] * 600), allow_pickle=True)
    assert ccl("audit", people_csv, "--label", "repaid", "--group", "sex", "--embeddings", "e.npy") == 2
    assert_reported(capsys.readouterr().err, "not-an-array", "e.npy")


def test_a_weight_that_is_constant_in_each_group_leaves_their_intervals_alone():
    group, chosen = np.repeat(["big", "small"], [2000, 200]), np.arange(2200) % 10 < np.repeat([3, 1], [2000, 200])
    weighted, plain = (
        audit(prediction=chosen, group=group, weight=weight).to_dict() for weight in (1 + 99 * (group == "big"), None)
    )
    assert weighted["dp"] == pytest.approx(plain["dp"], abs=1e-3)
    rates = (each["groups"]["small"]["selection_rate"] for each in (weighted, plain))
    assert next(rates) == pytest.approx(next(rates), abs=1e-3)


@pytest.mark.parametrize("role", ["group", "prediction"])
def test_two_columns_of_one_name_are_refused(role):
    arguments = {"group": ["a", "b"], "prediction": [0, 1], role: pd.DataFrame([[0, 1], [1, 0]], columns=["x", "x"])}
    with refused("repeated-column", "'x'"):
        audit(**arguments)


def test_groups_are_found_as_the_file_spells_them(capsys):
    columns = {"code": [0.0, 1.0] * 50, "Age >= 62": [0, 0, 1, 1] * 25, "region": ["EU", "NA", "NA", "APAC"] * 25}
    pd.DataFrame(columns | {"guess": [0, 1, 1, 1] * 25}).to_csv("t.csv", index=False)

    def found(*flags):
        assert ccl("audit", "t.csv", "--prediction", "guess", "--json", *flags) == 0
        return json.loads(capsys.readouterr().out)

    assert found("--group", "code", "--reference", "1.0")["groups"]["0"]["impact_ratio"]["value"] == 0.5
    assert found("--group", "Age >= 62==1")["groups"]["Age >= 62==1"]["selection_rate"]["value"] == 1
    assert found("--group", "region", "--drop-missing")["groups"]["NA"]["rows"] == 50
    assert "NA" not in found("--group", "region", "--drop-missing", "--missing", "NA")["groups"]
    assert audit(prediction=[0, 1], group=["Europe", "NA"]).to_dict()["dp"]["value"] == 1


def test_a_page_is_written_from_python_with_the_certificate_and_replaces_no_other_file():
    model = FairClassifier(max_dp=0.2).fit(NOISE + Y[:, None], Y, sensitive_features=np.array(["<b>", "c"])[GROUP])
    result = audit(label=Y, prediction=GUESS, group=GROUP)
    for _ in range(2):
        write_audit(result, "page.html", certificate=model.certificate_)
    page = Path("page.html").read_text()
    assert f"<td>{model.certificate_.claims[0].bound:.3f}</td>" in page
    assert "&lt;b&gt;" in page
    assert "<b>" not in page

    assert result.to_dict()["dp"]["low"] > 0.2
    assert "detectably misses" in page
    with refused("other-positive", "'0'", "'1'", "pos_label"):
        write_audit(audit(label=Y, prediction=GUESS, group=GROUP, positive=0), "page.html", model.certificate_)

    Path("mine.html").write_text("<p>My own</p>")
    with refused("output-exists", "mine.html"):
        write_audit(result, "mine.html")


def test_several_scores_for_one_prediction_are_refused(capsys):
    pd.DataFrame({"y": Y, "g": GROUP, "p": GUESS, "q": GUESS}).to_csv("t.csv", index=False)
    assert ccl("audit", "t.csv", "--label=y", "--group=g", "--prediction=p", "--score=p", "--score=q") == 2
    assert_reported(capsys.readouterr().err, "score-count")
