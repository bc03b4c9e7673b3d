"""Exporting and evaluating a stopped run or a checkpoint, and evaluating on a second dataset."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ccl_dist import load
from ccl_dist.core.run_folder import RunFolder
from tests.helpers import assert_reported, ccl, config, read, train
from tools import synthetic


def stopped(*arguments):
    """A run of six steps as a signal leaves it, with a checkpoint at step 3 too."""
    run = train(*arguments, "train.max_steps=6", "train.checkpoint_every=3", "out=stopped")
    for path in [*run.glob("*.safetensors"), run / "metrics.json", run / "model.json"]:
        path.unlink()
    status = {key: value for key, value in read(run, "run.json").items() if key != "provenance"}
    RunFolder(run).write("run.json", status | {"state": "stopped"})
    return run


@pytest.mark.parametrize("kind", ["adapting", "one-group", "table", "backbone"])
def test_a_stopped_run_and_a_checkpoint_give_what_a_run_that_ends_there_gives(
    kind, adapting, image_run, table_run, on_a_backbone
):
    arguments = {
        "adapting": [*adapting, "model.lora_rank=2"],
        "one-group": [*image_run, "train.batches=one-group"],
        "table": table_run,
        "backbone": on_a_backbone,
    }[kind]
    run, inputs = stopped(*arguments), config(*arguments).data.path
    for steps, path in {6: run, 3: min(run.glob("checkpoints/*"))}.items():
        ended = train(*arguments, f"train.max_steps={steps}", f"out=ended{steps}")
        assert ccl("export", path, "--out", "model") == 0
        np.testing.assert_allclose(load("model").embed(inputs), load(ended).embed(inputs), atol=1e-6)
        assert f"at step {steps}" in Path("model/README.md").read_text()
        assert ccl("eval", path) == 0
        found = read(run / "evals" / f"step={steps}")
        assert (found["steps"], found["tasks"]) == (steps, read(ended)["tasks"])
    assert not RunFolder(run).is_finished()


def test_a_clusterings_checkpoint_keeps_its_centres(table_run):
    arguments = [*table_run, "method=cluster", "cluster.k=3", "cluster.start=0.1"]
    assert ccl("eval", stopped(*arguments), "out=evaluated") == 0
    assert read("evaluated")["clustering"] == read(train(*arguments, "train.max_steps=6"))["clustering"]


def test_a_checkpoint_is_not_exported_without_the_codes_that_hide_the_attribute(table_run, capsys):
    run = stopped(*table_run, "method=hide", "hide.codes=4")
    assert ccl("export", run, "--out", "model") == 2
    assert_reported(capsys.readouterr().err, "unfinished-stages", "ccl eval")
    assert ccl("eval", run, "out=evaluated") == 0
    assert len(np.unique(load("evaluated").embed(config(*table_run).data.path), axis=0)) <= 4


def test_a_second_dataset_scores_the_stored_heads_and_fits_new_ones(adapted):
    sheet = pd.read_csv(synthetic.image_folder(Path("other"), 120, seed=1))
    assert ccl("eval", adapted, "data.path=other", "out=second", "eval.report=true") == 0
    found, tested = read("second"), pd.read_csv("second/predictions.csv")["row"]
    served = load(adapted).predict([Path("other", file) for file in sheet["file"][tested]])["prediction"]
    stored = found["baselines"]["stored_heads"]["bright"]["accuracy"]["value"]
    assert stored == pytest.approx((served.to_numpy() == sheet["bright"][tested]).mean())
    assert sum(found["rows"].values()) == 120
    assert "untouched" in found["baselines"]
    assert "adapt, stored head minus a new head" in Path("second/report.html").read_text()


def test_a_second_dataset_may_have_other_columns(adapted):
    sheet = pd.read_csv(synthetic.image_folder(Path("other"), 90, seed=1))
    sheet.rename(columns={"site": "scanner", "bright": "ill"}).to_csv("labels.csv", index=False)
    columns = ["data.sheet=labels.csv", "data.sensitive=scanner", "data.label=ill", "data.test_fraction=0.5"]
    columns.append("data.stable_split=false")  # for exact shares
    assert ccl("eval", adapted, "data.path=other", *columns, "out=second") == 0
    assert list(read("second")["tasks"]) == ["ill"]
    assert read("second")["rows"]["test"] == 45
    assert "stored_heads" not in read("second")["baselines"]


def test_other_images_with_the_same_names_do_not_get_the_first_datasets_labels(adapted, capsys):
    synthetic.image_folder(Path("other"), 150, seed=1).unlink()
    assert ccl("eval", adapted, "data.path=other", "out=second") == 2
    assert_reported(capsys.readouterr().err, "stale-sheet", "data.sheet")


def test_a_dataset_that_has_grown_never_tests_on_images_that_were_learnt(adapted, adapting):
    shutil.copytree(config(*adapting).data.path, "grown")
    added = pd.read_csv(synthetic.image_folder(Path("grown/new"), 90, seed=1))
    sheet = pd.concat([pd.read_csv("grown/sheet.csv"), added.assign(file="new/" + added["file"])])
    sheet.to_csv("grown/sheet.csv", index=False)
    assert ccl("eval", adapted, "data.path=grown", "out=second") == 0
    assert ccl("eval", "second", "eval.balanced=true", "out=third") == 0
    assert "stored_heads" not in read("third")["baselines"], "those of `second` have learnt from this dataset"
    before = pd.read_csv(adapted / "split.csv").groupby("split")["row"].agg(set)
    for run in ("second", "third"):
        after = pd.read_csv(f"{run}/split.csv").groupby("split")["row"].agg(set)
        assert all(before[part] < after[part] for part in ("train", "val", "test"))


def test_under_another_seed_no_row_that_chose_a_head_is_tested_and_none_that_trained_validates(adapted, adapting):
    shutil.copytree(config(*adapting).data.path, "grown")
    added = pd.read_csv(synthetic.image_folder(Path("grown/new"), 90, seed=1))
    sheet = pd.concat([pd.read_csv("grown/sheet.csv"), added.assign(file="new/" + added["file"])])
    sheet.to_csv("grown/sheet.csv", index=False)
    assert ccl("eval", adapted, "data.path=grown", "data.split_seed=1", "out=second") == 0
    before, after = (
        pd.read_csv(Path(run, "split.csv")).groupby("split")["row"].agg(set) for run in (adapted, "second")
    )
    assert before["train"] <= after["train"]
    assert not before["val"] & after["test"]


def test_a_table_that_has_grown_never_tests_on_rows_that_were_learnt(table_run, people_csv):
    run = train(*table_run)
    pd.concat([pd.read_csv(people_csv), synthetic.people(600, seed=1)]).to_csv("grown.csv", index=False)
    assert ccl("eval", run, "data.path=grown.csv", "out=second") == 0
    before, after = (set(pd.read_csv(Path(each, "predictions.csv"))["row"]) for each in (run, "second"))
    assert {row for row in after if row < 600} <= before
    assert "stored_heads" in read("second")["baselines"]


def test_data_that_has_only_moved_keeps_its_split(adapted, adapting):
    shutil.copytree(config(*adapting).data.path, "moved")
    assert ccl("eval", adapted, "data.path=moved", "out=again") == 0
    assert read("again")["tasks"] == read(adapted)["tasks"]
    assert ccl("eval", adapted, "data.path=moved", "data.split_seed=1", "out=redrawn") == 2
