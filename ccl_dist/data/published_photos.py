"""The published sets of photographs, in the layouts in which they are downloaded."""

import io
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from ccl_dist.core.archives import File
from ccl_dist.core.arrays import Ints
from ccl_dist.core.config import DataConfig
from ccl_dist.core.errors import UserError
from ccl_dist.core.seeds import Stream, generator
from ccl_dist.core.text import decode_text
from ccl_dist.data.image_sets import ImageFiles
from ccl_dist.data.images import SUFFIXES
from ccl_dist.data.listing import Files, Listing
from ccl_dist.data.published import Publication, read_headless
from ccl_dist.data.records import Records
from ccl_dist.tables.reading import refuse_web_page
from ccl_dist.tables.table import Table

UTKFACE = Publication(
    "UTKFace",
    "utkface",
    "https://susanqq.github.io/UTKFace/ (aligned and cropped faces)",
    "UTKFace.tar.gz or its images, such as 25_0_1_20170116174525125.jpg.chip.jpg,",
)
GENDERS = {"0": "male", "1": "female"}
RACES = {"0": "White", "1": "Black", "2": "Asian", "3": "Indian", "4": "Other"}


def read_utkface(data: DataConfig, listing: Listing) -> Records:
    """Read UTKFace (Zhang, Song and Qi, 2017). A file's name holds its labels: age_gender_race_date.jpg."""
    files = listing.unpacked()
    # Kaggle's copy holds most faces two or three times over, in several folders. `crop_part1` is the last choice.
    faces: dict[str, int] = {}  # each face's position among the `files`, by its base name
    for position, file in sorted(enumerate(files), key=lambda numbered: "crop_part1" in numbered[1].name):
        if re.match(r"\d+_.*\.jpg$", file.base_name, re.IGNORECASE):
            faces.setdefault(file.base_name, position)
    names = pd.Series(sorted(faces), dtype=object)
    fields = names.str.extract(r"^(?P<age>\d{1,3})_(?P<gender>[01])_(?P<race>[0-4])_\d+")
    if fields["age"].isna().all():
        raise UTKFACE.not_found(data)
    race = fields["race"].map(RACES)
    white = race.where(race == "White", "other").str.lower()  # "white" or "other"
    frame = fields.assign(gender=fields["gender"].map(GENDERS), race=race, white=white, file=names)
    records = Records(Table.of_frame(frame, "UTKFace")).keep(race.notna(), "the file's name lacks a field", names)
    return _with_images(records, files, [faces[name] for name in records.table["file"]])


CELEBA = Publication(
    "CelebA",
    "celeba",
    "https://mmlab.ie.cuhk.edu.hk/projects/CelebA.html",
    "img_align_celeba (zipped or not), list_attr_celeba.txt and list_eval_partition.txt (or Kaggle's .csv files)",
)


def read_celeba(data: DataConfig, listing: Listing) -> Records:
    """Read CelebA (Liu, Luo, Wang and Tang, 2015), with the official text annotations or Kaggle's CSV ones."""
    files = listing.unpacked()
    attributes, attribute_file = _celeba_list(files, "list_attr_celeba", data, allowed=(-1, 1))
    partition, partition_file = _celeba_list(files, "list_eval_partition", data, allowed=(0, 1, 2))
    photos = {}
    for position, file in enumerate(files):
        if re.fullmatch(r"\d{6}\.(jpg|png)", file.base_name):
            photos[file] = position
    # The official download also holds the uncropped photographs, under the same names. The aligned ones replace them.
    by_name = {f"{Path(file.base_name).stem}.jpg": photos[file] for file in sorted(photos, key=_is_aligned)}
    present = attributes.index.isin(by_name)
    if not present.any():
        raise CELEBA.not_found(data, f"none of the images in {attribute_file} is in {CELEBA.root(data)}")
    split = partition.iloc[:, 0].reindex(attributes.index)
    unplaced = split.isna() & present
    if unplaced.any():
        raise UserError(
            f"{partition_file} does not list {unplaced.idxmax()}. Download it again.", code="damaged-dataset"
        )

    columns = {}
    for name in attributes:
        has_attribute = (attributes[name] > 0).astype(int)
        columns[name] = pd.Categorical.from_codes(has_attribute, [f"not {name}", name])
    table = Table.of_frame(pd.DataFrame(columns), str(attribute_file))
    records = Records(table, split=split.fillna(0).to_numpy(np.int8))
    records = records.keep(present, "the image is not in this copy", attributes.index)
    return _with_images(records, files, [by_name[name] for name in attributes.index[present]])


def _is_aligned(file: File) -> bool:
    return "align" in file.name


def _celeba_list(files: Files, stem: str, data: DataConfig, allowed: tuple[int, ...]) -> tuple[pd.DataFrame, File]:
    """Read the annotation list `stem`.txt or `stem`.csv. Return its table, indexed by image name, and its file.

    A list that has any value other than the `allowed` ones is refused.
    """
    file = next((file for file in files if file.base_name in (f"{stem}.txt", f"{stem}.csv")), None)
    if file is None:
        raise CELEBA.not_found(data, f"there is no {stem}.txt or {stem}.csv in {CELEBA.root(data)}")
    with file.open() as stream:
        content = decode_text(stream.read(), file)[0].encode()
    content = content.replace(b",", b" ").replace(b";", b" ")
    refuse_web_page(content, file)
    first_line, _, rest = content.partition(b"\n")
    promised = None
    if first_line.strip().isdigit():  # the number of rows
        promised = int(first_line)
        content = rest
    # The official header has no name for the images' column, which pandas then takes as the index.
    header = None if b".jpg" in first_line else 0
    try:
        frame = pd.read_csv(io.BytesIO(content), sep=r"\s+", header=header, index_col=0)
    except ValueError as error:
        raise UserError(
            f"{file} is not one of CelebA's lists ({str(error).strip()}). Download it again.", code="damaged-dataset"
        ) from error
    bad = ~frame.isin(allowed).all(axis=1)
    if bad.any():
        raise UserError(
            f"{file}: the row of {bad.idxmax()} must hold only {allowed}. Download it again.", code="damaged-dataset"
        )
    if frame.empty or frame.index.has_duplicates:
        raise UserError(f"{file} lists no image, or one twice. Download it again.", code="damaged-dataset")
    if promised not in (None, len(frame)):
        raise UserError(
            f"{file} promises {promised:,} rows in its first line, and has {len(frame):,}. Download it again.",
            code="damaged-dataset",
        )
    return frame, file


MTFL = Publication(
    "MTFL", "mtfl", "https://mmlab.ie.cuhk.edu.hk/projects/TCDCN.html", "MTFL.zip, or its lists and image folders,"
)
MTFL_CODES = {
    "gender": {"1": "male", "2": "female"},
    "smile": {"1": "smiling", "2": "not smiling"},
    "glasses": {"1": "glasses", "2": "no glasses"},
}
MTFL_PER_GROUP = 1000
MTFL_COLUMNS = ["file", *(f"landmark{i}" for i in range(10)), *MTFL_CODES, "pose"]


def read_mtfl(data: DataConfig, listing: Listing) -> Records:
    """Read MTFL (Zhang, Luo, Loy and Tang, 2014). As is usual, take up to 1,000 faces with glasses, as many without.

    Those are the two groups. With the option `share_of_women`, both are drawn to have that share.
    """
    files = listing.unpacked()
    positions = {file.name: position for position, file in enumerate(files)}
    lists = [file for name in ("training.txt", "testing.txt") for file in files if file.base_name == name]
    if not lists:
        raise MTFL.not_found(data)
    frame = pd.concat(map(_mtfl_list, lists), ignore_index=True)
    present = frame["file"].isin(positions)
    if not present.any():
        raise MTFL.not_found(data, f"none of the images in {lists[0]} lies beside it")
    records = Records(Table.of_frame(frame, "MTFL")).keep(present, "the image is not in this copy", frame["file"])

    frame = frame[present].reset_index(drop=True)
    order = generator(data.split_seed, Stream.SAMPLE).permutation(len(frame))
    shuffled = frame.iloc[order]
    share = data.options.get("share_of_women")
    drawn = _with_equal_shares(shuffled, float(str(share))) if share else _with_equal_sizes(shuffled)
    records = records.keep(drawn.sort_index(), "it is not in the sample of equal groups", frame["file"])
    return _with_images(records, files, [positions[name] for name in records.table["file"]])


def _with_equal_sizes(shuffled: pd.DataFrame) -> pd.Series:
    """Return whether each face is in the sample: the first with glasses and the first without, equally many of each."""
    glasses = shuffled["glasses"]
    group_size = min(MTFL_PER_GROUP, glasses.value_counts().min())
    return glasses.groupby(glasses).cumcount() < group_size


def _with_equal_shares(shuffled: pd.DataFrame, share: float) -> pd.Series:
    """Return whether each face is in a sample whose two groups, with glasses and without, have this `share` of women.

    The groups have the same size, and take the first faces that fit. The published sample has a share of 0.346.
    """
    shares = pd.Series({"female": share, "male": 1 - share})
    cells = shuffled.groupby(["glasses", "gender"])
    smallest_cells = cells.size().groupby("gender").min()  # by gender: its faces in the group that has fewer
    group_size = min(MTFL_PER_GROUP, (smallest_cells / shares).min())
    cell_sizes = (group_size * shares).round()  # by gender: how many faces each group takes
    return cells.cumcount() < shuffled["gender"].map(cell_sizes)


def _mtfl_list(file: File) -> pd.DataFrame:
    """Read one of MTFL's two lists, with words in place of its codes, and each image's path from the root."""
    cells = read_headless(file, MTFL_COLUMNS, separator=None)
    frame = pd.DataFrame({name: cells[name].map(codes) for name, codes in MTFL_CODES.items()})
    bad = np.flatnonzero(frame.isna().any(axis=1))
    if bad.size:
        raise UserError(
            f"{file}, line {frame.index[bad[0]]}: {', '.join(MTFL_CODES)} must be 1 or 2. Download it again.",
            code="damaged-dataset",
        )
    folder = file.name.removesuffix(file.base_name)
    return frame.assign(pose=cells["pose"], file=folder + cells["file"].str.replace("\\", "/"))


OFFICE = Publication(
    "Office-31",
    "office",
    "https://faculty.cc.gatech.edu/~judy/domainadapt/",
    "domain_adaptation_images.tar.gz or its folders amazon/ and webcam/",
)
OFFICE_LAYOUT = r"(?i)(?:^|/)(?P<domain>amazon|webcam|dslr)/(?:images/)?(?P<object>[^/]+)/[^/]+\.jpg$"


def read_office31(data: DataConfig, listing: Listing) -> Records:
    """Read Office-31 (Saenko et al., 2010), laid out as <domain>/images/<class>/frame_0001.jpg.

    As is usual, the DSLR domain is left out.
    """
    files = listing.unpacked()
    positions = {file.name: position for position, file in enumerate(files)}
    names = pd.Series(list(positions), dtype=object)
    frame = names.str.extract(OFFICE_LAYOUT).assign(file=names).dropna().reset_index(drop=True)
    domains = frame["domain"].str.lower()
    if not {"amazon", "webcam"} <= set(domains):
        raise OFFICE.not_found(data)
    records = Records(Table.of_frame(frame, "Office-31")).keep(domains != "dslr", "it is a DSLR image", frame["file"])
    return _with_images(records, files, [positions[name] for name in records.table["file"]])


PACS = Publication(
    "PACS",
    "pacs",
    "its authors (Li, Yang, Song and Hospedales, 2017) or a mirror",
    "its images, as style/class/file or an archive of that,",
)


def read_pacs(data: DataConfig, listing: Listing) -> Records:
    """Read PACS (Li et al., 2017): photos, art, cartoons and sketches of the same classes.

    The files are laid out as <style>/<class>/<file>.
    """
    files = listing.unpacked()
    files = files.where(files.end_in(*SUFFIXES))
    names = pd.Series([file.name for file in files], dtype=object)
    frame = names.str.extract(r"(?P<style>[^/]+)/(?P<class>[^/]+)/[^/]+$").assign(file=names)
    is_placed = frame["style"].notna()
    if not is_placed.any():
        raise PACS.not_found(data)
    records = Records(Table.of_frame(frame, "PACS")).keep(is_placed, "it lies in no folders of style and class", names)
    return _with_images(records, files, np.flatnonzero(is_placed))


def _with_images(records: Records, files: Files, positions: Sequence[int] | Ints) -> Records:
    """Attach to each row of `records` its image, which is at that row's entry of `positions` among the `files`."""
    images = ImageFiles.listed(files.take(np.array(positions, np.int64)))
    return replace(records, images=images, bad_images=images.dead_links())
