"""What was released keeps working. Never edit tests/released to make these pass; `tools/release.py` only adds."""

import json
import pickle
import re
import shutil
import tarfile
from functools import cache
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save

from ccl_dist import load
from ccl_dist.core import config_files
from ccl_dist.core.config_files import Request
from ccl_dist.core.run_folder import RunFolder
from ccl_dist.runs.grid import Slurm, load_sweep, plan_comparison
from tests.helpers import ROOT, assert_reported, ccl, read, released, train
from tools import synthetic

RELEASES = sorted(path.name.removesuffix(".tar.xz") for path in (ROOT / "tests" / "released").iterdir())
ON_NETWORKS = ["frozen-backbone", "tuned-backbone", "student", "norm-rows", "from-weights", "other-split", "adapted"]
RUNS = ["table", "clusters", "images"]
EXPORTS = {"export": "table", "certified-export": "certified", "images-export": "images"}


@cache
def members(release):
    with tarfile.open(released(release)) as archive:
        return archive.getnames()


def every(*patterns):
    """Each release that has a sample of this name, and the name."""
    found = [(each, name) for each in RELEASES for name in members(each) if re.fullmatch("|".join(patterns), name)]
    cases = [pytest.param(each, name, id=f"{each}-{name}") for each, name in sorted(found)]
    return pytest.mark.parametrize(("stored", "name"), cases, indirect=["stored"])


@pytest.fixture(scope="session")
def unpacked(tmp_path_factory):
    """A function that gives the folder of a release's files, and unpacks each archive only once."""

    @cache
    def unpack(release):
        folder = tmp_path_factory.mktemp(release)
        shutil.unpack_archive(released(release), folder, filter="data")
        synthetic.image_folder(folder / "pictures", 3)
        return folder

    return unpack


@pytest.fixture(params=RELEASES)
def stored(request, unpacked):
    """Copy a release's files into the test's own folder."""
    shutil.copytree(unpacked(request.param), ".", dirs_exist_ok=True)


def assert_answers(frame, name):
    frame.to_csv("now.csv", index=False)
    pd.testing.assert_frame_equal(pd.read_csv("now.csv"), pd.read_csv(f"{name}.csv"), atol=1e-3)


def assert_weights(name):
    """Processors round differently, so the weights are close and not equal."""
    expected, found = load_file(f"{name}.safetensors"), load_file(f"{name}/encoder.safetensors")
    if name.endswith("-backbone"):
        # The projector's BatchNorm cancels the last bias. Its gradient is rounding error, which Adam scales up.
        torch.testing.assert_close(found.pop("2.bias"), expected.pop("2.bias"), rtol=0, atol=1e-2)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


@every(*RUNS, "certified", *EXPORTS)
def test_stored_models_predict_as_they_did_also_once_saved_again(stored, name):
    run = EXPORTS.get(name, name)
    inputs = "pictures" if run == "images" else "people.csv"
    load(name).save("again")
    for model in (load(name), load("again")):
        assert_answers(answers := model.predict(inputs), run)
    column = "confidence" if run == "clusters" else "score"
    np.testing.assert_allclose(model.to_torch()(model.prepare(inputs))[column], answers[column], atol=1e-4)
    assert [each.confidence for each in model.certificates.values()][: run == "certified"] == [0.6] * (
        run == "certified"
    )


@every(*ON_NETWORKS)
def test_a_run_on_a_network_keeps_its_features_split_and_weights(stored, name, capsys):
    np.testing.assert_allclose(load(name).embed("photos"), np.load(f"{name}.npy"), atol=1e-4)
    assert ccl("train", f"{name}.yaml", f"out={name}", "train.max_steps=4") == 0
    assert "already finished" in capsys.readouterr().out
    assert ccl("eval", name, "out=again") == 0
    pd.testing.assert_frame_equal(
        pd.read_csv("again/predictions.csv"), pd.read_csv(f"{name}/predictions.csv"), atol=1e-2
    )


@every(*(f"halfway/{name}" for name in ON_NETWORKS))
def test_its_own_command_continues_a_run_on_a_network_more_than_once(stored, name):
    """The first stop writes today's format over the run's files."""
    for steps in (4, 6):
        assert ccl("train", f"{Path(name).name}.yaml", f"out={name}", f"train.max_steps={steps}") == 0
    assert_weights(name)


@every("trees.joblib", "linear.joblib")
def test_a_saved_classifier_opens_whole(stored, name):
    model = joblib.load(name)
    x = pd.read_csv("people.csv")[list(model.feature_names_in_)]
    assert_answers(pd.DataFrame({"class": model.predict(x), "chance": model.predict_proba(x)[:, 1]}), Path(name).stem)
    assert model.certificate_.to_dict()["claims"][0]["limit"] == model.get_params()["max_dp"] == 0.3
    assert (pickle.loads(pickle.dumps(model)).predict(x) == model.predict(x)).all()


@every("encoder.joblib")
def test_a_saved_encoder_opens_whole(stored, name):
    encoder, people = joblib.load(name), pd.read_csv("people.csv")
    assert_answers(pd.DataFrame(encoder.transform(people)), "encoder")
    encoder.save("saved")
    assert_answers(pd.DataFrame(load("saved").embed(people)), "encoder")
    assert "`hide`" in Path("saved/README.md").read_text()
    assert b"migrations" not in pickle.dumps(encoder)


@every("halfway/[a-z-]+")
def test_a_half_finished_run_ends_on_the_same_weights(stored, name, capsys):
    assert ccl("train", f"{name}/config.yaml") == 0
    assert "Resuming from step 3" in capsys.readouterr().out
    assert_weights(name)


def test_the_command_that_made_a_run_leaves_its_results_alone(stored, capsys):
    """The user's own file holds few keys, so this notices a changed default."""
    before = Path("table/metrics.json").read_bytes()
    for run in RUNS:
        assert ccl("train", f"{run}.yaml", f"out={run}", "train.max_steps=4") == 0
        assert "already finished" in capsys.readouterr().out
    assert Path("table/metrics.json").read_bytes() == before
    assert ccl("report", "table") == 0
    assert "tpr_gap" not in set(pd.read_csv("table/results.csv").metric)


def test_a_changed_preset_replaces_no_results_unasked(table_run, capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(config_files, "CONFIGS", tmp_path)
    arguments = ["shipped", *table_run[1:], "method=raw", "out=run"]
    Path("shipped.yaml").write_text("eval: {balanced: true}")
    before = read(train(*arguments))
    Path("shipped.yaml").write_text("eval: {balanced: false}")
    assert ccl("train", *arguments) == 2
    assert_reported(capsys.readouterr().err, "other-results", "eval.balanced=True")
    assert read("run") == before
    assert ccl("train", *arguments, "eval.balanced=false") == 0
    assert read("run") != before


@every("confidences")
def test_a_sweep_over_a_default_that_has_changed_finds_its_runs(stored, name):
    points = load_sweep(f"{name}.yaml").points.values()
    assert [each.eval.confidence for each in points] == [None, 0.95]
    assert all(RunFolder(each.folder).is_done(each) for each in points)


@every("compared", "folds")
def test_a_comparison_finds_its_runs(stored, name):
    request = Request.of("table.yaml", [f"out={name}", "eval.leakage=false", "eval.max_dp=null"])
    points = plan_comparison(request, ["raw"], 1, 2 if name == "folds" else None, Slurm()).points.values()
    assert [RunFolder(each.folder).is_done(each) for each in points] == [True] * (1 + (name == "folds"))


@pytest.mark.parametrize("run", RUNS)
def test_stored_runs_resume(stored, run, capsys):
    assert ccl("train", f"{run}/config.yaml", "train.max_steps=6", "eval.leakage=false") == 0
    assert "Resuming from step 4" in capsys.readouterr().out
    assert read(run)["steps"] > 4


@pytest.mark.slow
def test_stored_runs_are_reported_and_a_stored_sweep_is_not_run_again(stored, capsys):
    assert ccl("report", "table", "clusters", "sweep", "--out", "report") == 0
    accuracy = pd.read_csv("report/results.csv").query("metric == 'accuracy' and group.isna()")["value"]
    assert accuracy.iloc[0] == pytest.approx(read("table")["tasks"]["repaid"]["accuracy"]["value"])
    assert ccl("sweep", "sweep.yaml", "--local") == 0
    assert "1 finished. Starting 0." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("file", "command"),
    [
        ("table/config.yaml", "train table.yaml out=table"),
        ("table/run.json", "status table"),
        ("table/metrics.json", "report table"),
        ("table/data.json", "export table --out again"),
        ("table/checkpoints/step-*4.safetensors", "train table.yaml out=table"),
        ("export/model.json", "predict export people.csv --out p.csv"),
        ("sweep/sweep.json", "status sweep"),
        ("sweep.yaml", "sweep sweep.yaml --local"),
    ],
)
def test_a_newer_format_is_refused(stored, file, command, capsys):
    (path,) = Path().glob(file)
    if path.suffix == ".json":
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 999}))
    elif path.suffix == ".yaml":
        path.write_text("format: 999\n" + re.sub(r"(?m)^format:.*", "", path.read_text()))
    else:
        with safe_open(path, "pt") as checkpoint:
            metadata = {"ccl_dist": json.dumps(json.loads(checkpoint.metadata()["ccl_dist"]) | {"format": 999})}
        path.write_bytes(save(load_file(path), metadata))
    assert ccl(*command.split()) == 2
    assert_reported(capsys.readouterr().err, "newer-format", "999")
