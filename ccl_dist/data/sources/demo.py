"""Tinted digits: scikit-learn's handwritten digits, where the colour is a shortcut to the label.

The label is whether the digit is 5 or more, and the group is the tint. They agree in 90% of the training
rows and are independent in the validation and test rows. For clustering, the tint is random in all rows.
"""

import numpy as np
import pandas as pd
from sklearn.datasets import load_digits

from ccl_dist.config import DataConfig
from ccl_dist.data.images import ImageArrays
from ccl_dist.data.plan import Stream, generator
from ccl_dist.data.sources.records import Records
from ccl_dist.data.splits import Split, draw_split
from ccl_dist.data.tables.table import Table

TINTS = {"blue": (40, 130, 255), "orange": (255, 140, 20)}
AGREEMENT = 0.9


def read(data: DataConfig) -> Records:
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
