"""CelebA (Liu, Luo, Wang and Tang, 2015), with the official text annotations or Kaggle's CSV ones."""

import io
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from ccl_dist.config import DataConfig
from ccl_dist.data.files import File
from ccl_dist.data.images import scan
from ccl_dist.data.sources.locate import Dataset
from ccl_dist.data.sources.records import Records
from ccl_dist.data.tables.reading import refuse_web_page
from ccl_dist.data.tables.table import Table
from ccl_dist.errors import UserError
from ccl_dist.storage import decode_text

DATASET = Dataset(
    "CelebA",
    "celeba",
    "https://mmlab.ie.cuhk.edu.hk/projects/CelebA.html",
    "img_align_celeba (zipped or not), list_attr_celeba.txt and list_eval_partition.txt (or Kaggle's .csv files)",
)


def read(data: DataConfig) -> Records:
    files = DATASET.files(data)
    attributes, attribute_file = _read_list(files, "list_attr_celeba", data, allowed=(-1, 1))
    partition, partition_file = _read_list(files, "list_eval_partition", data, allowed=(0, 1, 2))
    # The official download also holds the uncropped photographs, under the same names.
    photos = sorted((f for f in files if re.fullmatch(r"\d{6}\.(jpg|png)", f.base_name)), key=_is_aligned)
    by_name = {f"{Path(file.base_name).stem}.jpg": file for file in photos}
    present = attributes.index.isin(by_name)
    if not present.any():
        raise DATASET.not_found(data, f"none of the images in {attribute_file} is in {DATASET.root(data)}")
    split = partition.iloc[:, 0].reindex(attributes.index)
    if (unplaced := split.isna() & present).any():
        raise UserError(f"{partition_file} does not list {unplaced.idxmax()}. Download it again.")

    frame = pd.DataFrame(
        {
            name: pd.Categorical.from_codes((attributes[name] > 0).astype(int), [f"not {name}", name])
            for name in attributes
        }
    )
    records = Records(Table.of_frame(frame, str(attribute_file)), split=split.fillna(0).to_numpy(np.int8))
    records = records.keep(present, "the image is not in this copy", attributes.index)
    images, faults = scan([by_name[name] for name in attributes.index[present]], data.cache)
    return replace(records, images=images, bad_images=faults)


def _is_aligned(file: File) -> bool:
    return "align" in file.name


def _read_list(files: list[File], stem: str, data: DataConfig, allowed: tuple[int, ...]) -> tuple[pd.DataFrame, File]:
    """One of the annotation lists, indexed by image name."""
    file = next((file for file in files if file.base_name in (f"{stem}.txt", f"{stem}.csv")), None)
    if file is None:
        raise DATASET.not_found(data, f"there is no {stem}.txt or {stem}.csv in {DATASET.root(data)}")
    with file.open() as stream:
        content = decode_text(stream.read(), file).encode().replace(b",", b" ").replace(b";", b" ")
    refuse_web_page(content, file)
    first, _, rest = content.partition(b"\n")
    promised = int(first) if first.strip().isdigit() else None
    try:
        # The official header has no name for the images' column, which pandas then takes as the index.
        header = None if b".jpg" in first else 0
        frame = pd.read_csv(io.BytesIO(content if promised is None else rest), sep=r"\s+", header=header, index_col=0)
    except ValueError as error:
        raise UserError(f"{file} is not one of CelebA's lists ({str(error).strip()}). Download it again.") from error
    if (bad := ~frame.isin(allowed).all(axis=1)).any():
        raise UserError(f"{file}: the row of {bad.idxmax()} must hold only {allowed}. Download it again.")
    if frame.empty or frame.index.has_duplicates:
        raise UserError(f"{file} lists no image, or one twice. Download it again.")
    if promised not in (None, len(frame)):
        raise UserError(
            f"{file} promises {promised:,} rows in its first line, and has {len(frame):,}. Download it again."
        )
    return frame, file
