"""UTKFace (Zhang, Song and Qi, 2017). A file's name holds its labels: age_gender_race_date.jpg."""

import re
from dataclasses import replace

import pandas as pd

from ccl_dist.config import DataConfig
from ccl_dist.data.files import File
from ccl_dist.data.images import scan
from ccl_dist.data.sources.locate import Dataset
from ccl_dist.data.sources.records import Records
from ccl_dist.data.tables.table import Table

DATASET = Dataset(
    "UTKFace",
    "utkface",
    "https://susanqq.github.io/UTKFace/ (aligned and cropped faces)",
    "UTKFace.tar.gz or its images, such as 25_0_1_20170116174525125.jpg.chip.jpg,",
)
GENDERS = {"0": "male", "1": "female"}
RACES = {"0": "White", "1": "Black", "2": "Asian", "3": "Indian", "4": "Other"}


def read(data: DataConfig) -> Records:
    # Kaggle's copy holds most faces two or three times over, in several folders.
    faces: dict[str, File] = {}
    for file in sorted(DATASET.files(data), key=lambda file: "crop_part1" in file.name):
        if re.match(r"\d+_.*\.jpg$", file.base_name, re.IGNORECASE):
            faces.setdefault(file.base_name, file)
    names = pd.Series(sorted(faces), dtype=object)
    fields = names.str.extract(r"^(?P<age>\d{1,3})_(?P<gender>[01])_(?P<race>[0-4])_\d+")
    if fields["age"].isna().all():
        raise DATASET.not_found(data)
    race = fields["race"].map(RACES)
    white = race.where(race == "White", "other").str.lower()
    frame = fields.assign(gender=fields["gender"].map(GENDERS), race=race, white=white, file=names)
    records = Records(Table.of_frame(frame, "UTKFace")).keep(race.notna(), "the file's name lacks a field", names)
    images, faults = scan([faces[name] for name in records.table["file"]], data.cache)
    return replace(records, images=images, bad_images=faults)
