"""The files of MNIST (LeCun, Cortes and Burges) and USPS (Hull, 1994), and records made of such digits."""

import math

import numpy as np
import pandas as pd

from ccl_dist.config import DataConfig
from ccl_dist.data.files import File, decompressed
from ccl_dist.data.images import ImageArrays, Pixels
from ccl_dist.data.sources.locate import Dataset
from ccl_dist.data.sources.records import Records
from ccl_dist.data.tables.table import Table
from ccl_dist.errors import UserError

MNIST = Dataset(
    "MNIST",
    "mnist",
    "https://ossci-datasets.s3.amazonaws.com/mnist/",
    "train-images-idx3-ubyte.gz and train-labels-idx1-ubyte.gz",
)
USPS = Dataset(
    "USPS", "usps", "https://hastie.su.domains/ElemStatLearn/datasets/", "zip.train.gz (or LIBSVM's usps.bz2)"
)
Digits = tuple[Pixels, Pixels]
"""Images [n, side, side], and their digits [n]."""


def read_mnist(data: DataConfig) -> Digits:
    """The training split."""
    image_file = _find(MNIST, data, "train-images-idx3-ubyte", "train-images.idx3-ubyte")
    label_file = _find(MNIST, data, "train-labels-idx1-ubyte", "train-labels.idx1-ubyte")
    images, digits = _read_idx(image_file, 3), _read_idx(label_file, 1)
    if len(images) != len(digits) or digits.max() > 9:
        raise UserError(f"{label_file} does not hold one digit for each image of {image_file}. Download both again.")
    return images, digits


def read_usps(data: DataConfig) -> Digits:
    """The training split. A line is a digit and 256 values in [-1, 1]; LIBSVM numbers both from 1."""
    file = _find(USPS, data, "zip.train", "usps")
    rows = []
    for number, line in enumerate(decompressed(file).splitlines(), start=1):
        try:
            if not (cells := line.split()):
                continue
            if b":" in line:
                values = {int(key): float(value) for key, value in (cell.split(b":") for cell in cells[1:])}
                row = np.array([float(cells[0]) - 1, *(values.pop(key, 0) for key in range(1, 257)), *values])
            else:
                row = np.array(cells, float)
            if len(row) != 257 or row[0] not in range(10) or not (np.abs(row[1:]) <= 1.001).all():
                raise ValueError
        except ValueError:
            raise UserError(f"{file}, line {number} is not a digit and 256 values. Download it again.") from None
        rows.append(row)
    if not rows:
        raise UserError(f"{file} is empty. Download it again.")
    table = np.array(rows)
    return ((table[:, 1:] + 1) * 127.5).round().astype(np.uint8).reshape(-1, 16, 16), table[:, 0].astype(np.uint8)


def digit_records(title: str, domains: dict[str, Digits]) -> Records:
    """The columns are `domain` and `digit`."""
    frame = pd.concat(pd.DataFrame({"domain": name, "digit": digits}) for name, (_, digits) in domains.items())
    pixels = [image for images, _ in domains.values() for image in images]
    return Records(Table.of_frame(frame.reset_index(drop=True), title), ImageArrays(pixels))


def _find(dataset: Dataset, data: DataConfig, *names: str) -> File:
    for file in dataset.files(data):
        if file.base_name.lower().removesuffix(".gz").removesuffix(".bz2") in names:
            return file
    raise dataset.not_found(data)


def _read_idx(file: File, axes: int) -> Pixels:
    content, header = decompressed(file), 4 + 4 * axes
    shape = [int.from_bytes(content[start : start + 4]) for start in range(4, header, 4)]
    if content[:4] != bytes([0, 0, 8, axes]) or not 0 < math.prod(shape) == len(content) - header:
        raise UserError(f"{file} is not a whole IDX file. Download it again.")
    return np.frombuffer(content, np.uint8, offset=header).reshape(shape)
