import io
from pathlib import Path

import imagecodecs
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from PIL import Image

from ccl_dist import load
from ccl_dist.data import image_names
from ccl_dist.data.images import decode
from tests.helpers import read, train

RNG = np.random.default_rng(0)


def run_on(images, suffix, *changes):
    Path("photos").mkdir(exist_ok=True)
    for number, pixels in enumerate(images):
        imagecodecs.imwrite(f"photos/{number}.{suffix}", pixels)
    rows = [(f"{number}.{suffix}", "ab"[number // 2 % 2], number % 2) for number in range(len(images))]
    pd.DataFrame(rows, columns=["file", "site", "y"]).to_csv("sheet.csv", index=False)
    data = (
        "data.path=photos data.sheet=sheet.csv data.sensitive=site data.label=y data.image_size=16 data.loader=memmap"
    )
    return train("images", *data.split(), "method=raw", "eval.leakage=false", "eval.report=false", *changes)


def test_a_subject_at_the_edge_of_a_wide_photo_is_kept_unless_a_crop_is_asked_for():
    photos = RNG.integers(60, 120, (120, 18, 48, 3), np.uint8)
    photos[1::2, 4:12, :8] = 250
    for crop, is_seen in (("null", True), ("true", False)):
        run = run_on(photos, "png", f"data.crop={crop}", f"out=crop-{crop}")
        assert (read(run)["tasks"]["y"]["accuracy"]["value"] > 0.9) == is_seen
        assert (load(run).prepare([photos[1], "photos/1.png"]).amax(dim=(1, 2, 3)) > 0.9).tolist() == [is_seen] * 2


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_colour_images_of_16_bits_are_scaled_by_the_bits_in_use(suffix):
    photos = RNG.integers(100, 1000, (60, 16, 16, 3), np.uint16)
    prepared = load(run_on(photos, suffix)).prepare([f"photos/7.{suffix}", photos[7]])
    np.testing.assert_allclose(prepared.permute(0, 2, 3, 1) * 255, [photos[7] >> 2] * 2, atol=1e-3)


def test_the_alpha_of_a_16_bit_image_keeps_its_range():
    pixels = np.full((8, 8, 4), 1000, np.uint16)
    pixels[:, :4, 3], pixels[:, 4:, 3] = 65535, 0
    assert Image.open(io.BytesIO(content := imagecodecs.png_encode(pixels))).mode == "RGBA"
    assert decode(content, 8, bits=12)[0, [0, 7], 0].tolist() == [1000 >> 4, 255]


def test_images_of_one_name_are_found_without_a_look_at_the_others(monkeypatch):
    names = [f"person{number}/visit/front.png" for number in range(500)]
    looks, parts = [], image_names.path_parts
    monkeypatch.setattr(image_names, "path_parts", lambda name: looks.append(name) or parts(name))
    cells = pa.array([f"C:\\data\\{name}" for name in names])
    assert image_names.FileFinder(pa.array(names)).find(cells)[0].tolist() == list(range(500))
    assert len(looks) <= 2 * len(names)
