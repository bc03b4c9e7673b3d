"""Each image is read once, and a change to a collection costs only its own work."""

import os
import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from ccl_dist import UserError
from ccl_dist.data import image_sets, images, index_files, listing, packs, store
from ccl_dist.data.images import decode
from ccl_dist.data.index import FirstRead
from ccl_dist.data.sources import load_dataset
from ccl_dist.runs.preparation import components_of
from ccl_dist.training.startup import prepare_data
from tests.helpers import assert_reported, ccl, config, dataset, read, train
from tools.synthetic import image_folder

OWN = ["data.path=photos", "data.sheet=photos/sheet.csv", "data.cache_dir=cache"]
SHEET = Path("photos/sheet.csv")


@pytest.fixture
def own(image_run, monkeypatch):
    monkeypatch.setattr(store, "shard_images", lambda _: 25)
    image_folder(Path("photos"), 100)
    return [*image_run, *OWN]


@pytest.fixture
def work(monkeypatch):
    """A function that gives how often images were read and decoded, and folders listed, since it was last called."""
    counts = Counter()

    def counted(module, name, kind):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *arguments: counts.update([kind]) or real(*arguments))

    counted(image_sets, "read_bytes", "read")
    counted(images, "_opened", "decoded")
    counted(listing, "walk", "listed")

    def since():
        found = dict(counts)
        counts.clear()
        return found

    return since


def served(*arguments):
    components = components_of(config(*arguments))
    (pixels,) = prepare_data(components, torch.device("cpu")).pixels.batches([np.arange(len(components.data.split))])
    return pixels.numpy()


def expected():
    return np.stack([decode(Path("photos", name).read_bytes(), 16, crop=False) for name in pd.read_csv(SHEET).file])


def add_images(count):
    image_folder(Path("more"), count, seed=1)
    new = pd.read_csv(Path("more/sheet.csv"))
    shutil.move("more", "photos/more")
    pd.concat([pd.read_csv(SHEET), new.assign(file="more/" + new.file)]).to_csv(SHEET, index=False)


def remove_images(count):
    sheet = pd.read_csv(SHEET)
    for name in sheet.file[:count]:
        Path("photos", name).unlink()
    sheet[count:].to_csv(SHEET, index=False)


def change_in_place(path):
    """With its size and its mtime as they were."""
    before, pixels = path.stat(), np.asarray(Image.open(path))
    Image.fromarray(pixels[:4, :4]).save(path)
    os.truncate(path, before.st_size)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


CHANGES = {
    "nothing": (lambda: None, 0, 0),
    "added": (lambda: add_images(3), 3, 3),
    "removed": (lambda: remove_images(3), 0, 0),
    "changed": (lambda: change_in_place(Path("photos/1/000001.png")), 1, 1),
    "reordered": (lambda: pd.read_csv(SHEET)[::-1].to_csv(SHEET, index=False), 0, 0),
    "chmod": (lambda: [path.chmod(0o600) for path in Path("photos").rglob("*.png")], 100, 0),
}


@pytest.mark.parametrize(("change", "reads", "decodings"), CHANGES.values(), ids=CHANGES)
def test_a_change_costs_only_its_own_work(own, work, change, reads, decodings):
    assert ccl("pack", *own) == 0
    assert work() == {"read": 100, "decoded": 100, "listed": 1}
    change()
    pixels, done = (ccl("pack", *own), served(*own))[1], Counter(work())
    assert (done["read"], done["decoded"]) == (reads, decodings)
    assert done["listed"] == (change is not CHANGES["nothing"][0])
    np.testing.assert_array_equal(pixels, expected())


def test_pixels_and_features_come_from_one_reading(own, adapting, taught, work):
    for number, arguments in enumerate([[*adapting, *OWN], [*own, *taught]]):
        train(*arguments, "train.max_steps=1", f"data.cache_dir=cache{number}", f"out=run{number}")
        assert work() == {"read": 100, "decoded": 100, "listed": 1}


def test_a_network_may_be_its_own_teacher(own, dinov2):
    networks = [f"model.encoder={dinov2}", f"distill.teacher={dinov2}", "distill.teacher_size=16", "hide.dim=4"]
    assert ccl("pack", *own, "method=distill", *networks) == 0
    assert len(list(Path("cache/shards").glob("features-*"))) == 1


def test_files_that_have_only_moved_need_no_room(own, monkeypatch):
    assert ccl("pack", *own) == 0
    Path("photos").rename("moved")
    monkeypatch.setattr("ccl_dist.data.index.FEW_IMAGES", 10)
    monkeypatch.setattr(store, "SPARE_BYTES", 10**18)
    assert ccl("pack", *own, "data.path=moved", "data.sheet=moved/sheet.csv") == 0


def test_a_glance_reads_no_image_even_of_rows_that_are_dropped(own, work):
    arguments = [*own, "data.on_missing_sensitive=drop"]
    dataset(*arguments)
    add_images(5)
    pd.read_csv(SHEET).assign(site=lambda sheet: sheet.site[:100]).to_csv(SHEET, index=False)
    work()
    load_dataset(config(*arguments).data, first_read=FirstRead(most=0))
    assert work() == {"listed": 1}


def test_a_stored_index_is_the_dataset_that_was_built(own, work):
    Path("photos/0/000000.png").write_text("broken")
    pd.read_csv(SHEET).assign(age=np.arange(100) % 70 + 0.5).to_csv(SHEET, index=False)
    arguments = [*own, "data.on_bad_image=drop", "data.sensitive=age", "data.continuous=true"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(index_files.StoredIndex, "in_folder", lambda _: None)
        built = dataset(*arguments)
    work()
    stored = dataset(*arguments)
    assert work() == {}
    assert list(stored.inputs.images.files) == list(built.inputs.images.files)
    assert stored.fingerprints == built.fingerprints
    assert "000000.png" in stored.left_out[0]

    def fields(data):
        categories = {"groups": vars(data.groups)} | {
            name: vars(each) for name, each in (data.tasks | data.attributes).items()
        }
        return vars(data) | {"inputs": None, "tasks": None, "attributes": None} | categories

    np.testing.assert_equal(fields(stored), fields(built))


@pytest.mark.parametrize("pattern", ["index.json", "*rows.arrow", "*watched.arrow"])
def test_a_damaged_index_is_made_again_without_reading_an_image(own, work, pattern):
    before = dataset(*own).fingerprints
    (path,) = Path("cache/indexes").glob(f"*/{pattern}")
    path.write_bytes(path.read_bytes()[:-40])
    work()
    assert (dataset(*own).fingerprints, work()) == (before, {"listed": 1})


def test_the_ranks_look_at_each_file_once_between_them(own, monkeypatch):
    dataset(*own)
    stored, looked, real = (
        index_files.StoredIndex.in_folder(*Path("cache/indexes").iterdir()),
        [],
        listing._hash_of_times,
    )
    monkeypatch.setattr(listing, "_hash_of_times", lambda path: looked.append(path) or real(path))
    assert all(stored.is_current(rank, 3) for rank in range(3))
    assert Counter(path for path in looked if path.endswith(b".png")) == Counter(map(bytes, Path.cwd().rglob("*.png")))
    Path("photos/2/000098.png").touch()
    assert sum(stored.is_current(rank, 3) for rank in range(3)) == 2


def test_a_mistake_in_the_settings_is_refused_before_many_images_are_read(own, work, monkeypatch, capsys):
    monkeypatch.setattr("ccl_dist.data.index.FEW_IMAGES", 10)
    for mistake in ("data.sensitive=sites", "model.depth=9"):
        assert ccl("train", *own, mistake) == 2
        assert "read" not in work()
    assert_reported(capsys.readouterr().err, "no-column", "'site'?")


def test_check_leaves_many_new_images_unread_and_says_so(own, work, monkeypatch, capsys):
    monkeypatch.setattr("ccl_dist.cli.training.CHECKED_IMAGES", 10)
    assert ccl("check", *own) == 0
    assert ("100 image(s) are not read yet" in capsys.readouterr().out, work()) == (True, {"listed": 1})


def test_a_draft_that_is_refused_by_chance_stops_nothing(own):
    def refuse(_):
        raise UserError("too few rows", code="too-few-rows")

    assert load_dataset(config(*own).data, first_read=FirstRead(refuse)).unread == 0


def test_a_default_jpeg_pack_trains_and_the_files_own_pixels_are_evaluated(own, monkeypatch):
    exact = train(*own, "method=random", "out=exact")
    monkeypatch.setattr(packs, "MAX_RAW_BYTES", 1000)
    large = train(*own, "method=random", "data.cache_dir=large", "out=large")
    assert list(Path("large/shards").glob("*jpeg*/*.memmap"))
    assert ccl("check", *own, "--time") == 0
    assert (large / "predictions.csv").read_bytes() == (exact / "predictions.csv").read_bytes()


def test_a_large_set_of_images_is_evaluated_on_samples(own, monkeypatch):
    monkeypatch.setattr("ccl_dist.training.probing.MAX_IMAGES", 15)
    monkeypatch.setattr("ccl_dist.training.quantising.MAX_IMAGES", 15)
    runs = [train(*own, "method=random", "data.test_fraction=0.4", f"seed={seed}") for seed in (0, 1)]
    first, second = (pd.read_csv(run / "predictions.csv").row.tolist() for run in runs)
    assert (len(first), read(runs[0])["rows"]["test"], first) == (15, 15, second)
    assert read(runs[0], "data.json")["rows"]["test"] > 15


def test_unused_caches_are_listed_and_removed_and_nothing_else(own, work, capsys):
    shutil.copytree("photos", "gone")
    for path in Path("gone").rglob("*.png"):
        Image.open(path).rotate(90).save(path)
    assert ccl("pack", *own, "data.path=gone", "data.sheet=gone/sheet.csv") == ccl("pack", *own) == 0
    shutil.rmtree("gone")
    remove_images(50)
    assert ccl("pack", *own) == 0
    former, mine = Path("cache/features", "0" * 20 + ".npy"), Path("cache/features/mine.npy")
    former.parent.mkdir()
    former.touch()
    mine.touch()

    def shards():
        return len(list(Path("cache").rglob("*.memmap")))

    capsys.readouterr()
    assert (ccl("cache", "cache"), shards()) == (0, 8)
    assert str(Path("photos").absolute()) in capsys.readouterr().out
    assert (ccl("cache", "cache", "--prune"), shards(), former.exists(), mine.exists()) == (0, 2, False, True)
    work()
    pixels = served(*own)
    assert work() == {}
    np.testing.assert_array_equal(pixels, expected())
    assert (ccl("cache", "cache", "--prune", "--days", 0), shards()) == (0, 0)


def test_the_cache_is_listed_while_a_job_renames_its_files():
    plan = Path("cache/plans", "0" * 20)
    plan.mkdir(parents=True)
    for number in range(50):
        (plan / f"{number}.partial").write_text("x")
    listed = threading.Event()

    def rename():
        while not listed.is_set():
            for path in list(plan.iterdir()):
                path.rename(path.with_suffix(".done" if path.suffix == ".partial" else ".partial"))

    with ThreadPoolExecutor(1) as job:
        job.submit(rename)
        try:
            statuses = {ccl("cache", "cache", "--prune") for _ in range(30)}
        finally:
            listed.set()
    assert (statuses, len(list(plan.iterdir()))) == ({0}, 50)
