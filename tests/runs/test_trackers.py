"""What TensorBoard, Weights & Biases and MLflow hold after a run, read back from their own files."""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

from ccl_dist import load
from ccl_dist.runs.trackers import Trackers
from tests.helpers import CCL, assert_reported, ccl, curve, execute, read, train


def test_tensorboard_gets_the_last_figures_the_settings_and_the_embeddings(table_run, people_csv):
    train(*table_run, "train.max_steps=5")
    run = train(*table_run)
    accuracy = read(run)["tasks"]["repaid"]["accuracy"]["value"]
    assert curve(run, "test/repaid/accuracy") == [(21, pytest.approx(accuracy))]

    stored = EventAccumulator(str(run / "tensorboard")).Reload().PluginTagToContent("hparams")
    settings = metadata.parse_session_start_info_plugin_data(stored[metadata.SESSION_START_INFO_TAG]).hparams
    assert (settings["method"].string_value, settings["model.width"].number_value) == ("ccl", 16)

    assert (run / "tensorboard/projector_config.pbtxt").read_text().count("tensor_path") == 1
    points = pd.read_csv(run / "tensorboard/00000/embedding/metadata.tsv", sep="\t")
    people = pd.read_csv(people_csv).iloc[points.row]
    assert points.group.tolist() == people.sex.tolist()
    projected = np.loadtxt(run / "tensorboard/00000/embedding/tensors.tsv")
    np.testing.assert_allclose(projected, load(run).embed(people), atol=1e-5)


READ_MLFLOW = """
import json, mlflow
client = mlflow.MlflowClient()
runs = mlflow.search_runs(search_all_experiments=True, output_format="list")
steps = lambda run: [each.step for each in client.get_metric_history(run.info.run_id, "train/loss")]
print(json.dumps([run.data.to_dictionary() | {"status": run.info.status, "steps": steps(run)} for run in runs]))
"""


@pytest.fixture
def offline(monkeypatch, tmp_path):
    variables = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    variables |= {"MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    variables |= {f"WANDB_{place}_DIR": str(tmp_path / "home") for place in ("CACHE", "CONFIG", "DATA")}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


@pytest.mark.slow
@pytest.mark.usefixtures("offline")
def test_wandb_and_mlflow_get_the_run_and_keep_it_when_it_resumes(table_run):
    command = [
        *CCL,
        "train",
        *table_run,
        "data.label=age>=40",
        "name=o'clock",
        "train.trackers=[wandb,mlflow]",
        "out=run",
    ]
    execute(*command)
    first = read("run", "run.json")["trackers"]
    Path("run/metrics.json").unlink()  # as if it had been stopped after its last checkpoint
    execute(*command)
    assert read("run", "run.json")["trackers"] == first

    (entry,) = json.loads(execute(sys.executable, "-c", READ_MLFLOW).splitlines()[-1])
    (accuracy,) = (
        value for name, value in entry["metrics"].items() if name.startswith("test/") and name.endswith("/accuracy")
    )
    assert accuracy == pytest.approx(read("run")["tasks"]["age>=40"]["accuracy"]["value"])
    assert (entry["status"], entry["params"]["model.width"]) == ("FINISHED", "16")
    assert sorted(entry["steps"]) == [step for step, _ in curve("run")]

    log = b"".join(path.read_bytes() for path in Path("run/wandb").glob(f"offline-*/run-{first['wandb']}.wandb"))
    assert all(part in log for part in (b"model.width", b"train/loss", repr(accuracy).encode()))


def test_a_tracker_that_is_absent_is_refused_and_one_that_fails_is_dropped(table_run, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert ccl("train", *table_run, "train.trackers=wandb") == 2
    assert_reported(capsys.readouterr().err, "not-installed", "pip install wandb")

    trackers = Trackers()
    trackers.open["mlflow"] = object()
    trackers.write(1, {"train/loss": 1.0})
    assert not trackers.open
