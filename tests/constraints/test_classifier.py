import json
import re
import sys

import joblib
import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC
from sklearn.utils.estimator_checks import check_estimator

from ccl_dist import FairClassifier, audit
from tests.helpers import execute, refused


def world(n, seed, classes=2):
    """Skill decides the label, and lies higher in one sex and in one age. Each attribute has a noisy proxy."""
    rng = np.random.default_rng(seed)
    groups = pd.DataFrame({"sex": rng.random(n) < 0.6, "old": rng.random(n) < 0.4})
    skill = rng.normal(0.9 * groups.sex + 0.5 * groups.old - 0.9)
    x = pd.DataFrame({"skill": skill, "a": rng.normal(groups.sex, 0.3), "b": rng.normal(groups.old, 0.3)})
    return x, np.digitize(skill + rng.normal(0, 0.7, n), np.linspace(0, 0.8, classes - 1)), groups


X, Y, GROUPS = world(5000, 0)
NEW_X, NEW_Y, NEW_GROUPS = world(60_000, 1)
ARGUMENTS = {"dp": "max_dp", "eo": "max_eo", "eopp": "max_eopp", "impact_ratio": "min_impact_ratio"}


def linear(**arguments):
    return FairClassifier(LogisticRegression(), **arguments)


def on_new_rows(model, attributes, labels=NEW_Y):
    figures = audit(label=labels, prediction=model.predict(NEW_X), group=NEW_GROUPS[attributes]).to_dict()
    return {name: figures[name]["value"] for name in (*ARGUMENTS, "accuracy")}


def holds(figures, limits):
    return all(figures[m] >= limit if m == "impact_ratio" else figures[m] <= limit for m, limit in limits.items())


@pytest.mark.parametrize(
    ("limits", "attributes"),
    [
        ({"dp": 0.08}, ["sex"]),
        ({"eo": 0.15}, ["sex"]),
        ({"eopp": 0.1}, ["sex"]),
        ({"impact_ratio": 0.7}, ["sex", "old"]),
        ({"dp": 0.2, "eo": 0.25}, ["sex"]),
    ],
)
def test_every_limit_holds_on_new_rows_where_the_plain_model_breaks_it(limits, attributes):
    model = linear(**{ARGUMENTS[name]: limit for name, limit in limits.items()})
    held = on_new_rows(model.fit(X, Y, sensitive_features=GROUPS[attributes]), attributes)
    plain = on_new_rows(linear().fit(X, Y), attributes)
    assert (holds(held, limits), holds(plain, limits)) == (True, False)
    assert held["accuracy"] > plain["accuracy"] - 0.06
    certificate = json.loads(json.dumps(model.certificate_.to_dict()))
    assert holds({claim["metric"]: claim["bound"] for claim in certificate["claims"]}, limits)
    assert "95% confidence" in str(model.certificate_)


@pytest.mark.slow
def test_a_confidence_holds_where_none_misses_half_the_time():
    def share_held(confidence):
        gaps = []
        for seed in range(100):
            x, y, groups = world(1000, 10 + seed)
            model = linear(max_dp=0.1, confidence=confidence).fit(x, y, sensitive_features=groups.sex)
            gaps.append(np.ptp(pd.Series(model.predict(NEW_X)).groupby(NEW_GROUPS.sex).mean()))
        return np.mean(np.array(gaps) <= 0.1)

    assert share_held(0.95) >= 0.92
    assert share_held(None) < 0.75


def test_each_attribute_on_its_own_and_three_classes():
    (x, y, groups), new_y = world(5000, 0, classes=3), world(60_000, 1, classes=3)[1]
    model = linear(max_dp=0.1, budget_groups="each").fit(x, y, sensitive_features=groups)
    assert [claim.attribute for claim in model.certificate_.claims] == ["sex", "old"]
    assert all(on_new_rows(model, [name], new_y)["dp"] <= 0.1 for name in groups)
    assert on_new_rows(linear().fit(x, y), ["sex"], new_y)["dp"] > 0.2


def test_rows_without_a_label_count_towards_dp():
    """Outcomes are known only for those who were accepted, among whom the sexes differ less."""
    known = pd.Series(Y, dtype="Int64").where(X.skill > -0.5)
    model = linear(max_dp=0.08).fit(X, known, sensitive_features=GROUPS.sex)
    assert model.certificate_.claims[0].rows == model.certificate_.rows > known.count() * 0.6
    assert on_new_rows(model, ["sex"])["dp"] <= 0.08


def test_the_probability_is_calibrated_even_for_an_estimator_that_has_none():
    model = FairClassifier(LinearSVC(), max_dp=0.08).fit(X, Y, sensitive_features=GROUPS.sex)
    chances = model.predict_proba(NEW_X)[:, 1]
    by_bin = pd.DataFrame({"chance": chances, "outcome": NEW_Y}).groupby((chances * 5).astype(int)).mean()
    np.testing.assert_allclose(by_bin.chance, by_bin.outcome, atol=0.03)


def test_the_default_takes_a_messy_frame_is_deterministic_and_needs_no_attribute():
    frame = X.assign(sex=GROUPS.sex, town=np.where(X.b > 0.5, "Old Town", None), skill=X.skill.mask(X.index < 50))
    labels = np.array(["bad", "good"])[Y]
    first, second = (FairClassifier(max_dp=0.1).fit(frame, labels, sensitive_features=frame.sex) for _ in range(2))
    joblib.dump(second, "model.joblib")
    blind = frame.drop(columns="sex")
    assert set(first.predict(blind)) == {"bad", "good"}
    np.testing.assert_array_equal(first.predict(blind), joblib.load("model.joblib").predict(frame))
    np.testing.assert_array_equal(first.predict(blind[7:8]), first.predict(blind)[7:8])


def test_the_groups_are_routed_through_a_pipeline():
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(StandardScaler(), linear(max_dp=0.1))
        assert cross_val_score(pipeline, X, Y, cv=2, params={"sensitive_features": GROUPS.sex}).min() > 0.7


def test_too_few_rows_name_the_group_and_about_as_many_as_then_suffice():
    def fit(n):
        x, y, groups = world(n, 0)
        linear(max_dp=0.05).fit(x, y, sensitive_features=np.where(groups.sex, "men", "women"))

    with refused("too-few-to-certify", "'women'") as refusal:
        fit(300)
    present, more, times = (
        float(number) for number in re.findall(r"(?:has|about) ([\d.]+)", refusal.value.message.replace(",", ""))[:3]
    )
    assert times == pytest.approx((present + more) / present, abs=0.05)
    fit(round(300 * (present + more) / present))


def test_a_constant_is_never_passed_off_as_fair():
    with refused("constant"):
        linear(max_dp=0.1).fit(np.zeros((5000, 1)), Y, sensitive_features=GROUPS.sex)


@pytest.mark.parametrize(
    ("arguments", "groups", "expected"),
    [
        ({"max_dp": 0.1}, None, ["no-attribute", "sensitive_features"]),
        ({"max_dp": 5}, GROUPS, ["bad-argument", "max_dp", "5"]),
        ({"max_dp": 0.1, "confidence": 95}, GROUPS, ["bad-argument", "confidence", "95"]),
        ({"max_dp": 0.1}, GROUPS[::-1], ["other-order"]),
        ({"max_dp": 0.1}, ["a"] * 5000, ["one-group"]),
    ],
)
def test_mistakes_are_named(arguments, groups, expected):
    with refused(*expected):
        linear(**arguments).fit(X, Y, sensitive_features=groups)


@pytest.mark.slow
@pytest.mark.parametrize("estimator", [None, LogisticRegression()])
def test_scikit_learns_own_checks_pass(estimator):
    why = "A weight stands for people who were not sampled, while copies of a row count once."
    unlike = {f"check_sample_weight_equivalence_on_{kind}_data": why for kind in ("dense", "sparse")}
    check_estimator(FairClassifier(estimator), expected_failed_checks=unlike)


@pytest.mark.slow
def test_it_imports_no_torch():
    script = "import sys, ccl_dist; ccl_dist.FairClassifier().fit([[0], [1]] * 9, [0, 1] * 9); print(*sys.modules)"
    assert "torch" not in execute(sys.executable, "-c", script).split()


def test_too_many_classes_are_refused():
    with refused("too-many-classes", "1,001"):
        linear().fit(X, np.arange(5000) % 1001)
