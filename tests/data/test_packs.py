import os
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from ccl_dist.core.config import DataConfig
from ccl_dist.core.errors import RunError
from ccl_dist.data import shards, store
from ccl_dist.data.image_sets import ImageArrays
from ccl_dist.data.packs import Pack, choose_encoding
from ccl_dist.data.store import ImageStore
from tests.helpers import refused
from tools.local_slurm import wait_for

PIXELS = np.random.default_rng(0).integers(256, size=(40, 16, 16, 3), dtype=np.uint8)
LOADERS = ["memmap", pytest.param("ffcv", marks=pytest.mark.ffcv)]


@pytest.fixture(autouse=True)
def _small_shards(monkeypatch):
    monkeypatch.setattr(store, "shard_images", lambda _: 12)


def pack_of(loader, pixels=PIXELS, size=16, rows=None, **settings):
    images, data = ImageArrays(pixels), DataConfig(cache_dir=Path("cache"), loader=loader, **settings)
    pack = Pack(images, data, size)
    (records,) = ImageStore(data).open(images, [pack], rows)
    return SimpleNamespace(paths=records.located.paths, reader=lambda: pack.open(records))


def written(paths):
    return {path: path.stat().st_mtime_ns for path in paths}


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
    with refused("ffcv-failed", "thread", kind=RunError):
        next(loader.batches([np.arange(4)]))


@pytest.mark.parametrize("name", LOADERS)
def test_a_pack_of_some_rows_serves_those_and_refuses_the_others(name):
    loader = pack_of(name, rows=np.array([3, 20, 39])).reader()
    served = list(loader.batches([np.array([39, 3]), np.array([20])]))
    np.testing.assert_array_equal(torch.cat(served), PIXELS[[39, 3, 20]])
    with pytest.raises(IndexError):
        next(loader.batches([np.array([0])]))


@pytest.mark.ffcv
def test_ffcv_itself_reads_a_shard():
    paths = pack_of("ffcv").paths
    from ffcv.fields.decoders import SimpleRGBImageDecoder
    from ffcv.loader import Loader

    pipelines = {"image": [SimpleRGBImageDecoder()], "row": None}
    (last,) = (path for path in paths if PIXELS[-1].tobytes() in path.read_bytes())
    ((images,),) = Loader(str(last), 4, num_workers=1, pipelines=pipelines)
    np.testing.assert_array_equal(images, PIXELS[-4:])


@pytest.mark.parametrize("name", LOADERS)
@pytest.mark.parametrize("damage", ["cut", "altered", "removed", "unsealed", "seal altered"])
def test_a_damaged_shard_is_written_again_and_no_other(name, damage):
    paths = pack_of(name).paths
    (victim,) = (path for path in paths if PIXELS[7].tobytes() in path.read_bytes())
    others, good, seal = written(set(paths) - {victim}), victim.read_bytes(), shards.seal_of(victim)
    at = good.index(PIXELS[7].tobytes())
    victim.write_bytes(good[:-1000] if damage == "cut" else good[:at] + bytes(9) + good[at + 9 :])
    if damage == "seal altered":
        victim.write_bytes(good)
        seal.write_bytes(seal.read_bytes()[:-12] + bytes(12))
    if damage in ("removed", "unsealed"):
        (victim if damage == "removed" else seal).unlink()
    again = pack_of(name)
    assert (again.paths, victim.read_bytes(), written(others)) == (paths, good, others)
    assert shards.Shard.sealed_by(seal).is_intact()


def test_packs_are_cached_by_content_and_settings():
    first = written(pack_of("memmap").paths)
    backwards = pack_of("memmap", PIXELS[::-1].copy())
    assert written(backwards.paths) == first
    np.testing.assert_array_equal(*backwards.reader().batches([np.arange(40)]), PIXELS[::-1])
    others = [pack_of("memmap", size=20), pack_of("memmap", pack_format="jpeg")]
    others.append(pack_of("memmap", PIXELS.reshape(40, 8, 32, 3)))  # the same bytes, and other images
    assert len({*first, *(path for pack in others for path in pack.paths)}) == 4 * len(first)


def test_only_large_sets_default_to_jpeg():
    assert [choose_encoding("auto", count, 224) for count in (200_000, 1_000_000)] == ["raw", "jpeg"]
    assert choose_encoding("raw", 10**8, 224) == "raw"


def test_too_little_space_is_refused_before_writing(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with refused("disk-full", "data.cache_dir"):
        pack_of("memmap")


def test_a_shard_is_hashed_only_after_it_has_changed(monkeypatch):
    first, *_ = pack_of("memmap").paths
    hashed, sha256 = [], shards.sha256
    monkeypatch.setattr(shards, "sha256", lambda path: hashed.append(path) or sha256(path))
    pack_of("memmap")
    assert not hashed
    os.utime(first, (0, 0))
    for _ in range(3):
        pack_of("memmap")
    assert hashed == [first]
