"""What reading each file has shown: its digests, its depth, and whatever is wrong with it. It is kept by file stamp."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ccl_dist.core.arrays import Keys
from ccl_dist.data.dataset import DIGEST
from ccl_dist.data.image_sets import ImageFiles
from ccl_dist.data.images import DECODING_VERSION
from ccl_dist.data.shards import Located, Mapped, Shards

FINDING = np.dtype([("digest", DIGEST), ("bits", "u1"), ("pixels", "<u8")])
"""A record starts with this. What follows it, if anything, says what is wrong with the file."""


def survey_in(cache: Path) -> Shards:
    return Shards(cache / "shards" / f"findings-{DECODING_VERSION}")


def finding(digest: bytes, bits: int = 0, pixel_key: int = 0, fault: str = "") -> bytes:
    return digest + bytes([bits]) + pixel_key.to_bytes(8, "little") + fault.encode(errors="replace")


class Findings:
    """What the survey knows of those of some images that have not been read."""

    def __init__(self, images: ImageFiles, survey: Shards) -> None:
        unread = np.flatnonzero(images.unread)
        located = survey.locate(images.stamps[unread])
        self.shards = located.paths
        self._positions = unread[located.found]
        self._records = Mapped(located.take(np.flatnonzero(located.found)))
        found = self._records.gather(np.arange(len(self._positions)), FINDING)[:, 0]

        digests, still_unread = images.digests.copy(), images.unread.copy()
        digests[self._positions], still_unread[self._positions] = found["digest"], False
        self.images = replace(images, digests=digests, unread=still_unread)
        """With their own digests in place of the stand-ins."""
        self.pixel_keys = self.images.keys
        """Equal for images with the same pixels. One that has not been decoded goes by its content."""
        self.pixel_keys[self._positions[found["pixels"] > 0]] = found["pixels"][found["pixels"] > 0]
        self.deep = self._positions[found["bits"] > 0]
        """The 16-bit images."""
        self.bits = int(found["bits"].max(initial=0))
        """The most that any of those uses."""

    def faults(self) -> dict[int, str]:
        """By position, what is wrong."""
        bad = np.flatnonzero(self._records.located.length > FINDING.itemsize)
        texts = (record[FINDING.itemsize :].tobytes().decode() for record in self._records.records(bad))
        return dict(zip(self._positions[bad].tolist(), texts, strict=True))


def sound_images(survey: Shards) -> tuple[Keys, NDArray[np.void]]:
    """The sorted keys of all contents that are known to decode, under whatever name, and the finding of each."""
    parts = [np.empty(0, FINDING)]
    for shard in survey.intact():
        entries = shard.entries[shard.entries["length"] == FINDING.itemsize]
        located = Located([shard.path], np.zeros(len(entries), np.int32), entries["start"], entries["length"])
        parts.append(Mapped(located).gather(np.arange(len(entries)), FINDING)[:, 0])
    found = np.concatenate(parts)
    keys = found["digest"]["key"].astype(np.uint64)
    order = np.argsort(keys)
    return keys[order], found[order]
