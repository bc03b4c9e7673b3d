import io
import os
import shutil
import subprocess
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from ccl_dist import UserError
from ccl_dist.core.config import DataConfig
from ccl_dist.core.errors import RunError
from ccl_dist.data import image_cache, images
from ccl_dist.data.image_cache import cached_images
from ccl_dist.data.images import ImageArrays, decode
from tests.helpers import CCL
from tools.local_slurm import wait_for

PIXELS = np.random.default_rng(0).integers(256, size=(40, 16, 16, 3), dtype=np.uint8)
LOADERS = ["memmap", pytest.param("ffcv", marks=pytest.mark.ffcv)]


def pack_of(loader, pixels=PIXELS, **settings):
    return cached_images(
        ImageArrays(pixels), DataConfig(cache_dir=Path("cache"), loader=loader, image_size=16, **settings)
    )


@pytest.mark.parametrize("name", LOADERS)
def test_a_loader_serves_exactly_the_plan(name):
    loader, rng = pack_of(name).reader(), np.random.default_rng(0)
    for sizes in ([8] * 3, [5, 0, 9, 1] * 6, [0], [3]):  # longer and shorter than the plan before
        plan = [rng.integers(40, size=size) for size in sizes]
        kept = list(loader.batches(plan))  # a reused buffer would show here
        assert [batch.numpy().tobytes() for batch in kept] == [PIXELS[rows].tobytes() for rows in plan]
    for row in (40, -1, 10**9):
        with pytest.raises(IndexError):
            next(loader.batches([np.array([row])]))


@pytest.mark.parametrize("name", LOADERS)
def test_a_jpeg_pack_is_close_to_the_original(name):
    smooth = np.stack([np.asarray(Image.fromarray(image[:2, :2]).resize((16, 16))) for image in PIXELS // 2])
    (served,) = pack_of(name, smooth, pack_format="jpeg").reader().batches([np.arange(40)])
    assert 0 < np.abs(served.numpy() - smooth.astype(int)).mean() < 3


@pytest.mark.ffcv
@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_ffcv_leaves_threads_as_they_were_and_cannot_hang_the_loop(monkeypatch):
    torch.set_num_threads(2)
    try:
        loader, running = pack_of("ffcv").reader(), set(threading.enumerate())
        abandoned = loader.batches([np.arange(4)] * 50)
        next(abandoned)
        abandoned.close()
        wait_for(lambda: set(threading.enumerate()) <= running, "FFCV's thread to end", 10)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)
    monkeypatch.setattr("ffcv.loader.epoch_iterator.EpochIterator.run_pipeline", lambda *_: 1 / 0)
    with pytest.raises(RunError, match="thread died"):
        next(loader.batches([np.arange(4)]))


@pytest.mark.parametrize("name", LOADERS)
@pytest.mark.parametrize("damage", ["cut", "altered", "unsealed"])
def test_a_damaged_pack_is_written_again(name, damage):
    pack = pack_of(name)
    good = pack.path.read_bytes()
    at = good.index(PIXELS[7].tobytes())
    pack.path.write_bytes(good[:-1000] if damage == "cut" else good[:at] + bytes(9) + good[at + 9 :])
    if damage == "unsealed":
        pack.seal.unlink()
    assert pack_of(name).path.read_bytes() == good


def test_packs_are_cached_by_content_and_settings():
    first = pack_of("memmap").path
    written = first.stat().st_mtime_ns
    assert pack_of("memmap", PIXELS.copy()).path.stat().st_mtime_ns == written
    others = [pack_of("memmap", PIXELS[::-1]), pack_of("memmap", pack_size=20), pack_of("memmap", pack_format="jpeg")]
    assert len({first, *(pack.path for pack in others)}) == 4


def test_too_little_space_is_refused_before_writing(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(UserError, match=r"data\.cache_dir"):
        pack_of("memmap")


@pytest.mark.slow
def test_jobs_that_start_together_pack_once(image_run):
    command = [*CCL, "pack", *image_run, "data.cache_dir=cache", "data.pack_size=400"]
    jobs = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    output = "".join(job.communicate(timeout=120)[0] for job in jobs)
    assert (output.count("Packing 150 images"), output.count("Ready")) == (1, 2)


def encoded(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("content", "colour"),
    [
        (encoded(Image.new("L", (30, 9), 70)), (70, 70, 70)),
        (encoded(Image.new("I;16", (9, 30), 70 << 8)), (70, 70, 70)),
        (encoded(Image.new("RGBA", (9, 9), (200, 0, 0, 255))), (200, 0, 0)),
        (encoded(Image.new("RGBA", (9, 9), (200, 0, 0, 0))), (255, 255, 255)),
        (encoded(Image.new("RGB", (9, 9), (0, 0, 255)).convert("P"), "GIF"), (0, 0, 255)),
        (encoded(Image.new("CMYK", (9, 9), (255, 0, 0, 0)), "JPEG"), (0, 255, 255)),
    ],
    ids=["grey", "16-bit", "opaque", "transparent", "palette", "cmyk"],
)
def test_every_mode_becomes_the_rgb_that_it_shows(content, colour):
    np.testing.assert_allclose(decode(content, 8), np.broadcast_to(colour, (8, 8, 3)), atol=2)


def test_exif_rotation_is_applied():
    exif = Image.Exif()
    exif[0x0112] = 6  # turn clockwise to view
    assert np.array_equal(decode(encoded(Image.fromarray(np.rot90(PIXELS[0])), exif=exif), 16), PIXELS[0])


def test_cut_foreign_and_huge_images_are_refused(monkeypatch):
    whole = encoded(Image.fromarray(PIXELS.reshape(160, 64, 3)), "JPEG")
    for content, message in ((whole[: len(whole) // 2], "truncated"), (b"<html>", "not one of"), (b"", "not one of")):
        with pytest.raises(ValueError, match=message):
            decode(content, 8)
    monkeypatch.setattr(images, "MAX_PIXELS", 100)
    with pytest.raises(ValueError, match="over the limit"):
        decode(whole, 8)


def test_a_pack_is_hashed_only_after_it_has_changed(monkeypatch):
    pack = cached_images(ImageArrays(PIXELS), settings := DataConfig(loader="memmap", cache_dir="cache", image_size=16))
    hashed, sha256 = [], image_cache.sha256
    monkeypatch.setattr(image_cache, "sha256", lambda path: hashed.append(path) or sha256(path))
    for _ in range(3):
        cached_images(ImageArrays(PIXELS), settings)
    assert len(hashed) == 1
    os.utime(pack.path, (0, 0))
    assert pack.is_intact()
    assert len(hashed) == 2
