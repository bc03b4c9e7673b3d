"""`ccl embed` and `ccl predict` work in parts, which outlast the command."""

import shutil
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from ccl_dist import load
from ccl_dist.runs import answer_parts
from ccl_dist.runs.answering import Job
from tests.helpers import ccl, train
from tools import synthetic


@pytest.fixture(scope="module")
def run(image_run, tmp_path_factory):
    return train(*image_run, "train.max_steps=1", f"out={tmp_path_factory.mktemp('answering') / 'run'}")


@pytest.fixture
def answered(monkeypatch):
    """The sizes of the parts that have been answered, of 16 inputs at most."""
    sizes, real = [], Job._answers
    monkeypatch.setattr(answer_parts, "shard_images", lambda _: 16)
    monkeypatch.setattr(answer_parts, "ROWS_AT_A_TIME", 7)
    monkeypatch.setattr(Job, "_answers", lambda job, part, files: (real(job, part, files), sizes.append(len(part)))[0])
    return sizes


@pytest.fixture
def sheet():
    return pd.read_csv(synthetic.image_folder(Path("photos"), 50))


@pytest.mark.parametrize("out", ["x.npy", "x.parquet", "x.csv"])
def test_embeddings_of_a_shuffled_archive_come_in_the_sheets_order_with_its_columns(run, sheet, answered, out):
    with tarfile.open("photos.tar.gz", "w:gz") as tar:
        for name in sheet.file.sample(frac=1, random_state=0):
            tar.add(Path("photos", name), name)
    arguments = ["photos/sheet.csv", "--folder", "photos.tar.gz", "--keep", "site", "--batch-size", 8]
    assert ccl("embed", run, *arguments, "--out", out) == 0
    table = pd.read_parquet(out) if out == "x.parquet" else pd.read_csv("x.files.csv" if out == "x.npy" else out)
    found = np.load(out) if out == "x.npy" else table.filter(like="embedding")
    np.testing.assert_allclose(found, load(run).embed("photos/sheet.csv"), atol=1e-5)
    assert table[["file", "site"]].to_dict("list") == sheet[["file", "site"]].to_dict("list")
    assert (answered, list(Path().glob(".*"))) == ([16, 16, 16, 2], [])


def test_a_command_goes_on_where_it_stopped_and_answers_changed_files_again(run, sheet, answered, capsys):
    command = ["predict", run, "photos/sheet.csv", "--batch-size", 8, "--out", "p.parquet"]
    Path("photos", sheet.file[40]).write_text("broken")
    assert (ccl(*command), answered, Path("p.parquet").exists()) == (2, [16, 16], False)
    Image.new("RGB", (9, 9)).save(Path("photos", sheet.file[20]))
    assert (ccl(*command, "--skip-bad"), answered[2:]) == (0, [16, 16, 2])
    assert "1 of 4 parts done" in capsys.readouterr().out
    expected, found = load(run).predict("photos/sheet.csv", skip_bad=True), pd.read_parquet("p.parquet")
    np.testing.assert_allclose(found.score, expected.score, atol=1e-5)
    assert found.error.notna().tolist() == [row == 40 for row in range(50)]


def test_no_part_of_another_model_is_used_and_none_hides_a_skipped_image(run, image_run, sheet, answered, monkeypatch):
    shutil.copytree(run, "model")
    Path("photos", sheet.file[0]).write_text("broken")
    command = ["embed", "model", "photos/sheet.csv", "--batch-size", 8, "--out", "x.npy"]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Job, "_write", lambda *_: 1 / 0)
        ccl(*command, "--skip-bad")
    assert (ccl(*command), len(answered)) == (2, 4)
    shutil.rmtree("model")
    other = train(*image_run, "train.max_steps=1", "seed=1", "out=model")
    assert (ccl(*command, "--skip-bad"), len(answered)) == (0, 8)
    np.testing.assert_allclose(np.load("x.npy"), load(other).embed("photos/sheet.csv", skip_bad=True), atol=1e-5)


def test_a_tables_embeddings_leave_with_their_ids(table_run, answered):
    run = train(*table_run, "train.max_steps=1")
    (new := synthetic.people(40).assign(id=[f"00{number}" for number in range(40)])).to_csv("new.csv", index=False)
    for _ in range(2):
        assert ccl("embed", run, "new.csv", "--keep", "id", "--batch-size", 8, "--out", "x.npy") == 0
    np.testing.assert_allclose(np.load("x.npy"), load(run).embed(new), atol=1e-5)
    assert pd.read_csv("x.rows.csv", dtype=str).id.tolist() == new.id.tolist()
    assert (ccl("embed", run, "new.csv", "--out", "x.npy"), Path("x.rows.csv").exists()) == (0, False)
