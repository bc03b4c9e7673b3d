"""A dataset that the user's own function reads."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ccl_dist import plugins
from ccl_dist.config import DataConfig
from ccl_dist.data.files import File
from ccl_dist.data.images import ImageArrays, scan
from ccl_dist.data.sources.records import Records
from ccl_dist.data.tables.table import Table
from ccl_dist.errors import UserError


def read(data: DataConfig) -> Records:
    """The function returns a DataFrame, or a DataFrame and one image for each of its rows."""
    function = plugins.resolve(data.source, "data.source")
    offered = {"path": data.path} if data.path else {}
    origin = f"what {function.__name__} returned"
    match plugins.call(function, data.options, "data.options", **offered):
        case pd.DataFrame() as frame if len(frame):
            return Records(Table.of_frame(frame, origin))
        case (pd.DataFrame() as frame, images) if 0 < len(frame) == len(images):
            return _with_images(Table.of_frame(frame, origin), list(images), data.cache)
    raise UserError(f"{data.source} must return a DataFrame with rows, or (DataFrame, images) of equal lengths.")


def _with_images(table: Table, images: list[Any], cache: Path) -> Records:
    if all(isinstance(image, str | os.PathLike) for image in images):
        for row, path in enumerate(images):
            if not Path(path).is_file():
                raise UserError(f"{table.where(row)}: {path} is not a file. Check the path.")
        return Records(table, *scan([File.at(Path(path)) for path in images], cache))
    arrays = [np.asarray(image) for image in images]
    for row, pixels in enumerate(arrays):
        if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,)):
            raise UserError(
                f"{table.where(row)}: the image is {pixels.dtype} {list(pixels.shape)}. Give a path, or uint8 pixels "
                "[height, width] or [height, width, 3]."
            )
    return Records(table, ImageArrays(arrays))
