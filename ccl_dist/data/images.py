"""Images as sources hand them over, and the one way in which they are decoded."""

import hashlib
import io
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from ccl_dist.core.arrays import Ints
from ccl_dist.core.console import progress
from ccl_dist.core.errors import UserError
from ccl_dist.core.machine import usable_cores
from ccl_dist.core.storage import fingerprint, remembered
from ccl_dist.tables.dataset import FULL_DEPTH, Library
from ccl_dist.tables.files import File, read_each

T = TypeVar("T")
R = TypeVar("R")
Pixels = NDArray[np.uint8]

MAX_PIXELS = 150_000_000
JPEG_QUALITY = 90
BITS_PER_SAMPLE = 258  # a TIFF tag
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF")
SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm", ".avif")
DECODING_VERSION = 1  # part of every cache key; raise it when `decode` changes
SCAN_VERSION = 2  # likewise for `_inspect`


@dataclass(frozen=True)
class ImageArrays:
    pixels: Sequence[Pixels] | Pixels
    """Each is [height, width] or [height, width, 3]."""
    bits: int = FULL_DEPTH
    crop: bool = True
    library: Library = None

    @property
    def digests(self) -> list[str]:
        return [_digest(image.tobytes()) for image in self.pixels]

    def read_as(self, library: Library) -> "ImageArrays":
        return replace(self, library=library)

    def take(self, positions: Ints) -> "ImageArrays":
        return replace(self, pixels=[self.pixels[i] for i in positions])

    def decoded(self, size: int) -> Iterator[tuple[int, Pixels]]:
        return enumerate(
            square(Image.fromarray(image), size, self.bits, self.crop, self.library) for image in self.pixels
        )


@dataclass(frozen=True)
class ImageFiles:
    files: Sequence[File]
    digests: Sequence[str]
    bits: int = FULL_DEPTH
    crop: bool = True
    library: Library = None

    def read_as(self, library: Library) -> "ImageFiles":
        return replace(self, library=library)

    def take(self, positions: Ints) -> "ImageFiles":
        return replace(self, files=[self.files[i] for i in positions], digests=[self.digests[i] for i in positions])

    def decoded(self, size: int) -> Iterator[tuple[int, Pixels]]:
        def decode_one(file: File, content: bytes) -> Pixels:
            try:
                return decode(content, size, self.bits, self.crop, self.library)
            except ValueError as error:
                raise UserError(f"{file} cannot be read ({error}). Replace or remove it.") from error

        return _map_contents(self.files, decode_one)


class Inspection(NamedTuple):
    digest: str
    fault: str | None = None
    bits: int | None = None
    """For a 16-bit image, those that it uses, and 8 at least."""


def scan(files: Sequence[File], cache: Path) -> tuple[ImageFiles, dict[int, str]]:
    """Hash and decode every file once. Returns the images, and by position what is wrong with the bad ones.

    The answer is remembered until a file's size or times change. Copying a file's times changes its ctime.
    """
    stats = {path: path.stat() for path in {file.path for file in files}}
    stamps = [(str(file), (s := stats[file.path]).st_size, s.st_mtime_ns, s.st_ctime_ns) for file in files]
    memo = cache / "scans" / f"{fingerprint(DECODING_VERSION, SCAN_VERSION, stamps)}.json"
    found = [Inspection(*each) for each in remembered(memo, lambda: _inspect_all(files))]
    faults = {position: f"{files[position]} ({each.fault})" for position, each in enumerate(found) if each.fault}
    bits = max((each.bits for each in found if each.bits), default=FULL_DEPTH)
    return ImageFiles(files, [each.digest for each in found], bits), faults


def _inspect_all(files: Sequence[File]) -> list[Inspection]:
    by_position = {}
    with progress("Checking images", len(files)) as advance:
        for position, result in _map_contents(files, lambda _, content: _inspect(content)):
            by_position[position] = result
            advance()
    return [by_position[position] for position in range(len(files))]


def decode(content: bytes, size: int, bits: int = FULL_DEPTH, crop: bool = True, library: Library = None) -> Pixels:
    """An image file as an upright, opaque, 8-bit RGB square: [size, size, 3]."""
    with _opened(content, None if library else size) as image:
        if (deep := _deep_colour(image, content)) is not None:
            image, exif = eight_bit(deep, bits), image.getexif()
            image.info["exif"] = exif.tobytes()
        ImageOps.exif_transpose(image, in_place=True)
        return square(image, size, bits, crop, library)


@contextmanager
def _opened(content: bytes, size: int | None) -> Iterator[Image.Image]:
    """The image, perhaps shrunk towards any `size`."""
    with faults_as_value_errors(), Image.open(io.BytesIO(content), formats=FORMATS) as image:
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
        raise ValueError(f"not one of {', '.join(FORMATS)}") from error
    except MemoryError:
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


def _inspect(content: bytes) -> Inspection:
    try:
        with _opened(content, 8) as image:
            if (deep := _deep_colour(image, content)) is None:
                ImageOps.exif_transpose(image, in_place=True)
                square(image, 8)
                deep = _deep_grey(image)
            return Inspection(_digest(content), bits=None if deep is None else _used_bits(deep))
    except ValueError as error:
        return Inspection(_digest(content), str(error))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24]


def _map_contents(files: Sequence[File], function: Callable[[File, bytes], T]) -> Iterator[tuple[int, T]]:
    return on_threads(lambda item: (item[0], function(files[item[0]], item[1])), read_each(files))


def on_threads(decode_one: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """`map`, a few items at a time, so that memory stays flat."""
    items = iter(items)
    if len(first := list(islice(items, 2))) < 2:  # starting a thread takes longer than decoding a small image
        yield from map(decode_one, first)
        return
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is the limit
    items = chain(first, items)
    with ThreadPoolExecutor(min(usable_cores(), 16)) as pool:
        while chunk := list(islice(items, 64)):
            yield from pool.map(decode_one, chunk)
