"""The one way in which an image file becomes pixels."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from ccl_dist.data.dicom import is_dicom, shown
from ccl_dist.tables.dataset import FULL_DEPTH, Library

Pixels = NDArray[np.uint8]

MAX_PIXELS = 150_000_000
BITS_PER_SAMPLE = 258  # a TIFF tag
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
        with _opened(self._content, towards) as image:
            if (deep := _deep_colour(image, self._content)) is not None:
                return image, deep
            ImageOps.exif_transpose(image, in_place=True)  # which also loads it
            return image, _deep_grey(image)


@contextmanager
def _opened(content: bytes, size: int | None) -> Iterator[Image.Image]:
    """The image, perhaps shrunk towards any `size`."""
    with faults_as_value_errors():
        if is_dicom(content):
            yield shown(content, MAX_PIXELS)
            return
        image = Image.open(io.BytesIO(content), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        if size:
            image.draft("RGB", (size, size))  # a JPEG then decodes at a fraction of its size
        yield image


def _deep_colour(image: Any, content: bytes) -> NDArray[np.uint16] | None:
    """[height, width, channels], if they have 16 bits each. Pillow would keep only the upper eight."""
    is_deep_tiff = image.format == "TIFF" and image.tag_v2.get(BITS_PER_SAMPLE, (8,))[0] == FULL_DEPTH
    if not image.mode.startswith("RGB") or not (is_deep_tiff or (image.format == "PNG" and content[24] == FULL_DEPTH)):
        return None
    import imagecodecs

    pixels = imagecodecs.tiff_decode(content) if is_deep_tiff else imagecodecs.png_decode(content)
    return pixels if pixels.shape[-1] <= 4 else np.moveaxis(pixels, 0, -1)  # a TIFF file may store plane after plane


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
