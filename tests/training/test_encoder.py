import logging
import random
import signal
import warnings
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
import sklearn
import threadpoolctl
import torch
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

from ccl_dist import FairClassifier, FairEncoder, load
from tests.helpers import refused, warned
from tools.synthetic import people

QUICK = {"train.max_steps": 3, "train.device": "cpu"}
PEOPLE = people(300)
X, SEX, REPAID = PEOPLE[["age", "income", "region"]], PEOPLE["sex"], PEOPLE["repaid"]
pytestmark = [pytest.mark.filterwarnings(r"error:\[no-groups\]"), pytest.mark.usefixtures("one_attacker")]


def fitted(inputs=X, groups=SEX, **arguments):
    return FairEncoder(**{"settings": QUICK} | arguments).fit(inputs, sensitive_features=groups)


def test_scikit_learns_own_checks_pass():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"\[no-groups\]")  # these checks pass none
        check_estimator(FairEncoder(settings=QUICK))


def test_a_search_routes_the_groups_through_a_pipeline():
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(FairEncoder(settings=QUICK), LogisticRegression())
        search = GridSearchCV(pipeline, {"fairencoder__strength": [0.1, 1]}, cv=2, error_score="raise")
        search.fit(X, REPAID, sensitive_features=SEX)
    assert search.predict(X[:5]).shape == (5,)
    assert search.best_estimator_[0]._origin["data"]["groups"] == SEX.value_counts().to_dict()


def test_the_attribute_may_be_a_column_which_is_then_no_input():
    apart = fitted().transform(X)
    beside = fitted(X.assign(sex=SEX))
    named = FairEncoder(settings=QUICK | {"data.sensitive": "sex"}).fit(X.assign(sex=SEX))
    for encoder in (beside, named):
        np.testing.assert_array_equal(encoder.transform(X[["region", "age", "income"]]), apart)


def test_the_groups_and_the_seed_matter_and_the_label_does_not():
    first = fitted().transform(X)
    np.testing.assert_array_equal(clone(fitted()).fit(X, REPAID, sensitive_features=list(SEX)).transform(X), first)
    assert not np.allclose(fitted(random_state=1).transform(X), first)
    assert not np.allclose(fitted(groups=X.age > 50).transform(X), first)


def test_several_attributes_with_gaps():
    groups = pd.DataFrame({"sex": SEX.mask(X.index < 100), "old": pd.cut(X.age, 2)})
    assert sum(fitted(groups=groups)._origin["data"]["groups"].values()) == 200
    assert len(fitted(groups=groups.to_numpy())._origin["data"]["groups"]) == 4


def test_pandas_output_keeps_the_index():
    out = fitted().set_output(transform="pandas").transform(X[::-7])
    assert out.index.equals(X[::-7].index)
    assert out.columns[0] == "fairencoder0"


@pytest.mark.parametrize("inputs", [X, X[["age", "income"]].to_numpy()], ids=["frame", "array"])
def test_it_survives_joblib_and_an_export(inputs):
    encoder = fitted(inputs)
    joblib.dump(encoder, "encoder.joblib")
    encoder.save("model")
    for embedded in (joblib.load("encoder.joblib").transform(inputs), load("model").embed(inputs)):
        np.testing.assert_allclose(embedded, encoder.transform(inputs), atol=1e-5)
    assert "Group Male" in Path("model/README.md").read_text()


def test_it_leaves_no_trace(capfd, tmp_path):
    def state():
        generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        threads = torch.get_num_threads(), {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
        logger = logging.getLogger("ccl_dist")
        handlers = [signal.getsignal(number) for number in signal.valid_signals()]
        return generators, threads, handlers, torch.backends.cudnn.benchmark, logger.level, list(logger.handlers)

    before = state()
    fitted(settings=QUICK | {"train.threads": 2}).transform(X)
    assert capfd.readouterr() == ("", "")
    fitted(verbose=True)
    assert state() == before
    assert not list(tmp_path.iterdir())


def test_surprises_are_warnings():
    with warned("no-groups"):
        fitted(groups=None)
    with warned("identifier", "'customer_id'"):
        fitted(X.assign(customer_id=range(300)))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"groups": SEX[:-1]}, ["row-counts", "sensitive_features has 299"]),
        ({"groups": SEX[::-1]}, ["other-order"]),
        ({"groups": ["a"] * 300}, ["one-group"]),
        ({"groups": X.income}, ["too-many-numbers", "'income>"]),
        ({"method": "supervised"}, ["needs-labels", "'supervised'"]),
        ({"settings": {"train.epoch": 1}}, ["unknown-key", "'train.epochs'?"]),
        ({"settings": {"out": "here"}}, ["no-effect", "out"]),
        ({"inputs": X.assign(age=np.inf)}, ["not-a-number", "row 0", "'inf'"]),
    ],
)
def test_mistakes_are_named(arguments, expected):
    with refused(*expected):
        fitted(**arguments)


@pytest.mark.parametrize("estimator", [FairEncoder(settings={"train.max_steps": 1}), FairClassifier(max_dp=0.5)])
def test_estimators_make_the_command_lines_data_checks(estimator):
    frame = people(600)
    x = frame.drop(columns=["sex", "repaid"]).assign(title=frame.sex.map({"Male": "Mr", "Female": "Ms"}))
    with warned("copy-of-attribute", "'title'"):
        estimator.fit(x, frame.repaid, sensitive_features=frame.sex)
