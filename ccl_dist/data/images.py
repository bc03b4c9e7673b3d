"""The one way in which an image file becomes pixels.

A "deep" image is one with 16 bits in each channel, and `bits` says how many of those the dataset's images use. `size`
is the side of the square that is wanted. With `crop` that is the image's centre, and without it the whole image is
squeezed. `library` is "timm" or "transformers" to resize exactly as that library does, or None for our own way.
"""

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
Decoded = tuple[Image.Image, NDArray[np.uint16] | None]
"""An image, and its pixels [height, width, channels] if they have 16 bits."""

MAX_PIXELS = 150_000_000
MAX_COMPARED_PIXELS = 512 * 512  # a larger JPEG is compared with others by its compressed data
TIFF_BITS_PER_SAMPLE = 258
TIFF_PHOTOMETRIC = 262
TIFF_EXTRA_SAMPLES = 338
PNG_DEPTH_BYTE = 24  # where a PNG file's header gives the bits of a channel
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF")
SUFFIXES = tuple(".jpg .jpeg .jfif .png .webp .bmp .tif .tiff .gif .ppm .pgm .avif .dcm .dicom".split())
DECODING_VERSION = 1  # part of every cache key; raise it when a file's pixels change

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is the limit


def decode(content: bytes, size: int, bits: int = FULL_DEPTH, crop: bool = True, library: Library = None) -> Pixels:
    """Decode an image file into an upright, opaque, 8-bit RGB square [size, size, 3]."""
    return Picture(content, library).square(size, bits, crop)


class Picture:
    """One image, from which squares of several sizes are made. Whatever is wrong with it becomes a ValueError.

    The image is decoded once. The exception is a JPEG without a `library`, which shrinks as it decodes, and so is
    decoded for each size.
    """

    def __init__(self, content: bytes | Pixels, library: Library = None) -> None:
        self._content = content
        self._library = library
        is_jpeg = isinstance(content, bytes) and content.startswith(b"\xff\xd8")
        self._shrinks = is_jpeg and not library
        self._squares: dict[tuple[int, int, bool], Pixels] = {}
        self._decoded: dict[int | None, Decoded] = {}
        self._stored_pixels = 0
        """The number of pixels in the file, before any shrinking. Decoding sets it."""

    def used_bits(self, size: int) -> int:
        """Return how many bits a 16-bit image uses, which is 8 at least, or 0 for any other image.

        This decodes the image as a square of `size` needs it.
        """
        _, deep = self._decoded_for(size)
        return 0 if deep is None else _used_bits(deep)

    def pixel_key(self, size: int) -> int:
        """Return a key that is equal for images with the same pixels.

        A large JPEG goes by its compressed data, without its metadata. The image is decoded as a square of `size`
        needs it, and only a small JPEG that has shrunk in that decoding is decoded again.
        """
        image, deep = self._decoded_for(size)
        if isinstance(self._content, bytes) and image.format in ("JPEG", "MPO"):
            if self._stored_pixels > MAX_COMPARED_PIXELS:
                return _key_of(_without_metadata(self._content))
            if image.width * image.height != self._stored_pixels:
                image, _ = self._decode(towards=None)
        with faults_as_value_errors():
            plain = image.convert("RGBA") if image.has_transparency_data else image
            if deep is not None:
                pixels = deep.tobytes()
            elif plain.mode == "RGB":
                pixels = plain.tobytes()
            else:
                pixels = plain.convert("RGB").tobytes()
        return _key_of(pixels) ^ image.width  # the same bytes in another shape are another image

    def square(self, size: int, bits: int, crop: bool) -> Pixels:
        """Return the pixels [size, size, 3] that `decode` describes. Each square is made only once."""
        if (size, bits, crop) not in self._squares:
            self._squares[size, bits, crop] = self._square(size, bits, crop)
        return self._squares[size, bits, crop]

    def _square(self, size: int, bits: int, crop: bool) -> Pixels:
        image, deep = self._decoded_for(size)
        with faults_as_value_errors():
            if deep is not None and image.mode.startswith("RGB"):
                # 16-bit colour was decoded apart from Pillow, so it has yet to be turned as the file's EXIF says.
                upright = eight_bit(deep, bits)
                upright.info["exif"] = image.getexif().tobytes()
                ImageOps.exif_transpose(upright, in_place=True)
                image = upright
            return square(image, size, bits, crop, self._library)

    def _decoded_for(self, size: int) -> Decoded:
        """Return the image, decoded for squares of `size`. It is upright, unless it has 16-bit colour."""
        towards = size if self._shrinks else None
        if towards not in self._decoded:
            self._decoded[towards] = self._decode(towards)
        return self._decoded[towards]

    def _decode(self, towards: int | None) -> Decoded:
        """Decode the image. A JPEG may shrink as it decodes, to no less than `towards` pixels a side, if given."""
        if not isinstance(self._content, bytes):
            return Image.fromarray(self._content), None
        with _opened(self._content) as image:
            self._stored_pixels = image.width * image.height
            if towards:
                image.draft("RGB", (towards, towards))  # a JPEG then decodes at a fraction of its size
            deep = _deep_colour(image, self._content)
            if deep is not None:
                return image, deep
            is_tiff = image.format == "TIFF"
            # In a negative, 0 is white.
            is_negative = is_tiff and image.tag_v2.get(TIFF_PHOTOMETRIC) == 0  # type: ignore[attr-defined]
            ImageOps.exif_transpose(image, in_place=True)  # which also loads it
            deep = _deep_grey(image)
            if deep is not None and is_negative:  # Pillow inverts only 8-bit negatives
                return Image.fromarray(~deep[:, :, 0]), ~deep
            return image, deep


@contextmanager
def _opened(content: bytes) -> Iterator[Image.Image]:
    """Open an image file of an allowed format and size. Any fault within the block becomes a ValueError."""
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
    """Return a JPEG file without its first segments (APP0 to APP15, and comments), which hold EXIF and the like."""
    # After the file's first two bytes, each segment has 0xFF, a byte for its kind, and its length in two bytes. The
    # length counts those two, and all that follows them.
    start = 2
    while start + 4 < len(jpeg) and (0xE0 <= jpeg[start + 1] <= 0xEF or jpeg[start + 1] == 0xFE):
        segment_length = int.from_bytes(jpeg[start + 2 : start + 4])
        start += 2 + segment_length
    return memoryview(jpeg)[start:]


def _deep_colour(image: Any, content: bytes) -> NDArray[np.uint16] | None:
    """Return the pixels [height, width, channels] of a 16-bit colour image, or None for any other image.

    They are decoded from the file's `content`, since Pillow would keep only the upper eight bits.
    """
    is_deep_tiff = image.format == "TIFF" and image.tag_v2.get(TIFF_BITS_PER_SAMPLE, (8,))[0] == FULL_DEPTH
    is_deep_png = image.format == "PNG" and content[PNG_DEPTH_BYTE] == FULL_DEPTH
    if not (is_deep_tiff or is_deep_png) or not image.mode.startswith("RGB"):
        return None
    import imagecodecs

    pixels = imagecodecs.tiff_decode(content) if is_deep_tiff else imagecodecs.png_decode(content)
    if pixels.shape[-1] > 4:  # a TIFF file may store plane after plane
        pixels = np.moveaxis(pixels, 0, -1)
    # An extra sample of kind 0 is a fourth channel that does not mean opacity.
    has_no_alpha = is_deep_tiff and image.tag_v2.get(TIFF_EXTRA_SAMPLES) == (0,)
    return pixels[:, :, :3] if has_no_alpha else pixels


@contextmanager
def faults_as_value_errors() -> Iterator[None]:
    """Turn whatever is wrong with an image into a ValueError that says so in a few words."""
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
    """Return the pixels [height, width, 1] of a 16-bit grey image, or None for an 8-bit one. 32 bits are refused."""
    if not image.mode.startswith(("I", "F")):  # Pillow's modes for wide integers and for floats
        return None
    if image.mode != "F":
        pixels = np.asarray(image, np.int64)
        if not (pixels >> FULL_DEPTH).any():  # every value fits in 16 bits
            return pixels.astype(np.uint16)[:, :, None]
    raise ValueError("32-bit pixels have no known range; save it with 8 or 16 bits")


def _colours(pixels: NDArray[np.uint16]) -> NDArray[np.uint16]:
    """Return pixels [height, width, channels] without any alpha channel, which always uses its whole range."""
    n_colours = 1 if pixels.shape[2] < 3 else 3
    return pixels[:, :, :n_colours]


def _used_bits(pixels: NDArray[np.uint16]) -> int:
    return max(8, int(_colours(pixels).max()).bit_length())


def eight_bit(pixels: NDArray[np.uint16], bits: int) -> Image.Image:
    """Scale 16-bit pixels [height, width, channels], which use so many `bits`, down to an 8-bit image.

    Pillow's `convert` would clip them to white.
    """
    used = _used_bits(pixels)
    if used > bits:
        raise ValueError(f"it uses {used} bits, and the model's data.image_bits is {bits}")
    colours = _colours(pixels)
    alpha = pixels[:, :, colours.shape[2] :]
    narrow = np.dstack([colours >> (bits - 8), alpha >> 8]).astype(np.uint8)
    return Image.fromarray(narrow[:, :, 0] if narrow.shape[2] == 1 else narrow)


def square(image: Image.Image, size: int, bits: int = FULL_DEPTH, crop: bool = True, library: Library = None) -> Pixels:
    """Return the pixels [size, size, 3] that `decode` describes, for an image that is already open and upright."""
    deep = _deep_grey(image)
    if deep is not None:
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
    """Return the pixels [size, size, 3] that the library's own preprocessing gives.

    timm resizes with Pillow and transformers with torch, and they round the corner of a centre crop differently.
    """
    from torchvision.transforms.v2 import functional as transforms

    sides = [size] if crop else [size, size]  # a single number sets the shorter side
    if library == "timm":
        return np.asarray(transforms.center_crop(transforms.resize(image, sides), [size, size]))
    pixels = transforms.resize(transforms.pil_to_tensor(image), sides)
    _, height, width = pixels.shape
    top = (height - size) // 2
    left = (width - size) // 2
    return transforms.crop(pixels, top, left, size, size).permute(1, 2, 0).contiguous().numpy()
