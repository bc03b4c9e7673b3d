"""Nothing is stale, and nothing is paired by its position where the orders may differ."""

import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ccl_dist import FairClassifier, FairEncoder, load
from tests.helpers import ccl, read, refused, train
from tools.synthetic import people

pytestmark = pytest.mark.filterwarnings(r"ignore:\[")

PEOPLE = people(600)
EDITS = {
    "a unit": PEOPLE.assign(income=(100 * PEOPLE.income).round()),
    "categories": PEOPLE.assign(region=PEOPLE.region + "ern"),
    "classes": PEOPLE.assign(repaid=PEOPLE.repaid.map({"no": 0, "yes": 1})),
    "groups": PEOPLE.assign(sex=PEOPLE.sex.str[0]),
}


@pytest.mark.parametrize("edited", EDITS.values(), ids=EDITS)
def test_a_changed_unit_or_name_is_changed_data(edited, table_run):
    run = [*table_run, "data.path=t.csv", "method=raw", "out=run"]
    PEOPLE.to_csv("t.csv", index=False)
    train(*run)
    edited.to_csv("t.csv", index=False)
    with refused("other-run"):
        train(*run)


def test_columns_that_are_called_by_numbers_are_matched_by_those():
    x = PEOPLE[["age", "income"]].set_axis([0, 1], axis=1)
    model = FairClassifier(max_dp=0.5).fit(x, PEOPLE.repaid, sensitive_features=PEOPLE.sex)
    np.testing.assert_array_equal(model.predict_proba(x[[1, 0]]), model.predict_proba(x))


@pytest.mark.usefixtures("one_attacker")
def test_a_frame_of_embeddings_is_read_as_their_array_is():
    x = np.random.default_rng(0).normal(size=(600, 70)).astype(np.float32)
    frame, encoder = pd.DataFrame(x).add_prefix("e"), FairEncoder(settings={"train.max_steps": 3})
    expected = encoder.fit_transform(x, sensitive_features=PEOPLE.sex)
    encoder.fit(frame, sensitive_features=PEOPLE.sex)
    np.testing.assert_array_equal(encoder.transform(frame.iloc[:, ::-1]), expected)


def test_embeddings_of_embeddings_still_name_their_files(image_run):
    photos, sheet = (each.partition("=")[2] for each in image_run[1:3])
    assert not ccl("embed", train(*image_run, "method=random", "out=first"), photos, "--out", "x.npy")
    data = ["data.path=x.npy", f"data.sheet={sheet}", "data.sensitive=site"]
    second = train("embeddings-hide", *data, "method=raw", "eval.leakage=false", "eval.report=false", "out=second")
    assert not ccl("embed", second, "x.npy", "--out", "y.npy")
    assert Path("y.files.csv").read_text() == Path("x.files.csv").read_text()


@pytest.mark.slow
def test_onnx_reads_a_category_as_the_training_file_spelt_it(table_run):
    import onnxruntime

    jobs = ["Two  spaces", "No\xa0break", unicodedata.normalize("NFD", "Gärtner"), "Plain"]
    frame = PEOPLE.assign(job=np.resize(jobs, 600))
    frame.to_csv("t.csv", index=False)
    assert not ccl("export", train(*table_run, "data.path=t.csv", "method=raw"), "--out", "model", "--onnx")
    session = onnxruntime.InferenceSession("model/model.onnx")
    types = {"tensor(double)": float, "tensor(string)": str}
    feed = {each.name: np.array(list(frame[each.name]), types[each.type]) for each in session.get_inputs()}
    np.testing.assert_allclose(session.run(["score"], feed)[0], load("model").predict(frame).score, atol=1e-4)


def test_a_classifiers_card_describes_a_classifier_and_names_its_data(table_run):
    assert not ccl("export", train(*table_run, "method=raw", "eval.max_dp=0.5"), "--out", "model")
    card = Path("model/README.md").read_text()
    assert "classifier" in card
    assert "people.csv" in card
    assert "random weights" not in card


def test_an_embeddings_results_give_the_inputs_accuracy(table_run):
    hidden, raw = (
        read(train(*table_run, f"method={method}", "eval.leakage=true", f"out={method}")) for method in ("hide", "raw")
    )
    on_inputs = hidden["on_inputs"]["repaid"]["accuracy"]
    assert on_inputs["value"] == pytest.approx(raw["tasks"]["repaid"]["accuracy"]["value"], abs=0.02)


def test_a_limit_owns_up_to_a_gap_that_it_has_widened(table_run):
    people(12_000).to_csv("t.csv", index=False)
    run = [*table_run, "data.path=t.csv", "method=raw", "data.sensitive_as_input=true"]
    tight, loose = (str(read(train(*run, f"eval.max_dp={limit}", f"out={limit}"))) for limit in (0.05, 0.9))
    assert "[widened]" in tight
    assert "[widened]" not in loose
