import numpy as np
import pandas as pd
import pytest
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.ensemble import ExtraTreesClassifier, RandomForestClassifier
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import KNeighborsClassifier

from ccl_dist import FairEncoder, audit
from ccl_dist.metrics.leakage import leakage
from ccl_dist.metrics.probes import Labelled
from tests.helpers import warned
from tools.synthetic import people

RNG = np.random.default_rng(0)


def worst(group, embeddings):
    return audit(group=group, embeddings=embeddings).to_dict()["leakage"]["worst_auc"]


def test_the_group_that_is_read_best_is_reported_with_the_attackers_rows():
    group, z = RNG.choice(list("abcd"), 1500, p=[0.45, 0.3, 0.2, 0.05]), RNG.normal(size=(1500, 3))
    z[:, 0] += 8 * (group == "d")
    found = worst(group, z)
    assert (found["group"], found["rows"]) == ("d", 1080)
    assert found["value"] > 0.9
    assert found["high"] > 0.99


def test_tiny_groups_do_not_turn_noise_into_leakage():
    found = worst(RNG.choice(list("abcde"), 1500, p=[0.5, 0.44, 0.02, 0.02, 0.02]), RNG.normal(size=(1500, 3)))
    assert found["low"] == 0.5
    assert found["value"] < 0.62


def test_no_stock_classifier_beats_the_interval_where_rows_all_but_recur():
    kind = RNG.integers(1200, size=3000)
    z = (RNG.normal(size=(1200, 8))[kind] + RNG.normal(0, 0.02, (3000, 8))).astype(np.float32)
    group = (kind + (RNG.random(3000) < 0.1)) % 2
    train, val, test = (Labelled(z[part], group[part]) for part in np.split(np.arange(3000), [2000, 2200]))
    found = leakage(train, val, test, ("a", "b"), np.arange(800), also_unseen=False)["worst_auc"]
    forests = ExtraTreesClassifier(random_state=0), RandomForestClassifier(random_state=0)
    for model in (*forests, KNeighborsClassifier(), QuadraticDiscriminantAnalysis()):
        assert roc_auc_score(test.y, model.fit(*train).predict_proba(test.x)[:, 1]) <= found.high


def test_an_encoder_gives_its_verdict_from_rows_that_it_never_saw(tmp_path):
    frame = people(600)
    x = frame[["age", "income"]].assign(height=RNG.normal(3 * (frame.sex == "Male")))
    with warned("leaks"):
        encoder = FairEncoder(settings={"train.max_steps": 1}).fit(x, sensitive_features=frame.sex)
    assert encoder.leakage_["worst_auc"]["low"] > 0.7
    assert encoder.model_.first.preprocessing.features[0].mean != pytest.approx(frame.age.mean(), abs=1e-6)
    encoder.save("saved")
    assert str(encoder.leakage_) in (tmp_path / "saved" / "README.md").read_text()
    few = FairEncoder(settings={"train.max_steps": 1}).fit(x[:60], sensitive_features=pd.Series(frame.sex[:60]))
    assert few.leakage_["worst_auc"]["value"] is None
