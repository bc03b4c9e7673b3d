"""A loaded model takes images however a service holds them."""

import io
import shutil
import tracemalloc
import weakref
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from ccl_dist import load
from tests.helpers import assert_reported, ccl, config, refused, train


@pytest.fixture(scope="module")
def run(image_run, tmp_path_factory):
    return train(*image_run, "data.pack_size=20", f"out={tmp_path_factory.mktemp('served')}")


@pytest.fixture(scope="module")
def model(run):
    return load(run)


@pytest.fixture(scope="module")
def paths(image_run):
    return sorted(config(*image_run).data.path.rglob("*.png"))[:5]


def pixels(path):
    return np.array(Image.open(path))


def closed_behind(paths):
    for path in paths:
        with Image.open(path) as image:
            yield image


FORMS = {
    "bytes": lambda paths: [path.read_bytes() for path in paths],
    "streams": lambda paths: [io.BytesIO(path.read_bytes()) for path in paths],
    "opened": lambda paths: [Image.open(path) for path in paths],
    "converted": lambda paths: [Image.open(path).convert("RGBA") for path in paths],
    "generator": closed_behind,
    "arrays": lambda paths: [pixels(path) for path in paths],
    "one array": lambda paths: np.stack([pixels(path) for path in paths]),
    "channels first": lambda paths: np.stack([pixels(path).transpose(2, 0, 1) / 255 for path in paths]),
    "one tensor": lambda paths: torch.stack([torch.tensor(pixels(path)).permute(2, 0, 1) / 255 for path in paths]),
    "mixed": lambda paths: [paths[0], pixels(paths[1]), paths[2].read_bytes(), Image.open(paths[3]), str(paths[4])],
    "a series": lambda paths: pd.Series(map(str, paths), index=range(9, 4, -1)),
    "a frame": lambda paths: pd.DataFrame({"note": "x" * 300, "photo": map(str, paths)}),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_an_image_gives_what_its_file_gives(form, model, paths):
    np.testing.assert_allclose(model.embed(FORMS[form](paths), 2), model.embed(paths), atol=1e-6)
    np.testing.assert_allclose(model.predict(FORMS[form](paths)).score, model.predict(paths).score, atol=1e-6)


def test_one_image_needs_no_list(model, paths):
    path, expected = paths[0], model.embed(paths[:1])
    for one in (path, path.read_bytes(), Image.open(path), pixels(path), torch.tensor(pixels(path)).permute(2, 0, 1)):
        np.testing.assert_allclose(model.embed(one), expected, atol=1e-6)
    grey = Image.open(path).convert("L")
    np.testing.assert_array_equal(model.embed(np.array(grey)), model.embed(grey))
    assert model.predict(grey).row.tolist() == [0]
    assert model.embed(iter([])).shape == (0, model.dim)


def test_an_opened_photograph_is_decoded_as_its_file_is_and_left_as_it_was(model, paths):
    exif = Image.Exif()
    exif[0x0112] = 6  # taken with the camera on its side
    Image.open(paths[0]).resize((400, 300)).save("photo.jpg", exif=exif)
    photo = Image.open("photo.jpg")
    np.testing.assert_array_equal(model.embed(photo), model.embed("photo.jpg"))
    assert np.array(photo).shape == (300, 400, 3)
    np.testing.assert_allclose(model.embed(photo), model.embed("photo.jpg"), atol=0.05)


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (np.full((8, 8, 3), 200.0), "divide by 255"),
        (torch.randn(3, 8, 8), "leave normalising"),
        (np.full((20, 20, 3), np.nan), "in [0, 1]"),
        (np.ones((8, 8, 3), np.int64), "no known range"),
        (np.ones((7, 8, 8), np.uint8), "[n, height, width, 1]"),
        (b"<html>", "not one of JPEG"),
        (None, "NoneType is no path"),
    ],
)
def test_what_could_be_misread_is_refused(image, cause, model):
    with refused("bad-image", "Image 0", cause):
        model.embed(image)


def test_bad_files_are_skipped_and_listed_on_request(run, model, paths, capsys):
    Path("new").mkdir()
    for name, path in zip("acd", paths, strict=False):
        shutil.copy(path, f"new/{name}.png")
    Path("new/b.png").write_bytes(paths[0].read_bytes()[:60])
    assert ccl("predict", run, "new", "--out", "p.csv") == 2
    assert_reported(capsys.readouterr().err, "bad-image", "b.png")

    good = model.predict(paths[:3])
    for source in ("new", shutil.make_archive("all", "zip", "new")):
        assert ccl("predict", run, source, "--out", "p.csv", "--skip-bad") == 0
        frame = pd.read_csv("p.csv", dtype=str, index_col="file")
        assert frame.error.notna().tolist() == frame.score.isna().tolist() == [False, True, False, False]
        assert frame.prediction.dropna().tolist() == good.prediction.astype(str).tolist()
        assert ccl("embed", run, source, "--out", "x.npy", "--skip-bad") == 0
        np.testing.assert_allclose(np.load("x.npy"), np.insert(model.embed(paths[:3]), 1, np.nan, axis=0), atol=1e-6)
        assert pd.read_csv("x.skipped.csv")[["row", "file"]].to_numpy().tolist() == [[1, "b.png"]]
    assert ccl("embed", run, "new/a.png", "--out", "x.npy") == 0
    assert not Path("x.skipped.csv").exists()

    assert np.isnan(model.embed(["absent.png", b""], skip_bad=True)).all()
    assert "absent.png is not a file" in model.predict(["absent.png"], skip_bad=True).error[0]
    with refused("bad-image", "absent.png"):
        model.embed([paths[0], "absent.png"])


def test_a_sheet_gives_its_own_order_and_columns(run, model, image_run, capsys):
    folder = config(*image_run).data.path
    sheet = pd.read_csv(folder / "sheet.csv")
    expected = model.predict([folder / name for name in sheet.file])
    np.testing.assert_allclose(model.predict(folder / "sheet.csv").score, expected.score, atol=1e-6)

    sheet.assign(file=sheet.file.str.replace("/", "\\").str.upper()).to_excel("mine.xlsx", index=False)
    assert ccl("predict", run, "mine.xlsx", "--out", "p.csv") == 2
    assert_reported(capsys.readouterr().err, "no-file-column", "--folder")
    assert ccl("predict", run, "mine.xlsx", "--folder", folder, "--keep", "site", "--out", "p.csv") == 0
    assert pd.read_csv("p.csv").site.tolist() == sheet.site.tolist()
    np.testing.assert_allclose(pd.read_csv("p.csv").score, expected.score, atol=1e-6)

    sheet.loc[3, "file"] = "gone.png"
    with refused("bad-image", "row 3", "'gone.png'"):
        model.predict(sheet, folder=folder)
    assert model.predict(sheet[::-1], folder=folder, skip_bad=True).error.dropna().index.tolist() == [3]


def test_memory_holds_a_few_images_however_many_there_are(model):
    alive, most = weakref.WeakValueDictionary(), 0

    def images(count):
        nonlocal most
        for number in range(count):
            alive[number] = image = np.zeros((20, 20, 3), np.uint8)
            most = max(most, len(alive))
            yield image

    tracemalloc.start()
    frame = model.predict(images(3000), 16)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(frame) == 3000
    assert most < 140
    assert peak < 3000 * 20 * 20 * 3 * 4 / 5


def test_any_device_gives_the_same_and_leaves_the_model_on_the_cpu(run, model, paths, device):
    np.testing.assert_allclose(model.embed(paths, device=device, progress=True), model.embed(paths), atol=1e-5)
    np.testing.assert_allclose(load(run, device=device).predict(paths).score, model.predict(paths).score, atol=1e-5)
    assert all(weight.is_cpu for weight in model.encoder.parameters())
    on_device = model.to_torch().to(device)(model.prepare(paths).to(device))
    np.testing.assert_allclose(on_device["score"].cpu(), model.predict(paths).score, atol=2e-3)  # TF32
    for unusable in ("cuda:99", "gpu"):
        with refused("bad-device", repr(unusable)):
            model.embed(paths, device=unusable)
