"""The one way in which an image file becomes pixels."""

import hashlib
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from ccl_dist.core.arrays import FULL_DEPTH
from ccl_dist.data.dicom import is_dicom, shown
from ccl_dist.nn.encoders import Library

Pixels = NDArray[np.uint8]

MAX_PIXELS = 150_000_000
MAX_COMPARED_PIXELS = 512 * 512
BITS_PER_SAMPLE, PHOTOMETRIC, EXTRA_SAMPLES = 258, 262, 338  # TIFF tags
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF")
SUFFIXES = tuple(".jpg .jpeg .jfif .png .webp .bmp .tif .tiff .gif .ppm .pgm .avif .dcm .dicom".split())
DECODING_VERSION = 1  # part of every cache key; raise it when a file's pixels change

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is the limit


def decode(content: bytes, size: int, bits: int = FULL_DEPTH, crop: bool = True, library: Library = None) -> Pixels:
    """An image file as an upright, opaque, 8-bit RGB square: [size, size, 3]."""
    return Picture(content, library).square(size, bits, crop)


class Picture:
    """One image, from which squares of several sizes are made. Whatever is wrong with it becomes a ValueError.

    It is decoded once. Only a JPEG that no `library` reads is decoded for each size, since it shrinks as it decodes.
    """

    def __init__(self, content: bytes | Pixels, library: Library = None) -> None:
        self._content, self._library = content, library
        self._shrinks = isinstance(content, bytes) and content.startswith(b"\xff\xd8") and not library
        self._squares: dict[tuple[int, int, bool], Pixels] = {}
        self._decoded: dict[int | None, tuple[Image.Image, NDArray[np.uint16] | None]] = {}

    def used_bits(self, size: int) -> int:
        """How many bits a 16-bit image uses, and 8 at least. Any other image has 0. It is decoded for that `size`."""
        _, deep = self._at(size)
        return 0 if deep is None else _used_bits(deep)

    def pixel_key(self, size: int) -> int:
        """Equal for images with the same pixels. A large JPEG goes by its compressed data, without its metadata.

        It is decoded for that `size`, and only a small JPEG that has shrunk for it is decoded again.
        """
        image, deep = self._at(size)
        if isinstance(self._content, bytes) and image.format in ("JPEG", "MPO"):
            if self._stored_pixels > MAX_COMPARED_PIXELS:
                return _key_of(_without_metadata(self._content))
            image = image if image.width * image.height == self._stored_pixels else self._decode(None)[0]
        with faults_as_value_errors():
            plain = image.convert("RGBA") if image.has_transparency_data else image
            pixels = (
                (plain if plain.mode == "RGB" else plain.convert("RGB")).tobytes() if deep is None else deep.tobytes()
            )
        return _key_of(pixels) ^ image.width

    def square(self, size: int, bits: int, crop: bool) -> Pixels:
        if (size, bits, crop) not in self._squares:
            self._squares[size, bits, crop] = self._square(size, bits, crop)
        return self._squares[size, bits, crop]

    def _square(self, size: int, bits: int, crop: bool) -> Pixels:
        image, deep = self._at(size)
        with faults_as_value_errors():
            if deep is not None and image.mode.startswith("RGB"):
                image, exif = eight_bit(deep, bits), image.getexif()
                image.info["exif"] = exif.tobytes()
                ImageOps.exif_transpose(image, in_place=True)
            return square(image, size, bits, crop, self._library)

    def _at(self, size: int) -> tuple[Image.Image, NDArray[np.uint16] | None]:
        """The image, and its pixels if they have 16 bits. All but one of 16-bit colour are upright."""
        towards = size if self._shrinks else None
        if towards not in self._decoded:
            self._decoded[towards] = self._decode(towards)
        return self._decoded[towards]

    def _decode(self, towards: int | None) -> tuple[Image.Image, NDArray[np.uint16] | None]:
        if not isinstance(self._content, bytes):
            return Image.fromarray(self._content), None
        with _opened(self._content) as image:
            self._stored_pixels = image.width * image.height
            if towards:
                image.draft("RGB", (towards, towards))  # a JPEG then decodes at a fraction of its size
            if (deep := _deep_colour(image, self._content)) is not None:
                return image, deep
            is_negative = image.format == "TIFF" and image.tag_v2.get(PHOTOMETRIC) == 0  # type: ignore[attr-defined]
            ImageOps.exif_transpose(image, in_place=True)  # which also loads it
            deep = _deep_grey(image)
            if deep is not None and is_negative:  # Pillow inverts only those of 8 bits
                return Image.fromarray(~deep[:, :, 0]), ~deep
            return image, deep


@contextmanager
def _opened(content: bytes) -> Iterator[Image.Image]:
    with faults_as_value_errors():
        if is_dicom(content):
            yield shown(content, MAX_PIXELS)
            return
        image = Image.open(io.BytesIO(content), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        yield image


def _key_of(content: bytes | memoryview) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def _without_metadata(jpeg: bytes) -> memoryview:
    """What follows the first segments, which hold EXIF, comments and the like."""
    start = 2
    while start + 4 < len(jpeg) and (0xE0 <= jpeg[start + 1] <= 0xEF or jpeg[start + 1] == 0xFE):
        start += 2 + int.from_bytes(jpeg[start + 2 : start + 4])
    return memoryview(jpeg)[start:]


def _deep_colour(image: Any, content: bytes) -> NDArray[np.uint16] | None:
    """[height, width, channels], if they have 16 bits each. Pillow would keep only the upper eight."""
    is_deep_tiff = image.format == "TIFF" and image.tag_v2.get(BITS_PER_SAMPLE, (8,))[0] == FULL_DEPTH
    if not image.mode.startswith("RGB") or not (is_deep_tiff or (image.format == "PNG" and content[24] == FULL_DEPTH)):
        return None
    import imagecodecs

    pixels = imagecodecs.tiff_decode(content) if is_deep_tiff else imagecodecs.png_decode(content)
    pixels = pixels if pixels.shape[-1] <= 4 else np.moveaxis(pixels, 0, -1)  # a TIFF file may store plane after plane
    has_no_alpha = is_deep_tiff and image.tag_v2.get(EXTRA_SAMPLES) == (0,)
    return pixels[:, :, :3] if has_no_alpha else pixels


@contextmanager
def faults_as_value_errors() -> Iterator[None]:
    """Whatever is wrong with an image becomes a ValueError that says so in a few words."""
    try:
        yield
    except Image.DecompressionBombError as error:
        raise ValueError(f"over the limit of {MAX_PIXELS:,} pixels") from error
    except UnidentifiedImageError as error:
        raise ValueError(f"not one of {', '.join(FORMATS)}, DICOM") from error
    except (MemoryError, ImportError):
        raise
    except Exception as error:  # each of Pillow's decoders has its own: AVIF's is a RuntimeError
        raise ValueError(str(error)) from error


def _deep_grey(image: Image.Image) -> NDArray[np.uint16] | None:
    if not image.mode.startswith(("I", "F")):
        return None
    if image.mode == "F" or ((pixels := np.asarray(image, np.int64)) >> FULL_DEPTH).any():
        raise ValueError("32-bit pixels have no known range; save it with 8 or 16 bits")
    return pixels.astype(np.uint16)[:, :, None]


def _colours(pixels: NDArray[np.uint16]) -> NDArray[np.uint16]:
    """Without any alpha channel, which always uses its whole range."""
    return pixels[:, :, : 1 if pixels.shape[2] < 3 else 3]


def _used_bits(pixels: NDArray[np.uint16]) -> int:
    return max(8, int(_colours(pixels).max()).bit_length())


def eight_bit(pixels: NDArray[np.uint16], bits: int) -> Image.Image:
    """From [height, width, channels] that use so many `bits`. Pillow's `convert` would clip to white."""
    if (used := _used_bits(pixels)) > bits:
        raise ValueError(f"it uses {used} bits, and the model's data.image_bits is {bits}")
    colours = _colours(pixels)
    narrow = np.dstack([colours >> (bits - 8), pixels[:, :, colours.shape[2] :] >> 8]).astype(np.uint8)
    return Image.fromarray(narrow[:, :, 0] if narrow.shape[2] == 1 else narrow)


def square(image: Image.Image, size: int, bits: int = FULL_DEPTH, crop: bool = True, library: Library = None) -> Pixels:
    """`decode` for an image that is open and upright."""
    if (deep := _deep_grey(image)) is not None:
        image = eight_bit(deep, bits)
    if library:
        return _square_as(library, image.convert("RGB"), size, crop)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode == "RGB" and image.size == (size, size):
        return np.asarray(image)
    resize = ImageOps.fit if crop else Image.Image.resize
    return np.asarray(resize(image.convert("RGB"), (size, size), Image.Resampling.BILINEAR))


def _square_as(library: Library, image: Image.Image, size: int, crop: bool) -> Pixels:
    """The pixels that the library's own preprocessing gives. Each of the two rounds in its own way."""
    from torchvision.transforms.v2 import functional as transforms

    sides = [size] if crop else [size, size]  # one number is that of the shorter side
    if library == "timm":
        return np.asarray(transforms.center_crop(transforms.resize(image, sides), [size, size]))
    pixels = transforms.resize(transforms.pil_to_tensor(image), sides)
    top, left = ((side - size) // 2 for side in pixels.shape[1:])
    return transforms.crop(pixels, top, left, size, size).permute(1, 2, 0).contiguous().numpy()
