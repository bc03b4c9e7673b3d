"""A run that starts from our own weights is never validated or tested on rows that those have trained on."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from tests.helpers import assert_reported, ccl, codes, read, released, train
from tools import synthetic

DATA = ["data.path=photos", "data.sheet=sheet.csv", "train.max_steps=1"]


@pytest.fixture
def grow():
    """The sheet has 200 of the 300 images, until this is called. It then has all, in another order."""
    sheet = pd.read_csv(synthetic.image_folder(Path("photos"), 300))
    sheet[:200].to_csv("sheet.csv", index=False)
    return lambda: sheet.sample(frac=1, random_state=0).to_csv("sheet.csv", index=False)


def files_by_split(run):
    split = pd.read_csv(Path(run, "split.csv"))
    return split.assign(file=pd.read_csv("sheet.csv").file[split.row].to_numpy()).groupby("split").file.agg(set)


def test_new_images_move_no_old_one(image_run, grow):
    first = files_by_split(train(*image_run, *DATA, "out=first"))
    grow()
    second = files_by_split(train(*image_run, *DATA, "model.weights=first", "out=second"))
    assert all(first[part] < second[part] for part in ("train", "val", "test"))


@pytest.mark.parametrize(
    "start",
    [
        "model.weights=first",
        "model.weights=first/checkpoints/step-000000001.safetensors",
        "model.encoder=./first",
        "model.backbone=./first model.encoder=mlp",
        "method=distill distill.teacher=./first distill.teacher_size=16 hide.dim=4",
        "model.encoder=./export",
        "model.encoder=./again",
        "model.encoder=./between",
    ],
)
def test_another_seed_tests_on_no_image_that_the_weights_trained_on(image_run, grow, start):
    trained = files_by_split(train(*image_run, *DATA, "out=first"))["train"]
    assert ccl("export", "first", "--out", "export") == ccl("eval", "first", "out=again") == 0
    train(
        *image_run, "train.max_steps=1", "model.weights=first", "out=between", "data.label=null", "data.image_size=16"
    )
    grow()
    second = files_by_split(train(*image_run, *DATA, *start.split(), "data.split_seed=1", "out=second"))
    assert not trained & (second["val"] | second["test"])
    assert "now train instead" in str(read("second", "data.json")["notes"])


def test_images_that_were_saved_again_are_known_by_their_pixels(image_run, grow):
    trained = files_by_split(train(*image_run, *DATA, "out=first"))["train"]
    grow()
    for path in Path("photos").rglob("*.png"):
        Image.open(path).copy().save(path, compress_level=0)
    second = files_by_split(train(*image_run, *DATA, "model.weights=first", "out=second"))
    assert ccl("eval", "first", *DATA[:2], "out=again") == 0
    again = files_by_split("again")
    assert not trained & (second["val"] | second["test"] | again["val"] | again["test"])


def test_weights_that_were_copied_away_are_known_from_an_export_or_else_warned_of(image_run, grow, capsys):
    trained = files_by_split(train(*image_run, *DATA, "data.cache_dir=cache", "out=first"))["train"]
    shutil.copy("first/encoder.safetensors", "best.safetensors")
    arguments = [*image_run, *DATA, "data.cache_dir=cache", "model.weights=best.safetensors", "data.split_seed=1"]
    assert ccl("check", *arguments) == 0
    assert "unknown-rows" in codes(capsys.readouterr().err.splitlines())
    assert ccl("export", "first", "--out", "export") == 0
    assert not trained & files_by_split(train(*arguments, "out=second"))["test"]


def test_an_export_in_a_librarys_format_is_known_too_and_one_from_elsewhere_is_warned_of(adapting, grow, capsys):
    trained = files_by_split(train(*adapting, *DATA, "out=first"))["train"]
    assert ccl("export", "first", "--out", "export", "--format", "transformers") == 0
    arguments = [*adapting, *DATA, "model.encoder=./export", "data.split_seed=1"]
    assert not trained & files_by_split(train(*arguments, "out=second"))["test"]
    assert ccl("check", *arguments, "data.cache_dir=elsewhere") == 0
    assert "unknown-rows" in codes(capsys.readouterr().err.splitlines())


def test_such_a_run_resumes_and_is_evaluated_on_its_split_after_the_first_has_changed_its_record(image_run, grow):
    train(*image_run, *DATA, "out=first")
    arguments = [*image_run, *DATA, "model.weights=first", "data.split_seed=1", "out=second"]
    before = (train(*arguments) / "split.csv").read_bytes()
    Path("first/seen.safetensors").unlink()
    assert (train(*arguments, "train.max_steps=2") / "split.csv").read_bytes() == before
    assert ccl("eval", "second", "data.sensitive=bright", "data.label=site", "out=again") == 0
    assert Path("again/split.csv").read_bytes() == before


@pytest.mark.parametrize("is_coarse", [False, True])
def test_a_tables_rows_are_known_under_other_scales_and_in_another_order(table_run, is_coarse):
    people = synthetic.people(900)
    people = people.assign(age=people.age // 30, income=people.income // 20_000) if is_coarse else people
    people[:600].to_csv("t.csv", index=False)
    arguments = [*table_run, "data.path=t.csv", "train.max_steps=1", "data.screen=false"]
    unseen = set(pd.read_csv(train(*arguments, "data.val_fraction=0.01", "out=first") / "predictions.csv").row)
    order = np.arange(900) if is_coarse else np.random.default_rng(0).permutation(900)
    people.iloc[order].to_csv("t.csv", index=False)
    tested = order[
        pd.read_csv(train(*arguments, "model.weights=first", "data.split_seed=1", "out=second") / "predictions.csv").row
    ]
    assert len(set(tested[tested < 600]) - unseen) <= read("first")["rows"]["val"]


def test_an_earlier_releases_run_is_asked_through_its_data_and_refused_once_that_has_changed(capsys):
    shutil.unpack_archive(released("format3"), filter="data")
    arguments = ["train", "from-weights.yaml", "train.max_steps=1", "data.test_fraction=0.5", "data.val_fraction=0.4"]
    assert ccl(*arguments, "out=new") == 0
    old = read("norm-rows")["rows"]
    assert sum(read("new")["rows"][part] for part in ("val", "test")) <= old["val"] + old["test"]
    pd.read_csv("photos/sheet.csv")[::-1].to_csv("photos/sheet.csv", index=False)
    assert ccl(*arguments, "out=newer") == 2
    assert_reported(capsys.readouterr().err, "unknown-trained-rows", "data.split_column")
