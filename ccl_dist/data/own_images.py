"""Read a user's own images, and what describes each: sheets, metadata, files beside them, or their folders.

A sidecar is a JSON or class file that describes the image beside it (see `sidecars.py`). A member is a file in an
archive. A shard, in this module, is one of the user's archives or Parquet files, and not a file of the cache.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ccl_dist.core.archives import File, FileReader, is_archive, is_parquet
from ccl_dist.core.arrays import Ints
from ccl_dist.core.config import DataConfig
from ccl_dist.core.errors import UserError, some
from ccl_dist.data.dicom import HEAD_BYTES, is_dicom
from ccl_dist.data.image_names import without_archive_suffix
from ccl_dist.data.image_sets import ImageFiles
from ccl_dist.data.images import SUFFIXES
from ccl_dist.data.listing import ABSENT, Files, Listing
from ccl_dist.data.parquet_images import read_parquet_images
from ccl_dist.data.records import Records
from ccl_dist.data.sheets import Described, Sheet, described_by
from ccl_dist.data.sidecars import read_sidecars
from ccl_dist.tables.reading import read_table, read_users_table
from ccl_dist.tables.splits import SPLIT_WORDS, Split
from ccl_dist.tables.table import Table

NOT_PICTURES = tuple(".csv .tsv .txt .md .json .jsonl .cls .xml .yaml .xlsx .parquet .npy .db .ini".split())
METADATA = r"(^|/)metadata\.(jsonl|csv|parquet)$"
METADATA_COLUMN = "file_name"
"""A file that fits `METADATA` names its images in this column, by the convention of Hugging Face's image folders."""


@dataclass(frozen=True)
class Collection:
    """The files at or below `root`, sorted by name."""

    root: Path
    files: Files
    pictures: Files
    """The files that are images of a kind that we read."""
    others: Files
    """The files that may be images of a kind that we cannot read."""

    @classmethod
    def of(cls, root: Path, files: Files) -> "Collection":
        """Sort the `files` into pictures and others by their suffixes. A file without one may be a DICOM picture."""
        is_picture = files.end_in(*SUFFIXES)
        is_other = ~is_picture & ~files.end_in(*NOT_PICTURES)
        is_picture[is_other] = _are_dicom(files.where(is_other))
        return cls(root, files, pictures=files.where(is_picture), others=files.where(is_other & ~is_picture))

    def in_parquet(self, column: str | None) -> Described | None:
        """Return the images that Parquet files hold, or None. `column` holds them, if the user has chosen one."""
        described = read_parquet_images(self.files, column)
        if described and len(self.pictures):
            first_parquet_file, _ = described.parts[0]
            raise UserError(
                f"{self.root} has images both in Parquet files, such as {first_parquet_file}, and outside them, "
                f"such as {self.pictures[0].name}. Give a folder that has only those that you mean.",
                code="mixed-collection",
            )
        return described

    def refuse_if_empty(self) -> None:
        if not self.root.exists():
            raise UserError(f"{self.root} does not exist. Give the folder or archive of images.", code="no-folder")
        if not len(self.pictures):
            raise UserError(
                f"{self.root} holds no image. The known kinds are {', '.join(SUFFIXES)}, in folders, in zip and tar "
                "archives, or as bytes in Parquet files.",
                code="no-images",
            )

    def refuse_dead_folders(self) -> None:
        """Refuse a dead link that may stand for a folder of images. Without a sheet, nothing else would miss them."""
        for file in self.others.where(self.others.stamps == ABSENT):
            if not file.path.suffix:
                raise UserError(
                    f"{file} is a link to something that is not there. Mount its disk, or remove it.", code="dead-link"
                )

    @property
    def left_out(self) -> tuple[str, ...]:
        """A warning about the `others`, if there are any."""
        if not len(self.others):
            return ()
        names = self.others.names[:10].to_pylist()
        placeholders = [""] * (len(self.others) - len(names))  # `some` only counts these
        listed = some([*names, *placeholders], 10)
        advice = "If they are pictures, convert them to JPEG or PNG."
        return (f"{len(self.others):,} file(s) in {self.root} are left out: {listed}. {advice}",)


def _are_dicom(files: Files) -> NDArray[np.bool_]:
    """Return which of the files are DICOM images without DICOM's usual extension.

    Scanners name their files IM0001, 1.IMA, or by a number with dots in it. Only files with such names are opened.
    """
    is_image = np.zeros(len(files), bool)
    candidates = np.flatnonzero(pc.match_substring_regex(files.names, r"(?i)(^|/)[^./]*$|\.(\d+|ima)$").to_numpy())
    candidates = candidates[files.stamps[candidates] != ABSENT]  # a dead link cannot be opened
    candidates = candidates[files.take(candidates).stored_order()]
    with FileReader() as reader:
        for position, file in zip(candidates, files.take(candidates), strict=True):
            # A DICOMDIR file is in DICOM's format, but only lists other files.
            is_image[position] = file.base_name.upper() != "DICOMDIR" and is_dicom(_first_bytes(file, reader))
    return is_image


def _first_bytes(file: File, reader: FileReader) -> bytes:
    """Return enough of a file's first bytes to tell whether it is DICOM."""
    if file.member:
        return reader.read(file)
    if not file.path.is_file():
        return b""
    with file.open() as stream:
        return stream.read(HEAD_BYTES)


def own_roots(data: DataConfig) -> list[Path]:
    """Return the one folder or archive to list for the user's own images."""
    if data.path is None:
        raise UserError(
            "Set data.path to the folder of images, and data.sheet to any table that lists them.", code="no-data-path"
        )
    return [data.path]


def sheet_paths(data: DataConfig) -> list[Path]:
    """Return the paths of `data.sheet`. A sheet that is not where it is said to be is looked for in `data.path`."""
    paths = []
    for path in data.sheet:
        inside = (data.path or Path()) / path.name
        paths.append(inside if not path.exists() and inside.is_file() else path)
    return paths


def read_own_images(data: DataConfig, listing: Listing) -> Records:
    """Return the listed images, described by `data.sheet`, or else by the collection's own files or its folders."""
    (root,) = own_roots(data)
    # A run of an earlier release knew only the images' names and folders: no Parquet files, metadata or sidecars.
    names_only = bool(data.options.get("names_only"))
    collection = Collection.of(root, listing.unpacked() if names_only else listing.distinct())
    if data.sheet:
        sheets = [Sheet(read_users_table(path, data), _name_below(path, root)) for path in sheet_paths(data)]
        in_parquet = None if len(collection.pictures) else collection.in_parquet(column=None)
        if in_parquet:
            collection = replace(collection, pictures=in_parquet.files.sorted())
        collection.refuse_if_empty()
        records = _records(described_by(sheets, collection.pictures, collection.others, root, data.file_column))
        # The folders become columns, since a folder may name a person. They do not give the split here.
        return replace(_with_folders(records, is_needed=False), split=records.split)

    collection.refuse_dead_folders()
    described = None if names_only else self_described(collection, data.file_column, data.encoding)
    needs_folders = described is None and bool(data.sensitive or data.label)
    records = _records(described or _by_name_alone(collection, names_only))
    records = _with_folders(records, is_needed=needs_folders)
    if len(collection.others):
        notes = (*records.table.notes, f"{len(collection.others):,} file(s) that are no images are left out")
        records = replace(records, table=replace(records.table, notes=notes), left_out=collection.left_out)
    return records


def self_described(collection: Collection, column: str | None, encoding: str | None) -> Described | None:
    """Describe the images by the collection's own Parquet files, metadata or sidecars. Return None if it has none.

    `column` is the user's choice of a Parquet file's column of images, and `encoding` that of the metadata's text.
    """
    described = collection.in_parquet(column)
    if described:
        return described
    collection.refuse_if_empty()
    sheets = list(_metadata(collection, encoding))
    if sheets:
        return described_by(sheets, collection.pictures, collection.others, collection.root, METADATA_COLUMN)
    return read_sidecars(collection.pictures, collection.files, collection.root)


def _metadata(collection: Collection, encoding: str | None) -> Iterator[Sheet]:
    """Yield each metadata file that names images, as a sheet for the folder that it lies in."""
    files = collection.files
    for file in files.where(pc.match_substring_regex(files.names, METADATA).to_numpy()):
        table = read_table(file, [METADATA_COLUMN], encoding=encoding)
        if table.find(METADATA_COLUMN):
            yield Sheet(table, file.name, is_relative=True)


def _name_below(path: Path, root: Path) -> str:
    """Return `path` relative to `root`, or only its base name if it lies elsewhere."""
    return path.relative_to(root).as_posix() if path.is_relative_to(root) else path.name


def _by_name_alone(collection: Collection, names_only: bool) -> Described:
    """Describe the images by a table that has only their names. With `names_only`, their archives give no split."""
    collection.refuse_if_empty()
    frame = pd.DataFrame({"file": collection.pictures.names.to_pandas()})
    table = Table.of_frame(frame, f"{collection.root}, which has no data.sheet,")
    parts = () if names_only else collection.pictures.archive_runs()
    return Described(table, collection.pictures, column="file", parts=parts)


def _records(described: Described) -> Records:
    """Turn described images into records, with any split that the names of their sheets or shards give."""
    images = ImageFiles.listed(described.files)
    faults = described.faults | images.dead_links()
    split = _split_by_file(described.parts)
    table = described.table
    if split is None and len(described.parts) > 1 and any(_splits_in(name) for name, _ in described.parts):
        note = "the files' names do not each give one split, so none is taken from them"
        table = replace(table, notes=(*table.notes, note))
    not_inputs = {described.column: "names the image"} if described.column else {}
    return Records(table, images, bad_images=faults, split=split, not_inputs=not_inputs)


def _split_by_file(parts: Sequence[tuple[str, int]]) -> NDArray[np.int8] | None:
    """Return the split [rows] that the names of the files give, as `labels_val.csv` or `train-00000.parquet` do.

    `parts` are the name and the number of rows of each sheet or shard, in order. The result is None unless every name
    gives one split, and there are training rows and some others.
    """
    splits = []
    for name, _ in parts:
        named_splits = _splits_in(name)
        if len(named_splits) != 1:
            return None
        splits.append(named_splits.pop())
    if Split.TRAIN not in splits or len(set(splits)) < 2:
        return None
    return np.repeat(np.array(splits, np.int8), [rows for _, rows in parts])


def _splits_in(name: str) -> set[Split]:
    """Return the splits that a file's name mentions. `train_val` counts as `train`: its validation rows are drawn."""
    splits = {SPLIT_WORDS[word] for word in re.findall("[a-z]+", name.lower()) if word in SPLIT_WORDS}
    return {Split.TRAIN} if splits == {Split.TRAIN, Split.VAL} else splits


def _with_folders(records: Records, is_needed: bool) -> Records:
    """Add the images' folders to the table: one level as the column `folder`, and more as `folder1` and so on.

    A first level of train, val and test is the split. Folders that all images share do not count. If the folders are
    needed, because nothing else describes the images, all images must lie at the same depth.
    """
    assert isinstance(records.images, ImageFiles)
    files = records.images.files
    # Without its base name, each image's name is its folder.
    encoded = pc.replace_substring_regex(files.names, "/?[^/]*$", "").combine_chunks().dictionary_encode()
    folders = encoded.dictionary.to_pylist()  # the distinct folders
    codes = encoded.indices.fill_null(0).to_numpy()  # [images]: a position in `folders`
    paths = [_folder_parts(folder) for folder in folders]
    if is_needed:
        _refuse_uneven_depths(files, paths, codes)

    # A level is the names at one depth, one for each of the `folders`: train/cat and test/dog give (train, test) first.
    levels = [level for level in zip(*paths, strict=False) if len(set(level)) > 1]
    split = records.split
    has_archives = any(map(is_archive, "/".join(folders).split("/")))
    searched_levels = 2 if has_archives else 1  # an archive's name may come before the split's
    for number, level in enumerate(levels[:searched_levels]):
        if {name.lower() for name in level} <= SPLIT_WORDS.keys():
            split = np.array([SPLIT_WORDS[name.lower()] for name in level], np.int8)[codes]
            del levels[number]
            break

    columns = ["folder"] if len(levels) == 1 else [f"folder{number}" for number in range(1, len(levels) + 1)]
    table = records.table
    not_inputs = dict(records.not_inputs)
    for column, level in zip(columns, levels, strict=True):
        if column not in table.columns:
            table = table.with_column(column, pa.array(level).take(codes).to_pandas())
            if all(map(is_parquet, level)):  # or screening would take hundreds of numbered files for people
                not_inputs[column] = "names the Parquet file"
    return replace(records, table=table, split=split, not_inputs=not_inputs)


def _folder_parts(folder: str) -> list[str]:
    """Split a folder's path into its names, without the suffixes of archives."""
    parts = map(without_archive_suffix, folder.split("/"))
    return [part for part in parts if part]


def _refuse_uneven_depths(files: Files, paths: list[list[str]], codes: Ints) -> None:
    """Refuse files that lie at different depths.

    `paths` are the distinct folders, each split into its names, and `codes` [files] give each file's place among them.
    """
    depths = np.array([len(path) for path in paths])
    is_odd = depths[codes] != depths[0]
    if is_odd.any():
        odd = files[int(is_odd.argmax())]
        raise UserError(
            f"{odd} and {files[0]} lie at different depths. Move one, or give a data.sheet.", code="uneven-folders"
        )
