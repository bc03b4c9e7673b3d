"""The index: a dataset of images is read from its source once, and then comes from the cache while no file changes.

It is made in two steps. The draft has read no new image, and is enough to check the settings. Then the images are
read, by all processes together, and the dataset is made from what that has shown.

The survey is the cache's record of what reading each file has shown, such as its digest or a fault (see `survey.py`).
To survey an image is to read it and add that finding. An image is unread while the survey has no finding for it.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple, cast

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
"""So many images are read in seconds. If no more are unread, an error in the draft does not stop their reading."""


@dataclass(frozen=True)
class FirstRead:
    """What is to happen with the images that the cache does not know yet."""

    prepare: Callable[[Dataset], None] | None = None
    """A function that takes the draft, and makes all that a run needs of each image. None only surveys the images."""
    most: float = float("inf")
    """If more images than this are unread, none is read, and the draft is the result."""
    store: ImageStore | None = None
    """The store that reads the images. By default the index makes one of its own."""
    job: str | None = None
    """An id that the tasks of one SLURM array share. Only the first of them then checks whether files have changed."""


class _Source(NamedTuple):
    """What a source's reader has returned, and the files and folders that are `watched` for changes to that."""

    records: Records
    watched: Files


@dataclass
class Index:
    """Loads a dataset of image files from the cache, and builds and stores it first if that is needed.

    Any number of processes may load it at once. The ranks of a run do so together.
    """

    data: DataConfig
    read: Callable[[Listing], Records]
    """The source's reader."""
    build: Callable[[Records], Dataset]
    """The function that makes the dataset from the source's records."""
    roots: Sequence[Path]
    """The folders and archives that are listed for `read`. Without any, no index is stored."""
    sheets: Sequence[Path]
    """Any other files that `read` depends on."""
    key: str
    """A fingerprint of whatever else `build` depends on."""
    first_read: FirstRead

    def __post_init__(self) -> None:
        paths = [str(path) for path in (*self.roots, *self.sheets)]
        key = fingerprint(_code_version(), self.data.content_settings, paths, self.key)
        self._folder = self.data.cache / "indexes" / key
        self._archives = self.data.cache / "archives" / fingerprint([str(root) for root in self.roots])
        """The folder that keeps each archive's list of members."""
        self._store = self.first_read.store or ImageStore(self.data)
        self._source: _Source | None = None
        self._outdated: str | None = None
        """The name of a stored index that is not to be used."""
        self._unread = 0
        """How many of the source's images the latest dataset had not read."""

    def load(self) -> Dataset:
        """Read any unread images as `first_read` says, and return the dataset.

        If more are unread than `first_read.most`, none is read, and the result is a draft.
        """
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
        """Set a stored index aside if any of its files has changed. Each rank looks at its share of the files."""
        if not self.roots:
            return
        if self.first_read.job:
            with one_at_a_time(self._folder / "lock"):
                self._look_once_for(self.first_read.job)
            return
        stored = StoredIndex.in_folder(self._folder)
        rank = distributed.rank()
        ranks = distributed.world_size()
        is_current = distributed.together(lambda: not stored or stored.is_current(rank, ranks))
        if not all(distributed.all_objects(is_current)) and stored:
            self._outdated = stored.description.name

    def _look_once_for(self, job: str) -> None:
        """Remove a stored index whose files have changed, unless another task of this SLURM `job` has looked."""
        mark = self._folder / "job"
        if mark.is_file() and mark.read_text() == job:
            return
        stored = StoredIndex.in_folder(self._folder)
        if stored and not stored.is_current(rank=0, ranks=1):
            stored.withdraw()
        mark.write_text(job)

    def _dataset(self, is_final: bool = False) -> Dataset:
        """Return the stored dataset. If there is none, the first process to notice makes it, and the others wait.

        With `is_final`, a draft will not do.
        """
        if not self.roots:
            dataset, _ = self._make(is_final)
            return dataset
        stored = self._stored(is_final)
        if stored:
            return stored
        with one_at_a_time(self._folder / "lock"):
            stored = self._stored(is_final)  # another process may have made it meanwhile
            if stored:
                return stored
            dataset, survey = self._make(is_final)
            with suppress(OSError):  # a cache that is read-only or full only costs time
                write_index(self._folder, dataset, self._read_source().watched, survey, self._unread)
        return self._stored(is_final) or dataset

    def _stored(self, is_final: bool) -> Dataset | None:
        """Return the dataset in the cache and note its use, or return None if there is no usable one."""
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
            survey_shards = [Path(name) for name in stored.description.survey]
            usage.record(survey_in(self.data.cache).folder, self.data, survey_shards)
        return stored.dataset(self.data)

    def _make(self, is_final: bool) -> tuple[Dataset, list[Path]]:
        """Build the dataset as far as the survey knows its images. Return it, and the survey's shards that it used.

        With `is_final`, any images that are still unread are surveyed first.
        """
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
        records = _with_findings(self._read_source().records, findings)
        return self.build(records), findings.shards

    def _findings(self) -> Findings:
        """Return what the survey knows so far about the source's images."""
        images = cast(ImageFiles, self._read_source().records.images)
        return Findings(images, survey_in(self.data.cache))

    def _read_source(self) -> _Source:
        """List the roots and call the source's reader. That happens only once."""
        if self._source is None:
            # A watched file needs only a path, and no name.
            sheets = Files.at(names=[b""] * len(self.sheets), paths=[bytes(path) for path in self.sheets])
            listing = Listing.of(self.roots, self._archives)
            self._source = _Source(self.read(listing), watched=Files.joined([sheets, listing.watched]))
        return self._source


def _with_findings(records: Records, findings: Findings) -> Records:
    """Return the records with the digests, depth, faults and pixel keys that the survey has found."""
    images = replace(findings.images, bits=findings.bits or FULL_DEPTH)
    faults = {position: f"{images.name(position)} ({fault})" for position, fault in findings.faults().items()}
    faults = dict(sorted((records.bad_images | faults).items()))
    return replace(records, images=images, bad_images=faults, pixel_keys=findings.pixel_keys)


@cache
def _code_version() -> str:
    """Return a fingerprint of the code that makes an index, so that any edit to that code outdates the index."""
    package = Path(__file__).parents[1]
    paths = sorted([*package.glob("tables/*.py"), *package.glob("data/*.py"), package / "core" / "archives.py"])
    return fingerprint(*(path.read_bytes() for path in paths))
