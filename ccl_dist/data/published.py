"""Find a published dataset's files in the folder that they were downloaded to, or fetch them."""

import os
import re
import shutil
import urllib.request
from collections.abc import Sequence
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path

import pandas as pd

from ccl_dist.core.archives import ARCHIVES, File, list_files
from ccl_dist.core.config import DataConfig
from ccl_dist.core.console import log
from ccl_dist.core.errors import UserError
from ccl_dist.core.storage import atomic, sha256
from ccl_dist.tables.reading import refuse_web_page


@dataclass(frozen=True)
class Publication:
    """A published dataset: how to find its files, and what to tell a user who lacks them."""

    title: str
    folder: str
    """The start of the name of the dataset's folder, ignoring case and punctuation."""
    home: str
    """Where the dataset can be downloaded."""
    layout: str
    """The files that are needed, in words for a message. For a dataset of one file, this is that file's name."""

    def root(self, data: DataConfig) -> Path:
        """Return where to look: `data.path`, or else $CCL_DATA, or else the cache's folder of datasets."""
        if data.path and not data.path.exists():
            raise self.not_found(data, f"data.path={data.path} does not exist")
        return data.path or Path(os.environ.get("CCL_DATA") or data.cache / "datasets").absolute()

    def roots(self, data: DataConfig) -> list[Path]:
        """Return the dataset's folders and archives. Other datasets' folders beside them are not searched."""
        root = self.root(data)
        if not root.is_dir() or self._is_named(root):
            return [root]
        children = sorted(root.iterdir())
        named_children = [child for child in children if self._is_named(child)]
        if any(child.is_dir() for child in named_children):
            return named_children
        if data.path:
            return [root]
        # The root is shared by all datasets, and has no folder for this one. So only its own files are searched.
        return [child for child in children if child.is_file()] or [root / self.folder]

    def files(self, data: DataConfig) -> list[File]:
        return [file for root in self.roots(data) if root.exists() for file in list_files(root)]

    def not_found(self, data: DataConfig, problem: str | None = None) -> UserError:
        """Return the error for a dataset that cannot be found, which says how to get it."""
        problem = problem or f"it is not in {self.root(data)}"
        return UserError(
            f"Cannot read {self.title}: {problem}. Get it from {self.home}, put {self.layout} in a folder, and set "
            f"data.path to that folder (or call it {self.folder} and set $CCL_DATA to its parent).",
            code="no-dataset",
        )

    def _is_named(self, path: Path) -> bool:
        """Return whether the last part of `path` is named after the dataset."""
        return re.sub("[^a-z0-9]", "", path.name.lower()).startswith(self.folder.replace("_", ""))

    def file(self, data: DataConfig, name: str) -> File | None:
        """Return the file that `data.path` itself names, or else the dataset's file called `name`, or else None."""
        if data.path and data.path.is_file() and not data.path.name.lower().endswith(ARCHIVES):
            return File.at(data.path)
        return next((file for file in self.files(data) if file.base_name.lower() == name.lower()), None)

    def fetched(self, data: DataConfig, url: str, checksum: str) -> File:
        """Return the file that `url` ends in. If the user has no such file, it is downloaded into the cache.

        A download must have this SHA-256 `checksum`. The user's own file is not checked.
        """
        name = url.rpartition("/")[2]
        file = self.file(data, name)
        if file:
            return file
        target = data.cache / "datasets" / self.folder / name
        if not target.is_file() or sha256(target) != checksum:
            _download(url, checksum, target, searched=self.root(data))
        return File.at(target)


def _download(url: str, checksum: str, target: Path, searched: Path) -> None:
    """Save `url`, or its copy in $CCL_MIRROR, as `target`. Messages say that the folder `searched` lacks the file."""
    remedy = f"Fetch {url} by hand and save it as {target}, or set data.path to the folder that holds it."
    mirror = os.environ.get("CCL_MIRROR")
    if mirror:
        url = f"{mirror.rstrip('/')}/{target.name}"
    log.info("%s is not in %s; downloading %s", target.name, searched, url)
    with atomic(target) as scratch:
        try:
            with urllib.request.urlopen(url, timeout=30) as response, scratch.open("wb") as file:
                shutil.copyfileobj(response, file)
        except (OSError, HTTPException) as error:
            problem = f"{target.name} is not in {searched}, and the download failed ({error})."
            raise UserError(f"{problem} {remedy}", code="download-failed") from error
        if sha256(scratch) != checksum:
            raise UserError(
                f"What {url} sent has the wrong checksum, and was discarded. {remedy}", code="wrong-checksum"
            )


def read_headless(file: File, names: Sequence[str], separator: str | None, hint: str = "") -> pd.DataFrame:
    """Read a table that has no header as text cells in the columns `names`, indexed by line number.

    Blank lines and `|` comments are skipped. A `separator` of None means any white space. The `hint` goes into the
    error about a line with the wrong number of cells.
    """
    with file.open() as stream:
        content = stream.read()
    refuse_web_page(content, file)
    rows = {}
    for number, line in enumerate(content.decode("utf-8-sig", errors="replace").splitlines(), start=1):
        if line.strip() and not line.startswith("|"):
            rows[number] = [cell.strip() for cell in line.split(separator)]
            if len(rows[number]) != len(names):
                raise UserError(
                    f"{file}, line {number} has {len(rows[number])} cells, and the publisher's file has {len(names)}. "
                    f"{hint}Download it again, or read your own version with the `table` preset.",
                    code="damaged-dataset",
                )
    if not rows:
        raise UserError(f"{file} is empty. Download it again.", code="damaged-dataset")
    return pd.DataFrame(list(rows.values()), index=list(rows), columns=names)
