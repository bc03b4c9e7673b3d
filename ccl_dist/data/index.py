"""The index: a dataset of images is read from its source once, and then comes from the cache while no file changes.

It is made in two steps. The draft has read no new image, and is enough to check the settings. Then the images are
read, by all processes together, and the dataset is made from what that has shown.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import cast

from ccl_dist.core.arrays import FULL_DEPTH
from ccl_dist.core.config import DataConfig
from ccl_dist.core.errors import RunError, UserError
from ccl_dist.core.storage import fingerprint, one_at_a_time
from ccl_dist.data import usage
from ccl_dist.data.dataset import Dataset, ImageInputs
from ccl_dist.data.image_sets import ImageFiles
from ccl_dist.data.index_files import StoredIndex, write_index
from ccl_dist.data.listing import Files, Listing
from ccl_dist.data.records import Records
from ccl_dist.data.store import ImageStore
from ccl_dist.data.survey import Findings, survey_in
from ccl_dist.nn import distributed

FEW_IMAGES = 2000
"""So many are read in seconds."""


@dataclass(frozen=True)
class FirstRead:
    """What is to happen with the images that the cache does not know yet."""

    prepare: Callable[[Dataset], None] | None = None
    """Takes the draft, and makes from each image all that a run needs. Without it, the images are only surveyed."""
    most: float = float("inf")
    """If there are more of them, none is read, and the draft is the result."""
    store: ImageStore | None = None
    job: str | None = None
    """Shared by the tasks of one SLURM array, of which only the first then looks whether the files have changed."""


@dataclass
class Index:
    """Any number of processes may load it at once. Ranks do so together."""

    data: DataConfig
    read: Callable[[Listing], Records]
    build: Callable[[Records], Dataset]
    roots: Sequence[Path]
    """What is listed for `read`. Without any, nothing is stored."""
    sheets: Sequence[Path]
    """Any other files that `read` depends on."""
    key: str
    """Whatever else `build` depends on."""
    first_read: FirstRead

    def __post_init__(self) -> None:
        key = fingerprint(
            _code_version(), self.data.content_settings, [*map(str, [*self.roots, *self.sheets])], self.key
        )
        self._folder = self.data.cache / "indexes" / key
        self._archives = self.data.cache / "archives" / fingerprint([*map(str, self.roots)])
        self._store = self.first_read.store or ImageStore(self.data)
        self._source: tuple[Records, Files] | None = None
        self._outdated: str | None = None
        """The name of a stored index that is not to be used."""
        self._unread = 0
        """How many of the source's images the latest dataset had not read."""

    def load(self) -> Dataset:
        self._look_for_changes()
        try:
            draft = self._dataset()
            if not 0 < self._unread <= self.first_read.most:
                return draft
            if self.first_read.prepare and draft.unread:
                self.first_read.prepare(draft)
            else:
                self._store.fill(cast(ImageInputs, draft.inputs).images)
        except UserError:
            # A small draft's split may leave a part short by chance. If the mistake is real, it shows again below.
            if not 0 < self._unread <= FEW_IMAGES:
                raise
        return self._dataset(is_final=True)

    def _look_for_changes(self) -> None:
        """Each rank looks at its share of the files."""
        if not self.roots:
            return
        if self.first_read.job:
            with one_at_a_time(self._folder / "lock"):
                self._look_once_for(self.first_read.job)
            return
        stored = StoredIndex.in_folder(self._folder)
        share = distributed.rank(), distributed.world_size()
        is_current = distributed.together(lambda: not stored or stored.is_current(*share))
        if not all(distributed.all_objects(is_current)) and stored:
            self._outdated = stored.description.name

    def _look_once_for(self, job: str) -> None:
        mark = self._folder / "job"
        if mark.is_file() and mark.read_text() == job:
            return
        if (stored := StoredIndex.in_folder(self._folder)) and not stored.is_current(0, 1):
            stored.withdraw()
        mark.write_text(job)

    def _dataset(self, is_final: bool = False) -> Dataset:
        """The first process that finds none stored makes it, and the others wait for that."""
        if not self.roots:
            return self._made(is_final)[0]
        if dataset := self._stored(is_final):
            return dataset
        with one_at_a_time(self._folder / "lock"):
            if dataset := self._stored(is_final):
                return dataset
            dataset, survey = self._made(is_final)
            with suppress(OSError):  # a cache that is read-only or full only costs time
                write_index(self._folder, dataset, self._records()[1], survey, self._unread)
        return self._stored(is_final) or dataset

    def _stored(self, is_final: bool) -> Dataset | None:
        stored = StoredIndex.in_folder(self._folder)
        if stored is None or stored.description.name == self._outdated:
            return None
        if is_final and stored.description.unread:
            return None
        self._unread = stored.description.unread
        usage.record(self._folder, self.data)
        if self._archives.is_dir():
            usage.record(self._archives, self.data)
        if not self._unread:
            usage.record(survey_in(self.data.cache).folder, self.data, [*map(Path, stored.description.survey)])
        return stored.dataset(self.data)

    def _made(self, is_final: bool) -> tuple[Dataset, list[Path]]:
        """The dataset as far as the survey knows its images, and the survey's shards that it rests on."""
        findings = self._findings()
        if is_final and findings.images.unread.any():
            # Rows that the draft has dropped count too, since a copy of an image ties its person to another.
            self._store.fill(findings.images)
            findings = self._findings()
        self._unread = int(findings.images.unread.sum())
        if is_final and self._unread:
            raise RunError(
                f"The survey in {self.data.cache} was removed while it was being made. Run this again.",
                code="cache-removed",
            )
        return self.build(self._with(self._records()[0], findings)), findings.shards

    def _with(self, records: Records, findings: Findings) -> Records:
        images = replace(findings.images, bits=findings.bits or FULL_DEPTH)
        faults = {position: f"{images.name(position)} ({fault})" for position, fault in findings.faults().items()}
        faults = dict(sorted((records.bad_images | faults).items()))
        return replace(records, images=images, bad_images=faults, pixel_keys=findings.pixel_keys)

    def _findings(self) -> Findings:
        return Findings(cast(ImageFiles, self._records()[0].images), survey_in(self.data.cache))

    def _records(self) -> tuple[Records, Files]:
        """What the source gives, and the files and folders that it has come from."""
        if self._source is None:
            sheets = Files.at([b""] * len(self.sheets), [*map(bytes, self.sheets)])
            listing = Listing.of(self.roots, self._archives)
            self._source = self.read(listing), Files.joined([sheets, listing.watched])
        return self._source


@cache
def _code_version() -> str:
    """An index is what this very code makes of the files, so any edit to the code outdates it."""
    package = Path(__file__).parents[1]
    paths = sorted([*package.glob("tables/*.py"), *package.glob("data/*.py"), package / "core" / "archives.py"])
    return fingerprint(*(path.read_bytes() for path in paths))
