"""A certificate is about the population that the rows came from. Where they cannot show that, it is refused."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.neighbors import NearestNeighbors

from ccl_dist import FairClassifier, FairEncoder, load
from ccl_dist.constraints.made_up import count_appended, share_made_up
from tests.helpers import refused, train
from tools import synthetic

pytestmark = pytest.mark.filterwarnings(r"ignore:\[")

BRIEF = {"train.max_steps": 5, "train.device": "cpu"}


def with_many_alike(n, seed):
    """A third of one group has no wage and no hours, so different people have equal rows."""
    rng = np.random.default_rng(seed)
    group = rng.integers(2, size=n)
    works = rng.random(n) > 0.33 * group
    wage, hours = rng.lognormal(3, 0.5, n).round(2), rng.integers(10, 50, n)
    x = pd.DataFrame({"age": rng.integers(20, 60, n), "wage": works * wage, "hours": works * hours})
    return x, works & (rng.logistic(x.wage / 4 - 4) > 0), group


@pytest.mark.parametrize("seed", range(3))
def test_different_people_with_equal_rows_all_count(seed):
    x, y, group = with_many_alike(8000, seed)
    model = FairClassifier(max_dp=0.08, random_state=seed).fit(x, y, sensitive_features=group)
    new_x, new_y, new_group = with_many_alike(60_000, 99)
    assert np.ptp(pd.Series(model.predict(new_x)).groupby(new_group).mean()) <= 0.08
    assert model.score(new_x, new_y) > 0.7


@pytest.mark.parametrize(
    "estimator", [FairClassifier(min_recall=0.7), FairEncoder(max_dp=0.3, settings=BRIEF)], ids=str
)
def test_rows_that_were_made_up_between_others_are_refused(estimator):
    rng = np.random.default_rng(0)
    x, group = rng.normal(size=(3000, 6)), rng.integers(2, size=4500)
    y = x[:, 0] + rng.normal(size=3000) > 1.5
    first = rng.integers(y.sum(), size=1500)
    second = NearestNeighbors().fit(x[y]).kneighbors(return_distance=False)[first, rng.integers(5, size=1500)]
    made_up = x[y][first] + rng.random((1500, 1)) * (x[y][second] - x[y][first])
    with refused("made-up-rows"):
        estimator.fit(np.vstack([x, made_up]), np.append(y, [True] * 1500), sensitive_features=group)


def with_a_rare_class(n, seed):
    rng = np.random.default_rng(seed)
    x = pd.DataFrame({"age": rng.integers(18, 80, n), "income": rng.normal(40_000, 9000, n).astype(int)})
    x["hours"] = rng.integers(10, 60, n)
    return x, rng.logistic((x.income - 40_000) / 7000 - 2.5) > 0, rng.integers(2, size=n)


def test_made_up_rows_are_refused_once_they_are_rounded_too():
    rng, (x, y, group) = np.random.default_rng(0), with_a_rare_class(3000, 0)
    rare, count = x[y].to_numpy(), len(y) - 2 * y.sum()
    first = rng.integers(len(rare), size=count)
    second = NearestNeighbors().fit(rare).kneighbors(return_distance=False)[first, rng.integers(5, size=count)]
    made_up = (rare[first] + rng.random((count, 1)) * (rare[second] - rare[first])).astype(int)
    with refused("made-up-rows", "The last"):
        FairClassifier(min_recall=0.7).fit(
            np.vstack([x, made_up]), np.append(y, [True] * count), sensitive_features=np.append(group, group[y][first])
        )


@pytest.mark.parametrize("order", ["sorted", "in pairs", "shuffled", "copied"])
def test_classes_of_equal_size_are_not_taken_for_made_up_ones(order):
    rng, rows = np.random.default_rng(0), np.arange(1000)
    copied = np.append(rng.permutation(600), rng.integers(500, 600, 400))
    rows = {
        "sorted": rows,
        "in pairs": rows.reshape(2, -1).T.ravel(),
        "shuffled": rng.permutation(rows),
        "copied": copied,
    }[order]
    assert count_appended([rng.normal(size=1000)[rows]], (rows >= 500).astype(int)) == 0


def test_a_column_that_numbers_the_rows_hides_no_copies():
    rng, (x, y, group) = np.random.default_rng(0), with_a_rare_class(3000, 0)
    rows = rng.permutation(np.append(np.arange(3000), rng.choice(np.flatnonzero(y), 2000)))
    x = x.iloc[rows].reset_index(drop=True).assign(record=np.arange(5000))
    with pytest.warns(UserWarning, match=r"\[copies"):
        FairClassifier(max_dp=0.3).fit(x, y[rows], sensitive_features=group[rows])


@pytest.mark.parametrize("estimator", [FairClassifier(max_dp=0.3), FairEncoder(settings=BRIEF)], ids=str)
def test_attributes_in_a_dict_are_not_paired_with_other_rows(estimator):
    x, y, group = with_a_rare_class(500, 0)
    with refused("other-order"):
        estimator.fit(x, y, sensitive_features={"sex": pd.Series(group).sample(frac=1, random_state=0)})


@pytest.mark.parametrize("rows", [100, 200, 300, 1000])
def test_rows_that_share_an_age_are_not_taken_for_made_up_ones(rows):
    assert share_made_up(synthetic.people(rows)[["age", "income"]].to_numpy() / [18, 10_000]) < 0.03


@pytest.mark.parametrize("limit", [["method=hide", "hide.max_dp=0.3"], ["method=raw", "eval.max_dp=0.3"]], ids=str)
def test_skewed_rows_certify_nothing(limit, table_run):
    with refused("skewed-rows", "data.skew"):
        train(*table_run, *limit, "data.skew=2")


def test_rows_that_the_weights_have_learnt_judge_no_limit(table_run):
    synthetic.people(3000).to_csv("t.csv", index=False)
    run = [*table_run, "data.path=t.csv", "data.val_fraction=0.3"]
    first = train(*run, "method=supervised", "out=first")
    second = load(train(*run, "method=random", f"model.weights={first}", "eval.max_dp=0.3", "out=second"))
    validation_rows = 3000 * 0.8 * 0.3
    assert second.certificates["repaid"].rows == pytest.approx(validation_rows, rel=0.3)


def test_a_search_hands_the_peoples_ids_on():
    rng, ids = np.random.default_rng(0), np.arange(500).repeat(6)
    group = rng.integers(2, size=500)[ids]
    x = rng.normal(size=(500, 2))[ids] + rng.normal(0, 0.1, (3000, 2)) + group[:, None]
    y = x.sum(axis=1) + rng.normal(size=500)[ids] > 1
    model = FairClassifier(LogisticRegression(), max_dp=0.3)
    with sklearn.config_context(enable_metadata_routing=True):
        search = GridSearchCV(model, {"max_dp": [0.3]}, cv=GroupKFold(2))
        search.fit(x, y, sensitive_features=group, groups=ids)
    direct = model.fit(x, y, sensitive_features=group, groups=ids)
    assert search.best_estimator_.certificate_.to_dict() == direct.certificate_.to_dict()


def test_class_weights_are_given_by_the_classes_names():
    frame = synthetic.people(2000)
    by_name, by_code = (
        FairClassifier(LogisticRegression(class_weight=weights), max_dp=0.3)
        .fit(frame[["age", "income"]], labels, sensitive_features=frame.sex)
        .predict_proba(frame[["age", "income"]])
        for labels, weights in [(frame.repaid, {"no": 1, "yes": 3}), (frame.repaid.eq("yes") * 1, {0: 1, 1: 3})]
    )
    np.testing.assert_allclose(by_name, by_code)


def test_an_erased_embedding_takes_only_the_certified_values(table_run):
    frame = synthetic.people(5000)
    frame.to_csv("t.csv", index=False)
    model = load(train(*table_run, "data.path=t.csv", "method=hide", "hide.max_dp=0.3", "eval.erase=true"))
    new = frame[:300]
    served = [model.embed(new), model.embed(new, 1), model.to_torch()(model.prepare(new))["embedding"].numpy()]
    assert 1 < len(np.unique(np.vstack(served), axis=0)) <= model.certificate.codes
