"""Handwritten digits: MNIST (LeCun, Cortes and Burges), USPS (Hull, 1994) and those that scikit-learn ships."""

import math

import numpy as np
import pandas as pd

from ccl_dist.core.archives import File, decompressed
from ccl_dist.core.config import DataConfig
from ccl_dist.core.errors import UserError
from ccl_dist.core.seeds import Stream, generator
from ccl_dist.data.image_sets import ImageArrays
from ccl_dist.data.images import Pixels
from ccl_dist.data.published import Publication
from ccl_dist.data.records import Records
from ccl_dist.tables.splits import Split, draw_split
from ccl_dist.tables.table import Table

MNIST = Publication(
    "MNIST",
    "mnist",
    "https://ossci-datasets.s3.amazonaws.com/mnist/",
    "train-images-idx3-ubyte.gz and train-labels-idx1-ubyte.gz",
)
USPS = Publication(
    "USPS", "usps", "https://hastie.su.domains/ElemStatLearn/datasets/", "zip.train.gz (or LIBSVM's usps.bz2)"
)
Digits = tuple[Pixels, Pixels]
"""Images [n, side, side], and their digits [n]."""


TINTS = {"blue": (40, 130, 255), "orange": (255, 140, 20)}
AGREEMENT = 0.9
COLOUR_NOISE = 40


def read_demo(data: DataConfig) -> Records:
    """Tinted digits: scikit-learn's handwritten digits, where the colour is a shortcut to the label.

    The label is whether the digit is 5 or more, and the group is the tint. They agree in 90% of the training
    rows and are independent in the validation and test rows. For clustering, the tint is random in all rows.
    """
    from sklearn.datasets import load_digits

    digits = load_digits()
    split = draw_split(np.arange(len(digits.target)), None, data)
    agreement = np.where((split == Split.TRAIN) & data.holds_rows_out, AGREEMENT, 0.5)
    agrees = generator(data.split_seed, Stream.SAMPLE).random(len(split)) < agreement
    tint = (agrees == (digits.target >= 5)).astype(int)
    pixels = digits.images[..., None] / 16 * np.array(list(TINTS.values()))[tint, None, None]
    frame = pd.DataFrame({"digit": digits.target, "tint": np.array(list(TINTS))[tint]})
    return Records(
        Table.of_frame(frame, "the tinted digits"), ImageArrays(pixels.round().astype(np.uint8)), split=split
    )


def read_mnist_usps(data: DataConfig) -> Records:
    """The training splits of MNIST and USPS. The group is where a digit comes from."""
    return _records("MNIST-USPS", {"MNIST": _mnist(data), "USPS": _usps(data)})


def read_reverse_mnist(data: DataConfig) -> Records:
    """MNIST's training images, and the same ones inverted. The group is which of the two an image is."""
    images, digits = _mnist(data)
    return _records("Reverse MNIST", {"original": (images, digits), "inverted": (~images, digits)})


def read_color_mnist(data: DataConfig) -> Records:
    """After CCL-K (Tsai et al., 2022): black digits on a ground whose colour is drawn at random."""
    from matplotlib import colormaps

    (images, digits), rng = _mnist(data), generator(data.split_seed, Stream.SAMPLE)
    palette = 255 * colormaps["tab10"](range(10))[:, :3]
    colours = rng.normal(rng.choice(palette, len(images)), COLOUR_NOISE).clip(0, 255).round().astype(np.uint16)
    pixels = (~images[..., None] * colours[:, None, None] // 255).astype(np.uint8)
    frame = pd.DataFrame(colours, columns=["red", "green", "blue"]).assign(digit=digits)
    return Records(Table.of_frame(frame, "ColorMNIST"), ImageArrays(pixels))


def _mnist(data: DataConfig) -> Digits:
    """The training split."""
    image_file = _find(MNIST, data, "train-images-idx3-ubyte", "train-images.idx3-ubyte")
    label_file = _find(MNIST, data, "train-labels-idx1-ubyte", "train-labels.idx1-ubyte")
    images, digits = _read_idx(image_file, 3), _read_idx(label_file, 1)
    if len(images) != len(digits) or digits.max() > 9:
        raise UserError(
            f"{label_file} does not hold one digit for each image of {image_file}. Download both again.",
            code="damaged-dataset",
        )
    return images, digits


def _usps(data: DataConfig) -> Digits:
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
            raise UserError(
                f"{file}, line {number} is not a digit and 256 values. Download it again.", code="damaged-dataset"
            ) from None
        rows.append(row)
    if not rows:
        raise UserError(f"{file} is empty. Download it again.", code="damaged-dataset")
    table = np.array(rows)
    return ((table[:, 1:] + 1) * 127.5).round().astype(np.uint8).reshape(-1, 16, 16), table[:, 0].astype(np.uint8)


def _records(title: str, domains: dict[str, Digits]) -> Records:
    """The columns are `domain` and `digit`."""
    frame = pd.concat(pd.DataFrame({"domain": name, "digit": digits}) for name, (_, digits) in domains.items())
    pixels = [image for images, _ in domains.values() for image in images]
    return Records(Table.of_frame(frame.reset_index(drop=True), title), ImageArrays(pixels))


def _find(publication: Publication, data: DataConfig, *names: str) -> File:
    for file in publication.files(data):
        if file.base_name.lower().removesuffix(".gz").removesuffix(".bz2") in names:
            return file
    raise publication.not_found(data)


def _read_idx(file: File, axes: int) -> Pixels:
    content, header = decompressed(file), 4 + 4 * axes
    shape = [int.from_bytes(content[start : start + 4]) for start in range(4, header, 4)]
    if content[:4] != bytes([0, 0, 8, axes]) or not 0 < math.prod(shape) == len(content) - header:
        raise UserError(f"{file} is not a whole IDX file. Download it again.", code="damaged-dataset")
    return np.frombuffer(content, np.uint8, offset=header).reshape(shape)
