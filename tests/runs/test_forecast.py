"""`ccl check --time`. No test asks for a speed."""

import json
import re
import shutil
import tarfile
import time
from pathlib import Path

import pytest

from tests.helpers import ccl, read, train
from tools import synthetic


def forecast(capsys, *arguments):
    assert ccl("check", *arguments, "--time", "--json") == 0
    return json.loads(capsys.readouterr().out)["forecast"]


@pytest.mark.slow
def test_steps_and_disk_are_those_of_the_run_and_nothing_is_left_behind(image_run, device, capsys):
    arguments = [*image_run, "model.width=32", f"train.device={device}", "data.cache_dir=cache", "out=run"]
    expected = forecast(capsys, *arguments)
    assert not Path("run").exists()
    assert not list(Path("cache").glob("shards/pixels*"))
    assert all(expected["seconds"][part] > 0 for part in ("decoding", "training", "embedding"))
    assert ("GPU" in expected["memory_bytes"]) == (device == "cuda")

    run, disk = train(*arguments), expected["disk_bytes"]
    assert expected["steps"] == read(run)["steps"]
    assert disk["model"] == pytest.approx((run / "encoder.safetensors").stat().st_size, rel=0.1)
    assert disk["checkpoints"] == pytest.approx(3 * next(run.glob("checkpoints/*")).stat().st_size, rel=0.1)
    assert disk["pack"] >= sum(path.stat().st_size for path in Path("cache").rglob("*.memmap")) > 0


@pytest.mark.slow
@pytest.mark.parametrize("method", ["raw", "hide", "cluster"])
def test_every_kind_of_run_gets_a_forecast(method, table_run, capsys):
    assert (
        ccl("check", *table_run, f"method={method}", *["cluster.k=2"] * (method == "cluster"), "--time", "--ranks", 4)
        == 0
    )
    printed = capsys.readouterr().out
    assert all(part in printed for part in ("on 4 x", "Time", "Memory", "Disk", "the ranks' traffic"))
    assert bool(re.search("Time .* training", printed)) == (method != "raw")


@pytest.mark.slow
@pytest.mark.parametrize(("run", "part"), [("image_run", "decoding"), ("on_a_backbone", "features")])
def test_a_pass_over_an_archive_is_not_charged_to_each_image(run, part, request, monkeypatch, capsys):
    sheet = synthetic.image_folder(Path("photos"), 150)
    archive = shutil.make_archive("photos", "gztar", "photos")
    clock, open_tar, passes, day = time.perf_counter, tarfile.open, [], 86_400
    monkeypatch.setattr(tarfile, "open", lambda path, **options: passes.append(path) or open_tar(path, **options))
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + day * len(passes))

    expected = forecast(capsys, *request.getfixturevalue(run), f"data.path={archive}", f"data.sheet={sheet}")
    assert passes
    assert 0 < expected["seconds"][part] < day


@pytest.mark.slow
def test_the_features_of_a_teacher_and_of_the_untouched_student_add_up(image_run, taught, dinov2, capsys):
    def cached(*arguments):
        return forecast(capsys, *image_run, *arguments)["disk_bytes"]["features"]

    student = f"model.encoder={dinov2}"
    assert cached(*taught, student) == pytest.approx(cached(*taught) + cached(student), rel=0.01)
