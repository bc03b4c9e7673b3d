"""What was released keeps working. Never edit tests/released to make these pass; `tools/release.py` only adds."""

import json
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save

from ccl_dist import load, pipeline
from ccl_dist.config import load_config
from tests.helpers import ROOT, ccl, read
from tools import release, synthetic

RUNS = ["table", "clusters", "images"]


@pytest.fixture(params=sorted((ROOT / "tests" / "released").glob("format*")), ids=lambda path: path.name)
def stored(request, tmp_path):
    shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)
    synthetic.image_folder(Path("pictures"), 3)


def test_the_interface_only_grows():
    promised, offered = set(release.INTERFACE.read_text().splitlines()), release.interface()
    assert not promised - release.kept_promises(), "these were released, and programs rely on them"
    assert not offered - promised, "record these with: python -m tools.release"


@pytest.mark.parametrize(("model", "run"), [*zip(RUNS, RUNS, strict=True), ("export", "table")])
def test_stored_models_predict_as_they_did(stored, model, run):
    load(model).predict("pictures" if run == "images" else "people.csv").to_csv("now.csv", index=False)
    pd.testing.assert_frame_equal(pd.read_csv("now.csv"), pd.read_csv(f"{run}.csv"), atol=1e-3)


@pytest.mark.parametrize("run", RUNS)
def test_stored_runs_resume(stored, run, capsys):
    assert ccl("train", f"{run}/config.yaml", "train.max_steps=4") == 0
    assert "already finished" in capsys.readouterr().out
    assert ccl("train", f"{run}/config.yaml", "train.max_steps=6", "eval.leakage=false") == 0
    assert "Resuming from step 4" in capsys.readouterr().out
    assert read(run)["steps"] > 4


def test_a_run_begun_under_a_former_preset_goes_on_under_it(table_run, capsys):
    arguments = [*table_run[1:], "out=run"]
    pipeline.run(load_config("table-fair", [*arguments, "train.max_steps=4"], former=True))
    assert ccl("train", "table-fair", *arguments) == 0
    assert "Resuming from step 4" in capsys.readouterr().out
    assert ccl("train", "table-fair", *arguments, "out=new") == 0
    assert [load_config(f"{run}/config.yaml").loss.reconstruction for run in ("run", "new")] == [1, 0]


def test_a_stored_certificate_and_its_head_open():
    folder = ROOT / "tests" / "released" / "format2"
    model = load(folder / "certified")
    assert model.certificates["repaid"].confidence == 0.6
    model.predict(folder / "people.csv").to_csv("now.csv", index=False)
    pd.testing.assert_frame_equal(pd.read_csv("now.csv"), pd.read_csv(folder / "certified.csv"), atol=1e-3)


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
    assert re.search(r"has format 999.*Upgrade ccl-dist", capsys.readouterr().err)
