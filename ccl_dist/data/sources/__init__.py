"""Sources read a dataset's own layout into `Records`. To add one, write its module and name it here."""

from importlib import import_module

from ccl_dist.config import DataConfig
from ccl_dist.data.sources.records import Dropped, Records
from ccl_dist.errors import UserError, did_you_mean
from ccl_dist.plugins import is_import_path

__all__ = ["SOURCES", "Dropped", "Records", "read_source"]

SOURCES = {
    "adult": "adult",
    "celeba": "celeba",
    "compas": "compas",
    "crime": "crime",
    "demo": "demo",
    "embeddings": "user_embeddings",
    "german": "german",
    "images": "user_images",
    "law-school": "law_school",
    "mnist-usps": "mnist_usps",
    "mtfl": "mtfl",
    "office31": "office31",
    "reverse-mnist": "reverse_mnist",
    "table": "user_table",
    "utkface": "utkface",
}


def read_source(data: DataConfig) -> Records:
    if is_import_path(data.source):
        return import_module(f"{__name__}.plugin").read(data)
    if data.source not in SOURCES:
        raise UserError(f"Unknown data.source {data.source!r}. {did_you_mean(data.source, SOURCES)}")
    return import_module(f"{__name__}.{SOURCES[data.source]}").read(data)
