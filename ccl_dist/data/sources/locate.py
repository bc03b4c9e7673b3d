"""Find a published dataset's files in the folder that they were downloaded to, or fetch them."""

import os
import re
import shutil
import urllib.request
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path

from ccl_dist.config import DataConfig
from ccl_dist.console import log
from ccl_dist.data.files import ARCHIVES, File, list_files
from ccl_dist.errors import UserError
from ccl_dist.storage import atomic, sha256


@dataclass(frozen=True)
class Dataset:
    title: str
    folder: str
    """How the name of the dataset's folder starts, but for case and punctuation."""
    home: str
    layout: str

    def root(self, data: DataConfig) -> Path:
        if data.path and not data.path.exists():
            raise self.not_found(data, f"data.path={data.path} does not exist")
        return data.path or Path(os.environ.get("CCL_DATA") or data.cache / "datasets").absolute()

    def files(self, data: DataConfig) -> list[File]:
        """The files of the dataset's folder. Where that is one of several, the others are not searched."""
        root = self.root(data)
        if not root.is_dir():
            return list_files(root) if root.exists() else []
        own = [] if self._is_named(root) else sorted(filter(self._is_named, root.iterdir()))
        if any(child.is_dir() for child in own):
            return [file for child in own for file in list_files(child)]
        if data.path or self._is_named(root):
            return list_files(root)
        loose = (child for child in sorted(root.iterdir()) if child.is_file())
        return [file for child in loose for file in list_files(child)]

    def not_found(self, data: DataConfig, problem: str | None = None) -> UserError:
        problem = problem or f"it is not in {self.root(data)}"
        return UserError(
            f"Cannot read {self.title}: {problem}. Get it from {self.home}, put {self.layout} in a folder, and set "
            f"data.path to that folder (or call it {self.folder} and set $CCL_DATA to its parent)."
        )

    def _is_named(self, path: Path) -> bool:
        return re.sub("[^a-z0-9]", "", path.name.lower()).startswith(self.folder.replace("_", ""))


@dataclass(frozen=True)
class Download:
    url: str
    sha256: str

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


def find_file(dataset: Dataset, data: DataConfig, name: str) -> File | None:
    """The file called `name`, or the file that data.path itself names."""
    if data.path and data.path.is_file() and not data.path.name.lower().endswith(ARCHIVES):
        return File.at(data.path)
    return next((file for file in dataset.files(data) if file.base_name.lower() == name.lower()), None)


def find_or_download(dataset: Dataset, data: DataConfig, download: Download) -> File:
    if file := find_file(dataset, data, download.name):
        return file
    target = data.cache / "datasets" / dataset.folder / download.name
    if not target.is_file() or sha256(target) != download.sha256:
        _fetch(download, target, dataset.root(data))
    return File.at(target)


def _fetch(download: Download, target: Path, searched: Path) -> None:
    mirror = os.environ.get("CCL_MIRROR")
    url = f"{mirror.rstrip('/')}/{download.name}" if mirror else download.url
    remedy = f"Fetch {download.url} by hand and save it as {target}, or set data.path to the folder that holds it."
    log.info("%s is not in %s; downloading %s", download.name, searched, url)
    with atomic(target) as scratch:
        try:
            with urllib.request.urlopen(url, timeout=30) as response, scratch.open("wb") as file:
                shutil.copyfileobj(response, file)
        except (OSError, HTTPException) as error:
            raise UserError(
                f"{download.name} is not in {searched}, and the download failed ({error}). {remedy}"
            ) from error
        if sha256(scratch) != download.sha256:
            raise UserError(f"What {url} sent has the wrong checksum, and was discarded. {remedy}")
