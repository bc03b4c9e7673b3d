"""A certificate is about the predictor that is served, the favourable class, and evidence that counts once."""

import logging

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier

from ccl_dist import FairClassifier, load
from ccl_dist.constraints import classifier
from ccl_dist.core.console import log
from tests.helpers import read, refused, train, warned

pytestmark = pytest.mark.filterwarnings(r"ignore:\[")


def world(n, seed):
    """About a third have the label, and more of them in group 1."""
    rng = np.random.default_rng(seed)
    group = rng.integers(2, size=n)
    x = pd.DataFrame({"skill": rng.normal(group), "luck": rng.normal(size=n), "proxy": rng.normal(1.5 * group)})
    return x, (rng.logistic(1.5 * x.skill + x.luck) > 2).astype(int), group


X, Y, GROUP = world(4000, 0)
NEW_X, NEW_Y, NEW_GROUP = world(30_000, 1)


def shares(chosen, among=slice(None)):
    return pd.Series(np.asarray(chosen)[among]).groupby(NEW_GROUP[among]).mean()


def linear(**arguments):
    return FairClassifier(LogisticRegression(), **arguments)


@pytest.fixture
def logged(monkeypatch):
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    monkeypatch.setattr(log, "handlers", [handler])
    return lines


@pytest.mark.parametrize("estimator", [None, DecisionTreeClassifier(), KNeighborsClassifier()], ids=str)
def test_the_served_decisions_are_those_that_were_judged_and_no_model_saw_those_rows(estimator, monkeypatch):
    learnt, parts, learn, hold_out = set(), [], classifier.scorers.learn, classifier.hold_out
    monkeypatch.setattr(classifier.scorers, "learn", lambda *each: learnt.update(each[3]) or learn(*each))
    monkeypatch.setattr(classifier, "hold_out", lambda *each: parts.append(hold_out(*each)) or parts[0])
    model = FairClassifier(estimator, max_dp=0.1).fit(X, Y, sensitive_features=GROUP)
    judged = parts[0][1]
    assert learnt
    assert learnt.isdisjoint(judged)
    served = pd.Series(model.predict(X.iloc[judged])).groupby(GROUP[judged]).mean()
    assert model.certificate_.claims[0].estimate == pytest.approx(np.ptp(served))
    assert np.ptp(shares(model.predict(NEW_X))) <= 0.1


@pytest.mark.parametrize("wrap", [FrozenEstimator, lambda fitted: make_pipeline(FrozenEstimator(fitted))])
def test_a_frozen_estimator_is_certified_on_other_rows_and_refused_on_its_own(wrap):
    names, (other_x, other_y, _) = np.array(["no", "yes"]), world(2000, 2)
    elsewhere = RandomForestClassifier(20, random_state=0).fit(other_x, names[other_y])
    model = FairClassifier(wrap(elsewhere), max_dp=0.1).fit(X, names[Y], sensitive_features=GROUP)
    assert np.ptp(shares(decisions := model.predict(NEW_X) == "yes")) <= 0.1
    assert (decisions == NEW_Y).mean() > 0.74
    assert "frozen" in model.certificate_.statement
    here = RandomForestClassifier(20, random_state=0).fit(X, Y)
    with refused("seen-rows"):
        FairClassifier(wrap(here), max_eo=0.2).fit(X, Y, sensitive_features=GROUP)


@pytest.mark.parametrize(
    ("labels", "favourable"),
    [(np.array(["rejected", "hired"])[Y], "hired"), (pd.Series(1 - Y, name="loan_denied"), 0)],
    ids=["words", "1 is denied"],
)
def test_the_favourable_class_is_asked_for_where_it_matters_and_is_then_certified(labels, favourable):
    with refused("which-positive", "pos_label"):
        linear(min_impact_ratio=0.8).fit(X, labels, sensitive_features=GROUP)
    model = linear(min_impact_ratio=0.8, pos_label=favourable).fit(X, labels, sensitive_features=GROUP)
    rates = shares(model.predict(NEW_X) == favourable)
    assert rates.min() / rates.max() >= 0.8
    assert f"favourable class is '{favourable}'" in str(model.certificate_)
    assert linear(max_dp=0.1).fit(X, labels, sensitive_features=GROUP).certificate_.claims


def test_a_run_asks_for_the_favourable_class_and_refuses_an_outcome(table_run):
    X.assign(sex=GROUP, repaid=np.array(["rejected", "hired"])[Y], letter=np.array(["sorry", "offer"])[Y]).to_csv(
        "t.csv"
    )
    run = [*table_run, "data.path=t.csv", "method=raw", "eval.min_recall=0.6"]
    with refused("label-leak", "data.drop=letter", "data.keep=letter"):
        train(*run)
    with refused("which-positive", "data.positive"):
        train(*run, "data.drop=letter")
    folder = train(*run, "data.drop=letter", "data.positive=hired", "eval.report=true")
    assert read(folder)["tasks"]["repaid"]["budget"]["certificate"]["positive"] == "hired"
    assert shares(load(folder).predict(NEW_X).prediction, NEW_Y == 1).min() >= 0.6


def test_a_floor_on_recall_holds_in_every_group():
    plain, floored = (linear(max_dp=0.1, min_recall=floor).fit(X, Y, sensitive_features=GROUP) for floor in (None, 0.7))
    assert shares(plain.predict(NEW_X), NEW_Y == 1).min() < 0.6
    assert shares(floored.predict(NEW_X), NEW_Y == 1).min() >= 0.7 - 0.01  # the new rows are a sample too
    assert np.ptp(shares(floored.predict(NEW_X))) <= 0.1
    assert 0.7 <= (claim := floored.certificate_.claims[1]).bound < claim.estimate


def test_a_threshold_shift_serves_where_the_inputs_hide_the_group():
    def hidden(n, seed):
        rng = np.random.default_rng(seed)
        group, x = rng.integers(2, size=n), rng.normal(size=(n, 1))
        return x, rng.logistic(2 * x[:, 0] + 1.5 * group - 0.75) > 0, group

    (x, y, group), (new_x, new_y, new_group) = hidden(20_000, 0), hidden(20_000, 1)
    model = linear(max_eopp=0.07).fit(x, y, sensitive_features=group)
    cuts = pd.DataFrame(new_x > np.linspace(-2, 2, 81))
    gaps = cuts[new_y].groupby(new_group[new_y]).mean().apply(np.ptp)
    assert gaps[40] > 0.07, "the plain threshold would do"
    assert model.score(new_x, new_y) > cuts.eq(new_y, axis=0).mean()[gaps <= 0.05].max() - 0.01


@pytest.mark.parametrize(
    ("digits", "code"), [(8, "copies"), (0, "too-few-to-certify")], ids=["fine inputs", "coarse inputs"]
)
def test_oversampled_rows_are_no_further_evidence_and_do_not_change_the_population(digits, code):
    x = (3 * X).round(digits)
    rows = np.append(np.arange(4000), np.random.default_rng(0).choice(np.flatnonzero(Y), 3000))
    oversampled = {"X": x.iloc[rows], "y": Y[rows], "sensitive_features": GROUP[rows]}
    plain = linear(max_dp=0.04).fit(x, Y, sensitive_features=GROUP)
    assert plain.certificate_.rows == pytest.approx(2400, abs=4), "rows that are alike by chance all count"
    with refused(code, "If equal rows are copies"):
        linear(max_dp=0.04).fit(**oversampled)

    with warned("copies"):
        model = linear(max_dp=0.15).fit(**oversampled)
    new = (3 * NEW_X).round(digits)
    assert model.predict_proba(new)[:, 1].mean() == pytest.approx(NEW_Y.mean(), abs=0.05)
    for weight_of_a_positive in (1, 1 + 3000 / Y.sum()):  # as copies, and as different people
        weights = np.where(NEW_Y, weight_of_a_positive, 1)
        selected = np.bincount(NEW_GROUP, weights * model.predict(new)) / np.bincount(NEW_GROUP, weights)
        assert np.ptp(selected) <= 0.15


def test_an_estimator_learns_from_no_copy():
    rows = np.append(np.arange(4000), np.random.default_rng(0).choice(np.flatnonzero(Y), 3000))
    plain, oversampled = (
        linear(max_dp=0.1).fit(X.iloc[each], Y[each], sensitive_features=GROUP[each]) for each in (rows[:4000], rows)
    )
    np.testing.assert_allclose(oversampled.predict_proba(NEW_X), plain.predict_proba(NEW_X))


@pytest.mark.parametrize("how", ["groups", "a column", "a constant amount"])
def test_a_persons_rows_are_one_piece_of_evidence(how):
    rows, rng = np.arange(1500).repeat(3), np.random.default_rng(0)
    x = X.iloc[rows] + rng.normal(0, 0.01, (4500, 3)) * [1, how != "a constant amount", 1]
    x = x.assign(client=[f"C{row}" for row in rows]) if how == "a column" else x
    model = FairClassifier(max_dp=0.1).fit(
        x, Y[rows], sensitive_features=GROUP[rows], groups=rows if how == "groups" else None
    )
    once = FairClassifier(max_dp=0.1).fit(X[:1500], Y[:1500], sensitive_features=GROUP[:1500])
    margin, expected = (
        each.certificate_.claims[0].bound - each.certificate_.claims[0].estimate for each in (model, once)
    )
    assert margin == pytest.approx(expected, rel=0.15)


@pytest.mark.parametrize("estimator", [LogisticRegression(), KNeighborsClassifier(30)], ids=str)
def test_weights_make_the_certificate_one_about_the_population(estimator):
    x, y, group = world(20_000, 3)
    chance = np.where((group == 1) & (x.skill > 1), 0.1, 0.4)
    drawn = np.random.default_rng(0).random(20_000) < chance
    fitted = (
        FairClassifier(estimator, max_dp=0.08).fit(x[drawn], y[drawn], sensitive_features=group[drawn], sample_weight=w)
        for w in (1 / chance[drawn], None)
    )
    weighted, unweighted = (np.ptp(shares(each.predict(NEW_X))) for each in fitted)
    assert weighted <= 0.08 < unweighted


def with_race(race):
    return X.assign(race=np.array(["Asian", "Black", "White"])[race])


RACE = GROUP + GROUP * (np.arange(4000) % 5 == 0)
ENCODED = make_pipeline(
    make_column_transformer((OneHotEncoder(), ["race"]), remainder="passthrough"), LogisticRegression()
)
FORMS = {
    "another name": (None, lambda race: with_race(race).rename(columns={"race": "v9"})),
    "dummies": (None, lambda race: pd.get_dummies(with_race(race), drop_first=True)),
    "an array of codes": (LogisticRegression(), lambda race: np.column_stack([X, 7 - 3 * race])),
    "integer names": (LogisticRegression(), lambda race: pd.DataFrame(np.column_stack([race, X]))),
    "Arrow": (None, lambda race: pa.Table.from_pandas(with_race(race))),
    "a pipeline": (ENCODED, with_race),
    "sparse": (LogisticRegression(), lambda race: sparse.csr_array(np.column_stack([X, np.eye(3)[race]]))),
    "an amount that it was cut from": (None, lambda race: X.assign(tone=race + np.arange(4000) * 7919 % 1000 / 1000)),
}


@pytest.mark.parametrize(("estimator", "form"), FORMS.values(), ids=FORMS)
def test_a_copy_of_the_attribute_decides_nothing(estimator, form):
    with warned("copy-of-attribute"):
        model = FairClassifier(estimator, max_dp=0.2).fit(form(RACE), Y, sensitive_features=RACE)
    np.testing.assert_array_equal(model.predict(form(RACE)), model.predict(form((RACE + 1) % 3)))


def test_a_copy_that_is_kept_on_purpose_does_decide():
    model = FairClassifier(max_dp=0.2, keep=["race"]).fit(with_race(RACE), Y, sensitive_features=RACE)
    assert (model.predict(with_race(RACE)) != model.predict(with_race((RACE + 1) % 3))).mean() > 0.05


@pytest.mark.parametrize("estimator", [None, LogisticRegression()], ids=str)
@pytest.mark.parametrize("outcome", [7 * Y, Y * np.linspace(10, 900, 4000)], ids=["a status", "an amount"])
def test_an_outcome_among_the_inputs_is_refused_unless_it_is_vouched_for(estimator, outcome):
    with refused("label-leak", "'paid'"):
        FairClassifier(estimator, max_dp=0.4).fit(X.assign(paid=outcome), Y, sensitive_features=GROUP)
    model = FairClassifier(estimator, max_dp=0.4, keep=["paid"])
    assert model.fit(X.assign(paid=outcome), Y, sensitive_features=GROUP).score(X.assign(paid=outcome), Y) > 0.95


def with_further_columns(x, seed):
    rng = np.random.default_rng(seed)
    savings = rng.exponential(5000, len(x)).round() * (rng.random(len(x)) < 0.08)
    return x.assign(savings=savings, home=rng.choice(["owns", "rents", "other"], len(x), p=[0.5, 0.45, 0.05]))


LENIENT = make_column_transformer((OneHotEncoder(handle_unknown="ignore"), ["home"]), remainder="passthrough")


@pytest.mark.parametrize("estimator", [None, make_pipeline(LENIENT, DecisionTreeClassifier(min_samples_leaf=30))])
def test_rows_unlike_the_old_are_said_to_be_outside_the_certificate(estimator, logged):
    model = FairClassifier(estimator, max_dp=0.2).fit(with_further_columns(X, 0), Y, sensitive_features=GROUP)
    new = with_further_columns(NEW_X[:3000], 1)
    for size in (1, 30, 300, 3000):
        model.predict(new[:size])
    assert not logged
    changes = {
        "home": new.home.replace("other", "else"),
        "savings": new.savings / 1000,
        "skill": new.skill + 1,
        "luck": new.luck / 10,
    }
    for column, values in changes.items():
        model.predict(new.assign(**{column: values}))
        assert column in (line := logged.pop())
        assert "certificate does not cover" in line
        assert not logged
