"""Embeddings on which no classifier can have a large dp."""

import pickle
import re
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest

from ccl_dist import FairEncoder, load
from ccl_dist.constraints.variation import GroupSample
from ccl_dist.nn.codebook import fit_codebook
from ccl_dist.tables.categories import Categories
from tests.helpers import ccl, linear_attacker_alone, read, refused, train
from tools import synthetic

pytestmark = [pytest.mark.filterwarnings(r"ignore:\["), pytest.mark.usefixtures("one_attacker")]
QUICK = {"train.max_steps": 40, "model.width": 16, "train.batch_size": 128}


def world(n, seed):
    rng = np.random.default_rng(seed)
    group = rng.integers(3, size=n)
    x = pd.DataFrame(rng.normal(size=(n, 5)) + np.outer(group, [1, 0.5, 0, 0, 0]), columns=list("abcde"))
    return x, (x.c + 0.3 * x.a > 0.3).to_numpy(), group


X, Y, GROUP = world(5000, 0)
NEW_X, NEW_Y, NEW_GROUP = world(40_000, 1)


def codes_of(embeddings):
    return np.unique(embeddings, axis=0, return_inverse=True)[1].ravel()


def worst_dp(embeddings):
    shares = pd.crosstab(codes_of(embeddings), NEW_GROUP, normalize="columns").to_numpy()
    return (shares[:, :, None] - shares[:, None]).clip(0).sum(axis=0).max()


@pytest.fixture(scope="module")
def encoders():
    with linear_attacker_alone():
        return [FairEncoder(max_dp=0.25, settings=QUICK).fit(X, y, sensitive_features=GROUP) for y in (None, Y)]


@pytest.mark.xdist_group("certified")
def test_the_worst_classifier_keeps_to_the_bound_where_the_plain_embedding_breaks_it(encoders):
    for encoder in encoders:
        z, certificate = encoder.transform(NEW_X), encoder.certificate_
        assert worst_dp(z) <= certificate.bound <= 0.25
        assert 2 < codes_of(z).max() + 1 == certificate.codes
        assert all(word in str(certificate) for word in ("95%", "eo", "another population", "other columns"))
    plain = FairEncoder(settings=QUICK | {"hide.dim": 8, "hide.codes": 128})
    assert worst_dp(plain.fit(X[:1500], sensitive_features=GROUP[:1500]).transform(NEW_X)) > 0.3


@pytest.mark.xdist_group("certified")
def test_a_label_is_kept_if_it_is_given(encoders):
    def accuracy(encoder):
        return pd.crosstab(codes_of(encoder.transform(NEW_X)), NEW_Y).max(axis=1).sum() / len(NEW_Y)

    assert accuracy(encoders[1]) > max(accuracy(encoders[0]) + 0.03, 0.8)


@pytest.mark.slow
@pytest.mark.xdist_group("certified")
def test_the_certificate_and_the_codes_travel_with_the_model(encoders):
    (encoder := encoders[1]).save("saved", onnx=True)
    assert str(encoder.certificate_) in Path("saved/README.md").read_text()
    model, expected = load("saved"), encoder.transform(NEW_X[:500])
    assert model.certificate == pickle.loads(pickle.dumps(encoder)).certificate_ == encoder.certificate_
    feeds = {name: NEW_X[name][:500].to_numpy() for name in NEW_X}
    (in_onnx,) = onnxruntime.InferenceSession("saved/model.onnx").run(["embedding"], feeds)
    for found in (model.embed(NEW_X[:500]), model.to_torch()(model.prepare(NEW_X[:500]))["embedding"], in_onnx):
        assert (np.asarray(found) == expected).all(axis=1).mean() > 0.99


def test_too_few_rows_are_refused_with_a_number_that_then_suffices():
    def fit(n):
        return FairEncoder(max_dp=0.3, settings=QUICK).fit(X[:n], sensitive_features=GROUP[:n] > 0)

    with refused("too-few-to-certify") as refusal:
        fit(200)
    assert fit(int(re.search(r"about ([\d,]+) rows", str(refusal.value))[1].replace(",", ""))).certificate_.bound <= 0.3


@pytest.mark.parametrize("rows_each", [1, 4])
def test_the_bound_holds_as_often_as_it_says_and_a_persons_rows_count_once(rows_each):
    rng, shares = np.random.default_rng(0), np.array([[0.6, 0.4], [0.4, 0.6]])
    ids, groups = np.arange(400).repeat(rows_each), np.repeat([0, 1], 200)
    sample = GroupSample("g", Categories(groups[ids], ("a", "b")), ids, confidence=0.6)
    assert sample.margins == pytest.approx(np.sqrt(np.log(2 / 0.4) * (1 / 200 + 1 / 200) / 2))
    bounds = [sample.certify((rng.random(400) < shares[groups, 1]).astype(int)[ids], 2, 1).bound for _ in range(300)]
    assert 0.8 <= np.mean(np.array(bounds) >= 0.2) < 1


def test_a_run_certifies_and_another_question_leaves_its_codes_alone(table_run):
    X.assign(sex=GROUP > 0, repaid=Y).to_csv("t.csv", index=False)
    quick = [f"{key}={value}" for key, value in QUICK.items()]
    run = train("table-hide", *table_run[1:], "data.path=t.csv", "hide.max_dp=0.2", *quick)
    assert read(run)["certificate"] == load(run).certificate.to_dict()
    assert read(run)["certificate"]["rows"] < read(run)["rows"]["val"] == 2000
    assert ccl("eval", run, "eval.balanced=true", "out=again") == 0
    np.testing.assert_array_equal(load("again").embed(X), load(run).embed(X))


@pytest.mark.parametrize("k", [2, 4, 6])
def test_codes_are_evened_out_where_the_label_sets_them_far_apart(k):
    rng = np.random.default_rng(0)
    group = rng.integers(2, size=2000)
    label = (rng.random(2000) < 0.15 + 0.3 * group).astype(int)
    z = (rng.normal(size=(2000, 3)) * [0.15, 1, 1] + np.c_[label, group, 0 * group]).astype(np.float32)
    codes = fit_codebook(z, k, 0, group, 0.04, np.eye(2, dtype=np.float32)[label]).codes(z)
    assert pd.crosstab(codes, group, normalize="columns").diff(axis=1).abs().sum().max() / 2 < 0.07


def test_each_codebook_that_misses_halves_the_risk_left_for_the_next():
    sample = GroupSample("g", Categories(np.arange(2000) % 2, ("a", "b")), np.arange(2000), 0.95)
    margins = np.array([sample.certify(np.zeros(2000, int), 1, 0.1, misses).bound for misses in range(12)])
    risks = np.exp(-2 * margins**2 / (1 / 1000 + 1 / 1000))
    assert 0.0499 < risks.sum() < 0.05


@pytest.mark.parametrize("with_copies", [0, 1, 2])
def test_a_forecast_combines_samples_of_which_only_one_has_copies(with_copies):
    rows = np.arange(900)
    groups, codes = Categories(rows % 3, ("a", "b", "c")), rows // 3 % 2
    plain = GroupSample("g", groups, rows, 0.95)
    samples = [plain] * 3
    samples[with_copies] = GroupSample("g", groups, rows, 0.95, is_copy=rows >= 600)
    certification, training, selection = samples
    assert certification.forecast(training, selection, codes) >= plain.forecast(plain, plain, codes)
    assert 0 < certification.room(training, 2, 0.3) <= plain.room(plain, 2, 0.3)


@pytest.mark.slow
def test_embeddings_of_images_are_certified_too(image_run):
    sheet = synthetic.image_folder(Path("photos"), 400)
    data = ["data.path=photos", f"data.sheet={sheet}", "data.val_fraction=0.6"]
    run = train(*image_run, *data, "method=hide", "hide.max_dp=0.9", "train.epochs=15")
    assert load(run).certificate.bound <= 0.9
