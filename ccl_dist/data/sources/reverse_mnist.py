"""MNIST's training images, and the same ones inverted. The group is which of the two an image is."""

from ccl_dist.config import DataConfig
from ccl_dist.data.sources.digits import digit_records, read_mnist
from ccl_dist.data.sources.records import Records


def read(data: DataConfig) -> Records:
    images, digits = read_mnist(data)
    return digit_records("Reverse MNIST", {"original": (images, digits), "inverted": (~images, digits)})
