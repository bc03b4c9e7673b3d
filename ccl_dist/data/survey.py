"""The survey keeps what reading each file has shown: its digest, its depth, its pixels' key, and any fault.

The record of one file is called a finding. It is kept under the file's stamp, a hash of its path, size and times, and
so is found without reading the file again. A digest is a hash of the file's bytes, and an image's depth is the number
of bits that it uses. The pixels' key is a hash of the decoded image, which is equal for copies in other file formats.
"""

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
"""The fields that start a finding. Any bytes after them say what is wrong with the file."""


def survey_in(cache: Path) -> Shards:
    """Return the shards of the survey in this cache."""
    return Shards(cache / "shards" / f"findings-{DECODING_VERSION}")


def finding(digest: bytes, bits: int = 0, pixel_key: int = 0, fault: str = "") -> bytes:
    """Encode one file's finding. A `fault` says why the file does not decode.

    `bits` is how many bits a 16-bit image uses, and 0 for any other image. `pixel_key` is 0 if it is unknown.
    """
    return digest + bytes([bits]) + pixel_key.to_bytes(8, "little") + fault.encode(errors="replace")


class Findings:
    """What the survey knows about those of the `images` that are marked as unread."""

    def __init__(self, images: ImageFiles, survey: Shards) -> None:
        unread = np.flatnonzero(images.unread)
        located = survey.locate(images.stamps[unread])
        self.shards = located.paths
        """The survey's shards that hold the findings."""
        self._positions = unread[located.found]
        """The positions among `images` of those that have a finding. `_records` and `findings` follow this order."""
        self._records = Mapped(located.take(np.flatnonzero(located.found)))
        findings = self._records.gather(np.arange(len(self._positions)), FINDING)[:, 0]

        digests = images.digests.copy()
        digests[self._positions] = findings["digest"]
        still_unread = images.unread.copy()
        still_unread[self._positions] = False
        self.images = replace(images, digests=digests, unread=still_unread)
        """The images, with their true digests in place of the stand-ins wherever the survey has them."""

        self.pixel_keys = self.images.keys
        """Keys that are equal for images with the same pixels. An image that was not decoded goes by its content."""
        is_decoded = findings["pixels"] > 0
        self.pixel_keys[self._positions[is_decoded]] = findings["pixels"][is_decoded]

        self.deep = self._positions[findings["bits"] > 0]
        """The positions of the 16-bit images."""
        self.bits = int(findings["bits"].max(initial=0))
        """The most bits that any 16-bit image uses, or 0 if there is none."""

    def faults(self) -> dict[int, str]:
        """Return what is wrong with each bad image, by position."""
        # A fault's text follows the fixed fields, so only the record of a bad image is longer than those.
        bad = np.flatnonzero(self._records.located.length > FINDING.itemsize)
        texts = (record[FINDING.itemsize :].tobytes().decode() for record in self._records.records(bad))
        return dict(zip(self._positions[bad].tolist(), texts, strict=True))


def sound_images(survey: Shards) -> tuple[Keys, NDArray[np.void]]:
    """Return the sorted keys of all contents that are known to decode, under any name, and the finding of each."""
    parts = [np.empty(0, FINDING)]
    for shard in survey.intact():
        entries = shard.entries[shard.entries["length"] == FINDING.itemsize]  # a longer record ends in a fault
        located = Located(
            [shard.path], shard=np.zeros(len(entries), np.int32), start=entries["start"], length=entries["length"]
        )
        parts.append(Mapped(located).gather(np.arange(len(entries)), FINDING)[:, 0])
    findings = np.concatenate(parts)
    keys = findings["digest"]["key"].astype(np.uint64)
    order = np.argsort(keys)
    return keys[order], findings[order]
