"""Office-31 (Saenko et al., 2010): <domain>/images/<class>/frame_0001.jpg. As is usual, without the DSLR domain."""

from dataclasses import replace

import pandas as pd

from ccl_dist.config import DataConfig
from ccl_dist.data.images import scan
from ccl_dist.data.sources.locate import Dataset
from ccl_dist.data.sources.records import Records
from ccl_dist.data.tables.table import Table

DATASET = Dataset(
    "Office-31",
    "office",
    "https://faculty.cc.gatech.edu/~judy/domainadapt/",
    "domain_adaptation_images.tar.gz or its folders amazon/ and webcam/",
)
LAYOUT = r"(?i)(?:^|/)(?P<domain>amazon|webcam|dslr)/(?:images/)?(?P<object>[^/]+)/[^/]+\.jpg$"


def read(data: DataConfig) -> Records:
    files = {file.name: file for file in DATASET.files(data)}
    names = pd.Series(list(files), dtype=object)
    frame = names.str.extract(LAYOUT).assign(file=names).dropna().reset_index(drop=True)
    domains = frame["domain"].str.lower()
    if not {"amazon", "webcam"} <= set(domains):
        raise DATASET.not_found(data)
    records = Records(Table.of_frame(frame, "Office-31")).keep(domains != "dslr", "it is a DSLR image", frame["file"])
    images, faults = scan([files[name] for name in records.table["file"]], data.cache)
    return replace(records, images=images, bad_images=faults)
