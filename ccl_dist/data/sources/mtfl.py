"""MTFL (Zhang, Luo, Loy and Tang, 2014). As is usual, up to 1,000 faces with glasses and as many without."""

from dataclasses import replace

import numpy as np
import pandas as pd

from ccl_dist.config import DataConfig
from ccl_dist.data.files import File
from ccl_dist.data.images import scan
from ccl_dist.data.plan import Stream, generator
from ccl_dist.data.sources.headless import read_headless
from ccl_dist.data.sources.locate import Dataset
from ccl_dist.data.sources.records import Records
from ccl_dist.data.tables.table import Table
from ccl_dist.errors import UserError

DATASET = Dataset(
    "MTFL", "mtfl", "https://mmlab.ie.cuhk.edu.hk/projects/TCDCN.html", "MTFL.zip, or its lists and image folders,"
)
CODES = {
    "gender": {"1": "male", "2": "female"},
    "smile": {"1": "smiling", "2": "not smiling"},
    "glasses": {"1": "glasses", "2": "no glasses"},
}
COLUMNS = ["file", *(f"landmark{i}" for i in range(10)), *CODES, "pose"]
PER_GROUP = 1000


def read(data: DataConfig) -> Records:
    files = {file.name: file for file in DATASET.files(data)}
    lists = [file for name in ("training.txt", "testing.txt") for file in files.values() if file.base_name == name]
    if not lists:
        raise DATASET.not_found(data)
    frame = pd.concat(map(_read_list, lists), ignore_index=True)
    if not (present := frame["file"].isin(files)).any():
        raise DATASET.not_found(data, f"none of the images in {lists[0]} lies beside it")
    records = Records(Table.of_frame(frame, "MTFL")).keep(present, "the image is not in this copy", frame["file"])

    frame = frame[present].reset_index(drop=True)
    shuffled = frame["glasses"].iloc[generator(data.split_seed, Stream.SAMPLE).permutation(len(frame))]
    drawn = shuffled.groupby(shuffled).cumcount().sort_index() < min(PER_GROUP, shuffled.value_counts().min())
    records = records.keep(drawn, "it is not in the sample of equal groups", frame["file"])
    images, faults = scan([files[name] for name in records.table["file"]], data.cache)
    return replace(records, images=images, bad_images=faults)


def _read_list(file: File) -> pd.DataFrame:
    cells = read_headless(file, COLUMNS, None)
    frame = pd.DataFrame({name: cells[name].map(codes) for name, codes in CODES.items()})
    if (bad := np.flatnonzero(frame.isna().any(axis=1))).size:
        raise UserError(f"{file}, line {frame.index[bad[0]]}: {', '.join(CODES)} must be 1 or 2. Download it again.")
    folder = file.name.removesuffix(file.base_name)
    return frame.assign(pose=cells["pose"], file=folder + cells["file"].str.replace("\\", "/"))
