"""Read the rows that a user's own function returns, when `data.source` is its import path."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ccl_dist.core import plugins
from ccl_dist.core.config import DataConfig
from ccl_dist.core.errors import UserError
from ccl_dist.data.image_sets import ImageArrays, ImageFiles
from ccl_dist.data.listing import Files
from ccl_dist.data.records import Records
from ccl_dist.tables.table import Table


def read_plugin(data: DataConfig) -> Records:
    """Call the function that `data.source` names. It returns a DataFrame, or a DataFrame and one image for each row."""
    function = plugins.resolve(data.source, "data.source")
    offered = {"path": data.path} if data.path else {}  # passed only if the function takes it
    origin = f"what {function.__name__} returned"
    match plugins.call(function, data.options, "data.options", **offered):
        case pd.DataFrame() as frame if len(frame):
            return Records(Table.of_frame(frame, origin))
        case (pd.DataFrame() as frame, images) if 0 < len(frame) == len(images):
            return _with_images(Table.of_frame(frame, origin), list(images))
    raise UserError(
        f"{data.source} must return a DataFrame with rows, or (DataFrame, images) of equal lengths.",
        code="plugin-result",
    )


def _with_images(table: Table, images: list[Any]) -> Records:
    """Return the records of `table` and one image for each row. The images are all paths, or all arrays."""
    if all(isinstance(image, str | os.PathLike) for image in images):
        for row, path in enumerate(images):
            if not Path(path).is_file():
                raise UserError(f"{table.where(row)}: {path} is not a file. Check the path.", code="no-file")
        paths = [Path(path).absolute() for path in images]
        files = Files.at(names=[os.fsencode(path.name) for path in paths], paths=[bytes(path) for path in paths])
        return Records(table, ImageFiles.listed(files))
    arrays = [np.asarray(image) for image in images]
    for row, pixels in enumerate(arrays):
        is_grey_or_rgb = pixels.ndim >= 2 and pixels.shape[2:] in ((), (3,))
        if pixels.dtype != np.uint8 or not is_grey_or_rgb:
            raise UserError(
                f"{table.where(row)}: the image is {pixels.dtype} {list(pixels.shape)}. Give a path, or uint8 pixels "
                "[height, width] or [height, width, 3].",
                code="plugin-result",
            )
    return Records(table, ImageArrays(arrays))
