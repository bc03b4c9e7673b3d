"""Fill the cache: each image is read once, and from that come its entry in the survey, its pixels and its features.

- The survey keeps a finding for each file: what reading it has shown, such as its digest or a fault (`survey.py`). An
  image is unread until it has a finding, and sound if it is known to decode.
- A finding is kept under the file's stamp, a hash of its path, size and times (`listing.py`).
- A product is pixels or features. Its record of an image is kept under the image's key, a hash of the content.
- A plan lists the images to read, in parts that processes claim. Each part becomes one shard (`sharing.py`).
- A deep image has 16 bits a channel. Its scale is the number of those bits that the dataset's images use.
"""

import errno
import math
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol, cast

import numpy as np
import torch
from numpy.typing import NDArray

from ccl_dist.core.archives import FileReader
from ccl_dist.core.arrays import FULL_DEPTH, Ints, Keys, Mask
from ccl_dist.core.config import DataConfig
from ccl_dist.core.console import log, progress
from ccl_dist.core.errors import RunError, UserError
from ccl_dist.core.storage import fingerprint
from ccl_dist.data import usage
from ccl_dist.data.dataset import Images
from ccl_dist.data.image_sets import AnyImages, Fetch, ImageFiles, digest
from ccl_dist.data.images import Picture, Pixels
from ccl_dist.data.local_cache import copy_in_background
from ccl_dist.data.shards import Located, Mapped, Shards
from ccl_dist.data.sharing import Plan
from ccl_dist.data.survey import Findings, finding, sound_images, survey_in
from ccl_dist.data.workers import on_processes

MIN_SHARD_IMAGES = 256
SPARE_BYTES = 32 << 20  # the room that a disk must have beyond the expected size of the new shards
SMALLEST_SIZE = 8  # the side at which an image is decoded if it is only surveyed
IMAGES_WORTH_A_PROCESS = 64


class Product(Protocol):
    """Something that the cache keeps of each image: its pixels (`packs.Pack`), or features (`features.Extraction`)."""

    title: str
    """What messages call the product."""
    shards: Shards
    size: int
    """The side of the squares that the product is made from."""
    bytes_each: float
    """How many bytes one image's record is expected to take."""

    def encode(self, pixels: Pixels) -> Any:
        """Do the part of the work on a square [size, size, 3] that a forked process can do."""

    def adding(self, scratch: Path, most: int) -> AbstractContextManager[Callable[[int, Any], None]]:
        """Yield a function that takes a key and what `encode` gave, up to `most` times. They become one shard."""


def shard_images(count: int) -> int:
    """Return how many of `count` images go in a shard: few enough to share the work, and enough to keep shards few."""
    return max(MIN_SHARD_IMAGES, 4 * math.isqrt(count))


@dataclass
class ImageStore:
    """Fills the cache with products of images, and opens them. Processes that use it at once share the work."""

    settings: DataConfig
    on_progress: Callable[[], None] = lambda: None
    """This is called whenever a shard is finished, by this process or another."""

    def open(self, images: Images, products: Sequence[Product], rows: Ints | None = None) -> list[Mapped]:
        """Return each product's records, for all images or only for `rows`. What the cache lacks is made first.

        Either way, the records are indexed by an image's position in `images`.
        """
        chosen = cast(AnyImages, images if rows is None else images.take(rows))
        # One filling may not do: it may join a plan that is under way, whose finished shards have since been damaged.
        for _ in range(3):
            located = [product.shards.locate(chosen.keys) for product in products]
            if all(records.found.all() for records in located):
                break
            self.fill(chosen, products)
        else:
            raise RunError(
                f"Images in {self.settings.path} changed while they were being read. Run this again.",
                code="images-changed",
            )

        for product, records in zip(products, located, strict=True):
            usage.record(product.shards.folder, self.settings, records.paths, is_sample=rows is not None)
        if rows is not None:
            places = np.full(len(images), -1)  # each image's place in `rows`, or -1, which gets no record
            places[rows] = np.arange(len(rows))
            located = [records.take(places) for records in located]
        return self._mapped(located)

    def fill(self, images: Images, products: Sequence[Product] = ()) -> None:
        """Survey the images that have not been read, and make what the cache lacks of the `products`."""
        images = cast(AnyImages, images)
        # Two products may be the same, as when a network is its own teacher.
        by_folder = {product.shards.folder: product for product in products}
        products = list(by_folder.values())
        # Processes that want the same work done arrive at the same folder, and so share a plan.
        key = fingerprint(images.stamps, images.unread.any(), [product.shards.folder.name for product in products])
        root = self.settings.cache / "plans" / key
        try:
            plan = Plan.in_folder(root, lambda: self._to_do(images, products), shard_images(len(images)))
            if plan.parts:
                self._carry_out(plan, images, products)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise RunError(
                f"Could not write to {self.settings.cache} ({error.strerror}). The finished shards are kept: make "
                "room, perhaps with `ccl cache --prune`, and run the same command again.",
                code="disk-full",
            ) from error

    def lacking(self, images: Images, products: Sequence[Product]) -> tuple[Mask, list[Mask]]:
        """Return a mask [images] of the unread images, and for each product a mask of the images that lack it.

        An image with a fault lacks nothing, and nor does a deep image whose scale is not known yet.
        """
        images = cast(AnyImages, images)
        is_wanted = np.ones(len(images), bool)
        if isinstance(images, ImageFiles) and images.unread.any():
            findings = Findings(images, survey_in(self.settings.cache))
            is_wanted[list(findings.faults())] = False
            if not self.settings.image_bits:  # the scale of 16-bit images is known only once all are read
                is_wanted[findings.deep] = False
            images = findings.images
        return images.unread, [is_wanted & ~product.shards.locate(images.keys).found for product in products]

    def _mapped(self, located: list[Located]) -> list[Mapped]:
        """Map the located records into memory, and start to copy their shards to any `data.local_cache`."""
        mapped = [Mapped(records) for records in located]
        if self.settings.local_cache:
            copy_in_background(mapped, self.settings)
        return mapped

    def _to_do(self, images: AnyImages, products: Sequence[Product]) -> Ints:
        """Return the positions of the images that are unread or lack a product, in the order that reads fastest.

        If the disk has no room for their products, the work is refused.
        """
        unread, lacking = self.lacking(images, products)
        self._refuse_without_room(products, unread, lacking)
        needs_work = np.any([unread, *lacking], axis=0)
        order = images.stored_order()
        return order[needs_work[order]]

    def _refuse_without_room(self, products: Sequence[Product], unread: Mask, lacking: list[Mask]) -> None:
        """Refuse to start if the cache's disk has no room for the images that are `lacking` from each product."""
        new_counts = []
        for product, is_lacking in zip(products, lacking, strict=True):
            # Beside older shards, a file that has not been read may only have been moved, and then takes no room.
            has_older_shards = bool(product.shards.seals())
            is_new = (is_lacking & ~unread) if has_older_shards else is_lacking
            new_counts.append(is_new.sum())
        new_bytes = sum(product.bytes_each * count for product, count in zip(products, new_counts, strict=True))
        needed = SPARE_BYTES + new_bytes
        free = shutil.disk_usage(self.settings.cache).free
        if needed > free and any(new_counts):
            raise UserError(
                f"The cache needs about {needed / 1e9:.2f} GB more, and {self.settings.cache} has {free / 1e9:.2f} GB "
                "free. Run `ccl cache --prune`, or set data.cache_dir to a larger disk, data.pack_format=jpeg, or a "
                "smaller data.pack_size.",
                code="disk-full",
            )

    def _carry_out(self, plan: Plan, images: AnyImages, products: Sequence[Product]) -> None:
        """Work on the plan with forked processes, and show the progress, until all of its parts are done."""
        count = sum(map(len, plan.parts))
        survey = survey_in(self.settings.cache)
        title = "Packing" if products else "Checking"
        if products:
            verb = title if plan.is_new else "Helping with"
            titles = " and ".join(product.title for product in products)
            log.info("%s %s images into %s: %s", verb, f"{count:,}", self.settings.cache, titles)
        for shards in (survey, *(product.shards for product in products)):
            usage.record(shards.folder, self.settings)
        # The parts that were done before we came are no progress. Each is known by its first image.
        were_done = {int(part[0]) for number, part in enumerate(plan.parts) if plan.is_done(number)}

        def on_done(part: Ints) -> None:
            advance(count=len(part))  # the progress bar, which is opened below
            if part[0] not in were_done:
                self.on_progress()

        with FileReader() as reader:
            worker = _Worker.of(images, products, survey, reader, knows_bits=bool(self.settings.image_bits))
            processes = min(torch.get_num_threads(), math.ceil(count / IMAGES_WORTH_A_PROCESS))
            with on_processes(worker.read, processes) as read_all, progress(f"{title} images", count) as advance:
                plan.carry_out(partial(worker.make_shards, read_all), on_done)


class _Read(NamedTuple):
    """The result of reading one image."""

    key: int
    finding: bytes
    encoded: dict[int, Any]
    """What `encode` gave for each product that lacks the image, by the product's position in the worker's list."""


@dataclass(frozen=True)
class _Worker:
    """Reads images and writes their shards. `read` runs in forked processes, and `make_shards` in their parent."""

    images: AnyImages
    products: Sequence[Product]
    survey: Shards
    reader: FileReader
    stamps: Keys
    unread: Mask
    """Like `stamps`, this has an entry for each of the `images`."""
    cached_keys: list[Keys]
    """For each product, the sorted keys that its shards had when this process began."""
    sound_keys: Keys
    """The sorted keys of all contents that were then known to decode."""
    sound_findings: NDArray[np.void]
    """The survey's finding for each of the `sound_keys`."""
    packs_deep_images: bool
    """Whether the scale of 16-bit images is known. Until it is, they are only surveyed."""

    @classmethod
    def of(
        cls, images: AnyImages, products: Sequence[Product], survey: Shards, reader: FileReader, knows_bits: bool
    ) -> "_Worker":
        """Make a worker that knows what the cache holds now. `knows_bits` says whether `data.image_bits` is set."""
        unread = images.unread
        cached_keys = [product.shards.keys() for product in products]
        sound_keys, sound_findings = sound_images(survey)
        return cls(
            images=images,
            products=products,
            survey=survey,
            reader=reader,
            stamps=images.stamps,
            unread=unread,
            cached_keys=cached_keys,
            sound_keys=sound_keys,
            sound_findings=sound_findings,
            packs_deep_images=knows_bits or not unread.any(),
        )

    def make_shards(
        self, read_all: Callable[[Iterable[tuple[int, Fetch]]], Iterator[_Read]], part: Ints, scratch: Path
    ) -> None:
        """Read the images at the positions `part`, and write one shard of each product and one of the survey.

        `read_all` maps `read` over its items on the forked processes, and the shards are begun in the folder `scratch`.
        The survey's shard is finished last, so that a file that is surveyed needs nothing more.
        """
        with ExitStack() as shards:
            add_finding = shards.enter_context(self.survey.adding(scratch))
            adds = [shards.enter_context(product.adding(scratch, len(part))) for product in self.products]
            items = zip(part.tolist(), self.images.fetches(part, self.reader), strict=True)
            for position, read in zip(part, read_all(items), strict=True):
                if self.unread[position]:
                    add_finding(self.stamps[position], read.finding)
                for number, encoded in read.encoded.items():
                    adds[number](read.key, encoded)

    def read(self, item: tuple[int, Fetch]) -> _Read:
        """Read one image, given as its position and a function that fetches it. Return its finding and its products.

        It is decoded only if its content is new, or some product lacks it. A fault goes into the finding.
        """
        position, fetch = item
        content = fetch()
        # An array's stamp is already the key of its content.
        content_digest = digest(content) if isinstance(content, bytes) else int(self.stamps[position]).to_bytes(8)
        key = int.from_bytes(content_digest[:8])
        picture = Picture(content, self.images.library)
        # The products that lack this image, by their positions in `self.products`.
        wanted = [number for number, keys in enumerate(self.cached_keys) if _place(keys, key) is None]

        place = _place(self.sound_keys, key)
        if place is not None:
            known = self.sound_findings[place]
            bits = int(known["bits"])
            pixel_key = int(known["pixels"])
        else:
            size = self.products[wanted[0]].size if wanted else SMALLEST_SIZE
            try:
                bits, pixel_key = self._inspect(picture, size)
            except ImportError as error:  # no fault of the file, so the survey must not keep it
                raise UserError(
                    f"{self.images.name(position)} cannot be read here: {error}", code="not-installed"
                ) from error
            except ValueError as error:
                return _Read(key, finding(content_digest, fault=str(error) or "it cannot be decoded"), {})

        encoded = {}
        is_deep = bits > 0
        if self.packs_deep_images or not is_deep:
            for number in wanted:
                product = self.products[number]
                encoded[number] = product.encode(self.images.square(position, picture, product.size))
        return _Read(key, finding(content_digest, bits, pixel_key), encoded)

    def _inspect(self, picture: Picture, size: int) -> tuple[int, int]:
        """Return how many bits the picture uses (0 unless it is deep), and a key that is equal for equal pixels.

        Its square of `size` pixels a side is made too, since a fault may show only there.
        """
        bits = picture.used_bits(size)
        picture.square(size, FULL_DEPTH if bits else self.images.bits, self.images.crop)
        return bits, picture.pixel_key(size)


def _place(sorted_keys: Keys, key: int) -> int | None:
    """Return the position of `key` among `sorted_keys`, or None if it is not there."""
    if not len(sorted_keys):
        return None
    place = int(sorted_keys.searchsorted(np.uint64(key)))
    return place if place < len(sorted_keys) and sorted_keys[place] == key else None
