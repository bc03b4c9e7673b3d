"""UCI Adult (Becker and Kohavi, 1996): the official split, less the rows with a missing value."""

import numpy as np
import pandas as pd

from ccl_dist.config import DataConfig
from ccl_dist.data.sources.headless import read_headless
from ccl_dist.data.sources.locate import Dataset, Download, find_or_download
from ccl_dist.data.sources.records import Records
from ccl_dist.data.splits import Split
from ccl_dist.data.tables.table import Table

HOME = "https://archive.ics.uci.edu/ml/machine-learning-databases/adult/"
DATASET = Dataset("Adult", "adult", HOME, "adult.data and adult.test")
DOWNLOADS = (
    Download(HOME + "adult.data", "5b00264637dbfec36bdeaab5676b0b309ff9eb788d63554ca0a249491c86603d"),
    Download(HOME + "adult.test", "a2a9044bc167a35b2361efbabec64e89d69ce82d9790d2980119aac5fd7e9c05"),
)
COLUMNS = """age workclass fnlwgt education education-num marital-status occupation relationship race sex
capital-gain capital-loss hours-per-week native-country income""".split()


def read(data: DataConfig) -> Records:
    if data.path and data.path.name in [download.name for download in DOWNLOADS]:
        data = data.model_copy(update={"path": data.path.parent})  # the other half lies beside it
    files = [find_or_download(DATASET, data, download) for download in DOWNLOADS]
    train, test = (read_headless(file, COLUMNS, ",") for file in files)
    frame = pd.concat([train, test])
    frame["income"] = frame["income"].str.rstrip(".")  # the test file's labels end in a full stop
    records = Records(
        Table.of_frame(frame, f"{files[0]} and {files[1].base_name}"),
        split=np.repeat([Split.TRAIN, Split.TEST], [len(train), len(test)]).astype(np.int8),
        not_inputs={"income": "the dataset's outcome"},
    )
    return records.keep((frame != "?").all(axis=1), "a value is missing")
