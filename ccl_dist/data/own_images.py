"""A user's own images, and what says something about each: sheets, metadata, files beside them, or their folders."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ccl_dist.core.archives import File, FileReader, is_archive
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
"""These two are the convention of Hugging Face's image folders."""


@dataclass(frozen=True)
class Collection:
    """The files at or below `root`, sorted by name."""

    root: Path
    files: Files
    pictures: Files
    others: Files
    """Those that may be pictures of a kind that we cannot read."""

    @classmethod
    def of(cls, root: Path, files: Files) -> "Collection":
        is_picture = files.end_in(*SUFFIXES)
        is_other = ~is_picture & ~files.end_in(*NOT_PICTURES)
        is_picture[is_other] = _are_dicom(files.where(is_other))
        return cls(root, files, files.where(is_picture), files.where(is_other & ~is_picture))

    def in_parquet(self, column: str | None) -> Described | None:
        """The images that Parquet files hold, if any do."""
        described = read_parquet_images(self.files, column)
        if described and len(self.pictures):
            raise UserError(
                f"{self.root} has images both in Parquet files, such as {described.parts[0][0]}, and outside them, "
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

    @property
    def left_out(self) -> tuple[str, ...]:
        """A warning about the `others`, if there are any."""
        if not len(self.others):
            return ()
        names = self.others.names[:10].to_pylist()
        listed = some([*names, *[""] * (len(self.others) - len(names))], 10)
        advice = "If they are pictures, convert them to JPEG or PNG."
        return (f"{len(self.others):,} file(s) in {self.root} are left out: {listed}. {advice}",)


def _are_dicom(files: Files) -> NDArray[np.bool_]:
    """Scanners name their files IM0001, or by a number with dots in it."""
    found = np.zeros(len(files), bool)
    unnamed = np.flatnonzero(pc.match_substring_regex(files.names, r"(^|/)[^./]*$|\.\d+$").to_numpy())
    unnamed = unnamed[files.stamps[unnamed] != ABSENT]
    unnamed = unnamed[files.take(unnamed).stored_order()]
    with FileReader() as reader:
        for position, file in zip(unnamed, files.take(unnamed), strict=True):
            found[position] = file.base_name.upper() != "DICOMDIR" and is_dicom(_head(file, reader))
    return found


def _head(file: File, reader: FileReader) -> bytes:
    if file.member:
        return reader.read(file)
    if not file.path.is_file():
        return b""
    with file.open() as stream:
        return stream.read(HEAD_BYTES)


def own_roots(data: DataConfig) -> list[Path]:
    if data.path is None:
        raise UserError(
            "Set data.path to the folder of images, and data.sheet to any table that lists them.", code="no-data-path"
        )
    return [data.path]


def sheet_paths(data: DataConfig) -> list[Path]:
    """A bare name may mean the sheet inside the folder."""
    inside = [(data.path or Path()) / path.name for path in data.sheet]
    return [
        other if not path.exists() and other.is_file() else path for path, other in zip(data.sheet, inside, strict=True)
    ]


def read_own_images(data: DataConfig, listing: Listing) -> Records:
    (root,) = own_roots(data)
    names_only = bool(data.options.get("names_only"))  # as a run of an earlier release has read them
    collection = Collection.of(root, listing.unpacked() if names_only else listing.distinct())
    if data.sheet:
        sheets = [Sheet(read_users_table(path, data), _name_below(path, root)) for path in sheet_paths(data)]
        collection.refuse_if_empty()
        records = _records(described_by(sheets, collection.pictures, collection.others, root, data.file_column))
        return replace(records, table=_with_folders(records, is_needed=False).table)  # a folder may name a person

    described = None if names_only else self_described(collection, data.file_column, data.encoding)
    needs_folders = described is None and bool(data.sensitive or data.label)
    records = _with_folders(_records(described or _by_name_alone(collection)), needs_folders)
    if len(collection.others):
        notes = (*records.table.notes, f"{len(collection.others):,} file(s) that are no images are left out")
        records = replace(records, table=replace(records.table, notes=notes), left_out=collection.left_out)
    return records


def self_described(collection: Collection, column: str | None, encoding: str | None) -> Described | None:
    """From the collection's own Parquet files, metadata or sidecars, if it has any of those."""
    if described := collection.in_parquet(column):
        return described
    collection.refuse_if_empty()
    if sheets := list(_metadata(collection, encoding)):
        return described_by(sheets, collection.pictures, collection.others, collection.root, METADATA_COLUMN)
    return read_sidecars(collection.pictures, collection.files, collection.root)


def _metadata(collection: Collection, encoding: str | None) -> Iterator[Sheet]:
    files = collection.files
    for file in files.where(pc.match_substring_regex(files.names, METADATA).to_numpy()):
        table = read_table(file, [METADATA_COLUMN], encoding=encoding)
        if table.find(METADATA_COLUMN):
            yield Sheet(table, file.name, is_relative=True)


def _name_below(path: Path, root: Path) -> str:
    return path.relative_to(root).as_posix() if path.is_relative_to(root) else path.name


def _by_name_alone(collection: Collection) -> Described:
    collection.refuse_if_empty()
    frame = pd.DataFrame({"file": collection.pictures.names.to_pandas()})
    table = Table.of_frame(frame, f"{collection.root}, which has no data.sheet,")
    return Described(table, collection.pictures, "file")


def _records(described: Described) -> Records:
    images = ImageFiles.listed(described.files)
    faults, split = described.faults | images.dead_links(), _split_by_file(described.parts)
    table = described.table
    if split is None and len(described.parts) > 1 and any(_splits_in(name) for name, _ in described.parts):
        note = "the files' names do not each give one split, so none is taken from them"
        table = replace(table, notes=(*table.notes, note))
    not_inputs = {described.column: "names the image"} if described.column else {}
    return Records(table, images, faults, split, not_inputs=not_inputs)


def _split_by_file(parts: Sequence[tuple[str, int]]) -> NDArray[np.int8] | None:
    """Sheets and shards may be named after their split, as `labels_val.csv` or `train-00000.parquet` are."""
    said = [_splits_in(name) for name, _ in parts]
    if any(len(splits) != 1 for splits in said):
        return None
    splits = [each.pop() for each in said]
    if Split.TRAIN not in splits or len(set(splits)) < 2:
        return None
    return np.repeat(np.array(splits, np.int8), [rows for _, rows in parts])


def _splits_in(name: str) -> set[Split]:
    """The validation rows of `train_val` are drawn, as those of `train` are."""
    splits = {SPLIT_WORDS[word] for word in re.findall("[a-z]+", name.lower()) if word in SPLIT_WORDS}
    return {Split.TRAIN} if splits == {Split.TRAIN, Split.VAL} else splits


def _with_folders(records: Records, is_needed: bool) -> Records:
    """One level of folders is the column `folder`, and more are `folder1`, `folder2` and so on.

    A first level of train, val and test is the split. Folders that all images share do not count.
    """
    assert isinstance(records.images, ImageFiles)
    files = records.images.files
    folders = pc.replace_substring_regex(files.names, "/?[^/]*$", "").combine_chunks().dictionary_encode()
    paths = [[*filter(None, map(without_archive_suffix, each.split("/")))] for each in folders.dictionary.to_pylist()]
    codes, depths = folders.indices.fill_null(0).to_numpy(), np.array([*map(len, paths)])
    if is_needed and (is_odd := depths[codes] != depths[0]).any():
        odd = files[int(is_odd.argmax())]
        raise UserError(
            f"{odd} and {files[0]} lie at different depths. Move one, or give a data.sheet.", code="uneven-folders"
        )

    levels, split = [level for level in zip(*paths, strict=False) if len(set(level)) > 1], records.split
    has_archives = any(map(is_archive, "/".join(folders.dictionary.to_pylist()).split("/")))
    for number, level in enumerate(levels[: 1 + has_archives]):  # an archive's name may have come before it
        if {name.lower() for name in level} <= SPLIT_WORDS.keys():
            split = np.array([SPLIT_WORDS[name.lower()] for name in levels.pop(number)], np.int8)[codes]
            break
    names = ["folder"] if len(levels) == 1 else [f"folder{number}" for number in range(1, len(levels) + 1)]
    table = records.table
    for name, level in zip(names, levels, strict=True):
        if name not in table.columns:
            table = table.with_column(name, pa.array(level).take(codes).to_pandas())
    return replace(records, table=table, split=split)
