"""The registry of all sources, and `load_dataset`, which reads any of them. Nothing later knows a source's name."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ccl_dist.core.arrays import Ints
from ccl_dist.core.config import DataConfig
from ccl_dist.core.console import log
from ccl_dist.core.errors import UserError, did_you_mean
from ccl_dist.core.plugins import is_import_path
from ccl_dist.core.storage import fingerprint
from ccl_dist.data import own_images, own_tables, published_digits, published_photos, published_tables
from ccl_dist.data.building import build_dataset
from ccl_dist.data.dataset import Dataset
from ccl_dist.data.image_sets import ImageArrays, ImageFiles
from ccl_dist.data.listing import Listing
from ccl_dist.data.plugin_source import read_plugin
from ccl_dist.data.records import Records
from ccl_dist.tables.features import Preprocessing

if TYPE_CHECKING:  # only a source of image files needs the index
    from ccl_dist.data.index import FirstRead


class FileSource(NamedTuple):
    """A source of image files. Its reader is called only when the cache has no current index."""

    roots: Callable[[DataConfig], list[Path]]
    """A function that returns the folders and archives to list."""
    read: Callable[[DataConfig, Listing], Records]


SOURCES: dict[str, Callable[[DataConfig], Records] | FileSource] = {
    "adult": published_tables.read_adult,
    "celeba": FileSource(published_photos.CELEBA.roots, published_photos.read_celeba),
    "color-mnist": published_digits.read_color_mnist,
    "compas": published_tables.read_compas,
    "crime": published_tables.read_crime,
    "demo": published_digits.read_demo,
    "embeddings": own_tables.read_own_embeddings,
    "german": published_tables.read_german,
    "images": FileSource(own_images.own_roots, own_images.read_own_images),
    "law-school": published_tables.read_law_school,
    "mnist-usps": published_digits.read_mnist_usps,
    "mtfl": FileSource(published_photos.MTFL.roots, published_photos.read_mtfl),
    "office31": FileSource(published_photos.OFFICE.roots, published_photos.read_office31),
    "pacs": FileSource(published_photos.PACS.roots, published_photos.read_pacs),
    "reverse-mnist": published_digits.read_reverse_mnist,
    "table": own_tables.read_own_table,
    "utkface": FileSource(published_photos.UTKFACE.roots, published_photos.read_utkface),
}
PUBLISHED = SOURCES.keys() - {"table", "images", "embeddings"}


def roots_of(data: DataConfig) -> list[Path]:
    """Return the folders and archives that a source of image files lists. Other sources have none."""
    source = SOURCES.get(data.source)
    return source.roots(data) if isinstance(source, FileSource) else []


def load_dataset(
    data: DataConfig,
    preprocessing: Preprocessing | None = None,
    trained_as: DataConfig | None = None,
    seen: Ints | None = None,
    first_read: "FirstRead | None" = None,
) -> Dataset:
    """Read the source that `data.source` names into a dataset. Ranks that load images call this together.

    Args:
        data: The settings under which the source is read.
        preprocessing: How a finished model encodes its columns. See `build_dataset`, also for the next two.
        trained_as: The settings that drew a finished model's split.
        seen: The places in the source of rows that a model has learnt from.
        first_read: What to do with image files that the cache does not know yet. By default each is read and checked.
    """
    if not is_import_path(data.source) and data.source not in SOURCES:
        raise UserError(
            f"Unknown data.source {data.source!r}. {did_you_mean(data.source, SOURCES)}", code="unknown-source"
        )

    def build(records: Records) -> Dataset:
        """Apply `data.crop` and `data.image_bits` to any images, and make the dataset."""
        images = records.images
        if isinstance(images, ImageFiles | ImageArrays):
            crop = (data.source in PUBLISHED) if data.crop is None else data.crop
            images = replace(images, bits=data.image_bits or images.bits, crop=crop)
            records = replace(records, images=images)
        earlier = _as_published(trained_as) if trained_as else None
        return build_dataset(records, _as_published(data), preprocessing, trained_as=earlier, seen=seen)

    source = SOURCES.get(data.source, read_plugin)
    if not isinstance(source, FileSource):
        records = source(data)
        if not isinstance(records.images, ImageFiles):
            return build(records)
        source = FileSource(roots=lambda _: [], read=lambda *_: records)  # the user's own reader has named files

    from ccl_dist.data.index import FirstRead, Index

    index = Index(
        data=_as_published(data),
        read=partial(source.read, data),
        build=build,
        sheets=own_images.sheet_paths(data),
        roots=source.roots(data),
        key=fingerprint(trained_as.content_settings if trained_as else None, seen),
        first_read=first_read or FirstRead(),
    )
    dataset = index.load()
    for line in dataset.left_out:
        log.warning("%s", line)
    return dataset


def _as_published(data: DataConfig) -> DataConfig:
    """Return the settings with which a published dataset keeps the rows, columns and split that others report on."""
    if data.source not in PUBLISHED:
        return data
    return data.model_copy(update={"screen": False, "stable_split": False})
