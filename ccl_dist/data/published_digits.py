"""Handwritten digits: MNIST (LeCun, Cortes and Burges), USPS (Hull, 1994) and those that scikit-learn ships."""

import math

import numpy as np
import pandas as pd

from ccl_dist.core.archives import File, decompressed
from ccl_dist.core.arrays import Floats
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
"""A set of digits is its images [n, side, side], and the digit [n] that each shows."""


TINTS = {"blue": (40, 130, 255), "orange": (255, 140, 20)}
AGREEMENT = 0.9  # the share of the demo's training rows in which tint and label agree
COLOUR_NOISE = 40  # the standard deviation of ColorMNIST's colours around those of the palette, out of 255


def read_demo(data: DataConfig) -> Records:
    """Make the tinted digits: scikit-learn's handwritten digits, where the colour is a shortcut to the label.

    The label is whether the digit is 5 or more, and the group is the tint. They agree in 90% of the training
    rows and are independent in the validation and test rows. For clustering, the tint is random in all rows.
    """
    from sklearn.datasets import load_digits

    digits = load_digits()
    split = draw_split(np.arange(len(digits.target)), None, data)
    # [rows]: the chance that a row's tint agrees with its label.
    agreement = np.where((split == Split.TRAIN) & data.holds_rows_out, AGREEMENT, 0.5)
    agrees = generator(data.split_seed, Stream.SAMPLE).random(len(split)) < agreement
    label = digits.target >= 5
    tint = np.where(agrees, label, ~label).astype(int)  # a position in TINTS
    colours = np.array(list(TINTS.values()))[tint]
    pixels = digits.images[..., None] / 16 * colours[:, None, None]  # [rows, 8, 8, 3], from greys of 0 to 16
    images = ImageArrays(pixels.round().astype(np.uint8))
    frame = pd.DataFrame({"digit": digits.target, "tint": np.array(list(TINTS))[tint]})
    return Records(Table.of_frame(frame, "the tinted digits"), images, split=split)


def read_mnist_usps(data: DataConfig) -> Records:
    """Read the training splits of MNIST and USPS. The group is the set that a digit comes from."""
    return _records("MNIST-USPS", {"MNIST": _mnist(data), "USPS": _usps(data)})


def read_reverse_mnist(data: DataConfig) -> Records:
    """Read MNIST's training images, and add the same ones inverted. The group is which of the two an image is."""
    images, digits = _mnist(data)
    return _records("Reverse MNIST", {"original": (images, digits), "inverted": (~images, digits)})


def read_color_mnist(data: DataConfig) -> Records:
    """Make ColorMNIST as in CCL-K (Tsai et al., 2022): black digits on a ground whose colour is drawn at random."""
    from matplotlib import colormaps

    images, digits = _mnist(data)
    rng = generator(data.split_seed, Stream.SAMPLE)
    palette = 255 * colormaps["tab10"](range(10))[:, :3]
    base_colours = rng.choice(palette, len(images))
    colours = rng.normal(base_colours, COLOUR_NOISE).clip(0, 255).round().astype(np.uint16)
    # MNIST is white on black. Inverted, its ground is 255 and takes the colour, and its strokes stay black.
    pixels = (~images[..., None] * colours[:, None, None] // 255).astype(np.uint8)
    frame = pd.DataFrame(colours, columns=["red", "green", "blue"]).assign(digit=digits)
    return Records(Table.of_frame(frame, "ColorMNIST"), ImageArrays(pixels))


def _mnist(data: DataConfig) -> Digits:
    """Read MNIST's training split."""
    image_file = _find(MNIST, data, "train-images-idx3-ubyte", "train-images.idx3-ubyte")
    label_file = _find(MNIST, data, "train-labels-idx1-ubyte", "train-labels.idx1-ubyte")
    images = _read_idx(image_file, axes=3)
    digits = _read_idx(label_file, axes=1)
    if len(images) != len(digits) or digits.max() > 9:
        raise UserError(
            f"{label_file} does not hold one digit for each image of {image_file}. Download both again.",
            code="damaged-dataset",
        )
    return images, digits


def _usps(data: DataConfig) -> Digits:
    """Read the training split of USPS."""
    file = _find(USPS, data, "zip.train", "usps")
    rows = []
    for number, line in enumerate(decompressed(file).splitlines(), start=1):
        if not line.strip():
            continue
        try:
            rows.append(_usps_row(line))
        except ValueError:
            raise UserError(
                f"{file}, line {number} is not a digit and 256 values. Download it again.", code="damaged-dataset"
            ) from None
    if not rows:
        raise UserError(f"{file} is empty. Download it again.", code="damaged-dataset")
    table = np.array(rows)  # [images, 257]: the digit, and then the pixels in [-1, 1]
    images = ((table[:, 1:] + 1) * 127.5).round().astype(np.uint8).reshape(-1, 16, 16)
    digits = table[:, 0].astype(np.uint8)
    return images, digits


def _usps_row(line: bytes) -> Floats:
    """Parse a line of USPS into a digit and 256 values in [-1, 1], or raise ValueError."""
    cells = line.split()
    if b":" in line:  # LIBSVM's format, which numbers both the digits and the values from 1
        values = {}
        for cell in cells[1:]:
            number, value = cell.split(b":")
            values[int(number)] = float(value)
        pixels = [values.pop(number, 0) for number in range(1, 257)]  # the format leaves zeros out
        if values:  # any that are left have a number outside 1 to 256
            raise ValueError
        row = np.array([float(cells[0]) - 1, *pixels])
    else:
        row = np.array(cells, float)
    if len(row) != 257 or row[0] not in range(10) or not (np.abs(row[1:]) <= 1.001).all():
        raise ValueError
    return row


def _records(title: str, domains: dict[str, Digits]) -> Records:
    """Join sets of digits, given by name, into records with the columns `domain` and `digit`."""
    frame = pd.concat(pd.DataFrame({"domain": name, "digit": digits}) for name, (_, digits) in domains.items())
    pixels = [image for images, _ in domains.values() for image in images]
    return Records(Table.of_frame(frame.reset_index(drop=True), title), ImageArrays(pixels))


def _find(publication: Publication, data: DataConfig, *names: str) -> File:
    """Return the publication's first file that has one of the `names`, compressed or not."""
    for file in publication.files(data):
        if file.base_name.lower().removesuffix(".gz").removesuffix(".bz2") in names:
            return file
    raise publication.not_found(data)


def _read_idx(file: File, axes: int) -> Pixels:
    """Read an array of bytes in MNIST's IDX format: a magic number, the length of each axis, and the values."""
    content = decompressed(file)
    header_bytes = 4 + 4 * axes
    shape = [int.from_bytes(content[start : start + 4]) for start in range(4, header_bytes, 4)]
    count = math.prod(shape)
    magic_number = bytes([0, 0, 8, axes])  # 8 stands for unsigned bytes
    if content[:4] != magic_number or count == 0 or count != len(content) - header_bytes:
        raise UserError(f"{file} is not a whole IDX file. Download it again.", code="damaged-dataset")
    return np.frombuffer(content, np.uint8, offset=header_bytes).reshape(shape)
