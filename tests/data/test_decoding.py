import io

import numpy as np
import pytest
from PIL import Image

from ccl_dist.data import images
from ccl_dist.data.images import decode

PIXELS = np.random.default_rng(0).integers(256, size=(40, 16, 16, 3), dtype=np.uint8)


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


@pytest.mark.parametrize(
    ("bands", "tags"),
    [(slice(None), {"photometric": "rgb", "extrasample": 0}), (0, {"photometric": "miniswhite"})],
    ids=["a fourth band that is no alpha", "white at zero"],
)
def test_a_tiffs_tags_mean_the_same_at_16_bits_as_at_8(bands, tags):
    import imagecodecs

    pixels = np.ascontiguousarray(np.broadcast_to(np.uint8([200, 90, 30, 0]), (9, 9, 4))[..., bands])
    deep, plain = (decode(imagecodecs.tiff_encode(each, **tags), 8) for each in (pixels * np.uint16(257), pixels))
    np.testing.assert_array_equal(deep, plain)
